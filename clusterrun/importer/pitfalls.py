"""Finds the words of a script that would mean something else in a job, and for which `variables.py` has no remedy."""

import re
from collections.abc import Iterator, Mapping, Sequence

from clusterrun.importer import bash
from clusterrun.importer.findings import Findings, quoted
from clusterrun.importer.launch_line import LaunchLine
from clusterrun.importer.resources import TORCHRUN, Layout
from clusterrun.importer.steps import Steps
from clusterrun.importer.variables import CPUS_FOR_SRUN
from clusterrun.spec.shell.bash_text import skeleton
from clusterrun.spec.shell.placeholders import BUILT_IN, code_of, names_in
from clusterrun.spec.shell.statements import Statement

# SLURM's variables that `setup` is known to see as the script did, unless `changed_by_the_job` names them.
_SAME_IN_SETUP = re.compile(
    r"SLURM_(JOB_?ID|NNODES|NODELIST|NTASKS|NPROCS|NTASKS_PER_NODE|CPUS_PER_TASK|(CPUS|GPUS)_ON_NODE|PROCID|NODEID"
    r"|LOCALID|TMPDIR|CLUSTER_NAME|SUBMIT_(DIR|HOST)|MEM_PER_(NODE|CPU)"
    r"|JOB_(NUM_NODES|NODELIST|CPUS_PER_NODE|GPUS|PARTITION|ACCOUNT|QOS|USER|UID))"
)
_READ_BY_SRUN = re.compile(r"SLURM_(?!EXPORT_ENV|CPU_BIND|TMPDIR)\w+|SRUN_CPUS_PER_TASK")
_READ_BY_LIBRARIES = re.compile(
    r"(NCCL|OMP|MKL|WANDB|TORCH|PYTORCH|GLOO)_\w+|HF_(HOME|\w+_OFFLINE)|CUDA_\w+|PYTHON[A-Z]+"
)
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK")
_NEW_IN_EACH_ALLOCATION = re.compile(r"SLURM_JOB_?ID|\$\{?RANDOM\b|\$\$|[(`]\s*(date|mktemp|uuidgen)\b")
_LOOKS_FOR_A_CHECKPOINT = re.compile(
    r"(?=.*(\[\s+(!\s+)?-[defs]\s|[(`](ls|find)\s))(?=.*(ckpt|checkpoint|resume))", re.IGNORECASE | re.DOTALL
)
_BATCH_OPTION = re.compile(r"(?<!\S)-{0,2}[\w.-]*(?<!eval.)batch[_-]?size[= ](?:[0-9]+|\"?\$\S+)")


def check_words(steps: Steps, launch: LaunchLine, changed: Mapping[str, str | None], findings: Findings) -> None:
    """`changed` are SLURM's variables that differ in the job, as `changed_by_the_job` gives them."""
    command = Statement(launch.command, launch.line)
    in_other_shells = [*steps.before, command, *steps.after]
    for statement in (*steps.setup, *in_other_shells):
        if not bash.only_prints(statement.text) and not CPUS_FOR_SRUN.fullmatch(statement.text):
            for problem in (*_about_the_script(statement.text), *_about_slurm(statement.text, changed)):
                findings.mark(statement.line, problem)
    for statement in in_other_shells:
        for name in names_in(code_of(statement.text)):
            if name in BUILT_IN:
                findings.mark(statement.line, f"a job fills in {{{name}}}. To keep it as text, set it in `setup`.")
        if re.search(r"\$\{!\w+\}", bash.expanded(statement.text)):
            findings.mark(statement.line, "`${!...}` may name a variable that is not handed on. Read it in `setup`.")


def _about_the_script(text: str) -> Iterator[str]:
    visible = bash.expanded(text)
    if not bash.function_name(text) and (found := re.search(r"\$[1-9@*#]|\$\{[1-9@*][^}]*\}|\bgetopts\b", visible)):
        yield f"`{found[0]}` reads the script's arguments, and a job has none. Write the values in, or use `vars`."
    if found := re.search(r"\$0|\$\{0\b[^}]*\}|BASH_SOURCE|scontrol show job.*Command", visible):
        yield f"`{found[0]}` gives the script's own path, and a job has another. Write the path from `workdir`."
    if re.search(r"^(export\s+)?\w+=[\"'][^\"']*\bPYTHONPATH=", text):
        yield (
            "this string sets PYTHONPATH, and may drop the folder through which clusterrun watches the program. Set "
            "PYTHONPATH on a line of its own instead, also for `clusterrun run`."
        )


def _about_slurm(text: str, changed: Mapping[str, str | None]) -> Iterator[str]:
    for name in bash.read_variables(text):
        is_unknown = changed[name] is None if name in changed else not _SAME_IN_SETUP.fullmatch(name)
        if name.startswith("SLURM_ARRAY_"):
            yield f"${name} is empty, as a run is no job array. Use a key of `vars` in `command`, and `submit --sweep`."
        elif name.startswith("SLURM_") and is_unknown:
            yield f"${name} may have another value in the job. Write in the value that you mean."
    # In quotes or behind a backslash, a name is for another program to read, and can't be renamed.
    for name in re.findall(r"\bSLURM_\w+", bash.renamed(code_of(text), dict.fromkeys(changed, "_"))):
        if name in changed and name not in bash.assigned(text):
            yield f"{name} is passed on by name, and has another value in the job. Write in the value that you mean."
    for name in bash.assigned(text):
        if _READ_BY_SRUN.fullmatch(name):
            yield f"{name} is changed here, which would bear on clusterrun's own srun. Change it in `command` instead."


