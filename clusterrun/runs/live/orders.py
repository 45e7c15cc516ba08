"""What the supervisor tells the workers: how to start, and then what to do."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

from clusterrun.runs.files import build, read_json, write_json

CANCEL_GRACE_SECONDS = 10  # from SIGTERM to SIGKILL, for a program that may save by itself


@dataclass(frozen=True)
class Container:
    """What the program runs in. `image` and `mounts` are as the job has them, since each node expands them anew."""

    image: str
    runtime: str  # apptainer or enroot
    workdir: str  # the job's, from which relative paths start
    mounts: tuple[str, ...] = ()
    checkpoint_folder: str = ""  # where `resume.glob` looks
    env_names: tuple[str, ...] = ()  # the variables of the job's own `env`
    setup_names: tuple[str, ...] = ()  # those that its own `setup` lines assign


@dataclass(frozen=True)
class Launch:
    """How the workers start the program in one attempt."""

    run_key: str  # names the run's node-local folders, and so marks its processes
    attempt: int
    token: str  # keeps another user from guessing those names
    command: str | tuple[str, ...]
    resume_args: str
    placeholders: dict[str, str]
    user_env: dict[str, str]  # may hold placeholders
    env: dict[str, str]
    workdir: str
    makes_own_ranks: bool
    nodes: tuple[str, ...]
    tasks_per_node: int
    heartbeat_seconds: float
    # Only under --local. On a cluster, SLURM ends the workers with the job.
    supervisor_pid: int | None
    job_pid: int | None = None  # the restarter, which outlives a supervisor
    snapshot: str = ""  # the folder of the snapshot that the program runs from
    container: Container | None = None


@dataclass(frozen=True)
class Orders:
    """All that has been asked so far, so that a worker that misses one version misses nothing."""

    roll_call: int = 0  # answer with a fresh heartbeat that carries this number
    inspection: int = 0  # after a hang: read the flight recorder, and the stacks of processes without a probe
    checkpoint: bool = False  # save at the next step boundary, then exit
    rescue: int = 0
    rescue_rank: int = 0
    saves_allowed: bool = False  # for an attempt whose saves are held until its start has been judged
    end_children: bool = False  # of a program that waits for them at its exit
    end: bool = False
    grace_seconds: float = 1.0


def write_launch(path: Path, launch: Launch) -> None:
    write_json(path, asdict(launch), durable=True)


def read_launch(path: Path) -> Launch:
    fields = read_json(path)
    if fields.get("container"):
        fields["container"] = build(Container, fields["container"])
    return build(Launch, fields)


def write_orders(path: Path, orders: Orders) -> None:
    write_json(path, asdict(orders))


def read_orders(path: Path) -> Orders | None:
    try:
        return build(Orders, read_json(path))
    except (OSError, ValueError):
        return None
