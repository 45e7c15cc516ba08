"""From a job's container and a command to what this node starts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterrun.runs.live.orders import Container
from clusterrun.spec.container_paths import Mount, UnsetVariable, commands_of, host_path, is_enroot_name
from clusterrun.worker.container import runtimes
from clusterrun.worker.container.bundled_servers import shield_bundled
from clusterrun.worker.container.entry import entry_script
from clusterrun.worker.container.mounts import mounts_for
from clusterrun.worker.container.variables import Variables, for_the_runtime
from clusterrun.worker.image_servers import shield


class Lacking(Exception):
    """This node lacks something that the container needs. The text says what, and what to do."""


@dataclass(frozen=True)
class Request:
    """What is to run in the container."""

    argv: Sequence[str]
    workdir: str
    env: Mapping[str, str]  # as it would be on the host; the paths of the image and the mounts are expanded with it
    variables: Variables
    folders: Iterable[str | Path]  # to be seen at their paths on the host
    bash_env: str = ""


@dataclass(frozen=True)
class Start:
    argv: list[str]
    env: dict[str, str]
    pid_file: Path  # written inside, just before the program starts


def prepare(container: Container, request: Request, inherited: Mapping[str, str], folder: Path) -> Start:
    """Writes the runtime's scripts to `folder`, a private one in /dev/shm or /tmp. Raises Lacking."""
    env = for_the_runtime(inherited, request.env)
    path = env.get("PATH", os.defpath)
    command = _runtime_command(container.runtime, path)
    try:
        image = _image(container, request.env)
        mounts = _mounts(container, request)
    except UnsetVariable as name:
        raise Lacking(f"${name} is not set on this node. Set it in `setup`, or write the path out.") from None

    entry = folder / "entry.sh"
    pid_file = folder / "pid"
    script = entry_script(
        request.argv, request.variables, workdir=request.workdir, pid_file=pid_file, bash_env=request.bash_env
    )
    entry.write_bytes(os.fsencode(script))
    env["PATH"] = shield(folder / "bin", path, leave_the_group=container.runtime == "enroot")
    vendor = runtimes.gpu_vendor()
    if container.runtime == "apptainer":
        env |= shield_bundled(command, env, folder)
        arguments = runtimes.apptainer_arguments(image, mounts, vendor, entry)
        return Start([command, *arguments], runtimes.apptainer_environment(env), pid_file)
    configuration = folder / "enroot.conf"
    configuration.write_bytes(os.fsencode(runtimes.enroot_configuration(mounts, vendor)))
    arguments = runtimes.enroot_arguments(image, configuration, entry)
    return Start([command, *arguments], runtimes.enroot_environment(env), pid_file)


def _runtime_command(runtime: str, path: str) -> str:
    for name in commands_of(runtime):
        if found := shutil.which(name, path=path):
            return found
    raise Lacking(f"there is no `{runtime}` on this node's PATH. Load it in `setup`, or set container.runtime.")


def _image(container: Container, env: Mapping[str, str]) -> str:
    if is_enroot_name(container.image, container.runtime, container.workdir):
        return container.image
    image = host_path(container.image, container.workdir, env)
    if not os.access(image, os.R_OK):
        raise Lacking(f"the image {image} is missing or unreadable on this node. Correct container.image.")
    return image


def _mounts(container: Container, request: Request) -> list[Mount]:
    mounts = mounts_for(container, [request.workdir, *request.folders], request.env)
    for mount in mounts:
        if not os.access(mount.source, os.F_OK):
            raise Lacking(f"{mount.source} does not exist on this node. Create it, or correct container.mounts.")
    return mounts
