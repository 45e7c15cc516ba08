"""Starts a program inside a container, from a worker that stays on the host.

The runtime is asked only for the image, the mounts and the GPUs. Everything else is done inside, by an entry script
that sets the variables and then becomes the program. The container shares the host's process ids and /dev/shm, so the
worker watches and signals the program as it would any other.
"""

from clusterrun.worker.container.lines import inside

__all__ = ["inside"]
