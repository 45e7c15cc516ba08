"""What a run was submitted from: the commit, the versions, and a digest of each source file."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from clusterrun.rules.code_files import is_code
from clusterrun.runs.code.search import git
from clusterrun.runs.code.selection import MOST_SNAPSHOT_BYTES, Code, select_code
from clusterrun.runs.code.store import is_written, store_code
from clusterrun.runs.files import build, read_json, write_json
from clusterrun.runs.layout import RunDir
from clusterrun.spec.container_paths import has_variables, host_path, is_enroot_name
from clusterrun.spec.shell.placeholders import fill_text

if TYPE_CHECKING:
    from clusterrun.spec.plan import Plan

_OWN_PACKAGES = ("clusterrun", "submitit")
_PROGRAMS_PACKAGES = ("torch", "torchaudio", "lightning", "speechbrain", "transformers")
_IMAGE_END_BYTES = 2**16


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
    code_folder: int = 0  # the number of its folder in the run directory; 0 for none
    snapshot: bool = False  # that folder holds a copy of the files
    read_live: tuple[str, ...] = ()  # those of the files that something reads which can't be given the copy
    bash_targets: tuple[str, ...] = ()  # the words by which the job's bash lines name what they write
    image: str = ""  # the container's
    image_digest: str = ""  # empty unless it is a file on the machine that submitted


def record_provenance(run: RunDir, plan: Plan, snapshot: Code | None = None) -> None:
    """Also stores the snapshot, if there is one. The run takes it up with the one write of provenance.json."""
    job = plan.job
    code = snapshot or select_code(plan)
    command = job.command if isinstance(job.command, str) else shlex.join(job.command)
    commit = (git(job.workdir, "rev-parse", "--verify", "-q", "HEAD") or "").strip() or None
    earlier = read_provenance(run)
    image = _image_of(plan)
    provenance = Provenance(
        host=platform.node(),
        job_file=str(plan.job_file),
        workdir=str(job.workdir),
        command=fill_text(command, job.vars),
        job_file_digest=earlier.job_file_digest if earlier else digest(plan.job_file),  # a run keeps its job
        git_commit=commit,
        git_dirty=bool(commit and git(job.workdir, "status", "--porcelain", "--untracked-files=no")),
        versions=_versions(),
        files={name: _digest_of(text) for name, text in code.files.items()},
        code_folder=store_code(run, code, copied=snapshot is not None),
        snapshot=snapshot is not None,
        read_live=(*snapshot.read_live, *filter(None, [image])) if snapshot else (),
        bash_targets=snapshot.bash_targets if snapshot else (),
        image=image,
        image_digest=_image_digest(Path(image)) if Path(image).is_absolute() else "",
    )
    write_json(run.provenance, asdict(provenance), durable=True)
    run.uncommitted_diff.unlink(missing_ok=True)
    # Code only: a job file in the diff would give its notifiers away.
    if provenance.git_dirty and (diff := git(job.workdir, "diff", "--no-ext-diff", "HEAD", "--", ":/*.py", ":/*.sh")):
        run.uncommitted_diff.write_bytes(os.fsencode(diff))


def read_provenance(run: RunDir) -> Provenance | None:
    try:
        return build(Provenance, read_json(run.provenance))
    except (OSError, ValueError):
        return None


def changed_files(run: RunDir, provenance: Provenance) -> dict[str, str]:
    """The files that differ now, with their new digests. The container's image is one of them.

    New files don't count, nor does configuration that the run's program has written: those are its output.
    """
    workdir = Path(provenance.workdir)
    now = {name: digest(workdir / name) for name in provenance.files}
    changed = {name: found for name, found in now.items() if found != provenance.files[name]}
    changed = {name: found for name, found in changed.items() if is_code(name) or not is_written(run, workdir, name)}
    if provenance.image_digest and (found := _image_digest(Path(provenance.image))) != provenance.image_digest:
        changed[provenance.image] = found
    return changed


def describe_changes(changed: Mapping[str, str]) -> str:
    return f"The code has changed since the run was submitted: {listed(changed)}."


def listed(files: Iterable[str]) -> str:
    names = sorted(files)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def digest(path: Path) -> str:
    """Empty for what is missing, unreadable or too large to be source."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= MOST_SNAPSHOT_BYTES:
            return _digest_of(path.read_bytes())
    return ""


def _image_of(plan: Plan) -> str:
    """The image's path. It stays as the job has it where only a node can tell the path."""
    container = plan.job.container
    if not container or not container.image:
        return ""
    if has_variables(container.image) or is_enroot_name(container.image, container.runtime, plan.job.workdir):
        return container.image
    return host_path(container.image, plan.job.workdir, {})


def _image_digest(path: Path) -> str:
    """Of its size and its two ends, as it has gigabytes. A SIF or squashfs file begins with the time of its build."""
    with contextlib.suppress(OSError), path.open("rb") as image:
        start = image.read(_IMAGE_END_BYTES)
        size = image.seek(0, os.SEEK_END)
        image.seek(max(0, size - _IMAGE_END_BYTES))
        return _digest_of(b"%d" % size + start + image.read())
    return ""


def _digest_of(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _versions() -> dict[str, str]:
    from importlib import metadata  # slow to import, and most commands only read

    from clusterrun.optional_dependencies import version_for_a_job

    versions = {"python": platform.python_version()}
    for name in _OWN_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    for name in _PROGRAMS_PACKAGES:
        if version := version_for_a_job(name):
            versions[name] = version
    return versions
