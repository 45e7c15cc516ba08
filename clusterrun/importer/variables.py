"""Keeps the values that the script's variables had.

Three things would change them, and each has its remedy in a variable called SCRIPT_something:

- The job has another name, and may have other tasks. The start of `setup` states the script's old values.
- The script worked out its arguments in its own shell. A job does so in each rank, where srun and clusterrun have set
  variables such as SLURM_PROCID and MASTER_PORT afresh. The end of `setup` copies those that the arguments read.
- Bash can't export an array. The end of `setup` writes it down, and the command reads it back.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from clusterrun.importer import bash
from clusterrun.importer.directives import Directives, slurm_variables
from clusterrun.importer.resources import Layout
from clusterrun.importer.steps import Steps
from clusterrun.importer.torchrun import RANK_ARGUMENT
from clusterrun.spec.shell.statements import Statement

_SAME_IN_EVERY_STEP = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_TMPDIR", "SLURM_SUBMIT_DIR")
_SAME_IN_EVERY_RANK = (
    *_SAME_IN_EVERY_STEP,
    *("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_NTASKS", "SLURM_CPUS_PER_TASK"),
)
_SET_FOR_EACH_TASK = re.compile(
    r"SLURMD?_\w+|\w+_VISIBLE_DEVICES|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|HOSTNAME|RANDOM"
    r"|SECONDS|OLDPWD"
)
# This hands the job's own number on to srun, so it must read the job's and not the script's.
CPUS_FOR_SRUN = re.compile(r"export SRUN_CPUS_PER_TASK=\"?\$\{?SLURM_CPUS_PER_TASK\}?\"?\s*(#.*)?")


@dataclass(frozen=True)
class Lines:
    """The bash of a job file."""

    setup: list[str]
    before: list[str]
    command: list[str]
    after: list[str]


def changed_by_the_job(directives: Directives, layout: Layout, script_name: str) -> dict[str, str | None]:
    """SLURM's variables that may have another value in the job, each with the script's: None if that is not known."""
    old = slurm_variables(directives) | {"SLURM_JOB_NAME": directives.value("job-name") or script_name}
    new = {
        "SLURM_NTASKS": layout.copies,
        "SLURM_NPROCS": layout.copies,
        "SLURM_NTASKS_PER_NODE": layout.copies_per_node,
        "SLURM_CPUS_PER_TASK": layout.cpus_per_copy,
    }
    changed = {name: old.get(name) for name, value in new.items() if old.get(name) != (value and str(value))}
    # The cluster file decides in which of these ways a job asks for its GPUs.
    for name in ("SLURM_JOB_NAME", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"):
        changed[name] = old.get(name)
    old_cpus = int(old.get("SLURM_NTASKS", layout.nodes)) * int(old.get("SLURM_CPUS_PER_TASK", 1))
    if old_cpus != layout.copies * (layout.cpus_per_copy or 1):
        changed |= {"SLURM_CPUS_ON_NODE": None, "SLURM_JOB_CPUS_PER_NODE": None}
    if "chdir" in directives.options:
        changed["SLURM_SUBMIT_DIR"] = None
    return changed


def carry_variables(steps: Steps, command: str, changed: Mapping[str, str | None], *, by_srun: bool) -> Lines:
    lines = Lines(_texts(steps.setup), _texts(steps.before), [command], _texts(steps.after))
    lines = _with_old_values(lines, {name: value for name, value in changed.items() if value is not None})
    lines = _with_exports(lines)
    # srun sets this afresh, so it undid the script's own choice of GPUs only where the script used srun too.
    if not by_srun and "CUDA_VISIBLE_DEVICES" in bash.assigned("\n".join(lines.setup)):
        lines = replace(lines, command=['export CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"', *lines.command])
    return _with_arrays(_with_copies(lines))


def _texts(statements: Sequence[Statement]) -> list[str]:
    return [statement.text for statement in statements]


def _read_in(*sections: list[str]) -> list[str]:
    return bash.read_variables("\n".join(text for section in sections for text in section))


def _script_name(name: str) -> str:
    return "SCRIPT_" + name.removeprefix("SLURM_")


def _renamed(texts: list[str], names: Sequence[str]) -> list[str]:
    new_names = {name: _script_name(name) for name in names}
    return [text if CPUS_FOR_SRUN.fullmatch(text) else bash.renamed(text, new_names) for text in texts]


def _with_old_values(lines: Lines, old: Mapping[str, str]) -> Lines:
    setup = [text for text in lines.setup if not CPUS_FOR_SRUN.fullmatch(text)]
    read = _read_in(setup, lines.before, lines.command, lines.after)
    names = [name for name in read if name in old]
    opening = [f"{_script_name(name)}={shlex.quote(old[name])}  # what ${name} was in the script" for name in names]
    if "SLURM_SUBMIT_DIR" in read or any(map(bash.sourced_files, setup)):
        opening.append("SLURM_SUBMIT_DIR=$PWD")
    return Lines(
        [*opening, *_renamed(lines.setup, names)],
        _renamed(lines.before, names),
        _renamed(lines.command, names),
        _renamed(lines.after, names),
    )


def _with_exports(lines: Lines) -> Lines:
    """`setup` exports its variables through `set -a`, which the script or a file that it sources may turn off."""
    setup = "\n".join(lines.setup)
    if not any(map(bash.sourced_files, lines.setup)) and not re.search(r"\bset\s+\+(\w*a|o\s+allexport)", setup):
        return lines
    read = _read_in(lines.before, lines.command, lines.after)
    names = [name for name in read if not _SET_FOR_EACH_TASK.fullmatch(name)]
    return replace(lines, setup=[*lines.setup, f"export {' '.join(names)}"]) if names else lines


def _with_copies(lines: Lines) -> Lines:
    def set_afresh(texts: list[str], same: Sequence[str]) -> list[str]:
        return [name for name in _read_in(texts) if _SET_FOR_EACH_TASK.fullmatch(name) and name not in same]

    # The argument that torch.distributed.launch would add is the one that must differ from rank to rank.
    of_the_script = [text.replace(RANK_ARGUMENT, "") for text in lines.command]
    in_command = set_afresh(of_the_script, _SAME_IN_EVERY_RANK)
    in_before = set_afresh(lines.before, _SAME_IN_EVERY_STEP)
    in_after = set_afresh(lines.after, [*_SAME_IN_EVERY_STEP, *bash.assigned("\n".join(lines.after))])
    copies = [
        f'export {_script_name(name)}="${{{name}-}}"  # each task gets its own ${name}'
        for name in dict.fromkeys([*in_before, *in_command, *in_after])
    ]
    return Lines(
        [*lines.setup, *copies],
        _renamed(lines.before, in_before),
        _renamed(lines.command, in_command),
        _renamed(lines.after, in_after),
    )


def _with_arrays(lines: Lines) -> Lines:
    everything = "\n".join([*lines.setup, *lines.before, *lines.command, *lines.after])
    arrays = bash.arrays(everything) - {"PIPESTATUS", "BASH_SOURCE"}
    names = [name for name in _read_in(lines.before, lines.command, lines.after) if name in arrays]
    if not names:
        return lines

    def reading_them(texts: list[str]) -> list[str]:
        return ['eval "$SCRIPT_ARRAYS"', *texts] if arrays.intersection(_read_in(texts)) else texts

    written = f'export SCRIPT_ARRAYS="$(declare -p {" ".join(names)})"  # bash exports no arrays'
    return Lines(
        [*lines.setup, written], reading_them(lines.before), reading_them(lines.command), reading_them(lines.after)
    )
