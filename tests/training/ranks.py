"""Real ranks for a test. They are forked, so that torch is imported only once."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import psutil
import torch
import torch._dynamo  # every optimizer imports it

from clusterrun.probe import slot as slots
from clusterrun.watchdog.attempt.ports import reserved_port

PATIENCE_SECONDS = 300

torch.set_num_threads(1)  # before any fork, as changing a thread pool's size is not safe in a forked rank


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def hang():
    threading.Event().wait()


class Ranks:
    """Runs `main()` on each rank with a probe channel, and stands where the worker would. Settings are CLUSTERRUN_*."""

    def __init__(self, main, count, folder, **settings):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self._slots, self._seconds = {}, {}
        environment = {f"CLUSTERRUN_{name.upper()}": str(value) for name, value in settings.items()}
        environment = {"CLUSTERRUN_GPUS_PER_NODE": "0", **environment, "WORLD_SIZE": str(count)}
        self._held = contextlib.ExitStack()
        environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self._held.enter_context(reserved_port())))
        fork = multiprocessing.get_context("fork")
        self.processes = [fork.Process(target=self._run, args=(main, rank, environment)) for rank in range(count)]
        for process in self.processes:
            process.start()

    def _run(self, main, rank, environment):
        os.setpgid(0, 0)
        # After a fork, the first thread to ask for torch's pool makes a new one. If two ask at once, torch aborts.
        torch.set_num_threads(1)
        channel = self.folder / str(rank)
        channel.mkdir()
        os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), CLUSTERRUN_CHANNEL=str(channel))
        sys.stdout = sys.stderr = (self.folder / f"{rank}.log").open("w", buffering=1)
        faulthandler.dump_traceback_later(PATIENCE_SECONDS - 10, file=sys.stderr)  # for the log of a test that fails
        status = 0
        try:
            (self.folder / f"{rank}.result").write_bytes(pickle.dumps(main()))
        except SystemExit as exit:
            status = exit.code
        except BaseException:
            traceback.print_exc()
            status = 1
        os._exit(status)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        for process in self.processes:
            process.kill()
            process.join()
        self._held.close()

    def signal(self, number):
        """To every process of every rank, as SLURM does."""
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def statuses(self):
        """Patience runs out only while the ranks idle: how long their work takes depends on the machine's load."""
        while not self._ended():
            enough = self._processor_seconds() + 2
            wait_until(lambda enough=enough: self._ended() or self._processor_seconds() > enough)
        return [process.exitcode for process in self.processes]

    def _ended(self):
        return all(process.exitcode is not None for process in self.processes)

    def _processor_seconds(self):
        living = [process for process in self.processes if process.exitcode is None]
        self._seconds |= {process.pid: sum(psutil.Process(process.pid).cpu_times()[:2]) for process in living}
        return sum(self._seconds.values())

    def results(self):
        ranks = range(len(self.processes))
        assert not any(self.statuses()), "\n".join(map(self.log, ranks))
        return [pickle.loads((self.folder / f"{rank}.result").read_bytes()) for rank in ranks]

    def log(self, rank):
        return (self.folder / f"{rank}.log").read_text()

    def slot(self, rank):
        if rank not in self._slots:
            path = wait_until(lambda: min((self.folder / str(rank)).glob(f"*{slots.SUFFIX}"), default=None))
            with path.open("r+b") as file:
                self._slots[rank] = slots.mapped(file.fileno())
        return self._slots[rank]

    def rescue(self, rank):
        """Why it failed, or an empty string."""
        slot = self.slot(rank)
        slot.rescues_requested += 1
        wait_until(lambda: slot.rescues_answered == slot.rescues_requested)
        return slot.read("rescue_failure")


def run(main, count, folder, **settings):
    with Ranks(main, count, folder, **settings) as ranks:
        return ranks.results()
