import errno
import fcntl
import json
import multiprocessing

import pytest

from clusterrun.errors import BadInput
from clusterrun.records.attempt import Action, Batch, Cause, Decision, Diagnosis, Outcome, Route
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.files import read_json, write_json
from clusterrun.runs.journal.store import Busy, Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.heartbeats import read_heartbeats, write_heartbeats


@pytest.fixture
def journal(tmp_path):
    journal = Journal(RunDir(tmp_path))
    journal.append("created", id="a-1", name="a", local=False, gpus=2, batch=Batch(8, 1))
    return journal


def test_a_journal_cut_at_any_byte_is_readable_and_can_go_on(journal):
    created = journal.run.journal.stat().st_size
    journal.append("submitted", job_id="7")
    journal.append("attempt_started", number=1, batch=Batch(8, 1), nodes=["n1"], checkpoint="")
    decision = Decision(Action.SHRINK, "", Batch(4, 2), (Route.RELAUNCH,))
    journal.append(
        "attempt_ended", number=1, diagnosis=Diagnosis(Cause.HANG, "é"), outcome=Outcome(), decision=decision
    )
    whole = journal.run.journal.read_bytes()
    assert journal.status().attempts[0].decision == decision
    for size in range(created, len(whole), 7):
        journal.run.journal.write_bytes(whole[:size])
        journal.append("cancel_requested")
        status = journal.status()
        assert status.cancel_requested
        assert (status.batch == Batch(4, 2)) == bool(status.attempts and status.attempts[0].diagnosis)


def test_what_a_later_release_adds_is_passed_over_and_a_new_format_is_refused(journal):
    journal.append("something_new", detail=1)
    assert journal.status().id == "a-1"
    with journal.run.journal.open("a") as file:
        file.write(json.dumps({"version": 2, "event": "created"}) + "\n")
    with pytest.raises(BadInput, match="newer clusterrun"):
        journal.status()


def test_a_write_that_is_cut_short_leaves_the_file_as_it_was(tmp_path):
    write_json(tmp_path / "plan.json", {"size": 8})
    with pytest.raises(TypeError):
        write_json(tmp_path / "plan.json", {"size": object()})
    assert read_json(tmp_path / "plan.json") == {"version": 1, "size": 8}


def test_every_line_of_the_journal_names_its_format(journal):
    journal.append("cancel_requested")
    assert [json.loads(line)["version"] for line in journal.run.journal.read_text().splitlines()] == [1, 1]


def count_up(run):
    journal = Journal(run)
    for _ in range(20):
        with journal.locked():
            journal.append("note", text=str(len(journal.status().events)))


def no_flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [fcntl.flock, no_flock], ids=["flock", "a mount without flock"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_commands_that_race_take_turns(journal, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    racers = [multiprocessing.get_context("fork").Process(target=count_up, args=(journal.run,)) for _ in range(3)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [event["text"] for event in journal.status().events[1:]] == [str(n) for n in range(1, 61)]


def test_a_held_lock_is_reported(journal):
    with journal.locked(), pytest.raises(Busy), Journal(journal.run).locked(timeout=0):
        pass


def test_heartbeats_come_back_as_they_were_written(tmp_path):
    heartbeats = [Heartbeat(0, 0, exit_code=0, notes=("a",), metrics={"loss": 0.5}), Heartbeat(1, 0, position=0)]
    write_heartbeats(tmp_path / "node", heartbeats)
    assert read_heartbeats(tmp_path / "node") == heartbeats


@pytest.mark.parametrize("text", ["", "[]", '{"ranks": 3}', '{"ranks": [{}]}', '{"ranks": [', "\0\0\0"])
def test_a_damaged_heartbeat_file_is_only_unreadable(tmp_path, text):
    (tmp_path / "node").write_text(text)
    with pytest.raises(ValueError):
        read_heartbeats(tmp_path / "node")
