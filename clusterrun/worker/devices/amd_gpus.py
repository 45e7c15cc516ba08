"""What the kernel says about AMD's GPUs, which have no NVML."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from clusterrun.worker.devices.gpus import Gpu

SYSFS = Path("/sys")


class AmdDriver:
    """Raises OSError on a machine without ROCm's driver."""

    def __init__(self) -> None:
        self._kfd = SYSFS / "class/kfd/kfd"
        self._cards: list[tuple[str, Path]] = []  # the driver's id for each, and its folder
        for node in sorted((self._kfd / "topology/nodes").iterdir(), key=lambda node: int(node.name)):
            with contextlib.suppress(OSError):  # a device cgroup hides other jobs' cards
                gpu_id = (node / "gpu_id").read_text().strip()
                minor = re.search(r"^drm_render_minor (\d+)$", (node / "properties").read_text(), re.MULTILINE)
                if gpu_id != "0" and minor:  # the processors are nodes too
                    self._cards.append((gpu_id, SYSFS / f"class/drm/renderD{minor[1]}/device"))

    def read(self) -> list[Gpu]:
        return [
            Gpu(
                index,
                total_bytes=_number_in(folder / "mem_info_vram_total") or 0,
                utilisation=_number_in(folder / "gpu_busy_percent"),
                bytes_by_pid=self._users(gpu_id),
            )
            for index, (gpu_id, folder) in enumerate(self._cards)
        ]

    def _users(self, gpu_id: str) -> tuple[tuple[int, int], ...]:
        """A process has such a file for each card that it can see, also for those that it doesn't use."""
        files = self._kfd.glob(f"proc/[0-9]*/vram_{gpu_id}")
        return tuple((int(file.parent.name), used) for file in files if (used := _number_in(file)))


def _number_in(file: Path) -> int | None:
    try:
        return int(file.read_text())
    except (OSError, ValueError):
        return None
