"""Mistakes that span several keys of a job, and would otherwise show only after the wait in the queue."""

import re
import shutil
import subprocess
from collections.abc import Iterator

from clusterrun.errors import BadInput, Mistake
from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job
from clusterrun.spec.shell.placeholders import (
    ALWAYS,
    OF_CHECKPOINT,
    code_of,
    command_argv,
    end_of_arguments,
    names_in,
    uses,
)


def check_job(job: Job) -> None:
    for mistake in (*_batch(job), *_resources(job), *_resume(job), *_bash(job)):
        raise mistake


def check_site(partition: Partition) -> None:
    for key, lines in (("setup", partition.setup), ("health_check", partition.health_check)):
        if problem := syntax_error("\n".join(lines)):
            raise BadInput(
                f"The cluster file's {key} is {list(lines)}, which bash can't parse: {problem}.\n"
                "Check its quotes and brackets. `clusterrun cluster show` names the file."
            )


def _batch(job: Job) -> Iterator[Mistake]:
    size = job.batch.size
    ranks = job.world_size
    if size is None:
        texts = (code_of(job.command), *job.env.values(), job.resume.args if job.resume else "")
        for name in ("batch_size", "accumulation"):
            if any(name in names_in(text) for text in texts):
                yield Mistake("batch.size", f"but the job uses {{{name}}}.\nAdd `batch: {{size: 32}}`, with your size.")
    elif job.batch.scope == "global" and size % ranks:
        nearest = max(ranks, size // ranks * ranks)
        yield Mistake(
            "batch.size",
            f"but under `scope: global` the {ranks} ranks must share it evenly.\n"
            f"Choose a multiple of {ranks}, like {nearest}.",
        )


def _resources(job: Job) -> Iterator[Mistake]:
    for directive, key in (("mem-per-cpu", "memory"), ("mem-per-gpu", "memory"), ("cpus-per-gpu", "cpus_per_task")):
        if job.sbatch.get(directive) and getattr(job.resources, key) is not None:
            yield Mistake(("sbatch", directive), f"but resources.{key} is set too.\nKeep one of the two.")


def _resume(job: Job) -> Iterator[Mistake]:
    for name in OF_CHECKPOINT:
        if name in names_in(code_of(job.command)):
            yield Mistake("command", f"but {{{name}}} has no value on a first start.\nMove it to resume.args.")
    if not (job.resume and job.resume.args and isinstance(job.command, str)):
        return
    at = end_of_arguments(job.command)
    start = job.command[:at]
    rest = job.command[at:]
    if not uses(job.command, {}, "resume_args") and (
        re.search(r"(?:&|[;&\n]\s*(?:wait|fi|done|esac|\}))\Z", start) or syntax_error(f"{start} x{rest}")
    ):
        yield Mistake("command", "whose end can't take resume.args.\nWrite {resume_args} where they belong.")


def _bash(job: Job) -> Iterator[Mistake]:
    scripts = {key: "\n".join(getattr(job, key)) for key in ("setup", "stage", "before", "after")}
    if isinstance(job.command, str):
        values = dict.fromkeys((*ALWAYS, *OF_CHECKPOINT), "1") | job.vars
        try:
            scripts["command"] = command_argv(job.command, values)[-1]
        except BadInput as error:
            yield Mistake("command", f"but {error}")
    elif len(job.command[0].split()) > 1 and not shutil.which(job.workdir / job.command[0]):
        yield Mistake(
            "command",
            f"but a list is one word an item, and no program is called {job.command[0]!r}.\n"
            "Write the command as a string, or start it with `command: |` for several lines.",
        )
    for key, script in scripts.items():
        if problem := syntax_error(script):
            yield Mistake(key, f"which bash can't parse: {problem}.\nCheck its quotes and brackets.")


def syntax_error(script: str) -> str | None:
    """What bash says on reading the script, without running any of it."""
    bash = shutil.which("bash")
    if not script or not bash:
        return None
    reply = subprocess.run([bash, "-O", "extglob", "-n"], input=script.encode(), capture_output=True, env={})
    first_line = reply.stderr.decode(errors="replace").partition("\n")[0]
    # An unended here-document is only a warning to bash, but it would swallow the rest of the sbatch script.
    return first_line.removeprefix(f"{bash}: ") or None
