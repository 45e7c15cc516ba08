"""Run directories that a release wrote open in every view, and go on where they stopped."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import submitit

import clusterrun
from tests.release.storage import unpack
from tests.release.surface import all_ranks_step, differences, json_keys
from tests.support.user import Run
from tests.support.waiting import until

ENDED = ["completed", "failed", "cancelled", "swept", "requeued", "resubmitted"]


def stored_run(user, release, case):
    expected = unpack(release, case, user.folder)
    (journal,) = user.folder.rglob("journal.jsonl")
    user.runs.append(Run(user, journal.parent))
    return user.runs[-1], expected


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("case", ENDED)
def test_status_keeps_every_value(user, release, case):
    run, expected = stored_run(user, release, case)
    journal = (run.path / "journal.jsonl").read_bytes()
    assert differences(expected["status"], run.status()) == []
    assert differences(expected["run_status"], clusterrun.status(run.path)) == []
    assert (run.path / "journal.jsonl").read_bytes() == journal


@pytest.mark.parametrize("case", ENDED)
def test_the_views_tell_the_whole_story(user, release, case):
    run, expected = stored_run(user, release, case)
    status = expected["status"]
    user.cli("report", run.path, "--output", "report.html")
    report = html.unescape(re.sub("<[^>]*>", " ", (user.folder / "report.html").read_text()))
    summaries = [attempt["summary"] for attempt in status["attempts"] if attempt["cause"] not in (None, "cancelled")]
    for view in user.cli("status", run.path).stdout, run.explain(), report:
        for fact in status["id"], status["state"], *summaries:
            assert words(fact).lower() in words(view).lower()
    assert user.cli("logs", run.path).stdout == expected["log"]
    assert user.cli("logs", run.path, "--attempt", 1, "--rank", 0).stdout == expected["first_log"]
    assert user.cli("logs", run.path, "--job").stdout == expected["job_log"]


@pytest.mark.parametrize("case", ["failed", "requeued", "resubmitted"])
def test_a_stopped_run_resumes_at_the_batch_that_it_had_shrunk_to(request, user, release, case):
    run, expected = stored_run(user, release, case)
    if expected["status"]["slurm_job_id"]:
        request.getfixturevalue("slurm")
    user.cli("resume", run.path, "watchdog.step_timeout=1m")
    *earlier, last = run.finish("completed")["attempts"]
    assert differences(expected["status"]["attempts"], earlier) == []
    assert last["last_step"] == 12
    assert "going on from step 6 at batch 4 x 2" in run.log(last["number"])


def test_a_cancelled_loop_ends_as_an_undisturbed_one(user, release):
    run, expected = stored_run(user, release, "cancelled")
    saved_step = expected["status"]["attempts"][0]["saved_step"]
    user.cli("resume", run.path, "batch.size=4")
    last = run.finish("completed")["attempts"][-1]
    assert (last["resumed_step"], last["batch_size"], last["accumulation"]) == (saved_step, 4, 2)
    for rank, undisturbed in enumerate(expected["undisturbed"]):
        result = json.loads((user.folder / f"result-{rank}.json").read_text())
        assert result["resumed_step"] == saved_step
        assert result["samples"] == {n: seen for n, seen in undisturbed["samples"].items() if int(n) > saved_step}
        assert result["weights"] == pytest.approx(undisturbed["weights"], abs=1e-5)
        for name, attributes in undisturbed["attributes"].items():
            assert set(attributes) <= set(result["attributes"][name])


def test_usage_summaries_add_up_the_same(user, release):
    expected = unpack(release, "resubmitted", user.folder)
    (user.folder / "site.yaml").write_text(f"usage_dir: {user.folder / 'usage'}")
    for by, totals in expected["usage"].items():
        printed = user.cli("cluster", "usage", "--file", "site.yaml", "--by", by, "--json").stdout
        assert differences(totals, json.loads(printed)) == []


def test_a_script_that_the_release_queued_runs_under_todays_supervisor(make_slurm, user, release):
    run, expected = stored_run(user, release, "queued")
    slurm = make_slurm(EXTRA=f"FirstJobId={expected['job_id']}")
    assert slurm.run("sbatch", "--parsable", run.path / "job.sbatch") == expected["job_id"]

    until(lambda: all_ranks_step(run.status()) or not slurm.queue())
    assert set(expected["keys_while_running"]) - json_keys(run.status()) == set()
    links = Path(os.environ["CLUSTERRUN_HOME"], "runs")  # where the release listed the user's runs
    links.mkdir(exist_ok=True)
    (links / run.status()["id"]).symlink_to(run.path)
    assert set(expected["keys_in_a_list"]) - json_keys(json.loads(user.cli("status", "--json").stdout)) == set()

    (user.folder / "finish").touch()
    assert len(run.finish("completed")["attempts"]) == 1
    assert [json.loads((user.folder / f"told-{rank}.json").read_text()) for rank in range(2)] == expected["told"]
    until((user.folder / "notice").exists)
    notice = dict(re.findall(r"^(CLUSTERRUN_\w+)=(.*)", (user.folder / "notice").read_text(), re.M))
    assert notice.keys() == expected["notice"].keys()
    for name in notice.keys() - {"CLUSTERRUN_TITLE", "CLUSTERRUN_MESSAGE"}:  # their wording is free
        assert notice[name] == expected["notice"][name]


def test_the_worker_module_runs_the_task_in_its_folder(tmp_path):
    """A supervisor leaves a submitit task in a folder, and starts `python -m clusterrun.worker FOLDER`."""
    task = submitit.helpers.DelayedSubmission(os.mkdir, tmp_path / "ran")
    task.dump(tmp_path / "7_submitted.pkl")
    place = {"JOB_ID": "7", "NTASKS": "1", "JOB_NUM_NODES": "1", "NODEID": "0", "LOCALID": "0", "GLOBALID": "0"}
    env = os.environ | {"SUBMITIT_EXECUTOR": "local"} | {f"SUBMITIT_LOCAL_{name}": n for name, n in place.items()}
    subprocess.run([sys.executable, "-E", "-u", "-m", "clusterrun.worker", tmp_path], env=env, check=True)
    assert (tmp_path / "ran").is_dir()
