"""Puts a job's code in its run directory, and tells an attempt's program where to find it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from clusterrun.probe.code import index
from clusterrun.rules import code_files
from clusterrun.runs.code import bash_scripts
from clusterrun.runs.code.selection import Code
from clusterrun.runs.layout import CodeDir, RunDir


def store_code(run: RunDir, code: Code, *, copied: bool) -> int:
    """Returns the number of the new folder. Without `copied` it only lists the configuration files."""
    run.code_written.mkdir(parents=True, exist_ok=True)
    number = 1
    while run.code(number).path.exists():
        number += 1
    folder = run.code(number)
    folder.path.mkdir()
    try:
        if copied:
            _copy(folder, code)
        else:
            settings = [name for name in code.files if not code_files.is_code(name)]
            _write_index(folder, code, {path: "" for name in settings for path in paths_of(code.workdir, name)})
    except OSError:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return number


def paths_of(workdir: Path, name: str) -> list[str]:
    """The absolute paths by which a program may know a file. The first has no link in it."""
    return [os.path.realpath(workdir / name), str(workdir / name), str(workdir.resolve() / name)]


def is_written(run: RunDir, workdir: Path, name: str) -> bool:
    """Whether the run's own program was seen to write this configuration file."""
    marks = index.marks_in(str(run.code_written))
    return any(index.is_marked(path, marks) for path in paths_of(workdir, name))


def unserved_files(run: RunDir, attempt: int) -> list[str]:
    """The changed files that the attempt's Python processes had to take as they are now."""
    return [os.fsdecode(mark.read_bytes()) for mark in run.attempt(attempt).changed_code.glob("*")]


def overwritten_files(run: RunDir, attempt: int) -> dict[Path, Path]:
    """The files that changed after the snapshot and were then written by the attempt, each with the version between."""
    folder = run.attempt(attempt).path / index.OVERWRITTEN_FOLDER
    return {"/" / kept.relative_to(folder): kept for kept in folder.rglob("*") if kept.is_file()}


def _copy(folder: CodeDir, code: Code) -> None:
    copies: dict[str, str] = {}
    scripts: dict[str, str] = {}
    for name, text in code.files.items():
        copy = folder.copy_of(name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text)
        if os.access(code.workdir / name, os.X_OK):
            copy.chmod(0o700)
        copies |= dict.fromkeys(paths_of(code.workdir, name), str(copy.relative_to(folder.path)))
        if name in code.bash_scripts:
            runnable = folder.bash_script(len(scripts))
            runnable.parent.mkdir(exist_ok=True)
            runnable.write_bytes(bash_scripts.runnable(text))
            scripts[str(code.workdir.resolve() / name)] = str(runnable.relative_to(folder.path))
    folder.bash_env.write_bytes(os.fsencode(bash_scripts.start_up_file(scripts)))
    _write_index(folder, code, copies)


def _write_index(folder: CodeDir, code: Code, copies: dict[str, str]) -> None:
    folder.index.write_bytes(index.encode(os.path.realpath(code.workdir), copies))
