"""A MASTER_ADDR by which every rank can reach the first node."""

from __future__ import annotations

import functools
import socket
from collections.abc import Sequence

from clusterrun.backends.errors import SchedulerError
from clusterrun.backends.slurm.inventory import node_address

# An answer is kept, so that a later attempt has it even if the controller is down just then.
_address_of = functools.cache(node_address)


def master_address(pattern: str, nodes: Sequence[str]) -> str:
    """`pattern` is the site's `master_addr`. One that adds to the node's name picks a network, and is taken as it is.

    SLURM's name for a node need not be a host name. Where it is none, SLURM is asked for the node's address.
    """
    first = nodes[0]
    if pattern != "{node}":
        return pattern.replace("{node}", first)
    # This runs on the first node, which may know its own name and no other. So the second node's name is tried too: if
    # that is unknown here, the first one's is likely to be unknown there.
    if all(_resolves(name) for name in nodes[:2]):
        return first
    try:
        return _address_of(first) or first
    except SchedulerError:
        return first  # a program of one process may never use it, and the next attempt asks again


def _resolves(name: str) -> bool:
    try:
        socket.getaddrinfo(name, None)
    except (OSError, UnicodeError):  # the latter for a name that DNS can't hold
        return False
    return True
