"""Container images made of this machine's own files, so that no test needs a registry.

An image holds bash, a few tools and Python's interpreter. The standard library and the packages would take minutes to
pack, so a job mounts them, at paths that the host doesn't have. clusterrun can't be imported there.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from clusterrun.worker.image_servers import serves_an_image

HOW_TO_GET = {
    "apptainer": "needs Apptainer 1.4 or later on the PATH: micromamba create -p DIR -c conda-forge apptainer",
    "enroot": "needs enroot on the PATH: https://github.com/NVIDIA/enroot",
}
VARIABLES = {
    "PATH": "/opt/python/bin:/usr/bin:/bin",
    "PYTHONPATH": "/opt/site-packages",
    "LD_LIBRARY_PATH": "/opt/python/lib",
    "OF_THE_IMAGE": "the image's",
}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSIDE_LIBRARY = f"/opt/python/lib/{_STANDARD_LIBRARY.name}"
PYTHON_MOUNTS = [f"{_STANDARD_LIBRARY}:{_INSIDE_LIBRARY}:ro", f"{sysconfig.get_path('purelib')}:/opt/site-packages:ro"]

_TOOLS = ("bash", "sh", "cat", "env", "ls", "mkdir", "sleep", "touch", "uname")
_FOR_TORCH = ("libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1")


def require(runtime):
    """CI installs Apptainer, so there its absence is a failure. Nothing installs enroot."""
    if not shutil.which(runtime):
        is_due = runtime == "apptainer" and os.environ.get("CI", "").lower() == "true"
        (pytest.fail if is_due else pytest.skip)(HOW_TO_GET[runtime])


def build(runtime, folder):
    """The image's path."""
    root = folder / "root"
    _fill(root)
    if runtime == "apptainer":
        # The file and the form in which Apptainer keeps the ENV lines of a Docker image.
        lines = [f'export {name}="${{{name}:-"{value}"}}"' for name, value in VARIABLES.items() if name != "PATH"]
        _write(root / ".singularity.d/env/10-docker2singularity.sh", [f"export PATH={VARIABLES['PATH']}", *lines])
        image = folder / "train.sif"
        command = ["apptainer", "build", "--mksquashfs-args", "-noD -noF", image, root]
    else:
        _write(root / "etc/environment", [f"{name}={value}" for name, value in VARIABLES.items()])
        _write(root / "etc/rc", ["echo the entrypoint ran", 'exec "$@"'])
        image = folder / "train.sqsh"
        command = ["mksquashfs", root, image, "-all-root", "-noD", "-noF"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return image


def servers_of(image):
    """The processes that have the image open."""
    found = set()
    for process in filter(serves_an_image, psutil.process_iter()):
        with contextlib.suppress(psutil.Error):
            if any(file.path == str(image) for file in process.open_files()):
                found.add(process)
    return found


def _fill(root):
    for folder in ("dev", "etc", "proc", "root", "sys", "tmp", "var/tmp", "opt/site-packages", _INSIDE_LIBRARY[1:]):
        (root / folder).mkdir(parents=True)
    _write(root / "etc/passwd", ["root:x:0:0:root:/root:/bin/bash"])
    _write(root / "etc/group", ["root:x:0:"])

    programs = {Path(shutil.which(name)): root / "bin" / name for name in _TOOLS}
    for program, place in programs.items():
        _copy(program, place)
    python = Path(sys.executable).resolve()
    _copy(python, root / "opt/python/bin/python")

    libraries = _libraries_of([*programs, python, *(_STANDARD_LIBRARY / "lib-dynload").glob("*.so")])
    system_folder = next(library.parent for library in libraries if library.name == "libc.so.6")
    libraries |= {system_folder / name for name in _FOR_TORCH}
    for library in libraries:
        is_the_systems = library.parent == system_folder or library.name.startswith("ld-")
        _copy(library, root / (library.relative_to("/") if is_the_systems else f"opt/python/lib/{library.name}"))


def _libraries_of(programs):
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return set(map(Path, re.findall(r"(/\S+) \(0x", listing)))


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    path.chmod(0o755)
