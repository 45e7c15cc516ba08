"""Whether a job's image, mounts and runtime are there, as far as the machine that submits can tell.

What is surely missing is a mistake. What only the nodes may have is a warning, and each worker looks again.
"""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from clusterrun.errors import Mistake
from clusterrun.spec.cluster import Partition
from clusterrun.spec.container_paths import (
    UnsetVariable,
    commands_of,
    has_variables,
    host_path,
    is_enroot_name,
    parse_mount,
)
from clusterrun.spec.job import Job

_SETS_A_SEARCH_PATH = re.compile(r"\b(PYTHONPATH|LD_LIBRARY_PATH)=")


def check_container(job: Job, partition: Partition, *, local: bool) -> list[Mistake]:
    """Returns the warnings. Raises Mistake."""
    if not job.container:
        return []
    return [*_paths(job, partition, local=local), *_runtime(job, partition, local=local), *_search_paths(job)]


def _paths(job: Job, partition: Partition, *, local: bool) -> Iterator[Mistake]:
    assert job.container and job.container.image
    written = [("container.mounts", parse_mount(mount).source) for mount in job.container.mounts]
    if not is_enroot_name(job.container.image, job.container.runtime, job.workdir):
        written.insert(0, ("container.image", job.container.image))
    host_lines = "\n".join([*partition.setup, *job.setup, *job.stage])
    of_the_site = [partition.container.image, *(parse_mount(mount).source for mount in partition.container.mounts)]

    for key, text in written:
        if text in of_the_site:  # its admins know what the nodes have
            continue
        try:
            path = Path(host_path(text, job.workdir, {**os.environ, **partition.env, **job.env}))
        except UnsetVariable:  # SLURM or `setup` may set it
            continue
        if os.path.exists(path) or path.name in host_lines:  # noqa: PTH110 (Path.exists raises for a closed folder)
            continue
        # Outside the workdir, a mount may be a node's own disk, and so may the folder of an image.
        may_be_node_local = key == "container.mounts" or not os.path.exists(path.parent)  # noqa: PTH110
        only_nodes_know = not local and may_be_node_local and not path.is_relative_to(job.workdir)
        if not (job.stage or only_nodes_know or has_variables(text)):
            raise Mistake(key, f"but {path} does not exist.\nGive its path from the job's workdir, or in full.")
        yield Mistake(key, f"but {path} does not exist here. The run will fail unless its nodes have it.")


def _runtime(job: Job, partition: Partition, *, local: bool) -> Iterator[Mistake]:
    assert job.container and job.container.runtime
    runtime = job.container.runtime
    setup_may_load_it = partition.setup or job.setup
    if setup_may_load_it or runtime == partition.container.runtime or any(map(shutil.which, commands_of(runtime))):
        return
    if local:
        raise Mistake("container", f"but there is no `{runtime}` on the PATH.\nInstall it, or load it in `setup`.")
    yield Mistake("container", f"but there is no `{runtime}` here. If the nodes lack it too, load it in `setup`.")


def _search_paths(job: Job) -> Iterator[Mistake]:
    for name in dict.fromkeys(_SETS_A_SEARCH_PATH.findall("\n".join(job.setup))):
        if name not in job.env:
            yield Mistake("setup", f"but the container keeps the image's {name}. To add to that, set env.{name}.")
