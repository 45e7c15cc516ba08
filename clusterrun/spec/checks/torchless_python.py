"""Warns of a job whose `python` would be clusterrun's own, where that has no torch, as in a light install."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job
from clusterrun.spec.shell.placeholders import code_of


def torchless_python_warnings(job: Job, partition: Partition) -> Iterator[tuple[str, str]]:
    """Only where nothing can change what `python` means. Otherwise the install tells the job, once it runs."""
    runs_other_lines = job.setup or partition.setup or partition.template
    sets_a_path = {"PATH", "PYTHONPATH"} & {*job.env, *partition.env}
    if runs_other_lines or sets_a_path or job.container:
        return
    program = next(iter(code_of(job.command).split()), "")
    if program not in ("python", "python3") or not _is_ours(program):
        return
    from clusterrun.optional_dependencies import has_torch

    if not has_torch():
        remedy = "Activate your own environment before you submit, or in `setup`."
        yield "command", f"runs `{program}`, which here is clusterrun's own, without torch. {remedy}"


def _is_ours(program: str) -> bool:
    """Workers put our own folder last on the program's PATH."""
    our_bin = Path(sys.executable).parent
    found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), str(our_bin)]))
    return found is not None and Path(found).parent == our_bin
