"""What the views say of runs that are made of files alone. No test here starts a program."""

import shutil
import signal
import sys
import threading

import pytest

from clusterrun import api
from clusterrun.cli import output
from clusterrun.cli.commands import watching
from clusterrun.cli.commands.arguments import complete_run
from clusterrun.cli.commands.output_file import write_output
from clusterrun.cli.main import main
from clusterrun.cli.report.page import render_report
from clusterrun.cli.views import log_view, run_table, run_view
from clusterrun.cli.views.explanation import explain
from clusterrun.cli.views.rank_view import rank_lines
from clusterrun.cli.views.time_use import time_use
from clusterrun.errors import BadInput
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Stop
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.state import State
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.live.heartbeats import write_heartbeats
from tests.cli.stage import paper_run


def read(run):
    return api.recorded(run.path)[0]


def flat(text):
    return " ".join(text.replace("&#39;", "'").split())


def beat(run, *ranks):
    write_heartbeats(run.attempt(1).heartbeats / "node-0.json", ranks)


def stop(run, cause=Cause.ERROR, steps=5):
    diagnosis = Diagnosis(cause, "rank 0 failed", traceback="KeyError: 'old'")
    Journal(run).append(events.AttemptEnded(1, diagnosis, Outcome(steps), Stop("it is no use")))


def logs(run, capsys, **options):
    log_view.show(read(run), **{"rank": None, "attempt": None, "lines": None, "job": False, "follow": False} | options)
    return capsys.readouterr()


@pytest.mark.parametrize(("seconds", "steps", "blind"), [(5, 0, False), (100, 0, True), (5, 3, True)])
def test_every_view_says_that_the_probe_is_blind_but_not_while_torch_loads(tmp_path, capsys, seconds, steps, blind):
    run = paper_run(tmp_path, "paper-a", seconds=seconds, steps=steps, unseen=True, stalled_seconds=seconds)
    beat(run, Heartbeat(0, 0))
    status = read(run)
    views = [run_table.table([status]), run_view.details(status), run_view.panel(status), explain(status)]
    for view in [*views, render_report(status), logs(run, capsys).err]:
        assert ("probe can't see the program" in flat(view)) == blind
    assert next(rank_lines(status)).startswith(f"rank 0: {'unseen by the probe' if blind else 'starting up'}")
    assert ("no step yet" in run_view.panel(status)) == (not steps)


@pytest.mark.parametrize(("seconds", "blind"), [(5, False), (100, True)])
def test_a_run_cancelled_while_torch_loads_was_not_blind(tmp_path, seconds, blind):
    run = paper_run(tmp_path, "paper-a", seconds=seconds)
    beat(run, Heartbeat(0, 0))
    stop(run, Cause.CANCELLED, steps=0)
    assert ("never saw the program" in watching.ending(read(run))) == blind


def test_a_rank_that_the_supervisor_ended_is_told_from_one_that_died(tmp_path):
    run = paper_run(tmp_path, "paper-a", steps=5)
    gone = [Heartbeat(n, n, activity=Activity.EXITED, exit_code=code) for n, code in enumerate([-9, -9, 143, 1])]
    write_heartbeats(run.attempt(1).snapshot, [gone[0], *(Heartbeat(n, n, activity=Activity.STEP) for n in (1, 2, 3))])
    beat(run, *gone)
    assert "ended by clusterrun" not in run_view.panel(read(run))
    Journal(run).append(events.Diagnosed(Diagnosis(Cause.KILLED, "rank 0 was killed from outside")))
    assert ["ended by clusterrun" in line for line in rank_lines(read(run))] == [False, True, True, False]


