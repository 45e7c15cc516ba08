"""How often the kernel has killed a process in this job for lack of memory."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path


def oom_kills(process: Path = Path("/proc/self")) -> int:
    """The count for our own cgroup, which the program shares. 0 where there is none to read.

    SLURM sets the limit on the job and the step, but the kernel counts a kill in the victim's cgroup, the task's.
    """
    with contextlib.suppress(OSError, ValueError):
        for counters in _counter_files(process):
            if counters.exists() and (found := re.search(r"^oom_kill (\d+)$", counters.read_text(), re.MULTILINE)):
                return int(found[1])
    return 0


def _counter_files(process: Path) -> Iterator[Path]:
    """A site chooses where cgroups are mounted, and a container may have only its own branch there."""
    ours: dict[str, Path] = {}  # by controller; version 2 names none
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        ours |= dict.fromkeys(controllers.split(","), Path(path))
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        if file_system.startswith("cgroup2 "):
            own = ours.get("")
            name = "memory.events"
        elif file_system.startswith("cgroup ") and "memory" in file_system.split()[-1].split(","):
            own = ours.get("memory")
            name = "memory.oom_control"
        else:
            continue
        branch, folder = mount.split()[3:5]
        if own and own.is_relative_to(branch):
            yield folder / own.relative_to(branch) / name
