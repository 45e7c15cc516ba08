"""Takes `srun` and `torchrun` off a launch line, since clusterrun starts the ranks itself."""

import re
from dataclasses import dataclass, field

from clusterrun.spec.sbatch.header import Notes
from clusterrun.spec.sbatch.options import NEEDS_VALUE, SHORT
from clusterrun.spec.shell.bash_text import skeleton
from clusterrun.spec.shell.statements import ShellWord, Statement, commands_of, program_words

_SRUN_SHORT_FLAGS = "EHIKkOQsluvXZ"
_SRUN_SHAPE_OPTIONS = ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task")
_SRUN_NEEDS_VALUE = NEEDS_VALUE | {
    "accel-bind", "bcast-exclude", "container-image", "container-mounts", "container-name", "container-workdir",
    "cpu-bind", "environment", "epilog", "het-group", "ignore-signals", "jobid", "mpi", "msg-timeout", "prolog",
    "relative", "slurmd-debug", "task-epilog", "task-prolog", "threads", "treewidth", "wait",
}  # fmt: skip
_TORCHRUN_FLAGS = ("standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
_TORCH_MODULES = ("torch.distributed.run", "torch.distributed.launch")


@dataclass
class LaunchLine:
    """The statement that starts the training: its command without launchers, and what those asked for."""

    command: str
    by_srun: bool = False
    srun_options: dict[str, str] = field(default_factory=dict)  # those that shape the tasks
    torchrun_ranks: str | None = None  # --nproc-per-node as written, where torchrun was taken off


def read_launch_line(statement: Statement, notes: Notes) -> LaunchLine:
    launch = LaunchLine(statement.text)
    if statement.is_compound:
        notes.add(statement.line, "the program runs inside a block, so all of it is the command: check it by hand.")
        return launch
    top_level = skeleton(launch.command).rstrip()
    if top_level.endswith("&"):
        launch.command = launch.command[: len(top_level) - 1].rstrip()
        notes.add(statement.line, "the closing `&` is left out: the command must run in the foreground.")
    _take_off_srun(launch, statement.line, notes)
    _take_off_torchrun(launch, statement.line, notes)
    return launch


def _programs(command: str) -> list[list[ShellWord]]:
    """Each simple command from its program on, the last first: in `srun prepare && srun train`, the last counts."""
    return [words for words in map(program_words, reversed(commands_of(command))) if words]


def _take_off_srun(launch: LaunchLine, line: int, notes: Notes) -> None:
    """Removes srun and its options from the command, and records the options that shape the tasks."""
    words = next((words for words in _programs(launch.command) if _program_name(words[0]) == "srun"), None)
    if words is None:
        return
    launch.by_srun = True
    dropped = []
    rest = words[1:]
    # A variable like $SRUN_ARGS is taken to hold options.
    while rest and re.match(r"-|\"?\$\{?SRUN_", rest[0].text):
        written = rest.pop(0).text
        name, value, takes_next_word = _srun_option(written)
        if takes_next_word and rest:
            value = rest.pop(0).text
            written += f" {value}"
        if name in _SRUN_SHAPE_OPTIONS and value.isdecimal():
            launch.srun_options[name] = value
        elif written != "--":
            dropped.append(written)
    if not rest:
        notes.add(line, "no program was found after srun and its options: check the command by hand.")
        return
    if dropped:
        notes.add(line, f"srun's `{' '.join(dropped)}` is left out: the cluster file's srun_args can pass options on.")
    launch.command = launch.command[: words[0].start] + launch.command[rest[0].start :]


def _srun_option(word: str) -> tuple[str, str, bool]:
    """An option's full name, the value in the same word, and whether its value is the next word instead."""
    if re.match(r"-[A-Za-z]", word):
        letter = word[1]
        value = word[2:]
        return SHORT.get(letter, letter), value, not value and letter not in _SRUN_SHORT_FLAGS
    name, equals, value = word.lstrip("-").partition("=")
    name = "ntasks-per-node" if name == "tasks-per-node" else name.replace("_", "-")
    return name, value, not equals and name in _SRUN_NEEDS_VALUE


def _take_off_torchrun(launch: LaunchLine, line: int, notes: Notes) -> None:
    """Replaces torchrun, or `python -m torch.distributed.run`, with plain Python, and records its number of ranks."""
    for words in _programs(launch.command):
        texts = [word.text for word in words]
        module_index = next((index for index, text in enumerate(texts[:4]) if text in _TORCH_MODULES), None)
        if _program_name(words[0]) == "torchrun":
            python = texts[0].replace("torchrun", "python") if "/" in texts[0] else "python"
            options, script = _torchrun_options(words[1:])
        elif module_index and texts[module_index - 1] == "-m":
            python = " ".join(texts[: module_index - 1])
            options, script = _torchrun_options(words[module_index + 1 :])
        else:
            continue
        if script is None or re.fullmatch(r"\"?\$\{?\w+(\[@\])?\}?\"?", script.text):
            return  # a variable may hold further options, so torchrun stays

        launch.torchrun_ranks = options.pop("nproc-per-node", "1")
        if "no-python" in options:
            program = script.text
        elif "m" in options or "module" in options:
            program = f"{python} -m {script.text}"
        else:
            program = f"{python} {script.text}"
        # The older torch.distributed.launch passes the rank as an argument, unless it is told --use-env.
        if module_index and texts[module_index].endswith("launch") and "use-env" not in options:
            program += " --local-rank=$LOCAL_RANK"
        launch.command = launch.command[: words[0].start] + program + launch.command[script.end :]
        dropped = [f"--{name}" for name in options if name not in ("m", "module", "no-python", "use-env")]
        also = f", and its {', '.join(dropped)} with it" if dropped else ""
        notes.add(line, f"torchrun is left out{also}: clusterrun starts the ranks, with the same variables.")
        return


def _torchrun_options(words: list[ShellWord]) -> tuple[dict[str, str], ShellWord | None]:
    """The options at the start of torchrun's arguments, and the word after them, which names the script."""
    options = {}
    rest = list(words)
    while rest and rest[0].text.startswith("-"):
        name, equals, value = rest.pop(0).text.lstrip("-").partition("=")
        name = name.replace("_", "-")
        if not equals and name not in _TORCHRUN_FLAGS and rest:
            value = rest.pop(0).text
        options["nproc-per-node" if name.startswith("nproc") else name] = value
    return options, (rest[0] if rest else None)


def _program_name(word: ShellWord) -> str:
    return word.text.rpartition("/")[2]
