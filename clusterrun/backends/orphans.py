"""The processes that a supervisor had started when it was killed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import psutil

from clusterrun.worker import tree


class Orphans:
    """The restarter has adopted them, so they are this process's siblings. Their log tells them from the others."""

    def __init__(self, log: Path, kill: Callable[[psutil.Process], None]) -> None:
        self._kill = kill
        self._processes = [each for each in tree.children(os.getppid()) if _writes_to(each, log)]

    def poll(self) -> int | None:
        """Their exit statuses went to the restarter, so this tells only whether they have gone."""
        return None if any(map(tree.is_alive, self._processes)) else 0

    def kill(self) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                self._kill(process)


def _writes_to(process: psutil.Process, log: Path) -> bool:
    with contextlib.suppress(psutil.Error):  # on this node, the run's path may lead through a link
        return any(file.fd == 1 and file.path == str(log.resolve()) for file in process.open_files())
    return False
