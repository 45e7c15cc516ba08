"""The check of a new allocation's nodes: what is checked, and what a node can be found to lack."""

from __future__ import annotations

from dataclasses import dataclass

from clusterrun.records.words import Word

# Begins each line by which a node reports. They go through `srun`, as the node may be unable to write a file.
REPORT_MARK = "clusterrun-node-check"


class Check(Word):
    """In the order in which a node makes them. It stops at the first that fails."""

    START = "start"
    STORAGE = "storage"
    GPUS = "gpus"
    FREE_GPUS = "free_gpus"
    NETWORK = "network"
    HEALTH_CHECK = "health_check"


# What follows the names of the nodes that failed.
FAILINGS = {
    Check.START: "could not start clusterrun",
    Check.STORAGE: "could not write to the run directory",
    Check.GPUS: "lacked a working GPU",
    Check.FREE_GPUS: "had another job's process on a GPU",
    Check.NETWORK: "failed the test of the ranks' port",
    Check.HEALTH_CHECK: "failed the site's health_check",
}


@dataclass(frozen=True)
class NodeFault:
    node: str
    check: Check
    evidence: tuple[str, ...] = ()
