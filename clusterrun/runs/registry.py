"""The user's runs, wherever their directories lie: a folder of links, one for each id."""

from __future__ import annotations

import contextlib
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
    """A new id. For a given directory it is always the same, so that `--dry-run` shows what `submit` will send."""
    stem = _stem(name)
    digest = os.fsencode(run_dir) if run_dir else os.urandom(16)
    while True:
        digest = hashlib.sha256(digest).digest()
        run_id = f"{stem}-{''.join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:4])}"
        first_member = _link(member_id(run_id, 1))
        if all(not link.is_symlink() or link.resolve() == run_dir for link in (_link(run_id), first_member)):
            return run_id


def _stem(name: str) -> str:
    """The name with all that doesn't belong in an id replaced by dashes."""
    name = unicodedata.normalize("NFC", name)  # as a keyboard types it
    # `\w` leaves out the marks that scripts such as Hindi write vowels with.
    marks = "".join(char for char in set(name) if unicodedata.category(char) in ("Mn", "Mc"))
    return re.sub(rf"[^\w{marks}.+-]+", "-", name).strip("-.")[:48] or "run"


def member_id(sweep_id: str, number: int) -> str:
    return f"{sweep_id}-{number:02}"


def register(run_id: str, run: RunDir) -> None:
    link = _link(run_id)
    link.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    link.unlink(missing_ok=True)
    link.symlink_to(run.path)


def registered(run_id: str) -> RunDir | None:
    """Where the run was submitted, whether or not it is still there."""
    link = _link(run_id)
    return RunDir(link.readlink(), run_id) if "/" not in run_id and os.path.islink(link) else None  # noqa: PTH114


def follow_move(run_id: str, run: RunDir) -> None:
    """Point the id at the run's new folder, unless it stands for another that is still there."""
    before = registered(run_id)
    if "/" not in run_id and (before is None or not _has_journal(before)):
        register(run_id, run)


def forget(run_id: str) -> None:
    _link(run_id).unlink(missing_ok=True)


def holds(status: RunStatus) -> bool:
    """Whether this user submitted the run."""
    return "/" not in status.id and _link(status.id).resolve() == status.run_dir.resolve()


def ids(prefix: str = "") -> list[str]:
    folder = home() / "runs"
    return sorted(link.name for link in folder.iterdir() if link.name.startswith(prefix)) if folder.is_dir() else []


def all_runs(prefix: str = "", *, lost_too: bool = False) -> dict[str, RunDir]:
    """By id. A run is lost when its folder has been deleted or moved, though its job may still be there."""
    folder = home() / "runs"
    runs = {}
    for run_id in ids(prefix):
        with contextlib.suppress(OSError):  # it is no link, or a submission that failed has just removed it
            runs[run_id] = RunDir((folder / run_id).readlink(), run_id)
    return {run_id: run for run_id, run in runs.items() if lost_too or _has_journal(run)}


def latest_runs(most: int) -> list[RunDir]:
    """The last to be submitted, newest first. Only the links are read."""
    links = [_link(run_id) for run_id in ids()]
    submitted = {}
    for link in links:
        with contextlib.suppress(OSError):  # a submission that fails meanwhile removes its link
            submitted[RunDir(link.readlink(), link.name)] = link.lstat().st_mtime
    return sorted(submitted, key=submitted.__getitem__, reverse=True)[:most]


def find_sweep(reference: str | os.PathLike[str]) -> list[RunDir]:
    """The runs of the sweep that an id, its unique prefix or a folder stands for. Empty for anything else."""
    text = os.fspath(reference)
    if not text or text.isdigit() or _has_journal(RunDir(Path(text))):
        return []
    if _has_journal(RunDir(Path(text, "01"))):
        folders = sorted(Path(text).resolve().glob("[0-9]*"), key=lambda folder: (len(folder.name), folder.name))
        return [run for run in map(RunDir, folders) if _has_journal(run)]
    runs = all_runs(text)
    stems = {run_id.rpartition("-")[0] for run_id in runs}
    if len(stems) != 1 or not (stem := stems.pop()).startswith(text):
        return []
    members = [runs[run_id] for run_id in sorted(runs, key=lambda run_id: (len(run_id), run_id))]
    first = next(filter(None, map(_status_if_readable, members)), None)
    return members if first and first.sweep == stem else []


def find(reference: str | os.PathLike[str]) -> RunDir:
    """The run that an id, a run directory, a SLURM job id or a unique prefix of an id stands for. It may be lost."""
    text = os.fspath(reference)
    if not text:
        raise BadInput("The run's name is empty. `clusterrun status` lists your runs.")
    if "/" not in text and _has_journal(RunDir(_link(text))):
        return RunDir(_link(text).resolve(), text)
    if _has_journal(RunDir(Path(text))):
        return RunDir(Path(text).resolve())
    if lost := registered(text):
        return lost
    if text.replace("_", "", 1).isdigit() and (found := _run_of_job(text)):
        return found
    matches = all_runs(text) or all_runs(text, lost_too=True)
    if len(matches) == 1:
        return next(iter(matches.values()))
    if matches:
        shown = ", ".join(list(matches)[:8]) + (", ..." if len(matches) > 8 else "")
        raise BadInput(f"{text!r} matches {len(matches)} runs: {shown}. Type more of the id.")
    raise BadInput(f"No run has the id, SLURM job id or directory {text!r}. `clusterrun status` lists your runs.")


def _run_of_job(job_id: str) -> RunDir | None:
    """The latest, as SLURM reuses ids in the end."""
    statuses = [status for run in all_runs().values() if (status := _status_if_readable(run))]
    matches = [status for status in statuses if not status.local and job_id in status.job_ids]
    return RunDir(max(matches, key=lambda status: status.created_at).run_dir) if matches else None


def _status_if_readable(run: RunDir) -> RunStatus | None:
    try:
        return Journal(run).status()
    except (OSError, BadInput):
        return None


def _has_journal(run: RunDir) -> bool:
    return os.access(run.journal, os.R_OK)


def _link(run_id: str) -> Path:
    return home() / "runs" / run_id
