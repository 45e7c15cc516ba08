"""Takes `srun` and `torchrun` off a launch line, since clusterrun starts the ranks itself."""

import re
from dataclasses import dataclass, field

from clusterrun.spec.sbatch.header import Notes
from clusterrun.spec.sbatch.options import NEEDS_VALUE, SHORT
from clusterrun.spec.shell.bash_text import skeleton
from clusterrun.spec.shell.statements import Statement, Word, commands_of, program_words

_SRUN_SHORT_FLAGS = "EHIKkOQsluvXZ"
_SRUN_VALUED = NEEDS_VALUE | {
    "accel-bind", "bcast-exclude", "container-image", "container-mounts", "container-name", "container-workdir",
    "cpu-bind", "environment", "epilog", "het-group", "ignore-signals", "jobid", "mpi", "msg-timeout", "prolog",
    "relative", "slurmd-debug", "task-epilog", "task-prolog", "threads", "treewidth", "wait",
}  # fmt: skip
_TORCHRUN_FLAGS = ("standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
_TORCH_MODULES = ("torch.distributed.run", "torch.distributed.launch")


@dataclass
class Launch:
    command: str
    by_srun: bool = False
    srun_options: dict[str, str] = field(default_factory=dict)  # those that shape the tasks
    torchrun_ranks: str | None = None  # --nproc-per-node as written, where torchrun was taken off


def read_launch(statement: Statement, notes: Notes) -> Launch:
    launch = Launch(statement.text)
    if statement.is_compound:
        notes.add(statement.line, "the program runs inside a block, so all of it is the command: check it by hand.")
        return launch
    bones = skeleton(launch.command).rstrip()
    if bones.endswith("&"):
        launch.command = launch.command[: len(bones) - 1].rstrip()
        notes.add(statement.line, "the closing `&` is left out: the command must run in the foreground.")
    _take_off_srun(launch, statement.line, notes)
    _take_off_torchrun(launch, statement.line, notes)
    return launch


def _programs(command: str) -> list[list[Word]]:
    """The last first: in `srun prepare && srun train`, that is the one which counts."""
    return [words for words in map(program_words, reversed(commands_of(command))) if words]


def _take_off_srun(launch: Launch, line: int, notes: Notes) -> None:
    words = next((words for words in _programs(launch.command) if _name(words[0]) == "srun"), None)
    if words is None:
        return
    launch.by_srun = True
    at, dropped = 1, []
    while at < len(words) and re.match(r"-|\"?\$\{?SRUN_", words[at].text):
        first, text = at, words[at].text
        name, _, value = text.lstrip("-").partition("=")
        if re.match(r"-[A-Za-z]", text):
            name, value = SHORT.get(text[1], text[1]), text[2:]
            takes_next = not value and text[1] not in _SRUN_SHORT_FLAGS
        else:
            name = "ntasks-per-node" if name == "tasks-per-node" else name.replace("_", "-")
            takes_next = "=" not in text and name in _SRUN_VALUED
        if takes_next and at + 1 < len(words):
            at += 1
            value = words[at].text
        at += 1
        if name in ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task") and value.isdecimal():
            launch.srun_options[name] = value
        elif text != "--":
            dropped.append(" ".join(word.text for word in words[first:at]))
    if at >= len(words):
        notes.add(line, "no program was found after srun and its options: check the command by hand.")
        return
    if dropped:
        notes.add(line, f"srun's `{' '.join(dropped)}` is left out: the cluster file's srun_args can pass options on.")
    launch.command = launch.command[: words[0].start] + launch.command[words[at].start :]


def _take_off_torchrun(launch: Launch, line: int, notes: Notes) -> None:
    for words in _programs(launch.command):
        texts = [word.text for word in words]
        module = next((index for index, text in enumerate(texts[:4]) if text in _TORCH_MODULES), None)
        if _name(words[0]) == "torchrun":
            python, at = texts[0].replace("torchrun", "python") if "/" in texts[0] else "python", 1
        elif module and texts[module - 1] == "-m":
            python, at = " ".join(texts[: module - 1]), module + 1
        else:
            continue

        options: dict[str, str] = {}
        while at < len(words) and texts[at].startswith("-"):
            name, equals, value = texts[at].lstrip("-").partition("=")
            name = name.replace("_", "-")
            if not equals and name not in _TORCHRUN_FLAGS:
                at += 1
                value = "".join(texts[at : at + 1])
            options["nproc-per-node" if name.startswith("nproc") else name] = value
            at += 1
        if at >= len(words) or re.fullmatch(r"\"?\$\{?\w+(\[@\])?\}?\"?", texts[at]):
            return  # a variable may hold further options, so torchrun stays

        launch.torchrun_ranks = options.pop("nproc-per-node", "1")
        start = "" if "no-python" in options else f"{python} -m " if {"m", "module"} & set(options) else f"{python} "
        passes_rank = module and texts[module].endswith("launch") and "use-env" not in options
        program = f"{start}{texts[at]}{' --local-rank=$LOCAL_RANK' if passes_rank else ''}"
        launch.command = launch.command[: words[0].start] + program + launch.command[words[at].end :]
        dropped = [f"--{name}" for name in options if name not in ("m", "module", "no-python", "use-env")]
        also = f", and its {', '.join(dropped)} with it" if dropped else ""
        notes.add(line, f"torchrun is left out{also}: clusterrun starts the ranks, with the same variables.")
        return


def _name(word: Word) -> str:
    return word.text.rpartition("/")[2]
