"""The values that a script's variables are certain to have, as far as its text tells."""

import math
import re
from collections.abc import Mapping, Sequence

from clusterrun.importer import bash
from clusterrun.spec.shell.statements import Statement, commands_of


def constants_after(code: Sequence[Statement], given: Mapping[str, str]) -> dict[str, str]:
    """`given` are SLURM's variables. Only a plain assignment, on a line of its own, makes a value certain."""
    known = dict(given)
    set_by_functions: set[str] = set()
    for statement in code:
        if bash.function_name(statement.text):
            set_by_functions.update(bash.assigned(statement.text))
        if bash.sourced_files(statement.text):  # the file may set any variable of the script's
            known = {name: value for name, value in known.items() if name in given}
        name, written = _plain_assignment(statement.text)
        value = value_of(written, known)
        for changed in bash.assigned(statement.text):
            known.pop(changed, None)
        if name and value is not None:
            known[name] = value
    return {name: value for name, value in known.items() if name not in set_by_functions}


def _plain_assignment(text: str) -> tuple[str, str]:
    """The name and the value as written, of `NAME=value` or `export NAME=value`. Both are empty for anything else."""
    commands = commands_of(text)
    words = [word.text for word in commands[0]] if len(commands) == 1 else []
    found = re.fullmatch(r"(?:export |readonly )?(\w+)=(.*)", " ".join(words))
    is_alone = len([word for word in words if word not in ("export", "readonly")]) == 1
    return (found[1], found[2]) if found and is_alone else ("", "")


def value_of(word: str, known: Mapping[str, str]) -> str | None:
    """What bash makes of a word of plain text, known variables and products of them. None for any other word."""
    text = re.sub(r"^'([^'$]*)'$", r"\1", word).replace('"', "")
    text = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda found: known.get(found[1] or found[2], "?"), text)
    if product := re.fullmatch(r"\$\(\((.*)\)\)", text):
        factors = [known.get(factor.strip(), factor.strip()) for factor in product[1].split("*")]
        numbers = [number for number in map(as_count, factors) if number]
        return str(math.prod(numbers)) if len(numbers) == len(factors) else None
    return text if re.fullmatch(r"[\w./:,=+~@#-]+", text) else None


def as_count(text: str | None) -> int | None:
    """The number, if the text is a positive one."""
    return int(text) if text and re.fullmatch(r"[1-9][0-9]{0,8}", text) else None
