"""Makes a failing line do in the job what it did in the script.

A script goes on after one, unless it has `set -e`. A job's `setup`, `before` and `after` stop there.
"""

import re
from collections.abc import Sequence

from clusterrun.importer import bash
from clusterrun.spec.shell.statements import Statement

_WHY = "# as in the script, a line that fails does not end the job"
_LETTERS = {"e": "errexit", "u": "nounset"}


def options_after(code: Sequence[Statement]) -> set[str]:
    """The options of `set` that are on once these statements have run, by their long names."""
    active: set[str] = set()
    for statement in code:
        for words in bash.commands(statement.text):
            if words[0].text != "set":
                continue
            arguments = " ".join(word.text for word in words[1:])
            for sign, letters, long_name in re.findall(r"(?<!\S)([-+])(\w+)(?: (\w+))?", arguments):
                names = {_LETTERS[letter] for letter in letters if letter in _LETTERS} | {long_name}
                if sign == "+":
                    active -= names
                elif not statement.is_compound:  # a block may not run
                    active |= names
    return active


def opening_of_setup(setup: Sequence[Statement]) -> list[str]:
    """The job's script watches `setup` with a trap on ERR. Without it, the script's own `set -e` decides."""
    for index, statement in enumerate(setup):
        if _may_fail(statement.text) and "errexit" not in options_after(setup[: index + 1]):
            return [f"trap - ERR  {_WHY}"]
    return []


def _may_fail(text: str) -> bool:
    if bash.function_name(text):
        return False
    programs = {words[0].text for words in bash.commands(text)}
    return not programs <= {"echo", "export", "set"} or bool(re.search(r"\$\((?!\()|`|>|\[\[", bash.expanded(text)))


def as_phase(lines: list[str], options: set[str], *, ends_the_script: bool) -> list[str]:
    """The lines for `before` or `after`, under the script's `options`. Its last line gave the script its status."""
    if not lines:
        return []
    opening = [f"set -o {name}" for name in ("nounset", "pipefail") if name in options]
    if "errexit" in options or (ends_the_script and len(lines) == 1 and "\n" not in lines[0] and ";" not in lines[0]):
        return [*opening, *lines]
    closing = [] if ends_the_script else ["true"]
    return [f"set +e  {_WHY}", *opening, *lines, *closing]
