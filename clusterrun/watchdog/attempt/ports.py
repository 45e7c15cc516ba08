"""A MASTER_PORT that no other run on this node will take."""

from __future__ import annotations

import contextlib
import random
import socket
import sys
from collections.abc import Iterator

_PORTS = range(20000, 29400)  # below torchrun's defaults, and below the ports that the kernel hands out by itself


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    for port in random.SystemRandom().sample(_PORTS, 200):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                # The program binds the port only after its imports. Until then a name that all runs agree on holds
                # its place; it needs no file, and goes with this process.
                if sys.platform == "linux":
                    claim.bind(f"\0clusterrun-port-{port}")
                with socket.socket() as trial:
                    trial.bind(("", port))
            except OSError:
                continue
            yield port
            return
    raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop} is free")
