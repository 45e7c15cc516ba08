"""Other users of the same machine can neither read a run nor steer it, and a run leaves their files alone."""

import json
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest

from clusterrun.runs.live.orders import Orders, write_orders
from clusterrun.worker.scratch import sweep
from tests.support.user import DONE, program, story
from tests.support.waiting import until

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")


def scratch_of(run):
    (folder,) = Path("/dev/shm").glob(f"clusterrun-{run.dir.key}-*")
    return folder


def test_a_secret_is_in_no_command_line_and_no_readable_file(slurm, user, monkeypatch):
    monkeypatch.setenv("FROM_SHELL", "s3cret")
    (user.folder / "run").mkdir(mode=0o777)
    job = {"env": {"TOKEN": "s3cret"}, "setup": ["export KEY=s3cret"], "notify": [{"command": "true s3cret"}]}
    run = user.submit("--run-dir", "run", command=program("beating"), **job)
    run.await_steps()
    assert not [line for process in run.processes() if "s3cret" in (line := " ".join(process.cmdline()))]
    assert "s3cret" not in slurm.run("scontrol", "show", "job", "1")
    assert [folder.stat().st_mode & 0o077 for folder in (run.path, scratch_of(run))] == [0, 0]
    (user.folder / "finish").touch()
    run.finish("completed")


def test_an_emptied_dev_shm_is_furnished_again(user):
    command = f"touch began; until [ -e emptied ]; do sleep 0.1; done; {program('beating', '--steps 3')}"
    run = user.submit(local=True, command=command)
    until((user.folder / "began").exists)
    folder = scratch_of(run)
    folder.rename(away := folder.with_name(f"away-{folder.name}"))
    shutil.rmtree(away)
    until(lambda: len(list(folder.glob("**/probe/**/*.py"))) > 10)
    (user.folder / "emptied").touch()
    assert run.finish("completed")["attempts"][0]["steps"] == 3


def test_orders_in_a_folder_that_took_the_place_of_ours_are_not_obeyed(user):
    run = user.submit(local=True, command=program("beating"), resources={"tasks_per_node": 2})
    until(lambda: [rank.started for rank in run.ranks()] == [True, True])
    folder, workers = scratch_of(run), run.supervisor().children()
    for worker in workers:
        worker.suspend()
    until(lambda: all(worker.status() == psutil.STATUS_STOPPED for worker in workers))
    folder.rename(away := folder.with_name(f"away-{folder.name}"))
    folder.mkdir()
    folder.chmod(0o777)
    try:
        for worker in workers:
            worker.resume()
        steps = (run.path / "steps").stat().st_size
        until(lambda: (run.path / "steps").stat().st_size > steps + 40)  # each has ended the turn that it was in
        write_orders(folder / "orders.json", Orders(end=True))
        before = sorted(folder.iterdir())
        until(lambda: (run.path / "steps").stat().st_size > steps + 200)
        assert sorted(folder.iterdir()) == before
        assert len(run.journal().attempts) == 1
    finally:
        folder.chmod(0o700)
        (folder / "orders.json").unlink(missing_ok=True)
        shutil.copytree(away, folder, dirs_exist_ok=True)
        shutil.rmtree(away)
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [DONE]


def test_a_sweep_removes_only_private_folders_of_earlier_attempts(tmp_path, monkeypatch):
    monkeypatch.setattr("clusterrun.worker.scratch.memory_folder", lambda: tmp_path)
    kept = {"clusterrun-k-3-t-0": 0o700, "clusterrun-other-1-t-0": 0o700, "clusterrun-k-1-open-0": 0o777}
    for name, mode in (kept | {"clusterrun-k-2-t-0": 0o700, "data": 0o700, "clusterrun-k-x-t-0": 0o700}).items():
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    (tmp_path / "data/file").touch()
    (tmp_path / "clusterrun-k-1-link-0").symlink_to(tmp_path / "data")
    sweep("k", up_to_attempt=2)
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "data", "clusterrun-k-x-t-0", "clusterrun-k-1-link-0"}
    assert (tmp_path / "data/file").exists()


@as_root
def test_another_users_run_can_be_looked_at_but_not_changed(user):
    run = user.submit(local=True, command="touch ran; false")
    run.finish("failed")
    (user.folder / "ran").unlink()
    os.chown(run.path, NOBODY, NOBODY)
    assert "another user" in user.cli("resume", run.path, expect=2).stderr
    assert not (user.folder / "ran").exists()

    # As if it were still running, in a job that is not in our own queue.
    events = run.dir.journal.read_text().splitlines(keepends=True)
    started = next(number for number, line in enumerate(events) if json.loads(line)["event"] == "attempt_started")
    run.dir.journal.write_text(running := "".join(events[: started + 1]))
    assert run.status()["state"] == "running"
    assert "another user" in user.cli("cancel", run.path, expect=2).stderr
    assert run.dir.journal.read_text() == running


@as_root
def test_another_users_folder_does_not_become_a_run_directory(user):
    (user.folder / "run").mkdir()
    os.chown(user.folder / "run", NOBODY, NOBODY)
    done = user.cli("submit", user.job_file(command="true"), "--local", "--run-dir=run", expect=2)
    assert "another user" in done.stderr
    assert not list((user.folder / "run").iterdir())


def test_nothing_unpickles_what_it_reads_or_receives():
    sources = [file for folder in ("clusterrun", "jobs") for file in (Path(__file__).parents[2] / folder).rglob("*.py")]
    unsafe = re.compile(r"import (cloud)?pickle\b|pickle\.load|dist\.\w+_object|torch\.load\((?!.*weights_only=True)")
    assert len(sources) > 100
    # The flight recorder's pickle comes straight from torch, in the same process.
    assert [file.name for file in sources if unsafe.search(file.read_text())] == ["flight_recorder.py"]
