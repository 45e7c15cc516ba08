"""Fills placeholders, such as `{batch_size}` and the keys of `vars`, into a job's command and values.

A plan keeps its placeholders unfilled. Each worker fills them as it starts the program, so that every attempt gets its
own batch and checkpoint. In a bash command, a value must stay one word of text wherever its placeholder stands;
`bash_text.py` tells which quotes it stands in. Every worker imports this module, so it loads no other library.
"""

import re
import shlex
from collections.abc import Mapping, Sequence

from clusterrun.errors import BadInput
from clusterrun.spec.shell.bash_text import Context, contexts, skeleton

# The placeholders that every attempt can fill, and those that need a checkpoint which `resume.glob` found.
ALWAYS = ("batch_size", "accumulation", "run_dir", "run_id", "attempt", "node_rank")
OF_CHECKPOINT = ("checkpoint", "checkpoint_number", "checkpoint_number_next")
RESUME_ARGS = "{resume_args}"  # marks where `resume.args` go, if not at the end
BUILT_IN = (*ALWAYS, *OF_CHECKPOINT, "resume_args")

_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][A-Za-z0-9_]*)\}")
# A value that bash reads as the same text in any context.
_PLAIN = re.compile(r"[A-Za-z0-9_./:+-]+")
# How to refer to a variable in each context, so that its value stays one word.
_REFERENCES = {
    Context.CODE: '"${%s}"',
    Context.NESTED: '"${%s}"',
    Context.DOUBLE: "${%s}",
    Context.DOCUMENT: "${%s}",
    Context.SINGLE: "'\"${%s}\"'",
    Context.ANSI: "'\"${%s}\"$'",
}


def names_in(text: str) -> list[str]:
    """Every word in braces, whether or not it is a placeholder."""
    return _PLACEHOLDER.findall(text)


def code_of(command: str | Sequence[str]) -> str:
    """The command as one string, without its comments."""
    if not isinstance(command, str):
        return shlex.join(command)
    return "".join(char for char, mark in zip(command, contexts(command), strict=True) if mark is not Context.COMMENT)


def uses(command: str | Sequence[str], env: Mapping[str, str], name: str) -> bool:
    """Whether the program is given `{name}`, or its command names the variable `CLUSTERRUN_NAME`."""
    code = code_of(command)
    if re.search(rf"\bCLUSTERRUN_{re.escape(name.upper())}\b", code):
        return True
    return any(name in names_in(text) for text in (code, *env.values()))


def option_with(command: str | Sequence[str], env: Mapping[str, str], name: str) -> str:
    """How the program is given `{name}`, for a message: the option that holds it, or else the variable."""
    variable = f"CLUSTERRUN_{name.upper()}"
    value = rf"\S*(?:\{{{name}\}}|\b{variable}\b)\S*"
    if found := re.search(rf"(?<!\S)(?:-[\w.-]+\s+)?{value}", code_of(command)):
        return f"`{' '.join(found[0].split())}`"
    for key, text in env.items():
        if name in names_in(text):
            return f"env.{key}"
    return f"{variable} (the command has no {{{name}}})"


def fill_text(text: str, values: Mapping[str, str]) -> str:
    """The text with its placeholders filled, without any quoting. Other braces are left alone."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def command_argv(command: str | Sequence[str], values: Mapping[str, str], extra_args: str = "") -> list[str]:
    """The arguments that start a job's command, with placeholders filled and `extra_args` (resume.args) added."""
    if isinstance(command, str):
        return ["bash", "-c", _fill_script(_with_arguments(command, extra_args), values)]
    words = list(command)
    position = words.index(RESUME_ARGS) if RESUME_ARGS in words else len(words)
    words[position : position + 1] = shlex.split(extra_args)
    return [fill_text(word, values) for word in words]


def end_of_arguments(script: str) -> int:
    """Where a further argument goes: after the last command's last word, and before a closing `| tee`."""
    code = skeleton(script).rstrip(" \t\n;")
    if tee := re.search(r"(?<!\|)\|&?\s*tee\b(?:[^|;&\n]|>&)*\Z", code):
        code = code[: tee.start()].rstrip()
    return len(code)


def _with_arguments(script: str, arguments: str) -> str:
    """The script with `arguments` in place of {resume_args}, or else after its last word."""
    if "resume_args" in names_in(code_of(script)):
        return script.replace(RESUME_ARGS, arguments)
    if not arguments:
        return script
    position = end_of_arguments(script)
    rest = (
        "" if script[position:].strip() == "\\" else script[position:]
    )  # bash would pass a last backslash on as a word
    return f"{script[:position]} {arguments}{rest}"


def _fill_script(script: str, values: Mapping[str, str]) -> str:
    """A bash script with its placeholders filled.

    A plain value is written in place. Any other is assigned to a variable at the script's start, and the placeholder
    becomes a reference to it: bash never parses what a variable holds.
    """
    marks = contexts(script)
    variables: dict[str, str] = {}

    def replace(match: re.Match[str]) -> str:
        name = match[1]
        context = marks[match.start()]
        if name not in values or context in (Context.COMMENT, Context.ESCAPED):
            return match[0]
        value = values[name]
        # Even digits can change what is next to them: `$NAME{attempt}` would name another variable, and
        # `{attempt}>log` would redirect a file descriptor.
        touches_syntax = re.search(r"\$\w+\Z", script[: match.start()]) or script.startswith(("<", ">"), match.end())
        if _PLAIN.fullmatch(value) and not (touches_syntax and context in _REFERENCES):
            return value
        if context is Context.LITERAL_DOCUMENT and "\n" not in value:
            return value
        if context not in _REFERENCES:
            place = "arithmetic" if context is Context.ARITHMETIC else "a quoted here-document"
            raise BadInput(f"{match[0]} stands in {place}, where {value!r} can't stay text.\nPass it through `env`.")
        variables[f"_clusterrun_{name}"] = value
        return _REFERENCES[context] % f"_clusterrun_{name}"

    filled = _PLACEHOLDER.sub(replace, script)
    return "".join(f"{name}={shlex.quote(value)}; " for name, value in variables.items()) + filled
