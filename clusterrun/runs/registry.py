"""The user's runs, wherever their directories lie: a folder of links, one for each id."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from pathlib import Path

from clusterrun.errors import BadInput
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir

_ALPHABET = "23456789abcdefghjkmnpqrstuvwxyz"


def home() -> Path:
    if chosen := os.environ.get("CLUSTERRUN_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "clusterrun"


def unused_id(name: str, run_dir: Path | None = None) -> str:
    """For a given directory always the same, so that `--dry-run` shows the very script that `submit` will send."""
    stem = _stem(name)
    digest = os.fsencode(run_dir) if run_dir else os.urandom(16)
    while True:
        digest = hashlib.sha256(digest).digest()
        run_id = f"{stem}-{''.join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:4])}"
        first_member = _link(member_id(run_id, 1))
        if all(not link.exists() or link.resolve() == run_dir for link in (_link(run_id), first_member)):
            return run_id


def _stem(name: str) -> str:
    """Composed, as a keyboard types it. `\\w` leaves out the marks that scripts such as Hindi write vowels with."""
    name = unicodedata.normalize("NFC", name)
    marks = "".join(char for char in set(name) if unicodedata.category(char) in ("Mn", "Mc"))
    return re.sub(rf"[^\w{marks}.+-]+", "-", name).strip("-.")[:48] or "run"


def member_id(sweep_id: str, number: int) -> str:
    return f"{sweep_id}-{number:02}"


def register(run_id: str, run: RunDir) -> None:
    link = _link(run_id)
    link.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    link.unlink(missing_ok=True)
    link.symlink_to(run.path)


def forget(run_id: str) -> None:
    _link(run_id).unlink(missing_ok=True)


def holds(status: RunStatus) -> bool:
    """Whether this user submitted the run."""
    return "/" not in status.id and _link(status.id).resolve() == status.run_dir.resolve()


def ids(prefix: str = "") -> list[str]:
    folder = home() / "runs"
    return sorted(link.name for link in folder.iterdir() if link.name.startswith(prefix)) if folder.is_dir() else []


def all_runs(prefix: str = "") -> dict[str, RunDir]:
    folder = home() / "runs"
    links = (folder / run_id for run_id in ids(prefix))
    runs = {link.name: RunDir(link.readlink()) for link in links if link.is_symlink()}
    return {run_id: run for run_id, run in runs.items() if os.access(run.journal, os.R_OK)}


def find_sweep(reference: str | os.PathLike[str]) -> list[RunDir]:
    """The runs of the sweep that an id, its unique prefix or a folder stands for. Empty for anything else."""
    text = os.fspath(reference)
    if not text or text.isdigit() or os.access(RunDir(Path(text)).journal, os.R_OK):
        return []
    if os.access(RunDir(Path(text, "01")).journal, os.R_OK):
        folders = sorted(Path(text).resolve().glob("[0-9]*"), key=lambda folder: (len(folder.name), folder.name))
        return [run for run in map(RunDir, folders) if os.access(run.journal, os.R_OK)]
    runs = all_runs(text)
    stems = {run_id.rpartition("-")[0] for run_id in runs}
    if len(stems) != 1 or not (stem := stems.pop()).startswith(text):
        return []
    members = [runs[run_id] for run_id in sorted(runs, key=lambda run_id: (len(run_id), run_id))]
    return members if Journal(members[0]).status().sweep == stem else []


def find(reference: str | os.PathLike[str]) -> RunDir:
    """The run that an id, a run directory, a SLURM job id or a unique prefix of an id stands for."""
    text = os.fspath(reference)
    if not text:
        raise BadInput("The run's name is empty. `clusterrun status` lists your runs.")
    if "/" not in text and os.access(RunDir(_link(text)).journal, os.R_OK):
        return RunDir(_link(text).resolve())
    if os.access(RunDir(Path(text)).journal, os.R_OK):
        return RunDir(Path(text).resolve())
    runs = all_runs()
    if text.isdigit():
        statuses = [s for run in runs.values() if not (s := Journal(run).status()).local and text in s.job_ids]
        if statuses:  # SLURM reuses ids in the end
            return RunDir(max(statuses, key=lambda status: status.created_at).run_dir)
    matches = [run_id for run_id in runs if run_id.startswith(text)]
    if len(matches) == 1:
        return runs[matches[0]]
    if matches:
        shown = ", ".join(matches[:8]) + (", ..." if len(matches) > 8 else "")
        raise BadInput(f"{text!r} matches {len(matches)} runs: {shown}. Type more of the id.")
    raise BadInput(f"No run has the id, SLURM job id or directory {text!r}. `clusterrun status` lists your runs.")


def _link(run_id: str) -> Path:
    return home() / "runs" / run_id
