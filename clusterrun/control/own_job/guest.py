"""The run's script, started as a child of `clusterrun run` and not by a queue."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator

from clusterrun.backends.slurm.own_job import OwnJob, with_own_identity
from clusterrun.backends.slurm.task_layout import divided_among
from clusterrun.control.reconcile import record_end, why_script_ended
from clusterrun.probe.slot import CHANNEL_VARIABLE
from clusterrun.records.state import State
from clusterrun.rules.lifecycle import LifeState
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir

_POLL_SECONDS = 0.2
_REQUEUE_SECONDS = 120  # SLURM ends a requeued job at once. This is for a node that is cut off.
_OF_AN_ENCLOSING_STEP = ("SLURM_CPU_BIND", "SLURM_MEM_BIND")  # as in `srun --pty bash`; they name that step's CPUs


class Guest:
    def __init__(self, status: RunStatus, own: OwnJob, tasks_per_node: int) -> None:
        run = RunDir(status.run_dir)
        self._journal = Journal(run)
        self._told_to_end = False
        env = {k: v for k, v in os.environ.items() if k != CHANNEL_VARIABLE and not k.startswith(_OF_AN_ENCLOSING_STEP)}
        if "SLURM_STEP_ID" in env:
            env["SLURM_OVERLAP"] = "1"  # or the workers would wait for the CPUs of the user's shell
        if any(own.gpus):
            env.setdefault("SLURM_GPUS_ON_NODE", str(min(own.gpus)))  # a shell on the login node has none
        if env.pop("SLURM_NTASKS_PER_GPU", None):  # srun refuses it beside a number of tasks for each node
            env["SLURM_GPU_BIND"] = own.gpu_binding
        with run.job_log(status.job_id).open("ab") as log:
            self._process = subprocess.Popen(
                ["bash", str(run.script)],
                env=divided_among(tasks_per_node, with_own_identity(env, own)),
                cwd=run.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # out of Ctrl-C's reach: that cancels the run, after a checkpoint
            )

    def terminate(self) -> None:
        """Pass a SIGTERM on. The supervisor finds out whether it is SLURM's."""
        self._told_to_end = True
        self._process.terminate()

    def follow(self) -> Iterator[RunStatus]:
        """The status a few times a second, until the run has ended or the job is on its way back to the queue."""
        status = first = self._journal.status()
        while self._process.poll() is None:
            yield status
            time.sleep(_POLL_SECONDS)
            if self._journal.changed():
                status = self._journal.status()
            if status.state is State.CANCELLED and status.life.holder == first.life.holder:
                self._end_setup()
        yield self._last_status(first)

    def await_requeue(self) -> None:
        """Were `clusterrun run` to return first, the script's next lines would start on an unfinished training."""
        give_up = time.monotonic() + _REQUEUE_SECONDS
        while not self._told_to_end and time.monotonic() < give_up:
            time.sleep(_POLL_SECONDS)

    def _end_setup(self) -> None:
        """There is no supervisor yet that could see the cancellation."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)

    def _last_status(self, first: RunStatus) -> RunStatus:
        """Records the end where the script has left the run live: the queue can't tell, as the job goes on."""
        with self._journal.locked():
            status = self._journal.status()
            was_claimed = status.life.holder != first.life.holder
            is_requeued = was_claimed and status.life.state is LifeState.QUEUED
            if not (status.state.final or is_requeued or self._told_to_end):
                record_end(self._journal, status, why_script_ended(status, was_claimed=was_claimed))
            return self._journal.status()