def test_a_resume_that_fails_in_setup_is_not_blamed_on_the_attempt_before(tmp_path, capsys):
    run = paper_run(tmp_path, "paper-a", steps=5)
    run.attempt(1).log(0).write_text("rank's log")
    run.job_log("7").write_text("old job")
    stop(run)
    assert "KeyError" in watching.ending(read(run))
    assert logs(run, capsys).out == "rank's log"

    journal = Journal(run)
    journal.append(events.Resumed((), Batch(32, 1), gpus=0, effective_batch_changed=False))
    journal.append(events.Submitting(None))
    journal.append(events.Submitted("8"))
    assert logs(run, capsys, job=True).out == "old job"
    run.job_log("8").write_text("setup failed")
    journal.append(events.Finished(State.FAILED, "the script ended"))
    assert "KeyError" not in watching.ending(read(run))
    assert "Mend the error" not in explain(read(run))
    assert logs(run, capsys).out == logs(run, capsys, job=True).out == "setup failed"
    assert logs(run, capsys, job=True, attempt=1).out == "old job"
    assert logs(run, capsys, job=True, attempt=1, follow=True).out == "old jobsetup failed"
    assert logs(run, capsys, rank=0).out == "rank's log"


@pytest.mark.parametrize(("cause", "steps"), [(Cause.ERROR, 0), (Cause.ERROR, 5), (Cause.CANCELLED, 5)])
def test_explain_ends_with_a_command_that_can_be_copied(tmp_path, monkeypatch, cause, steps):
    monkeypatch.setenv("COLUMNS", "40")
    run = paper_run(tmp_path, "a-run-with-rather-a-long-name")
    stop(run, cause, steps)
    text = explain(read(run))
    assert text.splitlines()[-1].strip() == "clusterrun resume a-run-with-rather-a-long-name"
    assert ("checkpoint" in text) == bool(steps)
    assert ("does not read the job file" in flat(text)) == (not steps)


def test_a_run_cancelled_in_the_queue_says_so_once(tmp_path):
    run = paper_run(tmp_path, "paper-a")
    Journal(run).append(events.Finished(State.CANCELLED, "the job was cancelled"))
    assert explain(read(run)).startswith("paper-a was cancelled.\n")


@pytest.mark.parametrize(("stalled", "shown"), [(0, True), (7, False)])
def test_the_wait_for_a_crashed_rank_is_not_step_time(tmp_path, stalled, shown):
    run = paper_run(tmp_path, "paper-a", steps=64, stalled_seconds=stalled, compute_ms=500, waiting_ms=5000)
    beat(run, Heartbeat(0, 0, steps=64, compute_ms=500, sync_ms=7700))
    stop(run)
    assert bool(time_use(read(run)).splits) == shown


def test_a_table_passes_no_control_codes_on():
    assert output.columns([("NODE", "RUNS"), ("n1\x1b[2J\n", 2)]) == ["NODE  RUNS", "n1    2"]


def test_an_output_file_is_overwritten_only_on_request(tmp_path):
    path = write_output(tmp_path, "first", default_name="a.txt")
    with pytest.raises(BadInput, match=r"a\.txt: File exists"):
        write_output(path, "second", default_name="b.txt")
    assert (tmp_path / "a.txt").read_text() == "first"
    assert write_output(path, "third", default_name="b.txt", overwrite=True).read_text() == "third"


def test_a_deleted_run_is_not_completed_and_ends_a_wait_without_a_traceback(tmp_path, monkeypatch, capsys):
    run = paper_run(tmp_path, "paper-a")
    monkeypatch.setattr("time.sleep", lambda _: shutil.rmtree(run.path))
    monkeypatch.setattr(sys, "argv", ["clusterrun", "wait", "paper-a"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which typer replaces
    with pytest.raises(SystemExit, match="2"):
        main()
    assert str(run.path) in capsys.readouterr().err
    assert complete_run("pa") == []


def test_ctrl_c_does_not_wait_for_a_cancelled_runs_checkpoint(tmp_path, monkeypatch):
    released, finished, silent = threading.Event(), threading.Event(), threading.Event()

    def slow_cancel(_):
        for _ in range(200):  # a signal that comes just before a thread blocks doesn't wake it
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if released.wait(0.1):
                break
        else:
            finished.set()
        silent.set()

    def interrupt(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "cancel", slow_cancel)
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            api.cancel_all([paper_run(tmp_path, "paper-a").path])
        assert not finished.is_set()
    finally:
        released.set()
        silent.wait(20)
        signal.signal(signal.SIGINT, before)


def test_statuses_takes_a_name_whole(tmp_path):
    paper_run(tmp_path, "paper-a", ended=True)
    assert [run.id for run in api.statuses("paper-a")] == ["paper-a"]
