"""Looks into the shell scripts that a script sources or runs, for words that would mean something else in a job.

They are left as they are, so nothing in them can be mended. One that can't be read is marked as well.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from clusterrun.errors import BadInput
from clusterrun.importer import bash
from clusterrun.importer.constants import value_of
from clusterrun.importer.findings import Findings
from clusterrun.importer.launch_line import Surroundings
from clusterrun.spec.reading.text_files import read_text
from clusterrun.spec.shell.placeholders import code_of
from clusterrun.spec.shell.statements import Statement

_MOST_FILES = 20  # for one statement, however they name each other


def check_other_scripts(
    code: Sequence[Statement],
    surroundings: Surroundings,
    changed: Collection[str],
    findings: Findings,
) -> None:
    """`changed` are SLURM's variables that have another value in the job."""
    suspects = ["srun", "sbatch", "mpirun", "trap", r"SLURM_ARRAY_\w+", *changed, *surroundings.task_starters]
    suspect = re.compile(rf"(?<![\w.])({'|'.join(suspects)})(?![\w.])")
    folders = surroundings.folders
    known = {"HOME": "~", "PWD": ".", "SLURM_SUBMIT_DIR": ".", **surroundings.known}
    for statement in code:
        folders = [*_entered(statement.text, folders, known), *folders]
        words = _named_scripts(statement.text)
        for word in words:  # the list grows by the scripts that these name
            text = _read(value_of(word, known), folders)
            if text is None or len(words) > _MOST_FILES:
                findings.mark(
                    statement.line,
                    f"`{word}` can't be read from here. Check that it calls neither srun nor sbatch, and reads "
                    "neither the job's name nor its numbers of tasks and CPUs.",
                )
                break
            if found := suspect.search(code_of(text)):
                findings.mark(
                    statement.line,
                    f"`{word}` uses {found[1]}, which does not mean the same in a job. Bring its lines into the job "
                    "file, or check that it makes no difference.",
                )
            words += [name for name in _named_scripts(text) if name not in words]


def _named_scripts(text: str) -> list[str]:
    names = bash.sourced_files(text)
    for words in bash.commands(text):
        program = bash.program_name(words[0])
        if program.endswith((".sh", ".bash")):
            names.append(words[0].text)
        elif program in ("bash", "sh") and not any(re.fullmatch(r"-\w*c\w*|<<.*", word.text) for word in words):
            names += [word.text for word in words[1:] if not word.text.startswith("-")][:1]
    return names


def _entered(text: str, folders: Sequence[Path], known: Mapping[str, str]) -> list[Path]:
    targets = [value_of(words[1].text, known) for words in bash.commands(text) if words[0].text == "cd" and words[1:]]
    return [folders[0] / _with_home(target) for target in targets if target]


def _read(name: str | None, folders: Sequence[Path]) -> str | None:
    for path in [folder / _with_home(name) for folder in folders] if name else []:
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a closed folder)
            try:
                return read_text(path)
            except BadInput:
                return None
    return None


def _with_home(name: str) -> str:
    return os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
