"""Reads the `#SBATCH` lines of a script as sbatch does, and command-line options as getopt does."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from clusterrun.spec.sbatch.options import FLAGS, NEEDS_VALUE, OPTIONS, SHORT, full_name

DIRECTIVE_LIKE = re.compile(r"\s*#[#!\s]*(SBATCH|PBS|BSUB)(?=\s|-|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Option:
    name: str
    value: str | None
    line: int

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


@dataclass
class Notes:
    """What an import left out or changed, each with its line in the script. Line 0 is for the script as a whole."""

    entries: list[tuple[int, str]] = field(default_factory=list)

    def add(self, line: int, text: str) -> None:
        self.entries.append((line, text))

    def in_order(self) -> tuple[str, ...]:
        """Each note once, by line. Those of no line come last."""
        entries = sorted(dict.fromkeys(self.entries), key=lambda entry: entry[0] or float("inf"))
        return tuple(f"line {line}: {text}" if line else text for line, text in entries)


def read_header(script: str, notes: Notes) -> dict[str, Option]:
    """The options that sbatch would obey, by full name. Each line that it would pass over gets a note."""
    options: dict[str, Option] = {}
    ignored_because = None
    for number, line in enumerate(script.split("\n"), start=1):
        if not DIRECTIVE_LIKE.match(line):
            if line.strip() and not line.lstrip().startswith("#"):
                ignored_because = ignored_because or "sbatch ignores directives after the first command"
            continue
        if re.match(r"#SBATCH\s+(hetjob|packjob)\b", line):
            ignored_because = "a run is not a heterogeneous job"
        if ignored_because or not line.startswith("#SBATCH"):
            if ignored_because:
                reason = ignored_because
            elif re.match("#(PBS|BSUB)", line):
                reason = "it is not SLURM's"
            else:
                reason = "it is disabled"
            notes.add(number, f"`{line.strip()}` is left out: {reason}.")
            continue
        try:
            words = shlex.split(line.removeprefix("#SBATCH").replace("\xa0", " "), comments=True)
        except ValueError:
            notes.add(number, f"`{line.strip()}` is left out: it has an unfinished quote or escape.")
            continue
        for option in _options(words, number, notes):
            if (earlier := options.get(option.name)) and earlier.value != option.value:
                notes.add(earlier.line, f"`{earlier}` is left out: line {number} overrides it.")
            options[option.name] = option
    return options


def _options(words: Sequence[str], line: int, notes: Notes) -> Iterator[Option]:
    """The options in one line's words: `--name=value`, `--name value`, `-Nvalue`, `-N value` and flags."""
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word.startswith("--") and len(word) > 2:
            spelling, equals, after_equals = word.partition("=")
            name = full_name(spelling)
            value = after_equals if equals else None
        elif word.startswith("-") and word[1:2] in SHORT:
            name = SHORT[word[1]]
            value = word[2:].removeprefix("=") or None
            if name in FLAGS and value:  # several in one word, as in -Hv
                rest.insert(0, f"-{value}")
                value = None
        else:
            notes.add(line, f"`{shlex.join([word, *rest])}` is left out: it is not an option of sbatch.")
            return
        # An unknown option, which may be a plugin's, takes the next word unless that is an option too.
        next_is_option = "".join(rest).startswith("-")
        takes_value = name in NEEDS_VALUE or (name not in OPTIONS and not next_is_option)
        if value is None and takes_value and rest:
            value = rest.pop(0)
        yield Option(name, value, line)
