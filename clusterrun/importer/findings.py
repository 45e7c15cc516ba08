"""What an import has to tell its user, each thing with its line in the script."""

import re
from dataclasses import dataclass, field

from clusterrun.spec.sbatch.header import Notes


@dataclass
class Findings:
    """Line 0 stands for the script as a whole."""

    # Where the job may do something else than the script. These go under `unsettled`, which makes `submit` refuse it.
    marks: Notes = field(default_factory=Notes)
    # Where the job does what the script did, but the user has something to check or to gain.
    notes: Notes = field(default_factory=Notes)

    def mark(self, line: int, text: str) -> None:
        self.marks.add(line, text)

    def note(self, line: int, text: str) -> None:
        self.notes.add(line, text)


def on_one_line(code: str) -> str:
    """Bash whose lines end in backslashes, as one line."""
    return re.sub(r"[ \t]*\\\n[ \t]*", " ", code)


def quoted(code: str) -> str:
    """The start of some bash, to name it in a message."""
    first, _, rest = on_one_line(code).partition("\n")
    return f"`{first[:70]} ...`" if rest or len(first) > 70 else f"`{first}`"
