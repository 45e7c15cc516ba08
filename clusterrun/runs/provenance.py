"""What a run was submitted from: the commit, the versions, and a digest of each source file."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from clusterrun.runs.files import build, read_json, write_json
from clusterrun.runs.layout import RunDir

_CODE = (".py", ".sh")
_SETTINGS = (".yaml", ".yml", ".toml")  # only if tracked or named: programs write such files too
_PACKAGES = ("clusterrun", "torch", "torchaudio", "submitit", "lightning", "speechbrain", "transformers")
_MOST_FILES = 2000
_MOST_FOLDERS = 200
_LARGEST_FILE_BYTES = 1 << 20
_GIT_SECONDS = 10


@dataclass(frozen=True)
class Provenance:
    host: str
    job_file: str
    workdir: str
    command: str
    job_file_digest: str = ""
    git_commit: str | None = None
    git_dirty: bool = False
    versions: dict[str, str] = field(default_factory=dict)  # of the environment that submitted
    files: dict[str, str] = field(default_factory=dict)  # digests, by path from workdir


def record_provenance(run: RunDir, job_file: Path, workdir: Path, command: str) -> None:
    commit = (_git(workdir, "rev-parse", "--verify", "-q", "HEAD") or "").strip() or None
    names = (name for name in _sources(workdir, command) if workdir / name != job_file)
    provenance = Provenance(
        host=platform.node(),
        job_file=str(job_file),
        workdir=str(workdir),
        command=command,
        job_file_digest=digest(job_file),
        git_commit=commit,
        git_dirty=bool(commit and _git(workdir, "status", "--porcelain", "--untracked-files=no")),
        versions=_versions(),
        files={name: found for name in itertools.islice(names, _MOST_FILES) if (found := digest(workdir / name))},
    )
    write_json(run.provenance, asdict(provenance))
    # Code only: a job file in the diff would give its notifiers away.
    if provenance.git_dirty and (diff := _git(workdir, "diff", "--no-ext-diff", "HEAD", "--", ":/*.py", ":/*.sh")):
        run.uncommitted_diff.write_bytes(os.fsencode(diff))


def read_provenance(run: RunDir) -> Provenance | None:
    try:
        return build(Provenance, read_json(run.provenance))
    except (OSError, ValueError):
        return None


def changed_files(provenance: Provenance) -> dict[str, str]:
    """The files that differ now, with their new digests. New files don't count: they may be the program's output."""
    now = {name: digest(Path(provenance.workdir, name)) for name in provenance.files}
    return {name: found for name, found in now.items() if found != provenance.files[name]}


def describe_changes(changed: Mapping[str, str]) -> str:
    names = sorted(changed)
    listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    return f"The code has changed since the run was submitted: {listed}."


def digest(path: Path) -> str:
    """Empty for what is missing, unreadable or too large to be source."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return ""


def _sources(workdir: Path, command: str) -> Iterable[str]:
    """Those that the command names come first, so that no cap leaves them out."""
    named = [os.path.normpath(word) for word in re.findall(r"[\w./+-]+", command) if word.endswith(_CODE + _SETTINGS)]
    tracked = (_git(workdir, "ls-files", "-z") or "").split("\0")
    return dict.fromkeys([*named, *(name for name in tracked if name.endswith(_CODE + _SETTINGS)), *_walk(workdir)])


def _walk(workdir: Path) -> Iterator[str]:
    """Only the top folder and its Python packages: a workdir may hold a corpus, or copies of code among results."""
    folders = [workdir]
    for folder in itertools.islice(folders, _MOST_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MOST_FILES):
                if entry.name.endswith(_CODE):
                    yield os.path.relpath(entry.path, workdir)
                elif entry.is_dir(follow_symlinks=False) and os.access(Path(entry.path, "__init__.py"), os.R_OK):
                    folders.append(Path(entry.path))


def _git(workdir: Path, *arguments: str) -> str | None:
    argv = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(argv, cwd=workdir, capture_output=True, timeout=_GIT_SECONDS, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def _versions() -> dict[str, str]:
    from importlib import metadata  # slow to import, and most commands only read

    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
