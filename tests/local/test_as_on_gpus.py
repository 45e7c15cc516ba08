"""What GPUs and NCCL do to a rank, staged with real processes on a CPU."""

import pytest

from tests.support.covering import cases
from tests.support.user import DONE, PROGRAMS, program, story

WATCHDOG = {"step_timeout": "4s", "pause_timeout": "4s"}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    folder = tmp_path / "gpu"
    folder.mkdir()
    monkeypatch.setenv("FAKE_GPU", str(folder))
    # Workers heed PYTHONPATH only where clusterrun itself is on it.
    monkeypatch.setenv("PYTHONPATH", f"{PROGRAMS / 'fake_nvml'}:{PROGRAMS.parents[1]}", prepend=":")
    return folder


def submit(user, what, **watchdog):
    job = {"resources": {"tasks_per_node": 2}, "batch": {"size": 8}, "watchdog": WATCHDOG | watchdog}
    return user.submit(local=True, command=program("as_on_gpus", what), **job)


@pytest.mark.parametrize("what", ["child_evaluates", "thread_evaluates"])
def test_a_busy_gpu_is_no_wait_where_a_helper_keeps_it_busy(user, gpu, what):
    assert story(submit(user, what).finish("completed")) == [DONE]


@pytest.mark.parametrize("has_utilisation", cases([True, False], always=[True]))
def test_spinning_is_no_work(user, gpu, has_utilisation):
    if not has_utilisation:
        (gpu / "mig").touch()
    status = submit(user, "all_spin", pause_timeout="1h").finish("completed")
    assert story(status) == [("hang", [], "shrink"), DONE]
    assert '"gpu_memory_bytes":1073741824' in user.runs[0].dir.attempt(1).history.read_text()  # the fake was heard
    assert "step_timeout" in status["attempts"][0]["evidence"][0]


def test_a_stall_in_a_sub_group_names_the_collective_and_the_rank_that_missed_it(user, gpu):
    status = submit(user, "one_misses_a_sub_groups_collective").finish("completed")
    assert story(status) == [("hang", [1], "shrink"), DONE]
    source = (PROGRAMS / "as_on_gpus.py").read_text().splitlines()
    line = next(number for number, text in enumerate(source, start=1) if "the stuck collective" in text)
    entered, missed = status["attempts"][0]["evidence"][1:]
    assert entered.startswith("rank 0: entered collective")
    assert f"of group 1: all_reduce [3] from as_on_gpus.py:{line} in" in entered
    assert missed.startswith("rank 1: never entered collective")


def test_a_long_validation_that_outlasts_nccls_timeout_is_no_hang(user, gpu):
    run = submit(user, "slow_rank_hears_of_the_timeout", step_timeout="1h", pause_timeout="1h")
    status = run.finish("failed")
    assert story(status) == [("error", [0], "stop")]
    assert status["batch_size"] == 8 and run.shows("Raise the process group's timeout", "explain")
