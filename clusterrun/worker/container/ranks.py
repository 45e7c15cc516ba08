"""Starts a task's program in the job's container, with the probe."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from clusterrun.runs.code import bash_scripts
from clusterrun.runs.layout import CodeDir
from clusterrun.runs.live.orders import Launch
from clusterrun.worker.container.contained import Contained
from clusterrun.worker.container.starting import Request
from clusterrun.worker.container.variables import for_the_program
from clusterrun.worker.environment import given_variables, job_environment, program_argv


def start_rank(
    launch: Launch, task: int, inherited: Mapping[str, str], log: int, channel: Path, probe: Path
) -> Contained:
    container = launch.container
    assert container
    env = job_environment(launch, task, inherited, channel=channel)
    variables = for_the_program(container, env, given_variables(launch, task))
    variables.in_front["PYTHONPATH"] = os.pathsep.join(filter(None, [str(probe), variables.in_front.get("PYTHONPATH")]))
    bash_env = bash_scripts.variables(CodeDir(Path(launch.snapshot)), {})["BASH_ENV"] if launch.snapshot else ""
    # The run directory also holds the snapshot and the integrations' checkpoints.
    folders = [launch.env["CLUSTERRUN_RUN_DIR"]]
    request = Request(program_argv(launch, task), launch.workdir, env, variables, folders, bash_env)
    return Contained(container, request, inherited, log, channel)
