"""What real jobs tell the site's `usage_dir`."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import yaml

from clusterrun.runs.usage.reading import read_folder
from tests.support.other_users import other_users
from tests.support.usage_dir import as_json, make_usage_dir, metrics, printed
from tests.support.user import PROGRAMS, program
from tests.support.waiting import until

ONE_GPU = {"gpus_per_node": 1}


@pytest.fixture
def site(monkeypatch):
    """A folder that all users can reach, with the cluster file."""
    folder = Path(tempfile.mkdtemp(prefix="site-", dir="/tmp"))
    folder.chmod(0o755)
    monkeypatch.setenv("CLUSTERRUN_CLUSTER", str(folder / "cluster.yaml"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def folder(site):
    return make_usage_dir(site, site / "cluster.yaml")


def live():
    return {run["user"]: run for run in as_json("top")["runs"]}


def ended(folder, count=1):
    """The allocations, by their jobs' ids, once so many have ended and none is live."""
    until(lambda: len(list(folder.glob("*.ended"))) == count and not list(folder.glob("*.live")))
    return {each.content.job_id: each.content for each in read_folder(folder).ended}


@pytest.mark.long
def test_an_admin_reads_why_one_users_gpus_are_idle(site, folder, slurm):
    """It takes a minute, since a run reports no more often."""
    ann, bob = other_users(site)
    slurm.folder.chmod(0o755)
    for person, command, percent in ((ann, program("idling", "data_wait"), 15), (bob, program("beating"), 96)):
        (person.home / "percent").write_text(str(percent))
        job = {"name": "secret", "command": command, "resources": ONE_GPU, "setup": ["echo secret"]}
        job["env"] = {"CUDA_VISIBLE_DEVICES": "0"}  # the stand-in for NVML has no other
        (person.home / "job.yaml").write_text(yaml.safe_dump(job))
        # Workers heed PYTHONPATH only where clusterrun itself is on it.
        env = {"FAKE_GPU": str(person.home), "PYTHONPATH": f"{PROGRAMS / 'fake_nvml'}:{PROGRAMS.parents[1]}"}
        person.cli("submit", "job.yaml", env=env)
    written = {ann.name: set(), bob.name: set()}

    def both_have_told():
        files = read_folder(folder).live
        for each in files:
            written[each.user].add(each.written_at)
        return {each.content.reason for each in files} == {"data_wait", "none"}

    until(both_have_told, 300)

    runs = live()
    assert [(name, run["gpus"], run["utilisation"], run["reason"]) for name, run in runs.items()] == [
        (ann.name, 1, 15, "data_wait"),
        (bob.name, 1, 96, "none"),
    ]
    assert "data wait" in bob.cli("cluster", "top").splitlines()[1]
    assert metrics("top")["run_idle_reason", ann.name, runs[ann.name]["job_id"], "gpu", "data_wait"] == 1
    for times in written.values():
        assert min(later - earlier for earlier, later in itertools.pairwise(sorted(times))) > 59

    for person in (ann, bob):
        (person.home / "finish").touch()
    ended(folder, 2)
    totals = {group["name"]: group for group in as_json("usage")["groups"]}
    assert (totals[ann.name]["utilisation"], totals[bob.name]["utilisation"]) == (15, 96)
    assert totals[ann.name]["gpu_hours_wasted"]["data_wait"] > totals[bob.name]["gpu_hours_wasted"]["data_wait"] == 0
    everything = "".join(f"{path.name} {path.read_text()}" for path in folder.iterdir())
    assert not any(private in everything for private in ("secret", "/", "python"))


def test_each_part_of_an_allocation_is_counted(folder, slurm, user):
    lines = {"setup": ["sleep 1 &", "wait"], "before": ["sleep 1"], "stage": ["sleep 2"], "after": ["sleep 1"]}
    run = user.submit(command=program("beating", "--steps", 2), resources=ONE_GPU, **lines)
    status = run.finish("completed")
    seconds = ended(folder)[status["slurm_job_id"]].outside_attempts
    assert min(seconds[key] for key in lines) >= 1
    whole = as_json("usage")["total"]
    assert (whole["runs"], whole["attempts"], whole["gpu_hours_lost"], whole["utilisation"]) == (1, 1, 0, None)
    assert whole["gpu_hours"] > status["gpu_hours"] + 4 / 3600


def test_a_job_that_ends_in_setup_is_counted_however_it_ends(folder, slurm, user):
    failing = ["set -eu", "trap 'touch tidied' EXIT", "(exit 7)"]
    runs = [user.submit(command="true", resources=ONE_GPU, setup=lines) for lines in (failing, ["exit 3"])]
    statuses = [run.finish("failed") for run in runs]
    assert "setup failed with status 7" in runs[0].explain()
    assert [slurm.job(each["slurm_job_id"], "exit_code") for each in statuses] == [str(7 << 8), str(3 << 8)]
    assert (user.folder / "tidied").exists()

    sitting = user.submit(command="true", resources=ONE_GPU, setup=["sleep 1000"])
    (shown,) = until(live).values()
    assert (shown["reason"], shown["gpus"], shown["utilisation"]) == ("setup", 1, None)
    slurm.run("scancel", shown["job_id"])
    sitting.finish("cancelled")

    assert [each.reason for each in ended(folder, 3).values()] == ["setup"] * 3
    assert [(each["name"], each["runs"]) for each in as_json("usage", "--by", "cause")["groups"]] == [
        ("(ended in setup)", 3)
    ]
    assert printed("top").startswith("No run")


def test_a_supervisor_that_is_killed_leaves_no_second_file(folder, slurm, user):
    run = user.submit(command=program("beating"), resources=ONE_GPU, setup=["sleep 1"])
    run.await_steps()
    run.supervisor().kill()
    run.await_steps(attempt=2)
    (user.folder / "finish").touch()
    run.finish("completed")
    (holding,) = ended(folder).values()
    assert holding.outside_attempts["setup"] >= 1
    assert sorted(json.loads(path.read_text())["attempt"] for path in folder.glob("*.json")) == [1, 2]


def test_a_folder_that_is_gone_costs_the_run_nothing(folder, slurm, user):
    folder.rmdir()
    run = user.submit(command=program("beating", "--steps", 2), setup=["true"])
    assert len(run.finish("completed")["attempts"]) == 1
