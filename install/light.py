"""Installs this checkout for a whole site, without torch. Run it again to upgrade.

It makes a virtual environment with clusterrun and every dependency in pyproject.toml but torch. Users' programs run in
environments of their own.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 10):  # noqa: UP036 (many a site's python3 is as old as 3.6, which must get this far)
    sys.exit("clusterrun needs Python 3.10 or later. Run this script with a newer one.")

from importlib import metadata

HERE = Path(__file__).resolve().parent
_NOTICE_MODULE = "_clusterrun_no_torch_notice"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the environment; every node must see it at this path")
    folder = parser.parse_args().folder.absolute()

    _make_environment(folder)
    python = str(folder / "bin" / "python")
    packages = Path(_run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    # pip would report the missing torch as a conflict.
    pip_install = [python, "-m", "pip", "install", "--no-warn-conflicts", "--disable-pip-version-check"]

    print(f"Installing clusterrun into {folder}", flush=True)
    _run(*pip_install, "--no-deps", "--force-reinstall", str(HERE.parent))
    print("Installing its dependencies, without torch", flush=True)
    _run(*pip_install, *_requirements_but_torch(packages))

    command = folder / "bin" / "clusterrun"
    command.write_text(isolated(command.read_text()))
    _add_notice(packages)
    print(
        f"Installed. Put the command on users' PATH with a link:\n  ln -s {shlex.quote(str(command))} /usr/local/bin/"
    )


def _make_environment(folder: Path) -> None:
    if (folder / "pyvenv.cfg").exists() and (folder / "bin" / "pip").exists():
        return
    holds_other_things = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if holds_other_things and not (folder / "pyvenv.cfg").exists():
        sys.exit(f"{folder} is neither empty nor a virtual environment. Name a new folder.")
    _run(sys.executable, "-m", "venv", str(folder))


def _requirements_but_torch(packages: Path) -> list[str]:
    """Read from the clusterrun that was just installed, so that pyproject.toml stays the only list."""
    (clusterrun,) = metadata.distributions(name="clusterrun", path=[str(packages)])
    requirements = []
    for requirement in clusterrun.requires or []:
        name = re.split(r"[^\w.-]", requirement)[0]
        is_of_an_extra = re.search(r";.*\bextra\s*==", requirement)
        if name != "torch" and not is_of_an_extra:
            requirements.append(requirement)
    return requirements


def isolated(script: str) -> str:
    """pip's script for the command, changed to start Python with -I.

    A PYTHONHOME, or a module on PYTHONPATH with the name of a standard one, can end Python before any of our code runs.
    """
    first_line, rest = script.split("\n", 1)
    if first_line == "#!/bin/sh":  # pip's way where the interpreter's path is long or has a space
        return script.replace(' "$0"', ' -I "$0"', 1)
    return f"{first_line} -I\n{rest}"


def _add_notice(packages: Path) -> None:
    """Python runs the import lines of a .pth file whenever it starts."""
    shutil.copyfile(HERE / "no_torch_notice.py", packages / f"{_NOTICE_MODULE}.py")
    (packages / f"{_NOTICE_MODULE}.pth").write_text(f"import {_NOTICE_MODULE}\n")


def _run(*command: str) -> str:
    """The command's output. If it fails, that is printed and the installation ends."""
    # pip would take a package on the admin's own PYTHONPATH for installed, and leave it out.
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    done = subprocess.run([command[0], "-I", *command[1:]], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nThe installation is not complete. This failed: {shlex.join(command)}")
    return done.stdout


if __name__ == "__main__":
    main()
