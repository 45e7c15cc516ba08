"""Questions about a piece of bash: which programs it starts, and which variables it reads and sets."""

import re
from collections.abc import Collection, Iterator, Sequence

from clusterrun.spec.shell.bash_text import Context, contexts, skeleton
from clusterrun.spec.shell.statements import ShellWord, commands_of, program_words

_UNQUOTED = (Context.CODE, Context.NESTED, Context.ARITHMETIC)
_EXPANDED = (*_UNQUOTED, Context.DOUBLE, Context.DOCUMENT)
_FUNCTION_HEAD = re.compile(r"function\s+([\w:-]+)\s*(?:\(\s*\))?|([\w:-]+)\s*\(\s*\)")
_ONLY_A_VARIABLE = re.compile(r"\"?\$(?:\w+|\{[^}]*\})\"?")
_PRINTS = ("date", "echo", "hostname", "nvidia-smi", "printf", "pwd")
_ENVIRONMENT_FILE = re.compile(
    r"(?:^|/)(?:(?:de)?activate|conda\.sh|mamba\.sh|\.?bashrc|\.?(?:bash_)?profile|\.bash_login)$|^/etc/|/init/(?:ba)?sh$"
)


def unquoted(text: str) -> str:
    """The text with spaces in place of its strings and comments. What stands in `$(...)` stays."""
    return _keep(text, _UNQUOTED)


def expanded(text: str) -> str:
    """The text with spaces wherever a `$` means nothing, as in single quotes and comments."""
    return _keep(text, _EXPANDED)


def _keep(text: str, wanted: Collection[Context]) -> str:
    return "".join(char if mark in wanted else " " for char, mark in zip(text, contexts(text), strict=True))


def function_name(text: str) -> str | None:
    """The name of the function that a statement defines, if it defines one."""
    head = _FUNCTION_HEAD.match(text)
    return head[1] or head[2] if head else None


def commands(text: str) -> list[list[ShellWord]]:
    """Each simple command from its program on, also those in a block or a function. Not those in `$(...)`."""
    # The head of a function, a test's `&&` and a pattern of `case` would each pass for a command.
    head = _FUNCTION_HEAD.match(text)
    spans = [head.span()] if head else []
    not_commands = r"\[\[\s.*?\s\]\]|\bcase\s+\S+\s+in\b|(?<![^\s;])[^\s;)]+\)"
    spans += [found.span() for found in re.finditer(not_commands, skeleton(text))]
    for start, end in spans:
        text = text[:start] + " " * (end - start) + text[end:]
    return [words for words in map(program_words, commands_of(text)) if words]


def program_name(word: ShellWord) -> str:
    """Without its folder and its quotes."""
    return word.text.strip("\"'").rpartition("/")[2].strip("\"'")


def is_only_a_variable(word: ShellWord) -> bool:
    return bool(_ONLY_A_VARIABLE.fullmatch(word.text))


def only_prints(text: str) -> bool:
    """Whether a statement does nothing but write to the job's log."""
    found = commands(text)
    if not found or assigned(text) or re.search(r">(?!&)", skeleton(text)):
        return False
    substituted = re.findall(r"(?:\$\((?!\()|`(?=\w))\s*([^\s)`]*)", expanded(text))
    return all(program in _PRINTS for program in (*substituted, *(words[0].text for words in found)))


def sourced_files(text: str) -> list[str]:
    """The files that a statement sources, but for those that only choose an environment, as `activate` does."""
    paths = [words[1].text for words in commands(text) if words[0].text in ("source", ".") and words[1:]]
    return [path for path in paths if not _ENVIRONMENT_FILE.search(path.strip("\"'"))]


def _references(text: str) -> Iterator[re.Match[str]]:
    """Each name of a variable that bash will read: after a `$`, or bare in arithmetic."""
    marks = contexts(text)
    visible = expanded(text)
    for name in re.finditer(r"(?<!\w)[A-Za-z_]\w*", visible):
        start = name.start()
        if marks[start] is Context.ARITHMETIC or visible.endswith(("$", "${", "${#", "${!"), 0, start):
            yield name


def read_variables(text: str) -> list[str]:
    return list(dict.fromkeys(name[0] for name in _references(text)))


def renamed(text: str, names: dict[str, str]) -> str:
    """The text, reading each variable in `names` under its new name."""
    for name in reversed(list(_references(text))):
        text = text[: name.start()] + names.get(name[0], name[0]) + text[name.end() :]
    return text


def assigned(text: str) -> list[str]:
    """The variables that a statement may set, erring towards too many."""
    code = unquoted(text)
    names = re.findall(r"(?<![^\s;&|(])([A-Za-z_]\w*)(?:\[[^\]]*\])?[-+*/]?=", code)
    for rest in re.findall(r"(?<![^\s;&|(])(?:read|mapfile|readarray|unset|for|printf -v)\s([^;&|<\n]*)", code):
        names += re.findall(r"(?<![\w$-])[A-Za-z_]\w*", rest)
    return names


def variables_made_from(pattern: re.Pattern[str], texts: Sequence[str]) -> set[str]:
    """The variables that are set by a statement which matches, or which reads one of those."""
    names: set[str] = set()
    for text in texts:
        if pattern.search(text) or names.intersection(read_variables(text)):
            names.update(assigned(text))
    return names


def arrays(text: str) -> set[str]:
    """The variables that the text sets or reads as arrays."""
    patterns = (
        r"(\w+)\+?=\(",
        r"(?<![\w{])(\w+)\[[^\]]*\]\+?=",
        r"\$\{[#!]?(\w+)\[",
        r"\b(?:mapfile|readarray)\s+(?:-\w+\s+)*(\w+)",
        r"\b(?:read|declare)\s+(?:-\w+\s+)*-\w*[aA]\s+(\w+)",
    )
    return {name for pattern in patterns for name in re.findall(pattern, expanded(text))}
