"""A scratch folder that sees none of the developer's runs or clusters, and local runs in it."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import psutil
import yaml

import clusterrun
from clusterrun.runs.layout import RunDir
from clusterrun.worker.scratch import sweep

T = TypeVar("T")

PROGRAMS = Path(__file__).with_name("programs")


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """The folder is kept after an error, for its logs."""
    folder = Path(tempfile.mkdtemp(prefix="clusterrun-bench-")).resolve()
    (folder / "cluster.yaml").write_text("partitions: {}\n")
    (folder / "slurm.conf").touch()
    # An installed package has its bytecode, so an editable one must be allowed to write it.
    unwanted = ("CLUSTERRUN_", "SLURM_", "PYTHONDONTWRITEBYTECODE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    env |= {
        "CLUSTERRUN_HOME": str(folder / "home"),
        "CLUSTERRUN_CLUSTER": str(folder / "cluster.yaml"),
        "SLURM_CONF": str(folder / "slurm.conf"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with mock.patch.dict(os.environ, env, clear=True):
        try:
            yield folder
        except BaseException:
            print(f"The logs are in {folder}", file=sys.stderr)
            raise
        finally:
            end_processes_in(folder)
    shutil.rmtree(folder)


def program(name: str, *arguments: object) -> list[str]:
    return [sys.executable, str(PROGRAMS / f"{name}.py"), *map(str, arguments)]


def submit(
    folder: Path, command: list[str], *, ranks: int = 2, slurm: dict[str, str] | None = None, **job: Any
) -> RunDir:
    """The program works in `folder`. With `slurm`, which holds further resources, the run is not a local one."""
    folder.mkdir(parents=True, exist_ok=True)
    job_file = folder / "job.yaml"
    resources = {"tasks_per_node": ranks, **(slurm or {})}
    job_file.write_text(yaml.safe_dump({"command": command, "resources": resources, **job}))
    return RunDir(clusterrun.submit(job_file, local=slurm is None, run_dir=folder / "run").run_dir)


def complete(run: RunDir, seconds: float = 1200) -> clusterrun.RunStatus:
    status = clusterrun.wait(run.path, seconds)
    if status.state is not clusterrun.State.COMPLETED:
        raise RuntimeError(f"{run.path} {status.state}: {status.reason}")
    return status


def processes_in(folder: Path) -> list[psutil.Process]:
    """All that a benchmark starts works in its folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def end_processes_in(folder: Path) -> None:
    while processes := processes_in(folder):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    for journal in folder.glob("**/run/journal.jsonl"):  # killed workers leave their shared memory
        sweep(RunDir(journal.parent).key, up_to_attempt=sys.maxsize)


def until(condition: Callable[[], T], seconds: float) -> T:
    """The condition's first true value, or its last."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return value
