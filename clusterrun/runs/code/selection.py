"""Chooses and reads the files that count as a job's code and configuration. It writes nothing."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clusterrun.errors import BadInput
from clusterrun.probe.code.index import SETTINGS
from clusterrun.rules import code_files
from clusterrun.rules.shell_use import ShellUse, may_name, may_write, read_lines
from clusterrun.runs.code.search import search, tracked_files
from clusterrun.spec.shell.placeholders import code_of, fill_text

if TYPE_CHECKING:
    from clusterrun.spec.plan import Plan

IGNORE_FILE = ".clusterrunignore"
MOST_SNAPSHOT_BYTES = 100 * 2**20
MOST_SNAPSHOT_FILES = 10_000
LARGEST_COMPARED_BYTES = 2**20  # also the largest JSON file that is taken for configuration
_MOST_COMPARED_FILES = 2000
_BASH_SHEBANG = re.compile(rb"#!.*\bbash\b")
_SHELL_SHEBANG = re.compile(rb"#!.*\b(ba|da|z)?sh\b")
_SERVED_SHEBANG = re.compile(rb"#!.*\b(bash\b|python)")

Contents = dict[Path, bytes]


@dataclass(frozen=True)
class Code:
    """A file is named by its path from the workdir, or by its absolute path if it lies elsewhere."""

    workdir: Path
    files: dict[str, bytes]
    bash_scripts: tuple[str, ...]
    read_live: tuple[str, ...]  # by something that a snapshot can't be served to
    left_out: tuple[str, ...]  # configuration that the job's bash lines write
    bash_targets: tuple[str, ...]  # the words by which those lines name what they write


def select_code(plan: Plan, already_read: Contents | None = None) -> Code:
    """With `snapshot`, raises BadInput past the limits. Without, it keeps as much as is compared.

    The runs of a sweep share `already_read`, and so get the same bytes of each file.
    """
    job = plan.job
    lines = _JobLines(plan)
    sizes: dict[str, int] = {}
    total = 0
    left_out = []
    for name, size in _candidates(plan, lines):
        if not code_files.is_code(name) and any(may_write(word, name) for word in lines.written):
            left_out.append(name)
        elif job.snapshot or size <= LARGEST_COMPARED_BYTES:
            sizes[name] = size
            total += size
        if job.snapshot and (total > MOST_SNAPSHOT_BYTES or len(sizes) > MOST_SNAPSHOT_FILES):
            raise _too_large(plan, sizes)
        if not job.snapshot and len(sizes) == _MOST_COMPARED_FILES:
            break

    contents = {} if already_read is None else already_read
    files = {}
    for name in sizes:
        path = job.workdir / name
        with contextlib.suppress(OSError):  # what can't be read here, the program can't read either
            if path not in contents:
                contents[path] = path.read_bytes()
            files[name] = contents[path]
    scripts = [name for name, text in files.items() if name.endswith(code_files.SHELL) or _BASH_SHEBANG.match(text)]
    read_live = [name for name, text in files.items() if lines.read_as_it_is_now(name, text)]
    return Code(job.workdir, files, tuple(scripts), tuple(read_live), tuple(left_out), tuple(sorted(lines.written)))


def folder_after_setup(plan: Plan) -> Path:
    """Where the command will run, as far as the words of `setup` tell."""
    return _folders_entered(plan.job.workdir, read_lines("\n".join([*plan.site.setup, *plan.job.setup])))[-1]


class _JobLines:
    """What the job's bash lines name, together with the shell scripts that they lead to."""

    def __init__(self, plan: Plan) -> None:
        job = plan.job
        env = plan.site.env | job.env
        variables = "".join(f"{name}={value}\n" for name, value in env.items() if name != "PYTHONPATH")
        preparation = read_lines("\n".join([variables, *plan.site.setup, *job.setup, *job.stage]))
        resume_args = job.resume.args if job.resume else ""
        command = read_lines(fill_text(f"{variables}{code_of(job.command)} {resume_args}", job.vars))
        # The folders from which a relative path may be meant.
        self.folders = _folders_entered(job.workdir, preparation)
        self.folders += _folders_entered(self.folders[-1], command)[1:]
        self.named: dict[Path, None] = {}
        self._uses: list[ShellUse] = []
        self._read_live: set[str] = set()
        self._loses_the_probe = False
        # Nothing that the lines around the command start is served. A variable that they merely set is no read.
        around = [*plan.site.setup, *job.setup, *job.stage, *job.before, *job.after]
        self._follow(read_lines("\n".join(around)), served=False)
        self._follow(command, served=True)

        self.written = {word for use in self._uses for word in use.written}
        self._executed = {word for use in self._uses for word in use.executed}
        imported = [word for use in self._uses for word in use.import_folders]
        imported += fill_text(env.get("PYTHONPATH", ""), job.vars).split(":")
        self.import_folders = [path for word in imported for path in self.paths(word) if os.path.isdir(path)]
        outputs = [word for use in self._uses for word in use.output_folders]
        if job.resume:
            outputs.append(re.split(r"[*?\[{]", fill_text(job.resume.glob, job.vars))[0].rpartition("/")[0])
        self.output_folders = {path for word in outputs for path in self.paths(word)} - set(self.folders)

    def paths(self, word: str) -> Iterator[Path]:
        """What exists under this name."""
        for folder in self.folders if word else ():
            path = _joined(folder, word)
            if os.path.exists(path):
                yield path

    def read_as_it_is_now(self, name: str, text: bytes) -> bool:
        if self._loses_the_probe:
            return True
        has_other_interpreter = text.startswith(b"#!") and not _SERVED_SHEBANG.match(text)
        words = self._read_live | self._executed if has_other_interpreter else self._read_live
        file_name = name.rpartition("/")[2]
        return any(may_name(word, name) for word in words if word.endswith(file_name) or "*" in word)

    def _follow(self, use: ShellUse, *, served: bool, beside: Path | None = None) -> None:
        self._uses.append(use)
        self._read_live.update(use.read_live if served else [*use.read_live, *use.named])
        self._loses_the_probe |= served and use.loses_the_probe
        for word in dict.fromkeys([*use.named, *use.configuration]):
            paths = list(self.paths(word))
            if beside and word.startswith(("/", "$")):  # as in $(dirname "$0")/train.py
                paths += self.paths(str(beside / word.partition("/")[2]))
            for path in paths:
                if path in self.named or "site-packages" in path.parts:
                    continue
                start = _start_of(path)
                is_script = start.startswith(b"#!") and path.parent.name != "bin"  # not an installed command
                is_wanted = path.name.endswith((*code_files.CODE, *SETTINGS, code_files.JSON))
                is_config_folder = os.path.isdir(path) and code_files.is_config_folder(path.name)
                if is_wanted or is_script or is_config_folder or (start and word in use.configuration):
                    self.named[path] = None
                    if path.name.endswith(code_files.SHELL) or _SHELL_SHEBANG.match(start):
                        self._follow(read_lines(start.decode(errors="replace")), served=served, beside=path.parent)


