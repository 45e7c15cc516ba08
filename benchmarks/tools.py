"""The launchers that are compared, each with two ranks on this machine.

"Defaults" sets only what recovery needs at all: restarts, and the timeout where a benchmark names one.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peers
from benchmarks.workspace import program, submit

Start = Callable[[Path, float | None, int], object]  # folder, timeout in seconds, steps between checkpoints

_RESTARTS = 20
_POLL_SECONDS = 0.01
# Without it, restarted ranks may read their peers' old addresses from the launcher's store.
_OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@dataclass(frozen=True)
class Tool:
    name: str
    start: Start


def _clusterrun(script: str, slurm: dict[str, str] | None = None) -> Start:
    def start(folder: Path, timeout: float | None, save_every: int) -> object:
        keys = {"batch": {"size": 8}, "checkpoint": {"every": save_every}, "watchdog": _watchdog(timeout)}
        return submit(folder, program(script), slurm=slurm, **keys)

    return start


def _clusterrun_around(command: list[str]) -> Start:
    """With no job key but the timeout."""
    return lambda folder, timeout, _: submit(folder, command, watchdog=_watchdog(timeout))


def _watchdog(timeout: float | None) -> dict[str, str]:
    return {"step_timeout": f"{timeout}s"} if timeout else {}


def _torchrun(command: list[str], *, tuned: bool) -> Start:
    def start(folder: Path, timeout: float | None, _: int) -> object:
        argv = [peers.executable("python"), "-m", "torch.distributed.run", *_elastic_options(tuned)]
        return launch(folder, [*argv, *_script(command, timeout)], _OWN_STORE if tuned else {})

    return start


def _torchx(command: list[str], *, tuned: bool) -> Start:
    def start(folder: Path, timeout: float | None, _: int) -> object:
        # Its local scheduler restarts nothing, but the torchrun that it starts takes options from the environment.
        env = {"PET_MAX_RESTARTS": str(_RESTARTS), "PET_LOCAL_ADDR": "127.0.0.1"}
        if tuned:
            env |= _OWN_STORE | {"PET_MONITOR_INTERVAL": str(_POLL_SECONDS)}
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        script, *arguments = _script(command, timeout)
        argv = [peers.executable("torchx"), "run", "--scheduler=local_cwd", "dist.ddp", "-j", "1x2"]
        return launch(folder, [*argv, "--script", script, "--", *arguments], env)

    return start


def _ft_launcher(command: list[str], *, tuned: bool) -> Start:
    def start(folder: Path, timeout: float | None, _: int) -> object:
        options = [f"--ft-rank-heartbeat-timeout={timeout}"] if timeout else []
        if tuned:
            options += ["--ft-workload-check-interval=0.1", "--ft-enable-nic-healthcheck=false"]
        return launch(folder, [*ft_launcher(tuned=tuned), *options, *_script(command, None), "--heartbeat"], {})

    return start


def ft_launcher(*, tuned: bool, ranks: int = 2) -> list[str]:
    module = "nvidia_resiliency_ext.fault_tolerance.launcher"
    return [peers.executable("python"), "-m", module, *_elastic_options(tuned, ranks)]


def _elastic_options(tuned: bool, ranks: int = 2) -> list[str]:
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        port = trial.getsockname()[1]
    return [
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"),
        *("--nnodes=1", f"--nproc-per-node={ranks}", f"--max-restarts={_RESTARTS}"),
        *[f"--monitor-interval={_POLL_SECONDS}"] * tuned,
    ]


def _script(command: list[str], timeout: float | None) -> list[str]:
    """The command less its Python. torchrun sees no hang, but a process group's timeout turns one into a crash."""
    return [*command[1:], *([f"--group-timeout={timeout}"] if timeout else [])]


def plain_torchrun(folder: Path, command: list[str]) -> subprocess.Popen[bytes]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", *_elastic_options(tuned=False)]
    return launch(folder, [*torchrun, *_script(command, None)], {})


def for_framework(framework: str) -> tuple[Tool, Tool, Tool]:
    """clusterrun, then the peers at their best. torchx is left out: it starts torchrun, and recovers as that does."""
    command = program("in_a_framework", framework)
    return (
        Tool("clusterrun", _clusterrun_around(command)),
        Tool("torchrun, best", _torchrun(command, tuned=True)),
        Tool("ft_launcher, best", _ft_launcher(command, tuned=True)),
    )


def launch(folder: Path, argv: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    with (folder / "launcher.log").open("wb") as log:
        return subprocess.Popen(
            argv,
            cwd=folder,
            env=os.environ | env | {"TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


LOOP = Tool("clusterrun, Loop", _clusterrun("looped"))
UNMODIFIED = Tool("clusterrun, unmodified", _clusterrun("plain"))
OURS = (LOOP, UNMODIFIED)
ON_SLURM = Tool("clusterrun, unmodified, on srun", _clusterrun("plain", slurm={}))
_PLAIN = program("plain")
_PEERS = {"torchrun": _torchrun, "torchx": _torchx, "ft_launcher": _ft_launcher}
AT_DEFAULTS = tuple(Tool(f"{name}, defaults", starter(_PLAIN, tuned=False)) for name, starter in _PEERS.items())
AT_BEST = tuple(Tool(f"{name}, best", starter(_PLAIN, tuned=True)) for name, starter in _PEERS.items())
EVERY_TOOL = (*OURS, *AT_BEST, *AT_DEFAULTS)
