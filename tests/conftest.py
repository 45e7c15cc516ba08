import gc
import os
import sys
from pathlib import Path

import pytest

from tests.support import order
from tests.support.cluster import Cluster, require_slurm
from tests.support.experiment import undisturbed  # noqa: F401 (a fixture)
from tests.support.user import User

# Without bytecode, each of a test's processes would compile clusterrun anew.
_NOT_INHERITED = ("CLUSTERRUN_", "SLURM_", "SBATCH_", "PYTHONDONTWRITEBYTECODE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting the tests imports torch. Garbage collection would look through all of it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        order.spread(items)


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """No test sees the developer's runs, cluster file or cluster."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
        monkeypatch.delenv(name)
    (home / "cluster.yaml").write_text("partitions: {}\n")
    (home / "slurm.conf").touch()
    monkeypatch.setenv("CLUSTERRUN_HOME", str(home))
    monkeypatch.setenv("CLUSTERRUN_CLUSTER", str(home / "cluster.yaml"))
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/startup"), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def make_slurm(own_home, monkeypatch):
    """Starts a cluster with minislurm's knobs, and points this process and its children at it."""
    require_slurm()
    clusters = []

    def make(**knobs):
        cluster = Cluster(**knobs)
        cluster.up()
        clusters.append(cluster)
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        return cluster

    yield make
    for cluster in clusters:
        cluster.down()


@pytest.fixture
def slurm(make_slurm):
    """A cluster for this test alone; it starts in about a second."""
    return make_slurm()


@pytest.fixture
def user(tmp_path):
    person = User(tmp_path)
    yield person
    person.clean_up()
