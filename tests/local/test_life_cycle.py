"""A supervisor that dies, a program that is told to stop, and runs that can't be read or resumed."""

import json

import psutil
import pytest

from clusterrun.watchdog.restarter import MOST_DEATHS_IN_A_ROW
from tests.cli.stage import paper_run
from tests.support.user import DONE, program, story
from tests.support.waiting import until

SUPERVISOR_DIED = ("killed", [], "restart")


def submit_and_tamper(user, script, **job):
    """The job's setup runs `script` on its folder, `run`, but only once `submit` has stopped reading there."""
    setup = ["until [ -e submitted ]; do sleep 0.05; done", script]
    run = user.submit("--run-dir", "run", local=True, setup=setup, **job)
    (user.folder / "submitted").touch()
    return run


def test_a_killed_supervisor_comes_back_ends_the_old_attempt_and_goes_on(user):
    run = user.submit(local=True, command=program("beating", "--stubborn"), checkpoint={"timeout": "1s"})
    for attempt in range(1, MOST_DEATHS_IN_A_ROW + 2):  # a run that advances outlives any number of them
        run.await_steps(5, attempt)
        assert {p.environ().get("CLUSTERRUN_ATTEMPT") for p in run.processes()} == {None, str(attempt)}
        run.supervisor().kill()
    run.await_steps(attempt=attempt + 1)
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [*[SUPERVISOR_DIED] * attempt, DONE]
    steps = [int(number) for number in (run.path / "steps").read_text().split()]
    assert steps == sorted(steps)


def test_a_supervisor_that_keeps_dying_is_bounded_like_any_retry(user):
    kills_it = "import psutil, time; psutil.Process().parent().parent().kill(); time.sleep(1000)"
    run = user.submit(local=True, command=["python", "-c", kills_it], recovery={"max_retries": 1})
    status = run.finish("failed")
    assert story(status) == [SUPERVISOR_DIED, ("killed", [], "stop")]
    assert "max_retries" in status["reason"]


def test_a_supervisor_killed_while_it_stages_does_not_stage_twice_at_once(user):
    stage = ["echo $$ >> staging; until [ -e go ]; do sleep 0.1; done; echo $$ >> staged"]
    run = user.submit(local=True, command="true", stage=stage)
    staging = user.folder / "staging"
    until(staging.exists)
    run.supervisor().kill()
    until(lambda: len(staging.read_text().split()) == 2)
    (user.folder / "go").touch()
    assert story(run.finish("completed")) == [DONE]
    assert (user.folder / "staged").read_text().split() == staging.read_text().split()[1:]


def test_a_supervisor_that_cannot_start_is_given_up_on(user):
    run = submit_and_tamper(user, "echo { > run/plan.json", command="true")
    assert "JSONDecodeError" in run.finish("failed")["reason"]
    assert run.dir.job_log(None).read_text().count("Starting it again") == MOST_DEATHS_IN_A_ROW - 1


def test_a_new_supervisor_finds_the_workers_where_the_runs_path_leads_through_a_link(user):
    link = "mv run moved && ln -s moved run"
    run = submit_and_tamper(user, link, command=program("beating"), recovery={"via": "none"})
    run.await_steps()
    (first,) = [p for p in psutil.Process(run.ranks()[0].pid).parents() if "clusterrun.watchdog" in p.cmdline()]
    first.kill()
    killed_at = run.history()[-1].seconds
    until(lambda: run.history()[-1].seconds > killed_at + 3)  # the new one reports again
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [DONE]


def test_a_command_that_cannot_see_the_job_does_not_end_a_run_whose_supervisor_lives(user, monkeypatch):
    run = user.submit(local=True, command=program("beating"))
    run.await_steps()
    with monkeypatch.context() as blind:
        blind.setattr("clusterrun.backends.local.queue.LocalQueue.job", lambda *_: None)
        assert "its supervisor lives" in run.status()["reason"]
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [DONE]


HANDLES_SIGTERM = """
import os, signal, sys, time, clusterrun
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(True))
if os.environ["CLUSTERRUN_ATTEMPT"] == "1":
    while not told:
        clusterrun.beat()
        time.sleep(0.02)
    for _ in range(int(sys.argv[1])):
        clusterrun.beat()
"""


@pytest.mark.parametrize(
    ("more_steps", "attempts"),
    [(1, [("killed", [0], "restart"), DONE]), (200, [DONE])],
    ids=["is restarted if it quits", "is left alone if it trains on"],
)
def test_a_program_that_alone_gets_sigterm_and_exits_with_0(user, more_steps, attempts):
    run = user.submit(local=True, command=["python", "-c", HANDLES_SIGTERM, str(more_steps)])
    run.await_steps()
    next(process for process in run.processes() if process.pid == run.ranks()[0].pid).terminate()
    status = run.finish("completed")
    assert story(status) == attempts
    assert ("SIGTERM" in " ".join(status["attempts"][0]["notes"])) == (attempts == [DONE])


def test_resume_checks_the_batch_that_the_run_has_shrunk_to(user):
    out_of_memory = "echo 'RuntimeError: CUDA out of memory'; exit 1"
    job = {"command": f"test -e fits || {{ {out_of_memory}; }}", "batch": {"size": 4, "scope": "global"}}
    run = user.submit(local=True, resources={"tasks_per_node": 2}, **job)
    before = run.finish("failed")
    assert before["batch_size"] == 2
    refusal = " ".join(user.cli("resume", run.path, "resources.tasks_per_node=4", expect=2).stderr.split())
    assert "4 ranks must share it evenly" in refusal
    assert "has shrunk to batch.size=2" in refusal
    assert run.status() == before
    (user.folder / "fits").touch()
    user.cli("resume", run.path, "resources.tasks_per_node=4", "batch.size=4")
    assert not run.finish("completed")["effective_batch_changed"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"version": 2, "event": "note"}, "format version 2"),
        ({"event": "diagnosed", "diagnosis": {"cause": "cosmic_ray", "summary": ""}}, "cosmic_ray"),
        ({"event": "attempt_ended"}, "attempt_ended"),
    ],
)
def test_a_journal_that_cannot_be_read_hides_no_other_run(user, line, words):
    paper_run(user.folder, "paper-a", job_id="7", ended=True)
    with paper_run(user.folder, "paper-b", job_id="8").journal.open("a") as journal:
        journal.write(json.dumps(line) + "\n")
    listed = {run["id"]: run for run in json.loads(user.cli("status", "--json").stdout)}
    assert (listed["paper-a"]["state"], listed["paper-b"]["state"]) == ("completed", "unknown")
    assert words in listed["paper-b"]["reason"]
    assert words in user.cli("status").stdout
    assert "paper-a" in user.cli("status", "--watch").stdout
    assert "paper-a" in user.cli("status", "7").stdout
    assert words in user.cli("status", "paper-b", expect=2).stderr
