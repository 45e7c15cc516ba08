"""Reads an sbatch script into its directives and the statements that it would run. It runs none of them."""

import re
from dataclasses import dataclass
from pathlib import Path

from clusterrun.errors import BadInput
from clusterrun.importer import bash
from clusterrun.importer.findings import Findings
from clusterrun.spec.checks.mistakes import syntax_error
from clusterrun.spec.reading.text_files import read_text
from clusterrun.spec.reading.values import CONTROL
from clusterrun.spec.sbatch.header import DIRECTIVE_LIKE, Notes, Option, read_header
from clusterrun.spec.shell.bash_text import Context, contexts, skeleton
from clusterrun.spec.shell.statements import Statement, statements_of

# What `bash -l` reads before its script: the system's profile, and the first of the user's three.
_LOGIN = (
    "[ ! -r /etc/profile ] || source /etc/profile",
    "[ -r ~/.bash_profile ] && { source ~/.bash_profile; true; } ||\n"
    "{ [ -r ~/.bash_login ] && { source ~/.bash_login; true; }; } ||\n"
    "[ ! -r ~/.profile ] || source ~/.profile",
)


@dataclass(frozen=True)
class Script:
    options: dict[str, Option]
    code: list[Statement]
    comments: list[str]


def read_script(path: Path, findings: Findings) -> Script:
    """Raises BadInput if the file is no bash script."""
    text = read_text(path)
    _require_bash(path, text)
    if not re.search(r"^\s*#(!|SBATCH)", text, re.MULTILINE):
        findings.note(1, "there is neither a `#!` nor an #SBATCH line: is this the right file?")
    text = _without_spaces_after_backslashes(text, findings)
    _check_spaces(text, findings)
    options = _directives(text, findings)
    statements = statements_of(text)

    code = _from_interpreter(text, findings) + [each for each in statements if not each.is_comment]
    if wrap := options.pop("wrap", None):
        code.append(Statement(wrap.value or "", wrap.line))
    comments = [each.text for each in statements if each.is_comment and not each.text.startswith("#!")]
    prose = [text for text in comments if not DIRECTIVE_LIKE.match(text)]
    return Script(options, _reachable(_with_whole_functions(code)), prose)


def _require_bash(path: Path, text: str) -> None:
    if found := CONTROL.search(text):
        number = text.count("\n", 0, found.start()) + 1
        raise BadInput(f"{path}:{number}: holds the unprintable character {ord(found[0]):#04x}.\nRemove it.")
    first = _interpreter_line(text)
    if first and not re.search(r"\b(ba|z|k|da)?sh\b", first):
        raise BadInput(f"{path}:1: `{first[:80]}` is not bash.\nWrite the job file by hand: see `clusterrun init`.")
    if re.search(r"^command:\s", text, re.MULTILINE) and not re.search(r"^#SBATCH", text, re.MULTILINE):
        raise BadInput(f"{path}: is already a job file.\nRun it with `clusterrun submit {path}`.")
    if problem := syntax_error(text):
        raise BadInput(f"{path}: bash can't parse it: {problem}.\nCorrect the script, then import it.")


def _interpreter_line(text: str) -> str:
    first = text.lstrip().partition("\n")[0].strip()
    return first if first.startswith("#!") and not DIRECTIVE_LIKE.match(first) else ""


def _from_interpreter(text: str, findings: Findings) -> list[Statement]:
    """The statements that do what the options on the `#!` line did."""
    first = _interpreter_line(text)
    if not first:
        return []
    known = re.search(r"\b(?:ba)?sh(?:\s+(?:-([eulx]+)|(--login)))?$", first)
    if not known:
        findings.mark(
            1, f"the script runs under `{first}`, and a job in plain bash. Check that its lines mean the same."
        )
        return []
    letters = known[1] or ""
    lines = list(_LOGIN) if known[2] or "l" in letters else []
    if options := letters.replace("l", ""):
        lines.append(f"set -{options}")
    return [Statement(line, 1) for line in lines]


def _without_spaces_after_backslashes(text: str, findings: Findings) -> str:
    marks = contexts(text)

    def mend(found: re.Match[str]) -> str:
        if marks[found.start()] is not Context.ESCAPED:
            return found[0]
        findings.mark(
            text.count("\n", 0, found.start()) + 1,
            "a space follows the closing backslash, so in the script the command ends here. In the job it goes on "
            "with the next line. Check that you meant that.",
        )
        return "\\"

    return re.sub(r"(?<=\s)\\[ \t]+$", mend, text, flags=re.MULTILINE)


def _check_spaces(text: str, findings: Findings) -> None:
    """A script that was copied from a web page may have these, and can't have run as it reads."""
    for found in re.finditer("\xa0", bash.unquoted(text)):
        findings.mark(
            text.count("\n", 0, found.start()) + 1,
            "there is a no-break space, which bash takes for part of a word. Type a plain space in its place.",
        )


def _directives(text: str, findings: Findings) -> dict[str, Option]:
    """The options that sbatch obeys. A line that it passes over too changes nothing, and so gets no mark."""
    passed_over = Notes()
    options = read_header(text, passed_over)
    lines = text.split("\n")
    for number, remark in passed_over.entries:
        line = lines[number - 1].strip()
        if re.match(r"#(PBS|BSUB)\s", lines[number - 1]):
            if "ignore-pbs" not in options:
                findings.mark(number, f"`{line}` is left out, though sbatch may obey it. Say it under `resources`.")
        elif not line.startswith("#SBATCH") or remark.endswith("overrides it."):
            continue
        elif remark.endswith(("after the first command.", "it is disabled.")):
            findings.note(
                number, f"`{line}` is left out: sbatch ignores it too, as it is indented or follows a command."
            )
        else:
            findings.mark(number, f"{remark} Add what it asks for to `resources` or `sbatch`, if they can say it.")
    return options


def _with_whole_functions(code: list[Statement]) -> list[Statement]:
    """Joins a function's head to a body that opens on the next line."""
    joined: list[Statement] = []
    for statement in code:
        last = joined[-1] if joined else None
        if last and bash.function_name(last.text) and not bash.commands(last.text) and not last.is_compound:
            joined[-1] = Statement(last.text + "\n" * (statement.line - last.line) + statement.text, last.line)
        else:
            joined.append(statement)
    return joined


def _reachable(code: list[Statement]) -> list[Statement]:
    """Nothing runs after a plain `exit`, or after `exec PROGRAM`."""
    for index, statement in enumerate(code):
        if re.fullmatch(r"exit(\s+[^\s;&|]+)?[\s;]*|exec\s+[^\d<>&\s][^|]*", skeleton(statement.text)):
            return code[: index + 1]
    return code
