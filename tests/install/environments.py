"""Python environments that link to the packages of this one, so that nothing is downloaded."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
OUR_PACKAGES = Path(sysconfig.get_path("purelib"))


def requirements_of(package):
    """The names of those that it needs here, with no extra."""
    requirements = map(Requirement, metadata.requires(package) or [])
    needed = [each for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return {canonicalize_name(each.name) for each in needed}


def light_dependencies():
    """All that clusterrun needs, directly or not, but for torch and what only torch needs."""
    found = set()
    waiting = requirements_of("clusterrun") - {"torch"}
    while waiting:
        package = waiting.pop()
        found.add(package)
        waiting |= requirements_of(package) - found
    return found


def entries_of(packages):
    """The files and folders that these packages have in site-packages."""
    names = {file.parts[0] for package in packages for file in metadata.files(package)}
    return sorted(name for name in names - {"..", "__pycache__"} if not name.endswith(".pth"))


def link(entries, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in entries:
        (folder / name).symlink_to(OUR_PACKAGES / name)


class Environment:
    def __init__(self, folder, entries=()):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.bin = folder / "bin"
        self.python = self.bin / "python"
        (self.packages,) = folder.glob("lib/*/site-packages")
        link(entries, self.packages)


def environment_of_a_program(folder):
    """It has torch and the frameworks, and no clusterrun."""
    left_out = ("clusterrun", "__editable__", "py_spy")
    names = [entry.name for entry in OUR_PACKAGES.iterdir() if entry.suffix != ".pth"]
    return Environment(folder, [name for name in names if not name.startswith(left_out)])


def light_install(folder, env):
    """Runs the real installer. pip finds the dependencies in place, and has no index to get torch from."""
    checkout = folder / "checkout"
    for name in ("clusterrun", "jobs", "slurm_templates", "install"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__", "clusterrun-runs"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)

    site = Environment(folder / "site", entries_of([*light_dependencies(), "pip", "setuptools"]))
    for program in ("pip", "py-spy"):
        (site.bin / program).symlink_to(Path(sys.executable).with_name(program))
    # pip reads its "no-" variables the wrong way round: 0 turns build isolation off.
    offline = {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    argv = [sys.executable, checkout / "install/light.py", site.folder]
    done = subprocess.run(argv, env=env | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return site


def broken_packages(folder, modules):
    """Each of the modules ends the process that imports it, after it has left a mark in `folder/imported`."""
    (folder / "imported").mkdir(parents=True)
    for module in modules:
        mark = folder / "imported" / module
        (folder / f"{module}.py").write_text(
            f"open({str(mark)!r}, 'w').close()\nraise SystemExit('a wrong {module}')\n"
        )
    return folder


def imported_from(folder):
    return sorted(mark.name for mark in (folder / "imported").iterdir())