def _candidates(plan: Plan, lines: _JobLines) -> Iterator[tuple[str, int]]:
    """Each file's name and size. Those that the job names come first, so that no cap leaves them out."""
    workdir = plan.job.workdir
    ignore_lines = _start_of(workdir / IGNORE_FILE).decode(errors="replace").splitlines()
    patterns = [line.strip() for line in ignore_lines if line.strip() and not line.startswith("#")]

    def name_of(path: Path) -> str:
        return str(path.relative_to(workdir) if path.is_relative_to(workdir) else path)

    def skip(folder: Path) -> bool:
        holds_outputs = folder in lines.output_folders and not os.path.exists(folder / "__init__.py")
        return holds_outputs or code_files.is_ignored(name_of(folder), patterns)

    def paths() -> Iterator[Path]:
        yield from lines.named
        yield from (workdir / name for name in tracked_files(workdir) if name.endswith((*code_files.CODE, *SETTINGS)))
        yield from search(workdir, skip)
        for top in dict.fromkeys([*lines.folders, *filter(os.path.isdir, lines.named)]):
            if top != workdir:
                yield from search(top, skip)
        # These may lie among much else, as a script in a home directory does.
        beside_scripts = [path.resolve().parent for path in lines.named if path.suffix == ".py"]
        for top in dict.fromkeys([*beside_scripts, *lines.import_folders]):
            if top != workdir and "site-packages" not in top.parts:
                yield from search(top, skip, packages_only=True)

    seen = {plan.job_file}  # it may hold secrets, and the plan stands for it
    for path in paths():
        name = name_of(path)
        if path in seen or code_files.is_ignored(name, patterns):
            continue
        seen.add(path)
        try:
            status = path.stat()
        except OSError:
            continue
        is_data = status.st_size > LARGEST_COMPARED_BYTES or code_files.is_data(name_of(path.parent).lstrip("/"))
        is_left_out = name.endswith(code_files.JSON) and (is_data or code_files.holds_results(name))
        if stat.S_ISREG(status.st_mode) and not is_left_out:
            yield name, status.st_size


def _folders_entered(start: Path, use: ShellUse) -> list[Path]:
    folders = [start]
    for word in use.entered:
        if os.path.isdir(folder := _joined(folders[-1], word)):
            folders.append(folder)
    return folders


def _joined(folder: Path, word: str) -> Path:
    path = folder / os.path.expanduser(os.path.expandvars(word))
    if ".." not in path.parts:
        return path
    # After a link, `..` leads out of the link's target.
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def _start_of(path: Path) -> bytes:
    """Empty for anything but a readable, ordinary file."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(LARGEST_COMPARED_BYTES)
    return b""


def _too_large(plan: Plan, sizes: dict[str, int]) -> BadInput:
    too_many = len(sizes) > MOST_SNAPSHOT_FILES
    shares: collections.Counter[str] = collections.Counter()
    for name, size in sizes.items():
        shares[name.rpartition("/")[0] if name.startswith("/") else name.partition("/")[0]] += 1 if too_many else size
    largest, share = shares.most_common(1)[0]
    limit = f"{MOST_SNAPSHOT_FILES:,} files" if too_many else f"{MOST_SNAPSHOT_BYTES >> 20} MiB"
    amount = f"{share:,} files" if too_many else f"{share / 2**20:.0f} MiB"
    return BadInput(
        f"{plan.job_file}: snapshot is true, but the code and configuration exceed the limit of {limit}. "
        f"The largest part is {largest}, with at least {amount}.\n"
        f"List what the job doesn't need in {plan.job.workdir / IGNORE_FILE}, or pass snapshot=false."
    )
