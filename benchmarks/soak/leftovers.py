"""What a run that has ended has left behind."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import psutil

from benchmarks.cluster import Cluster
from benchmarks.workspace import processes_in, until
from clusterrun.runs.layout import RunDir
from clusterrun.worker.scratch import memory_folder

_PATIENCE_SECONDS = 90


def leftovers(run: RunDir, cluster: Cluster | None, descriptors: Sequence[int]) -> Iterator[str]:
    folder = run.path.parent
    until(lambda: not processes_in(folder) and not (cluster and cluster.queue()), _PATIENCE_SECONDS)
    for process in processes_in(folder):
        with contextlib.suppress(psutil.Error):
            yield f"process {process.pid} is left: {' '.join(process.cmdline())}"
    for job in cluster.queue() if cluster else ():
        yield f"job {job} is left in the queue"
    for path in [*memory_folder().glob(f"clusterrun-{run.key}-*"), *folder.rglob("*.partial")]:
        yield f"{path} is left"
    if descriptors and max(descriptors) > descriptors[0] + 1:  # one may be a file that it is just reading
        yield f"the supervisor's descriptors grew: {descriptors}"
