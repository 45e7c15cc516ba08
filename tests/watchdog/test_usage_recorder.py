"""The supervisor's side thread that writes to `usage_dir`, with no supervisor around it."""

import threading
from types import SimpleNamespace

import pytest

from clusterrun.records import events
from clusterrun.records.batch import Batch
from clusterrun.records.phase import PhaseName
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.usage import ledger
from clusterrun.runs.usage.reading import read_folder
from clusterrun.spec.plan import Site
from clusterrun.watchdog import usage_recorder, usage_report
from clusterrun.watchdog.usage_recorder import start_recording
from clusterrun.watchdog.usage_report import BEGAN_VARIABLE, UsageReport
from tests.support.waiting import until


class Node:
    """The first node of a job whose script began at an uptime of 1,000 s. Its clock moves only when told to."""

    def __init__(self, tmp_path, monkeypatch):
        self.uptime = 1000.0
        self.folder = tmp_path / "usage"
        self.run = RunDir(tmp_path / "run")
        self.watch = SimpleNamespace(allocation=SimpleNamespace(nodes=("n1",)), staging=False)
        self.folder.mkdir()
        self.run.path.mkdir()
        journal = Journal(self.run)
        with journal.locked():
            journal.append(events.Created("secret-7k2q", "secret", False, 4, Batch(8, 1)))
        monkeypatch.setenv("SLURM_JOB_ID", "17")
        monkeypatch.setenv(BEGAN_VARIABLE, "1000.0")
        monkeypatch.setattr(usage_report, "uptime", lambda: self.uptime)
        monkeypatch.setattr(usage_recorder, "_TURN_SECONDS", 0.01)

    def report(self):
        return UsageReport(self.folder, Journal(self.run).status(), None, ["n1"])

    def recorder(self):
        return start_recording(Site(usage_dir=self.folder), self.run, self.watch)

    def live(self):
        return [each.content for each in read_folder(self.folder).live]


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


def test_the_supervisor_goes_on_with_the_file_and_the_minute_that_setup_began(node):
    node.report().publish_live()
    node.uptime += 20
    recorder = node.recorder()
    recorder.hear(events.PhaseStarted(PhaseName.BEFORE, "n1"))
    until(lambda: ledger.read_ledger(node.run).reason == "before")
    assert [each.reason for each in node.live()] == ["setup"]

    node.uptime += 40
    until(lambda: [each.reason for each in node.live()] == ["before"])
    assert node.live()[0].outside_attempts == {"setup": 20, "startup": 0, "before": 40}
    recorder.close()
    until(lambda: not node.live())


def test_stage_is_the_reason_while_it_runs(node):
    node.watch.staging = True
    recorder = node.recorder()
    assert [each.reason for each in until(node.live)] == ["stage"]
    recorder.close()


def test_the_next_allocation_retires_the_file_of_one_that_was_killed(node, monkeypatch):
    node.uptime += 300
    node.report().publish_live()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv(BEGAN_VARIABLE, "1290.0")
    node.report().publish_live()
    assert [each.seconds for each in node.live()] == [10]
    assert [each.content.seconds for each in read_folder(node.folder).ended] == [300]


def test_a_run_that_ends_on_a_full_disk_does_not_seem_to_live_on(node, monkeypatch):
    report = node.report()
    report.publish_live()
    monkeypatch.setattr(usage_report, "publish", lambda *_: False)
    report.publish_end()
    assert (node.live(), len(read_folder(node.folder).ended)) == ([], 1)


def test_a_folder_that_does_not_answer_holds_up_neither_an_event_nor_the_end(node, monkeypatch):
    stuck, answers = threading.Event(), threading.Event()
    monkeypatch.setattr(usage_report, "publish", lambda *_: stuck.set() or answers.wait())
    monkeypatch.setattr(usage_recorder, "PATIENCE_SECONDS", 0.01)
    recorder = node.recorder()
    assert stuck.wait(60)
    recorder.hear(events.AttemptStarted(1, Batch(8, 1), ("n1",), ""))
    recorder.close()
    answers.set()


def test_a_recorder_that_cant_start_says_so_and_stands_aside(node, monkeypatch, capsys):
    monkeypatch.setenv(BEGAN_VARIABLE, "overwritten in setup")
    assert node.recorder() is None
    assert "Nothing is reported" in capsys.readouterr().out
