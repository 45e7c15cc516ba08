"""What a container sees of this node's files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from clusterrun.runs.live.orders import Container
from clusterrun.spec.container_paths import Mount, host_path, parse_mount

# By these, sites name a node's own disk, which `stage` lines copy data to.
_SCRATCH_VARIABLES = ("TMPDIR", "SLURM_TMPDIR", "LOCAL_SCRATCH")


def mounts_for(container: Container, folders: Iterable[str | Path], env: Mapping[str, str]) -> list[Mount]:
    """The job's own mounts, and `folders` at their paths on the host. Outer ones come first. Raises UnsetVariable."""
    scratch = ["/tmp", *(env.get(name, "") for name in _SCRATCH_VARIABLES)]
    by_target = {}
    for folder in map(str, [*scratch, container.workdir, container.checkpoint_folder, *folders]):
        if folder.startswith("/") and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a closed folder)
            # A link in one mounted folder leads nowhere unless its destination is mounted too.
            for path in {os.path.realpath(folder), os.path.normpath(folder)} - {"/"}:
                by_target[path] = Mount(path, path)
    for mount in map(parse_mount, container.mounts):
        source = host_path(mount.source, container.workdir, env)
        target = os.path.normpath(host_path(mount.target or mount.source, container.workdir, env))
        by_target[target] = Mount(source, target, mount.read_only)
    return sorted(by_target.values(), key=_place_in_order)


def _place_in_order(mount: Mount) -> tuple[bool, int, str]:
    """A mount hides those inside it that came earlier. One on a link needs the link's destination to be there."""
    is_on_a_link = mount.source == mount.target != os.path.realpath(mount.target)
    return is_on_a_link, mount.target.count("/"), mount.target