def check_environment(
    setup: Sequence[Statement], launch: LaunchLine, layout: Layout, known: Mapping[str, str], findings: Findings
) -> None:
    """Marks the variables that the program would newly see, and those that it would no longer see."""
    code = bash.unquoted("\n".join(statement.text for statement in setup))
    exported = set(re.findall(r"\w+", " ".join(re.findall(r"\b(?:export|declare -x)\s([^;\n]*)", code))))
    exports_all = re.search(r"\bset\s+(-\w*a|-o\s+allexport)", code)
    read = bash.read_variables("\n".join([*(statement.text for statement in setup), launch.command]))
    has_launcher = launch.torchrun_ranks or re.search(r"torchrun|torch\.distributed|accelerate", launch.command)
    for statement in setup:
        for name in bash.assigned(statement.text):
            is_from_slurm = name == "CUDA_VISIBLE_DEVICES" and layout.gpus_per_node
            is_exported = exports_all or name in exported or is_from_slurm
            is_set_alone = re.search(rf"(^|[;\n])\s*{name}=\S*\s*($|[;\n])", skeleton(statement.text))
            is_the_same = name == "WORLD_SIZE" and layout.launch == "ranks" and known.get(name) == str(layout.copies)
            if name in _OF_A_RANK and is_exported and not has_launcher and not is_the_same:
                findings.mark(
                    statement.line,
                    f"the program won't see this {name}: clusterrun sets the ranks' variables itself, as torchrun "
                    "does. If it needs this value, set it at the start of `command`.",
                )
            elif _READ_BY_LIBRARIES.fullmatch(name) and is_set_alone and not is_exported and name not in read:
                findings.mark(
                    statement.line,
                    f"the script does not export {name}, so it may have had no effect. `setup` exports every "
                    "variable. Remove the line, unless you want its effect.",
                )


def check_command(launch: LaunchLine, layout: Layout, findings: Findings) -> None:
    """Marks what the script's shell did once, and the command would do in each rank and each attempt."""
    visible = re.sub(r"\$\(pwd\)|`pwd`", "", bash.expanded(re.sub(r"`#[^`]*`", "", launch.command)))
    if found := re.search(r"[$<]\((?!\()[^)]*\)?|`[^`]*`|\$\$|\$[?!]", visible):
        findings.mark(
            launch.line,
            f"{quoted(found[0].strip('`'))} was worked out once. The command would do so in each rank and attempt. "
            "Set a variable to it in `setup`, and use that.",
        )
    top_level = skeleton(launch.command).replace(">/dev/null", "").replace("> /dev/null", "")
    overwrites = re.search(r"(?<![>])>(?![>&])|>&\s*[^\d\s]|\btee\s+(?!-a|--append)", top_level)
    if overwrites and layout.copies > 1:
        findings.mark(
            launch.line,
            "each rank would overwrite the file that the output goes to. Remove the redirection, as `clusterrun logs` "
            "has every rank's output, or append with `tee -a`.",
        )
    elif re.search(r">(?!&\d)", top_level):
        findings.note(launch.line, "clusterrun can't read errors in output that goes to a file. Use `| tee -a FILE`.")


def check_torchrun(setup: Sequence[Statement], launch: LaunchLine, layout: Layout, findings: Findings) -> None:
    """A torchrun that stays takes its number of nodes from clusterrun, unless it is given one."""
    everything = "\n".join([*(statement.text for statement in setup), launch.command])
    if layout.nodes > 1 and TORCHRUN.search(launch.command) and not re.search(r"--nnodes|PET_NNODES", everything):
        findings.mark(
            launch.line,
            "without --nnodes, torchrun trained on each node alone. In the job it is told of all the nodes. Check "
            "that you want them joined, and remove any --standalone.",
        )


def advise_on_command(setup: Sequence[Statement], launch: LaunchLine, findings: Findings) -> None:
    """Notes what keeps a faithful job from recovering as well as it could."""
    fresh: set[str] = set()
    for statement in setup:
        if _is_new_in_each_allocation(statement.text, fresh):
            fresh.update(name for name in bash.assigned(statement.text) if "PORT" not in name.upper())
    if _is_new_in_each_allocation(launch.command, fresh):
        findings.note(
            launch.line,
            "an argument holds the job's id, the date or a random value, which a new allocation changes. If it names "
            "the checkpoints' folder, use {run_id} there.",
        )
    searches = [statement.text for statement in setup if _LOOKS_FOR_A_CHECKPOINT.match(statement.text)]
    if set(bash.assigned("\n".join(searches))).intersection(bash.read_variables(launch.command)):
        findings.note(
            launch.line,
            "`setup` looks for a checkpoint once in each allocation, so a restart inside one would miss the newest. "
            "Use the job's `resume` instead.",
        )
    if option := _BATCH_OPTION.search(launch.command):
        findings.note(launch.line, f"to let `{option[0]}` shrink, write {{batch_size}} there and set batch.size.")
    if re.search(r"\b(apptainer|singularity)\s+(exec|run)\b", launch.command):
        findings.note(launch.line, "clusterrun may not see into this container. Name the image under `container`.")


def _is_new_in_each_allocation(text: str, fresh: set[str]) -> bool:
    text = re.sub(r"--rdzv[_-]id[= ]\S+", "", text)  # meant to be new
    return bool(_NEW_IN_EACH_ALLOCATION.search(bash.expanded(text)) or fresh.intersection(bash.read_variables(text)))
