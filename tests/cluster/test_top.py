import os
import pwd
import time
from dataclasses import replace

import pytest

from clusterrun.runs.usage.formats import ENDED, LIVE, Holding, OpenAttempt
from clusterrun.runs.usage.writing import new_token, publish
from tests.support.usage_dir import as_json, make_usage_dir, metrics, printed

ME = pwd.getpwuid(os.getuid()).pw_name
HEALTHY = Holding("t1", "r1", "11", "gpu", ("n1",), 8, 7200, "none", attempt=OpenAttempt(1, 7000, 0.4, 97))
STARVED = Holding("t2", "r2", "12", "gpu", ("n2",), 4, 3600, "data_wait", attempt=OpenAttempt(1, 3500, 2, 25))
STALLED = Holding("t3", "r3", "13", "gpu", ("n3",), 8, 600, "stall", attempt=OpenAttempt(2, 500, 45, 100))
IN_SETUP = Holding("t4", "r4", "14", None, ("n4",), 2, 1200, "setup", {"setup": 1200})


@pytest.fixture
def folder(tmp_path, cluster_file):
    return make_usage_dir(tmp_path, cluster_file)


def add(folder, holding, *, age_seconds=120, kind=LIVE):
    path = folder / f"{new_token()}{kind}"
    assert publish(path, holding)
    written_at = path.stat().st_mtime - age_seconds
    os.utime(path, (written_at, written_at))


def listed():
    return [(run["job_id"], run["reason"], run["silent"]) for run in as_json("top")["runs"]]


def test_the_table_begins_with_the_most_idle_gpus(folder):
    for holding in (HEALTHY, STARVED, STALLED, IN_SETUP):
        add(folder, holding)
    add(folder, replace(STALLED, run_id="r5", job_id="15"), age_seconds=900)
    add(folder, replace(STALLED, run_id="r6", job_id="16"), kind=ENDED)
    heading, *rows, _, footer = printed("top").splitlines()
    assert heading.split(maxsplit=1)[1] == "JOB  PARTITION  GPUS  HELD  UTILISATION  SINCE STEP  WHY IDLE   REPORTED"
    assert [row.removeprefix(ME).strip() for row in rows] == [
        "13   gpu        8     10m   100%         45s         stall      2m ago",
        "12   gpu        4     1h    25%          2s          data wait  2m ago",
        "14   (default)  2     20m   unknown      -           setup      2m ago",
        "11   gpu        8     2h    97%          0s          -          2m ago",
        "15   gpu        8     10m   unknown      -           (silent)   15m ago",
    ]
    assert footer.startswith("4 runs with 22 GPUs. 1 more stopped reporting")


def test_the_metrics_leave_out_what_is_unknown_or_silent(folder):
    add(folder, STARVED)
    add(folder, replace(STARVED, run_id="with the same labels"))
    add(folder, IN_SETUP)
    add(folder, STALLED, age_seconds=900)
    values = {key: value for key, value in metrics("top").items() if key[0] != "run_report_age_seconds"}
    assert values == {
        ("run_gpus", ME, "12", "gpu"): 4,
        ("run_gpus", ME, "14", "(default)"): 2,
        ("run_gpu_utilisation_ratio", ME, "12", "gpu"): 0.25,
        ("run_since_step_seconds", ME, "12", "gpu"): 2,
        ("run_idle_reason", ME, "12", "gpu", "data_wait"): 1,
        ("run_idle_reason", ME, "14", "(default)", "setup"): 1,
        ("silent_runs",): 1,
        ("top_skipped_files",): 0,
    }


@pytest.mark.parametrize(
    ("age_seconds", "expected"),
    [(200, [("13", "stall", False)]), (400, [("13", "unknown", True)]), (4000, []), (-(10**8), [])],
)
def test_a_run_that_stops_reporting_falls_silent_and_is_then_forgotten(folder, age_seconds, expected):
    add(folder, STALLED, age_seconds=age_seconds)
    assert listed() == expected


def test_a_run_is_listed_only_with_its_latest_allocation(folder):
    add(folder, STALLED)
    add(folder, replace(IN_SETUP, run_id=STALLED.run_id), age_seconds=5)
    assert listed() == [("14", "setup", False)]


@pytest.mark.parametrize("error_seconds", [-7200, 7200])
def test_the_admins_own_clock_may_be_wrong(folder, monkeypatch, error_seconds):
    add(folder, STALLED)
    wrong = time.time() + error_seconds
    monkeypatch.setattr(time, "time", lambda: wrong)
    assert listed() == [("13", "stall", False)]
    assert len(list(folder.iterdir())) == 1


def test_a_reason_is_never_a_users_own_text(folder):
    add(folder, replace(STALLED, reason="\x1b[2J"))
    assert listed() == [("13", "unknown", False)]


def test_an_empty_folder(folder):
    assert printed("top") == f"No run is reporting to {folder}.\n"
    assert metrics("top") == {("silent_runs",): 0, ("top_skipped_files",): 0}
