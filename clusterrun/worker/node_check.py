"""`python -m clusterrun.worker.node_check`: checks the node that it runs on, and prints what it finds.

Each line is `MARK NODE WORD TEXT`, where the word is `begins`, `evidence`, `failed` or `passed`. A check is announced
before it is made, so that one that hangs can be named. `rules/node_checks.py` reads the lines.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from clusterrun.probe.durations import format_duration
from clusterrun.records.node_check import REPORT_MARK, Check
from clusterrun.worker.devices import gpu_check

_ORDER_VARIABLE = "CLUSTERRUN_NODE_CHECK"
_CONNECT_SECONDS = 10
_TRIES = 3  # for storage and the network, where a fault may pass
_PAUSE_SECONDS = 1
_PIECE_SECONDS = 0.5
_LINES_OF_EVIDENCE = 10
_LONGEST_LINE = 200  # srun breaks a much longer one


@dataclass(frozen=True)
class Order:
    """What the supervisor asks of every node. A check whose field is empty is left out."""

    run_dir: str = ""
    gpus: int = 0
    master_address: str = ""
    master_port: int = 0
    health_check: str = ""
    health_check_seconds: float = 0

    def as_environment(self) -> dict[str, str]:
        """Not as arguments, which every user of the node can read."""
        return {_ORDER_VARIABLE: json.dumps(asdict(self))}


def check_this_node(order: Order) -> None:
    # Each returns the evidence of a fault, or nothing.
    checks: list[tuple[Check, object, Callable[[], list[str]]]] = [
        (Check.STORAGE, order.run_dir, lambda: _lasting_error(lambda: _write_in(Path(order.run_dir)))),
        (Check.GPUS, order.gpus, lambda: gpu_check.missing_or_broken(order.gpus)),
        (Check.FREE_GPUS, order.gpus, gpu_check.occupied),
        (Check.NETWORK, order.master_address, lambda: _unreachable(order.master_address, order.master_port)),
        (Check.HEALTH_CHECK, order.health_check, lambda: _run_lines(order.health_check, order.health_check_seconds)),
    ]
    for check, is_asked_for, look in checks:
        if not is_asked_for:
            continue
        _report("begins", check)
        if evidence := look():
            for line in evidence:
                _report("evidence", line)
            _report("failed", check)
            return
    _report("passed", "")


def _report(word: str, text: str) -> None:
    printable = "".join(char if char.isprintable() else " " for char in text[:_LONGEST_LINE])
    sys.stdout.buffer.write(f"{REPORT_MARK} {os.environ['SLURMD_NODENAME']} {word} {printable}\n".encode())
    sys.stdout.buffer.flush()


def _lasting_error(action: Callable[[], object]) -> list[str]:
    for tries in range(_TRIES):
        time.sleep(_PAUSE_SECONDS * tries)
        try:
            action()
        except OSError as error:
            words = error.strerror or str(error)
        else:
            return []
    return [words]


def _write_in(folder: Path) -> None:
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".node-check-") as file:
            file.write(b"written")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk is no fault of one node
            raise


def _unreachable(address: str, port: int) -> list[str]:
    errors = _lasting_error(lambda: socket.create_connection((address, port), _CONNECT_SECONDS).close())
    return [f"connecting to {address}, port {port}: {error}" for error in errors]


def _run_lines(lines: str, seconds: float) -> list[str]:
    # A file and not a pipe, which a process that the lines leave behind would keep open.
    with tempfile.TemporaryFile() as output:
        bash = subprocess.Popen(["bash", "-e", "-c", lines], stdout=output, stderr=output, start_new_session=True)
        try:
            if (status := _wait(bash, seconds)) == 0:
                return []
            ending = f"it exited with status {status}"
        except subprocess.TimeoutExpired:
            ending = f"it did not end within {format_duration(seconds)}"
        finally:
            with contextlib.suppress(OSError):
                os.killpg(bash.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _LINES_OF_EVIDENCE * _LONGEST_LINE))
        printed = [line for line in output.read().decode(errors="replace").splitlines() if line.strip()]
    return [*printed[-_LINES_OF_EVIDENCE:], ending]


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int:
    """In pieces, so that a suspension of the job, however long, uses up only one. Raises TimeoutExpired."""
    while seconds > _PIECE_SECONDS:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_PIECE_SECONDS)
        seconds -= _PIECE_SECONDS
    return process.wait(seconds)


if __name__ == "__main__":
    check_this_node(Order(**json.loads(os.environ.pop(_ORDER_VARIABLE))))
