"""The script that a container starts with. It sets the variables, and then becomes the program.

A runtime would not pass them as they are: Apptainer evaluates values as shell code, and enroot strips their quotes and
cuts them at a newline. Both would show them in a process's arguments. And only inside are the image's own known.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from shlex import join, quote

from clusterrun.worker.container.variables import Variables


def entry_script(argv: Sequence[str], variables: Variables, *, workdir: str, pid_file: Path, bash_env: str = "") -> str:
    """For any POSIX shell. `bash_env` is a snapshot's start-up file for bash, which goes on to read the image's."""
    lines = [f'[ "${{{name}+set}}" ] || export {name}={quote(value)}' for name, value in variables.defaults.items()]
    lines += [f"export {name}={quote(value)}" for name, value in variables.fixed.items()]
    for name, value in variables.in_front.items():
        if value:  # an empty entry would mean the current folder
            lines.append(f'export {name}={quote(value)}"${{{name}:+:${name}}}"')
    if bash_env:
        lines.append(f'export CLUSTERRUN_BASH_ENV="${{BASH_ENV-}}" BASH_ENV={quote(bash_env)}')
    lines += [
        f"cd {quote(workdir)} || exit",
        f"echo $$ > {quote(str(pid_file))} || exit",
        f"exec {join(argv)}",
    ]
    return "".join(f"{line}\n" for line in lines)
