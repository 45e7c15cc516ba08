"""Whether processes that the probe can't see use anything at all: a processor, a GPU or the disk.

Where that can't be told, they are taken to work. `python -m clusterrun.worker.idleness DIR COMMAND...` runs a command,
and keeps the count of its work there for the supervisor, in a file for this node.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from clusterrun.runs.files import write_json
from clusterrun.worker import tree
from clusterrun.worker.cpu_io import EffortMeter
from clusterrun.worker.devices import gpus
from clusterrun.worker.devices.gpu_reader import GpuReader
from clusterrun.worker.devices.gpus import Gpu

LOOK_SECONDS = 1.0
# These start work that is not among their own descendants.
_DELEGATES = frozenset({"srun", "ssh", "pdsh", "sbcast", "mpirun", "mpiexec", "mpiexec.hydra", "docker", "podman"})


def may_work_unseen(processes: Sequence[psutil.Process], devices: Sequence[Gpu]) -> bool:
    """Whether they may be at work, though they use no processor time and move no data here."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name() in _DELEGATES or process.status() == psutil.STATUS_DISK_SLEEP:
                return True
    return gpus.may_work_for({process.pid for process in processes}, devices)


class WorkMeter:
    def __init__(self) -> None:
        self._effort = EffortMeter()
        self._gpus = GpuReader()

    def busy_ticks(self, processes: Sequence[psutil.Process]) -> int:
        """In how many of the intervals between calls they have worked."""
        self._effort.measure(processes, gpu_works=may_work_unseen(processes, self._gpus.read()), may_be_a_shell=True)
        return self._effort.busy_ticks


def run_measured(report: Path, argv: Sequence[str]) -> int:
    """The command's exit status, as a shell would give it."""
    meter = WorkMeter()
    tree.adopt_orphans()
    command = subprocess.Popen(argv, preexec_fn=tree.die_with_parent)
    for tick in itertools.count(1):
        with contextlib.suppress(subprocess.TimeoutExpired):
            command.wait(LOOK_SECONDS)
        status = command.returncode
        busy_ticks = meter.busy_ticks(tree.descendants(os.getpid()))
        with contextlib.suppress(OSError):
            write_json(report, {"tick": tick, "busy_ticks": busy_ticks, "ended": status is not None})
        if status is not None:
            break
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(run_measured(Path(sys.argv[1], f"{os.environ.get('SLURM_NODEID', 0)}.json"), sys.argv[2:]))
