"""What `clusterrun run` remembers between the starts of a script, so that the next start finds its run.

Each start is noted twice under `$CLUSTERRUN_HOME/starts`: in a list for its SLURM job, for when that is requeued, and
in a list for its fingerprint, for when the script is submitted again.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from clusterrun.backends.slurm.own_job import OwnJob
from clusterrun.runs import registry
from clusterrun.runs.code.selection import select_code
from clusterrun.runs.files import append_line, build, read_lines
from clusterrun.spec.plan import Plan

# What changes from one job to the next without the user's doing.
_OF_THE_JOB = re.compile(
    r"(SLURMD?|SRUN|SBATCH|CLUSTERRUN|SSH|XDG)_.*|MASTER_ADDR|.*_VISIBLE_DEVICES|(.*_)?(TMP|TMPDIR|HOST|HOSTNAME|PORT)"
    r"|PATH|(OLD)?PWD|_|SHLVL|TERM|DISPLAY|COLUMNS|LINES"
)


@dataclass(frozen=True)
class Start:
    """One `clusterrun run`, in one allocation."""

    run_dir: str
    restarts: int  # of the job, at the time
    fingerprint: str
    variables: dict[str, str]  # a digest of each environment variable that the job's code names


def fingerprint_of(plan: Plan, own: OwnJob) -> str:
    """Equal for two starts of the same job in the same folder, whatever their partition and time limit."""
    job = {key: value for key, value in plan.source.items() if key != "resources"}
    return _digest(json.dumps([job, plan.job.world_size, own.array_index], sort_keys=True))


def variables_of(plan: Plan) -> dict[str, str]:
    """These tell `SEED=2 sbatch train.sh` from `SEED=1 sbatch train.sh`, where the program reads SEED itself."""
    texts = [*select_code(plan).files.values(), json.dumps(plan.source).encode()]
    words = {word for text in texts for word in re.findall(rb"\w+", text)}
    names = (name for name in os.environ if os.fsencode(name) in words and not _OF_THE_JOB.fullmatch(name))
    return {name: _digest(os.environ[name]) for name in names}


def remember(start: Start, own: OwnJob) -> None:
    for path in (_list_for_job(own), _list_for(start.fingerprint)):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        append_line(path, asdict(start), durable=True)


def starts_in_job(own: OwnJob) -> list[Start]:
    return _read(_list_for_job(own))


def starts_like(fingerprint: str) -> list[Start]:
    return _read(_list_for(fingerprint))


def _read(path: Path) -> list[Start]:
    """Oldest first."""
    return [build(Start, line) for line in read_lines(path)] if path.exists() else []


def _list_for_job(own: OwnJob) -> Path:
    return _list_for(f"job-{own.cluster}-{own.id}")


def _list_for(key: str) -> Path:
    return registry.home() / "starts" / f"{key}.jsonl"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
