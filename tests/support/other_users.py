"""Ordinary users on the test cluster, for tests that run as root."""

import os
import pwd
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ACCOUNTS = ("daemon", "nobody")  # every system has them, so none need be made


class OtherUser:
    def __init__(self, name, site, python):
        self.name = name
        self.home = site / name
        self._account = pwd.getpwnam(name)
        self._python = python
        self.home.mkdir(mode=0o700)
        os.chown(self.home, self._account.pw_uid, self._account.pw_gid)

    def cli(self, *arguments, env=None):
        own = {"HOME": str(self.home), "USER": self.name, "CLUSTERRUN_HOME": str(self.home / "state")}
        own["PATH"] = os.pathsep.join([str(self._python.parent), os.defpath])
        done = subprocess.run(
            [self._python, "-m", "clusterrun", *map(str, arguments)],
            user=self._account.pw_uid,
            group=self._account.pw_gid,
            extra_groups=[],
            cwd=self.home,
            env=os.environ | own | (env or {}),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
        return done.stdout


def other_users(site):
    """Two, each with a home in the folder `site`. Skips the test where they can't run clusterrun."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")
    python = Path(sys.executable)
    if not _runs_for_others(python):
        python = _system_python_with_our_packages(site / "python")
    if not _runs_for_others(python):
        pytest.skip("other users can't read this checkout or its packages")
    return [OtherUser(name, site, python) for name in ACCOUNTS]


def _runs_for_others(python):
    account = pwd.getpwnam(ACCOUNTS[0])
    argv = [python, "-c", "import clusterrun, msgspec"]
    try:
        done = subprocess.run(argv, user=account.pw_uid, group=account.pw_gid, extra_groups=[], cwd="/")
    except OSError:
        return False
    return done.returncode == 0


def _system_python_with_our_packages(folder):
    """For an interpreter that lies in root's private home, as pyenv's does."""
    name = f"python{sysconfig.get_python_version()}"
    if not Path("/usr/bin", name).exists():
        pytest.skip(f"other users can't run {sys.executable}, and there is no /usr/bin/{name}")
    subprocess.run([f"/usr/bin/{name}", "-m", "venv", "--without-pip", folder], check=True)
    ours = sysconfig.get_path("purelib")
    (folder / "lib" / name / "site-packages" / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
    return folder / "bin" / "python"
