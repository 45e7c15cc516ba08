"""Warnings for commands that make their own ranks. Only torchrun takes its place in the job from the environment."""

from __future__ import annotations

import re
from collections.abc import Iterator

from clusterrun.spec.job import Job
from clusterrun.spec.shell.statements import RANK_MAKERS

# `deepspeed` is also a package to install and a strategy to choose, so it counts only where a command begins.
_DEEPSPEED = re.compile(r"(?:^|[;&|(\n]|\bexec\s|\S\.sif\s|\brun\s)\s*(?:\w+=\S*\s+)*(?:\S*/)?(deepspeed)(?=\s)")
_ACCELERATE = re.compile(r"(?:^|[\s/;&|(])(accelerate[ -]launch|accelerate\.commands\.launch)(?=\s)")
_OTHER = re.compile(rf"(?:^|[\s/;&|(])({RANK_MAKERS}|deepspeed\.launcher\.\w+)(?=\s)")

_ACCELERATE_ON_NODES = (
    "--num_machines {nodes} --num_processes {ranks} --machine_rank {{node_rank}} --main_process_ip $MASTER_ADDR "
    "--main_process_port $MASTER_PORT"
)


def makes_own_ranks(code: str) -> bool:
    """Whether a command, without its comments, runs a launcher such as torchrun."""
    return any(launcher.search(code) for launcher in (_DEEPSPEED, _ACCELERATE, _OTHER))


def launcher_warnings(job: Job, code: str) -> Iterator[str]:
    """`code` is the command without its comments. Each warning goes on from the word "command"."""
    deepspeed = _DEEPSPEED.search(code)
    accelerate = _ACCELERATE.search(code)
    launcher = deepspeed or accelerate or _OTHER.search(code)
    if launcher and job.tasks_per_node > 1:
        copies = f"{job.tasks_per_node} copies of it will run on each node"
        yield f"makes its own ranks with {launcher[1]}, and {copies}. Add `launch: self`."
    nodes = job.resources.nodes
    if deepspeed and nodes > 1 and "--no_ssh" not in code.split():
        yield (
            f"runs deepspeed on each of {nodes} nodes, and it does not join them by itself. Start the script with "
            "torchrun instead, or pass --hostfile FILE --no_ssh --node_rank {node_rank} --master_addr $MASTER_ADDR "
            "--master_port $MASTER_PORT."
        )
    elif deepspeed and not re.search(r"--master_port\b", code):
        yield _about_the_port("deepspeed", "--master_port")
    if accelerate and nodes > 1 and not re.search(r"--machine[_-]rank\b", code):
        options = _ACCELERATE_ON_NODES.format(nodes=nodes, ranks=job.world_size)
        yield f"runs accelerate on each of {nodes} nodes, and it does not join them by itself. Pass {options}."
    elif accelerate and not re.search(r"--main[_-]process[_-]port\b", code):
        yield _about_the_port("accelerate", "--main_process_port")


def _about_the_port(launcher: str, option: str) -> str:
    return (
        f"leaves {launcher} to its own choice of port, by default 29500, which another job on the node may hold. "
        f"Pass {option} $MASTER_PORT."
    )
