"""Warnings about a job that is valid, but probably not what its author meant.

Each check yields a key, and a sentence that goes on from the key's name. `submit` prints them, and goes ahead.
"""

import re
from collections.abc import Iterator

from clusterrun.spec.checks.cpus import cpu_warnings
from clusterrun.spec.checks.launchers import launcher_warnings
from clusterrun.spec.checks.torchless_python import torchless_python_warnings
from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job
from clusterrun.spec.reading.documents import Document
from clusterrun.spec.reading.values import suggest
from clusterrun.spec.sbatch.options import OPTIONS, STANDS_ALONE, full_name
from clusterrun.spec.shell.bash_text import skeleton
from clusterrun.spec.shell.placeholders import BUILT_IN, code_of, end_of_arguments, names_in, uses
from clusterrun.spec.shell.statements import commands_of, training_score

_UNSEEN = "so the watchdog can't see the program's steps"
_ISOLATED_PYTHON = re.compile(
    r"(?:^|[\s/;&|(])python[0-9.]*(?:\s+(?:-[WX]\s*\S+|-[A-Za-z]+))*?\s+(-[bBdiOPqsuv]*[IES])"
)
_OF_AN_ATTEMPT = ("batch_size", "accumulation", "attempt", "node_rank")
_SET_BY_CLUSTERRUN = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE")


def advise(job: Job, partition: Partition, document: Document, *, asks_slurm: bool) -> list[str]:
    """Every warning for a job, each beginning with the file and the line.

    A local run asks SLURM for nothing, and nor does one inside an allocation that is there already.
    """
    found = [
        *_batch_warnings(job),
        *_probe_warnings(job),
        *torchless_python_warnings(job, partition),
        *_launch_warnings(job, document),
        *(cpu_warnings(job, partition, document) if asks_slurm else ()),
        *_last_command_warnings(job),
        *_placeholder_warnings(job),
        *_directive_warnings(job, partition, document),
    ]
    warnings = [f"{document.origin(tuple(key.split('.')))}: {key} {text}" for key, text in found]
    return warnings + [document.describe(key, text) for key, text in _bare_number_warnings(document)]


def _batch_warnings(job: Job) -> Iterator[tuple[str, str]]:
    """A command that takes only one of the size and the accumulation, so that a shrink changes the experiment."""
    takes_size = uses(job.command, job.env, "batch_size")
    takes_accumulation = uses(job.command, job.env, "accumulation")
    if job.batch.size and takes_accumulation and not takes_size:
        outcome = "unless it reads CLUSTERRUN_BATCH_SIZE, a shrink will save no memory and raise the effective batch"
        yield "command", f"takes {{accumulation}} but no {{batch_size}}: {outcome}."
    if job.batch.size and takes_size and not takes_accumulation:
        outcome = (
            "a shrink will change the effective batch"
            if job.batch.allow_effective_change
            else "the run will stop rather than change the effective batch"
        )
        yield (
            "command",
            f"takes the batch size but no {{accumulation}}: unless it uses Loop or an integration, {outcome}.",
        )


def _probe_warnings(job: Job) -> Iterator[tuple[str, str]]:
    """A command that keeps the probe, which arrives through PYTHONPATH, out of the program."""
    code = code_of(job.command)
    assignments = re.findall(r"(?<![\w$])PYTHONPATH=((?:\"[^\"]*\"|'[^']*'|[^\s;])*)", code)
    if any(not re.search(r"\$\{?PYTHONPATH", value) for value in assignments):
        yield "command", f"overwrites PYTHONPATH, {_UNSEEN}. Keep it, as in PYTHONPATH=src:$PYTHONPATH."
    if re.search(r"\b(?:unset|env -u) +PYTHONPATH\b|\benv -i\b", code):
        yield "command", f"clears PYTHONPATH, {_UNSEEN}. Keep it."
    if isolated := _ISOLATED_PYTHON.search(code):
        yield "command", f"runs python with {isolated[1]}, which skips the probe, {_UNSEEN}. Drop that option."


def _launch_warnings(job: Job, document: Document) -> Iterator[tuple[str, str]]:
    """A job that does for itself what clusterrun does to start the ranks."""
    code = code_of(job.command)
    if re.search(r"(?:^|[;&|(\n])\s*srun\s", code):
        yield "command", "calls srun, but clusterrun already starts it on every node. Drop srun and its options."
    yield from (("command", text) for text in launcher_warnings(job, code))
    if document.get(("resources", "gpu_type")) and not job.resources.gpus_per_node:
        yield "resources.gpu_type", "has no effect without GPUs. Set resources.gpus_per_node."
    for name in _SET_BY_CLUSTERRUN:
        if name in job.env:
            yield f"env.{name}", "is a variable that clusterrun sets for each attempt. Remove it."


def hides_status_in_pipe(command: str) -> bool:
    """Whether the command pipes into tee without `pipefail`, so that its exit status is tee's."""
    return bool(re.search(r"(?<!\|)\|&?\s*tee\b", skeleton(command))) and "pipefail" not in command


