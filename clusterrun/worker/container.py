"""How the host starts a command inside a container."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from clusterrun.runs.live.orders import Container


def inside(
    container: Container, argv: Sequence[str], env: Mapping[str, str], *, workdir: str, folders: Sequence[Path]
) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment to start on the host, so that `argv` runs in the container with `env`.

    The container sees `workdir` and `folders` at their paths on the host.
    """
    mounts = [workdir, *map(str, folders), *container.mounts]
    if container.runtime == "enroot":
        options = [f"--mount={mount if ':' in mount else f'{mount}:{mount}'}" for mount in mounts]
        return ["enroot", "start", *options, *(f"--env={name}" for name in env), container.image, *argv], dict(env)
    options = [f"--bind={mount}" for mount in mounts]
    return ["apptainer", "exec", *options, f"--pwd={workdir}", container.image, *argv], dict(env)
