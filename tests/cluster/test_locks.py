"""No file system here lacks locks, so these stand in for the kernel's answer."""

import errno
import fcntl
from types import SimpleNamespace

import psutil
import pytest

from clusterrun.admin.lock_check import NoFlock, lock_problem


def test_a_local_disk_locks_and_is_left_clean(tmp_path):
    assert (lock_problem(tmp_path), list(tmp_path.iterdir())) == (None, [])


def test_a_mount_without_flock(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(NoFlock, match="No locks available"):
        lock_problem(tmp_path)


def test_a_mount_whose_locks_exclude_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    assert "does not keep a second holder out" in lock_problem(tmp_path)


def test_a_mount_whose_locks_stay_on_one_node(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path), opts="rw,localflock"), SimpleNamespace(mountpoint="/", opts="")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert "mounted with localflock" in lock_problem(tmp_path)