def _last_command_warnings(job: Job) -> Iterator[tuple[str, str]]:
    """A command that doesn't end with the training. Its last part gives the exit status, and gets `resume.args`."""
    if not isinstance(job.command, str):
        return
    if hides_status_in_pipe(job.command):
        yield "command", "pipes into tee, which makes a crash look like success. Start it with `set -o pipefail;`."
    script = job.command[: end_of_arguments(job.command)]
    commands = commands_of(script)
    scores = [training_score(words) for words in commands]
    if not commands or scores[-1] == max(scores):
        return
    last = commands[-1][0]  # the program of the last command
    if job.resume and job.resume.args and not uses(job.command, {}, "resume_args"):
        yield (
            "resume.args",
            f"will go to `{last.text}`, which ends the command. Write {{resume_args}} where they belong.",
        )
    is_unconditional = not skeleton(script)[: last.start].rstrip().endswith(("&&", "|"))
    if is_unconditional and last.text in ("echo", "date") and not re.search(r"\bset -\w*e|\bexit\b", script):
        yield "command", f"ends in `{last.text}`, which makes a crash look like success. Join the commands with `&&`."


def _placeholder_warnings(job: Job) -> Iterator[tuple[str, str]]:
    """Placeholders that are misspelt, unused, or in a place where nothing fills them."""
    texts = {"command": code_of(job.command)}
    texts |= {"before": code_of("\n".join(job.before)), "after": code_of("\n".join(job.after))}
    if job.resume:
        texts |= {"resume.args": job.resume.args, "resume.glob": job.resume.glob}
    texts |= {f"env.{name}": value for name, value in job.env.items()}
    known = (*BUILT_IN, *job.vars)
    for key, text in texts.items():
        for name in dict.fromkeys(re.findall(r"(?<!\$)\{\s?([\w.-]+)\s?\}", text)):
            if f"{{{name}}}" not in text or name not in known:
                meant = suggest(name.removeprefix("vars."), known)
                if meant:
                    yield key, f"has {name!r} in braces, which is left as it is. Did you mean {{{meant}}}?"
        if key in ("before", "after"):
            for name in (name for name in names_in(text) if name in _OF_AN_ATTEMPT):
                yield key, f"holds {{{name}}}, which is left as it is: it has a value only in an attempt."
        if key.startswith("env.") and (variable := re.search(r"\$\{?[A-Za-z_]\w*\}?|^~(?=/)", text)):
            yield key, f"holds {variable[0]}, which is not expanded there. Export it in `setup` instead."
    used = {name for text in texts.values() for name in names_in(text)}
    for name in job.vars:
        if name not in used:
            yield f"vars.{name}", f"has no effect, as neither command nor env holds {{{name}}}."
    for key, lines in (("setup", job.setup), ("stage", job.stage)):
        for name in dict.fromkeys(names_in(code_of("\n".join(lines)))):
            if name in known:
                places = "command, env, resume, before and after"
                yield key, f"holds {{{name}}}, but placeholders are filled only in {places}."


def _directive_warnings(job: Job, partition: Partition, document: Document) -> Iterator[tuple[str, str]]:
    """Directives that are misspelt, or have no effect."""
    for spelling, written in (document.data.get("sbatch") or {}).items():
        name = full_name(spelling)
        if name not in OPTIONS and name not in partition.sbatch and (meant := suggest(name, OPTIONS, 0.85)):
            yield f"sbatch.{spelling}", f"is not a standard option of sbatch. Did you mean {meant}?"
        elif written is None and name in STANDS_ALONE - {"requeue", *partition.sbatch}:
            yield f"sbatch.{spelling}", f"is empty, which removes the directive. Write `{spelling}: true` to set it."
    if partition.memory_request == "none" and document.get(("resources", "memory")):
        yield "resources.memory", "is left out of the script, as this partition takes no request for memory."


def _bare_number_warnings(document: Document) -> Iterator[tuple[tuple[str, ...], str]]:
    """Numbers without a unit that were probably meant in another unit, such as `memory: 32`."""
    rules = (  # the key, a spelling that misleads, and how it is read
        ("resources.time", r"[0-9]+:[0-9]+", "minutes:seconds. For hours and minutes, add `:00`"),
        ("resources.memory", r"[1-9][0-9]{0,2}", "megabytes. For gigabytes, add G"),
        ("watchdog.pause_timeout", r"[0-9]{1,2}", "seconds. For minutes, add m"),
        ("watchdog.startup_timeout", r"[0-9]{1,2}", "seconds. For minutes, add m"),
        ("watchdog.busy_timeout", r"[0-9]{1,2}", "seconds. For hours, add h"),
    )
    for name, pattern, reading in rules:
        key = tuple(name.split("."))
        if re.fullmatch(pattern, str(document.get(key))):
            yield key, f"which is read as {reading}."
