"""Runs one command in a job's container, without the probe: its `before` or `after` lines.

The supervisor starts a small process on the node, which does for the command what a worker does for a rank. It looks
for the image there, passes on the step's own variables, and leaves nothing of the container running.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from clusterrun.interpreter import own_python
from clusterrun.runs.files import build
from clusterrun.runs.live.orders import Container
from clusterrun.worker.container.contained import Contained
from clusterrun.worker.container.starting import Request
from clusterrun.worker.container.variables import for_the_program
from clusterrun.worker.scratch import memory_folder

_ORDER_VARIABLE = "CLUSTERRUN_CONTAINER_ORDER"  # not an argument, since the job's `env` may hold secrets
# Not `-m`: the process starts in the workdir, whose files must not take the place of the standard library's.
_MAIN = f"import sys; sys.path = list(filter(None, sys.path)); import {__name__} as lines; sys.exit(lines.main())"
_POLL_SECONDS = 0.1


def inside(
    container: Container, argv: Sequence[str], env: Mapping[str, str], *, workdir: str, folders: Sequence[Path]
) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment to start on the host, so that `argv` runs in the container with `env`.

    `env` is what it would have on the host. The container sees `workdir` and `folders` at their paths there.
    """
    given = {name: value for name, value in env.items() if name in container.env_names or os.getenv(name) != value}
    if "PATH" in given:  # the host's last resort for `python` must not come before the image's
        given["PATH"] = given["PATH"].removesuffix(f"{os.pathsep}{Path(sys.executable).parent}")
    order = {
        "container": asdict(container),
        "argv": list(argv),
        "given": given,
        "workdir": workdir,
        "folders": list(map(str, folders)),
    }
    return [*own_python(), "-c", _MAIN], {**os.environ, _ORDER_VARIABLE: json.dumps(order)}


def main() -> int:
    """Carries out the order that `inside` has left in the environment. Returns the status as bash would."""
    order = json.loads(os.environ.pop(_ORDER_VARIABLE))
    container = build(Container, order["container"])
    env = {**os.environ, **order["given"]}
    variables = for_the_program(container, env, order["given"])
    request = Request(order["argv"], order["workdir"], env, variables, order["folders"])

    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    folder = Path(tempfile.mkdtemp(prefix="clusterrun-lines-", dir=memory_folder()))
    try:
        program = Contained(container, request, os.environ, sys.stdout.fileno(), folder)
        while not program.ended:
            time.sleep(_POLL_SECONDS)
            if program.entered:  # at once, since a cancellation kills this process with no time to clean up
                shutil.rmtree(folder, ignore_errors=True)
            if signals:
                program.end(grace_seconds=math.inf)  # whoever sent it will follow it with SIGKILL
            program.poll()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    status = -signal.SIGKILL if program.exit_code is None else program.exit_code
    return status if status >= 0 else 128 - status
