"""Takes srun and torchrun off the line that starts the training, since clusterrun starts the ranks itself."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clusterrun.importer import bash
from clusterrun.importer.constants import as_count, value_of
from clusterrun.importer.directives import Shape
from clusterrun.importer.findings import Findings, quoted
from clusterrun.importer.srun import SrunOption, split_srun
from clusterrun.importer.torchrun import torchrun_ranks
from clusterrun.spec.shell.statements import ShellWord, Statement

_SRUN_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task")
# These bear on srun's output, on where a task is pinned, and on how a step ends. The tasks are the same without them.
_SRUN_HARMLESS = frozenset({
    "cpu-bind", "error", "job-name", "kill-on-bad-exit", "label", "mem-bind", "output", "overlap", "quiet",
    "unbuffered", "verbose", "wait",
})  # fmt: skip
_SRUN_DEFAULTS = re.compile(r"--export[= ]ALL|--mpi[= ]none|--jobid[= ]\"?\$\{?SLURM_JOB_?ID\}?\"?")
STARTS_TASKS = re.compile(r"(?<![\w.-])(?<!\$\()(srun|mpirun|mpiexec)(?![\w./-])")  # that of `$(srun ...)` has ended
_SET_BY_TORCHRUN = re.compile(r"\b(MASTER_ADDR|MASTER_PORT|RANK|LOCAL_RANK|WORLD_SIZE)=")
_SET_BY_SRUN = re.compile(r"\b(SLURM_\w+|SRUN_\w+|\w+_VISIBLE_DEVICES)=")


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the script means for its launch line."""

    allocated: Shape
    directives: Mapping[str, str | None]
    known: Mapping[str, str]  # the variables whose values are certain
    hides_gpus: bool  # whether it sets CUDA_VISIBLE_DEVICES
    functions: Collection[str]
    task_starters: Collection[str]  # the variables that hold `srun` or `mpirun`
    folders: Sequence[Path]  # from which a relative path may be meant


@dataclass
class LaunchLine:
    """The statement that starts the training: its command without launchers, and what those asked for."""

    command: str
    line: int
    by_srun: bool = False
    srun_counts: dict[str, int] = field(default_factory=dict)
    srun_left_out: list[SrunOption] = field(default_factory=list)  # those that may matter
    container: dict[str, str] = field(default_factory=dict)  # Pyxis's options
    torchrun_ranks: int | None = None  # on each node, where torchrun was taken off

    @property
    def words(self) -> list[ShellWord]:
        """The command from its program on, up to any pipe."""
        return next(iter(bash.commands(self.command)), [])


def read_launch_line(statement: Statement, surroundings: Surroundings, *, keeps_torchrun: bool = False) -> LaunchLine:
    launch = LaunchLine(statement.text, statement.line)
    if statement.is_compound:
        return launch
    _take_off_srun(launch, surroundings)
    if not keeps_torchrun:
        _take_off_torchrun(launch, surroundings)
    return launch


def _take_off_srun(launch: LaunchLine, surroundings: Surroundings) -> None:
    words = launch.words
    if bash.program_name(words[0]) != "srun":
        return
    options, rest = split_srun(words)
    if not rest:
        return
    launch.by_srun = True
    for option in options:
        value = value_of(option.value, surroundings.known)
        count = as_count(value)
        if option.name in _SRUN_COUNTS and count:
            launch.srun_counts[option.name] = count
        elif option.name.startswith(("container-", "no-container-")):
            launch.container[option.name] = value or option.value
        elif value and value == surroundings.directives.get(option.name):
            continue  # srun inherits it anyway
        elif option.name not in _SRUN_HARMLESS and not _SRUN_DEFAULTS.fullmatch(option.written):
            launch.srun_left_out.append(option)
    launch.command = launch.command[: words[0].start] + launch.command[rest[0].start :]


def _take_off_torchrun(launch: LaunchLine, surroundings: Surroundings) -> None:
    words = launch.words
    if not words:
        return
    prefix = launch.command[: words[0].start]
    if _SET_BY_TORCHRUN.search(prefix):  # torchrun overrides these for its ranks, and clusterrun could not
        return
    hides_gpus = surroundings.hides_gpus or "VISIBLE_DEVICES=" in prefix
    allocated = surroundings.allocated
    ranks = torchrun_ranks(words, surroundings.known, allocated.nodes, None if hides_gpus else allocated.gpus_per_node)
    if ranks:
        launch.torchrun_ranks = ranks.per_node
        launch.command = prefix + ranks.program + launch.command[ranks.end :]


def check_launch_line(launch: LaunchLine, surroundings: Surroundings, findings: Findings) -> None:
    """Marks a command of which it can't be seen what it starts, or that starts tasks of its own."""
    line = launch.line
    if launch.srun_left_out:
        options = " ".join(option.written for option in launch.srun_left_out)
        findings.mark(
            line,
            f"srun's `{options}` is left out. Check that `resources` gives the same tasks. The cluster file's "
            "`srun_args` can pass other options on.",
        )
    words = launch.words
    if not words:
        return
    if hidden := _what_hides_the_program(words, surroundings):
        findings.mark(
            line,
            f"the program is hidden in {hidden}, so its launcher and its batch size can't be seen. Write it out in "
            "`command`, without srun, and check `launch` and `resources`.",
        )
    elif nested := STARTS_TASKS.search(bash.unquoted(launch.command)):
        findings.mark(
            line,
            f"`{nested[1]}` stays in the command, where it would start tasks inside one of clusterrun's. Remove it, "
            "and give the number of ranks in `resources`.",
        )
    others = [other for other in bash.commands(launch.command)[1:] if other[0].text != "tee"]
    if others:
        findings.mark(
            line, f"`{others[0][0].text}` shares the training's line, and would run with each rank. Check `command`."
        )
    if launch.by_srun and (setting := _SET_BY_SRUN.search(launch.command[: words[0].start])):
        findings.mark(line, f"{setting[1]} was set for srun, and would now reach the program. Remove it, or keep it.")


def _what_hides_the_program(words: list[ShellWord], surroundings: Surroundings) -> str | None:
    first = words[0]
    texts = " ".join(word.text for word in words)
    if first.text in surroundings.functions:
        return f"the function `{first.text}`"
    if first.text == "eval" or re.search(r"(?<![^\s/])(ba|z)?sh (-\S+ )*(-\w*c\w*\b|<<)", texts):
        return quoted(texts)
    for name in bash.read_variables(texts):
        if name in surroundings.task_starters:
            return f"`${name}`"
    if re.search(r"[$`]", bash.program_name(first)):
        value = value_of(first.text, surroundings.known)
        if value is None or re.search(r"\b(ba)?sh$", value):
            return quoted(first.text)
    return None
