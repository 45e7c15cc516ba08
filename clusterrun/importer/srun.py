"""Tells srun's options from the command that it starts."""

import re
from dataclasses import dataclass
from itertools import takewhile

from clusterrun.importer import bash
from clusterrun.spec.sbatch.options import NEEDS_VALUE, SHORT
from clusterrun.spec.shell.statements import ShellWord

_SHORT_FLAGS = "EHIKkOQsluvXZ"
_SHORT = SHORT | {"K": "kill-on-bad-exit", "l": "label", "u": "unbuffered", "W": "wait", "E": "preserve-env"}
_NEEDS_VALUE = NEEDS_VALUE | {
    "accel-bind", "bcast-exclude", "container-env", "container-image", "container-mounts", "container-name",
    "container-workdir", "cpu-bind", "environment", "epilog", "het-group", "ignore-signals", "jobid", "mpi",
    "msg-timeout", "prolog", "relative", "slurmd-debug", "task-epilog", "task-prolog", "threads", "treewidth", "wait",
}  # fmt: skip
_STARTS_A_COMMAND = re.compile(r"python[0-9.]*|torchrun|accelerate|deepspeed|bash|sh|apptainer|singularity|uv")


@dataclass(frozen=True)
class SrunOption:
    name: str  # in full. Empty for a variable that stands among the options
    value: str  # as written, with its quotes
    written: str


def split_srun(words: list[ShellWord]) -> tuple[list[SrunOption], list[ShellWord]]:
    """The options of the command `srun ...`, and the words that follow them."""
    options = []
    rest = words[1:]
    while rest and (rest[0].text.lstrip("\"'").startswith("-") or _holds_options(rest)):
        written = rest.pop(0).text
        if written == "--":
            break
        name, value, takes_next_word = _read_option(written)
        if takes_next_word and rest:
            value = rest.pop(0).text
            written += f" {value}"
        options.append(SrunOption(name, value, written))
    return options, rest


def _holds_options(words: list[ShellWord]) -> bool:
    """Whether the first word is a variable that comes before the program, as in `srun $FLAGS python train.py`."""
    if not bash.is_only_a_variable(words[0]):
        return False
    names = takewhile(lambda name: not name.endswith((".py", ".sh")), map(bash.program_name, words[1:]))
    return "SRUN_" in words[0].text or any(map(_STARTS_A_COMMAND.fullmatch, names))


def _read_option(word: str) -> tuple[str, str, bool]:
    """An option's full name, the value in the same word, and whether its value is the next word instead."""
    if not word.startswith("-"):
        return "", "", False
    if re.match(r"-[A-Za-z]", word):
        letter = word[1]
        value = word[2:]
        return _SHORT.get(letter, letter), value, not value and letter not in _SHORT_FLAGS
    name, equals, value = word.lstrip("-").partition("=")
    name = "ntasks-per-node" if name == "tasks-per-node" else name.replace("_", "-")
    return name, value, not equals and name in _NEEDS_VALUE
