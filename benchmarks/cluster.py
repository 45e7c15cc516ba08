"""The tests' throw-away SLURM cluster, for the benchmarks that need `srun`, a time limit or preemption."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

from tests.support.cluster import HOW_TO_GET_IT, Cluster, has_slurm

__all__ = ["HOW_TO_GET_IT", "Cluster", "has_slurm", "running_cluster"]


@contextlib.contextmanager
def running_cluster() -> Iterator[Cluster]:
    """Meanwhile, SLURM's commands go to it."""
    cluster = Cluster()
    cluster.up()
    try:
        with mock.patch.dict(os.environ, cluster.env):
            yield cluster
    finally:
        cluster.down()
