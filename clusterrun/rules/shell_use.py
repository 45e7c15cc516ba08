"""Which files a job's bash lines name, and what they do with them.

A snapshot is served to Python, and to bash where it starts a script. Any other reader gets the file as it is now, and
a writer other than Python goes unseen. So the lines are read for both. This reads words and runs nothing: it follows
plain variables, and misses a name that is computed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from clusterrun.rules.code_files import is_config_folder

_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_BETWEEN_COMMANDS = re.compile(r"[;|\n`()]|(?<![<>])&")
_WORD = re.compile(r"(?:\$\{[^}]*\}|[\w./+~$*{}-])+")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_ASSIGNMENT = re.compile(r"\s*(?:export\s+|local\s+)?(\w+)=(\S*)")
_DEFAULT_VALUE = re.compile(r"\$\{\w+:?-([^}]*)\}")
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "exec", "time", "{", "!")
_ONLY_MENTION = ("echo", "printf", "[", "[[", "test", "ls", "touch", "mkdir", "chmod", "for", "cd", "rm", "tee")
_SERVED_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|torchrun|accelerate|deepspeed|bash)|.*\.(py|sh|bash)|\$\{?\w+\}?")
_NEVER_SERVED = ("source", ".", "sh", "dash", "zsh", "cat", "cp", "sed", "awk", "grep")
_CONFIG_OPTION = re.compile(r"(?:\s--?[\w-]*(?:conf(?:ig)?|cfg|hparams|flagfile)(?:[_-](?:file|path))?[=\s]+|\s@)(\S+)")
_OUTPUT_OPTION = re.compile(r"[\s.-](?:out(?:put)?|exp|save|log)(?:[_-]?(?:dir|folder))?[=\s]+([\w./+-]+)(?!\S)")
_LOSES_THE_PROBE = re.compile(
    r"\bpython[\d.]*(\s+-[a-zA-Z]+)*\s+-[uBO]*[IES]|\benv\s+-i\b|\b(unset|env\s+-u)\s+PYTHONPATH\b"
    r"|(?<![\w$])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\b(apptainer|singularity|enroot|docker|podman)\s"
)


@dataclass
class ShellUse:
    """Words of the lines, each of which may be a path."""

    named: list[str] = field(default_factory=list)
    configuration: list[str] = field(default_factory=list)  # given as such, whatever the suffix
    read_live: list[str] = field(default_factory=list)  # by something that is not served from a snapshot
    executed: list[str] = field(default_factory=list)  # so its first line chooses the interpreter
    written: list[str] = field(default_factory=list)  # or removed
    output_folders: list[str] = field(default_factory=list)
    entered: list[str] = field(default_factory=list)  # by `cd`, in order
    import_folders: list[str] = field(default_factory=list)
    loses_the_probe: bool = False


def read_lines(script: str) -> ShellUse:
    code = _COMMENT.sub("", script).replace("\\\n", " ").replace('"', "").replace("'", "")
    use = ShellUse(loses_the_probe=bool(_LOSES_THE_PROBE.search(code)))
    for command in _commands(code):
        use.named += _WORD.findall(command)
        use.configuration += _CONFIG_OPTION.findall(command)
        use.output_folders += _OUTPUT_OPTION.findall(command)
        use.written += re.findall(r">\s*([^\s>&]+)", command)
        use.read_live += re.findall(r"(?<!<)<\s*([^\s<]+)", command)
        for folders in re.findall(r"\bPYTHONPATH=(\S+)", command):
            use.import_folders += folders.split(":")
        words = re.sub(r"\d?[<>]+&?\s*\S+", "", command).split()
        while words and (words[0] in _KEYWORDS or words[0] == "export" or _ASSIGNMENT.fullmatch(words[0])):
            del words[0]
        if words:
            _read_command(use, words[0], words[1:])
    return use


def may_name(word: str, path: str) -> bool:
    """Whether a word may stand for the file, or for a folder above it. A variable in it may stand for any folder."""
    known_end = re.sub(r".*(\$\w+|\})[^/]*/?", "", word)
    pattern = re.sub(r"\A(\.\.?/)+", "", known_end).strip("/")
    if not pattern.strip("*."):
        return False
    return fnmatchcase(f"/{path}", f"*/{pattern}") or (word == known_end and path.startswith(f"{pattern}/"))


def may_write(word: str, path: str) -> bool:
    """Like `may_name`, but a folder that is written to, and whose name is unknown, is taken to hold results."""
    folder = word.rpartition("/")[0]
    if "run_dir" in folder.lower():
        return False
    if re.search(r"[${]", folder) and is_config_folder(path.rpartition("/")[0]) and not is_config_folder(folder):
        return False
    return may_name(word, path)


def _commands(code: str) -> Iterator[str]:
    """The simple commands, with the variables filled in that earlier ones set."""
    variables = {"PWD": "."}
    for written in _BETWEEN_COMMANDS.split(code):
        command = _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[0]), written)
        command = _DEFAULT_VALUE.sub(r"\1", command)
        assignment = _ASSIGNMENT.fullmatch(command.rstrip())
        if assignment and assignment[1] != "PYTHONPATH" and len(assignment[2]) < 1000:
            variables[assignment[1]] = assignment[2]
        yield command


def _read_command(use: ShellUse, program: str, arguments: list[str]) -> None:
    operands = [word for word in arguments if not word.startswith("-")]
    if program == "cd":
        use.entered += operands[:1]
    elif program in ("tee", "rm") or (program in ("sed", "yq") and any(word[:2] == "-i" for word in arguments)):
        use.written += operands
    elif program in ("cp", "mv", "ln") and len(operands) > 1:
        *sources, target = operands
        use.read_live += sources
        if not re.search(r"[${]", target):  # or each source would seem to be written over itself
            use.written += [f"{target.rstrip('/')}/{source.rpartition('/')[2]}" for source in sources]
        if "." in target.rpartition("/")[2]:  # a file, not a folder to copy into
            use.written.append(target)
    elif program not in _ONLY_MENTION:
        use.executed.append(program)
        if program in _NEVER_SERVED or not any(map(_SERVED_PROGRAM.fullmatch, [program, *arguments])):
            use.read_live += _WORD.findall(" ".join(arguments))
