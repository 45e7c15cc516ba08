"""The commands that are known to prepare a job, and to do no harm when each new allocation runs them again."""

import re

from clusterrun.importer import bash
from clusterrun.importer.srun import split_srun
from clusterrun.spec.shell.statements import ShellWord, program_words

# These change the shell itself, so the lines after them depend on running in that same shell.
CHANGE_THE_SHELL = frozenset({
    ".", "alias", "cd", "conda", "deactivate", "declare", "eval", "export", "let", "local", "mamba", "mapfile",
    "micromamba", "ml", "module", "popd", "pushd", "pyenv", "read", "readarray", "readonly", "set", "shift", "source",
    "spack", "ulimit", "umask", "unset", "workon",
})  # fmt: skip
_LEAVE_THE_SHELL_ALONE = frozenset({
    "!", ":", "[", "awk", "basename", "break", "cat", "chmod", "clear", "continue", "cut", "date", "df",
    "dirname", "du", "echo", "env", "exit", "false", "for", "free", "grep", "head", "hostname", "ibstat", "id", "ldd",
    "ln", "ls", "lscpu", "mkdir", "nproc", "nvcc", "nvidia-smi", "pip", "pip3", "printenv", "printf", "pwd", "return",
    "rocm-smi", "sacct", "seff", "sinfo", "sleep", "sort", "squeue", "tail", "tar", "tee", "test", "touch",
    "tr", "true", "type", "uname", "uniq", "unzip", "wait", "wc", "which", "whoami",
})  # fmt: skip
# Programs that are chores only with these arguments.
_ONLY_WITH = {
    "conda|mamba|micromamba": r"(?!run\b)",
    "uv|poetry|pixi": r"(sync|install|pip|venv)\b",
    "python[0-9.]*": r"(-V|--version|-m (pip|venv|torch.utils.collect_env)\b|-c .\s*(import [\w., ]+[;\s]+)*print\()",
    # A second copy of a checkpoint would replace the run's own progress.
    "cp|rsync": r"(?!.*(--delete|ckpt|checkpoint|\.pth?\b|\.safetensors))",
    "eval": r"\"?\$\(.*\b(hook|init|shellenv)\b",
    "command": r"-v\b",
    "git": r"(status|log|rev-parse|diff|branch|describe|show)\b",
    "scontrol": r"show\b",
    "wandb|huggingface-cli": r"(login|online|offline)\b",
}


def is_chore(words: list[ShellWord]) -> bool:
    """`words` are a simple command, from its program on."""
    words = started_by(words)
    program = bash.program_name(words[0])
    arguments = " ".join(word.text for word in words[1:])
    if re.match(r"\(\(|\d*[<>]", words[0].text):  # arithmetic, or the redirection that ends a block
        return True
    for names, harmless in _ONLY_WITH.items():
        if re.fullmatch(names, program):
            return bool(re.match(harmless, arguments, re.DOTALL))
    return program in CHANGE_THE_SHELL or program in _LEAVE_THE_SHELL_ALONE


def started_by(words: list[ShellWord]) -> list[ShellWord]:
    """The command that `srun` or `env` starts, or else the command itself."""
    program = bash.program_name(words[0])
    rest = []
    if program == "srun":
        rest = split_srun(words)[1]
    elif program == "env":
        rest = program_words(words[1:])
    return started_by(rest) if rest and not re.match(r"\d*[<>]", rest[0].text) else words
