"""Splits the body of an sbatch script into statements, and finds the one that trains."""

import re
from dataclasses import dataclass

from clusterrun.spec.shell.bash_text import skeleton

_COMMAND_START = r"(?:^|[;&|\n]|\b(?:then|do|else)\s)\s*"
_OPENS = re.compile(rf"{_COMMAND_START}(?=(?:if|for|while|until|case|select)\s)|(?<![^\sx])\{{(?=\s)")
_CLOSES = re.compile(r"(?:^|[;&\n])\s*(?:fi|done|esac|\})(?![^\s;&|<>])")
RANK_MAKERS = r"torchrun|accelerate launch|torch\.distributed\.(?:run|launch)|mpirun|mpiexec"
_LAUNCHER = re.compile(rf"(?:^|[\s/])(srun|deepspeed|{RANK_MAKERS})\s")
_PYTHON = re.compile(r"(?:^|[\s/])python[0-9.]*\s+(?!-c\s|-V|--version|-m\s+(?:pip|venv)\b)|\.py(?:\s|$)")
# Programs that prepare or tidy up, and are never the training.
_CHORES = frozenset({
    ".", "cat", "cd", "chmod", "cp", "date", "deactivate", "declare", "echo", "env", "exit", "export", "function",
    "git", "hostname", "ln", "ls", "mkdir", "ml", "module", "mv", "nvidia-smi", "pip", "pip3", "printenv", "printf",
    "pwd", "rm", "rsync", "sacct", "sbatch", "scontrol", "seff", "set", "sleep", "source", "tar", "touch", "trap",
    "ulimit", "umask", "unset", "unzip", "wait", "which", "[", "[[", "case", "clear", "for", "popd", "pushd", "test",
    "tee", "true",
})  # fmt: skip
_KEYWORDS = frozenset({"do", "done", "elif", "else", "esac", "fi", "if", "then", "while", "until", "{", "}"})
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=")


@dataclass(frozen=True)
class Statement:
    """A line of bash with all that continues it, or a whole `if`, loop or function."""

    text: str
    line: int

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#")

    @property
    def is_compound(self) -> bool:
        return bool(_OPENS.search(skeleton(self.text)))


@dataclass(frozen=True)
class ShellWord:
    text: str  # as written, with its quotes
    start: int
    end: int


def statements_of(script: str) -> list[Statement]:
    """The statements of a script, comments included, each with the line on which it begins."""
    top_level = skeleton(script)
    statements = []
    start = 0  # of the statement under way
    line = 1
    depth = 0  # blocks that are open
    for piece in re.finditer(r"[^\n]*(?:\n|\Z)", top_level):
        depth += len(_OPENS.findall(piece[0])) - len(_CLOSES.findall(piece[0]))
        goes_on = depth > 0 or top_level[start : piece.end()].rstrip().endswith(("&&", "|"))
        if goes_on and piece[0]:
            continue
        text = script[start : piece.end()]
        if text.strip():
            statements.append(Statement(text.strip(), line))
        start = piece.end()
        line += text.count("\n")
        depth = 0
    return statements


def commands_of(text: str) -> list[list[ShellWord]]:
    """The words of each simple command at the top level."""
    # The `&` of a redirection, as in 2>&1, ends no command.
    top_level = re.sub(r"[<>]&|&>", ">>", skeleton(text))
    commands: list[list[ShellWord]] = [[]]
    for match in re.finditer(r"([;&|\n])|[^ \t;&|\n]+", top_level):
        if match[1]:
            commands.append([])
        else:
            commands[-1].append(ShellWord(text[match.start() : match.end()], match.start(), match.end()))
    return [words for words in commands if words]


def program_words(words: list[ShellWord]) -> list[ShellWord]:
    """A command from its program on, without `VAR=x`, `time` and the like."""
    for index, word in enumerate(words):
        if not ASSIGNMENT.match(word.text) and word.text not in ("time", "exec", "nohup", *_KEYWORDS):
            return words[index:]
    return []


def training_score(words: list[ShellWord]) -> int:
    """How much a command looks like the one that trains: 0 for a chore, 1 for an unknown program, and up to 7."""
    texts = [word.text for word in program_words(words)]
    if not texts or texts[0] in _CHORES:
        return 0
    if texts[0] in ("conda", "mamba", "micromamba", "uv", "poetry", "pixi") and texts[1:2] != ["run"]:
        return 0
    line = " ".join(texts)
    is_python = bool(_PYTHON.search(line))
    if not is_python and re.match(r"(\S*/)?python[0-9.]*\s", line):
        return 0  # such as `python -c` or `python -m pip`
    if texts[0] == "srun" and not is_python and _CHORES.intersection(texts[1:]) - {"env", "."}:
        return 0
    scripts = " ".join(text for text in texts if text.endswith((".py", ".sh")))
    score = 1
    if is_python:
        score += 1
    if _LAUNCHER.search(line):
        score += 2
    if re.search(r"train|finetun|\bfit\b", scripts):
        score += 3
    return score
