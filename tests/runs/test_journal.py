import errno
import fcntl
import json
import multiprocessing
import re
import sys
import threading
from pathlib import Path

import pytest

from clusterrun.cli.main import main
from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Route, Shrink
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.files import append_line, read_json, read_lines, write_json
from clusterrun.runs.journal.encoding import decode, encode
from clusterrun.runs.journal.store import Busy, Journal
from clusterrun.runs.layout import AttemptDir, RunDir
from clusterrun.runs.live.heartbeats import read_heartbeats, write_heartbeats


@pytest.fixture
def journal(tmp_path):
    journal = Journal(RunDir(tmp_path))
    journal.append(events.Created("a-1", "a", local=False, gpus=2, batch=Batch(8, 1)))
    return journal


def test_a_journal_cut_at_any_byte_is_readable_and_can_go_on(journal):
    created = journal.run.journal.stat().st_size
    decision = Shrink("", Batch(4, 2), (Route.RELAUNCH,))
    for event in (
        events.Submitting(None),
        events.Submitted("7"),
        events.Allocated("7", restarts=0, log_offset=0),
        events.AttemptStarted(1, Batch(8, 1), ("n1",), checkpoint=""),
        events.AttemptEnded(1, Diagnosis(Cause.HANG, "é"), Outcome(), decision),
    ):
        journal.append(event)
    whole = journal.run.journal.read_bytes()
    assert journal.status().attempts[0].decision == decision
    for size in range(created, len(whole), 7):
        journal.run.journal.write_bytes(whole[:size])
        journal.append(events.CancelRequested())
        status = journal.status()
        assert status.cancel_requested
        assert (status.batch == Batch(4, 2)) == bool(status.attempts and status.attempts[0].diagnosis)


def test_what_a_later_release_adds_is_passed_over_and_a_new_format_is_refused(journal):
    append_line(journal.run.journal, {"time": 1.0, "event": "something_new", "detail": 1})
    append_line(journal.run.journal, {"time": 1.0, "event": "note", "text": "a", "detail": 1})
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
    journal.append(events.CancelRequested())
    assert [json.loads(line)["version"] for line in journal.run.journal.read_text().splitlines()] == [1, 1]


def without_additions(written, released):
    """What is left of a JSON value when the fields that the release did not have are taken out."""
    if not (isinstance(written, dict) and isinstance(released, dict)):
        return written
    return {key: without_additions(value, released[key]) for key, value in written.items() if key in released}


def test_typed_events_only_add_fields_to_the_very_bytes_that_the_release_wrote(tmp_path):
    journals = list((Path(__file__).parents[1] / "release/pinned").rglob("journal.jsonl"))
    assert len(journals) > 5
    for number, released in enumerate(journals):
        for line in read_lines(released):
            append_line(tmp_path / str(number), without_additions(encode(decode(line)), line))
        assert (tmp_path / str(number)).read_bytes() == released.read_bytes()


def count_up(run):
    journal = Journal(run)
    for _ in range(20):
        with journal.locked():
            journal.append(events.Note(str(len(journal.status().events))))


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


def hold_the_lock(run, holding):
    with Journal(run).locked():
        holding.set()
        threading.Event().wait()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_without_flock_a_lock_is_kept_while_its_holder_lives_and_taken_once_it_has_died(journal, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr("clusterrun.runs.journal.lock.LEASE_SECONDS", 1.5)
    context = multiprocessing.get_context("fork")
    holder = context.Process(target=hold_the_lock, args=(journal.run, holding := context.Event()))
    holder.start()
    try:
        holding.wait()
        with pytest.raises(Busy), Journal(journal.run).locked(timeout=3):
            pass
    finally:
        holder.kill()
        holder.join()
    assert journal.run.leased_lock.exists()
    with Journal(journal.run).locked(timeout=0):
        pass
    assert not list(journal.run.path.glob("lock.soft*"))


def test_a_command_that_cannot_get_the_lock_says_so_without_a_traceback(journal, monkeypatch, capsys):
    monkeypatch.setattr("clusterrun.runs.journal.store.LOCK_SECONDS", 0)
    monkeypatch.setattr(sys, "argv", ["clusterrun", "resume", str(journal.run.path)])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which typer replaces
    with journal.locked(), pytest.raises(SystemExit, match="2"):
        main()
    assert "Another clusterrun process" in capsys.readouterr().err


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


@pytest.mark.parametrize("folder", [RunDir(Path()), AttemptDir(Path())], ids=["run", "attempt"])
def test_the_manual_names_every_file_of_the_run_directory(folder):
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    values = [getattr(folder, name) for name, member in vars(type(folder)).items() if isinstance(member, property)]
    paths = [value for value in values if isinstance(value, Path)]
    assert len(paths) > 8
    assert [path for path in paths if not re.search(rf"^\|[^|]*`{path}[`/]", manual, re.MULTILINE)] == []
