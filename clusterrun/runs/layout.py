"""Where everything lies in a run directory."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from clusterrun.records.phase import Phase


@dataclass(frozen=True)
class RunDir:
    path: Path
    id: str = field(default="", compare=False)  # where it was found by its id; the journal has the last word

    def is_own(self) -> bool:
        status = self.path.stat()
        if status.st_uid == os.geteuid() or os.geteuid() == 0:
            return status.st_uid == os.geteuid()
        try:  # some mounts show another id for the user's own files; only an owner may set the mode
            self.path.chmod(status.st_mode)
        except OSError:
            return False
        return True

    @property
    def key(self) -> str:
        """Stands for the run in the names of its node-local folders, and so marks its processes."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:12]

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def leased_lock(self) -> Path:
        """The lock where the file system has no flock."""
        return self.path / "lock.soft"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def environment(self) -> Path:
        return self.path / "environment.json"

    @property
    def provenance(self) -> Path:
        return self.path / "provenance.json"

    @property
    def uncommitted_diff(self) -> Path:
        return self.path / "uncommitted.diff"

    def code(self, number: int) -> CodeDir:
        """`submit` makes the first, and a `resume` that takes a snapshot the next."""
        return CodeDir(self.path / "code" / str(number))

    @property
    def code_written(self) -> Path:
        """A mark for each file of code or configuration that the program itself has written."""
        return self.path / "code" / "written"

    @property
    def supervisor_heartbeat(self) -> Path:
        return self.path / "pulse"

    @property
    def disk_reserve(self) -> Path:
        return self.path / "reserve"

    @property
    def usage_ledger(self) -> Path:
        return self.path / "usage.json"

    @property
    def notified(self) -> Path:
        return self.path / "notified"

    @property
    def attempts(self) -> Path:
        return self.path / "attempts"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def submitit(self) -> Path:
        return self.path / "submitit"

    def job_log(self, job_id: str | None) -> Path:
        """The output of the batch script and the supervisor. A local run has no SLURM job."""
        return self.path / (f"slurm-{job_id}.log" if job_id else "local.log")

    @property
    def node_check_log(self) -> Path:
        return self.path / "node-check.log"

    @property
    def work_reports(self) -> Path:
        return self.path / "work"

    def phase_log(self, phase: Phase) -> Path:
        return self.path / f"{phase.name}-{phase.number}.log"

    def attempt(self, number: int) -> AttemptDir:
        return AttemptDir(self.attempts / str(number))


@dataclass(frozen=True)
class CodeDir:
    """The list of a job's code and configuration and, with `snapshot`, their copies."""

    path: Path

    @property
    def index(self) -> Path:
        return self.path / "index"

    def copy_of(self, name: str) -> Path:
        """`name` is a path from the workdir, or an absolute one."""
        return self.path / ("elsewhere" if name.startswith("/") else "workdir") / name.lstrip("/")

    @property
    def bash_env(self) -> Path:
        return self.path / "bash_env"

    def bash_script(self, number: int) -> Path:
        return self.path / "bash" / str(number)


@dataclass(frozen=True)
class AttemptDir:
    """Each attempt has its own files, so that a straggler from an old one can't write into the new."""

    path: Path

    def create(self) -> None:
        for folder in (self.heartbeats, self.logs, self.submitit):
            folder.mkdir(parents=True, exist_ok=True)

    @property
    def launch(self) -> Path:
        return self.path / "launch.json"

    @property
    def orders(self) -> Path:
        return self.path / "orders.json"

    @property
    def heartbeats(self) -> Path:
        return self.path / "heartbeats"

    def heartbeat_files(self) -> list[Path]:
        return list(self.heartbeats.glob("node-*.json"))

    def heartbeat(self, node_rank: int) -> Path:
        return self.heartbeats / f"node-{node_rank}.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def log(self, task: int) -> Path:
        return self.logs / f"rank-{task}.log"

    @property
    def changed_code(self) -> Path:
        """A mark for each changed file that the program read and the snapshot does not cover."""
        return self.path / "changed"

    @property
    def held_checkpoints(self) -> Path:
        """Copies of the checkpoints that the program wrote over before its start could be judged."""
        return self.path / "held"

    @property
    def workers_log(self) -> Path:
        return self.path / "workers.log"

    @property
    def stage_log(self) -> Path:
        return self.path / "stage.log"

    @property
    def progress(self) -> Path:
        return self.path / "progress.json"

    @property
    def history(self) -> Path:
        return self.path / "history.jsonl"

    @property
    def snapshot(self) -> Path:
        """The ranks as they were when the attempt was judged."""
        return self.path / "snapshot.json"

    @property
    def submitit(self) -> Path:
        return self.path / "submitit"
