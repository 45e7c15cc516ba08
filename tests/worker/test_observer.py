"""From a real program's slots to its heartbeat."""

import ctypes
import dataclasses
import os
import subprocess
import sys
import zlib

import pytest

from clusterrun.probe import slot as slots
from clusterrun.probe.measurements import COMPUTED, NONE, REPORTED, STORED
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.worker.observer import Observer
from tests.probe.programs import BOOT

LAST_RELEASED_FIELD = "stack"


def publish(folder, name, *, size=None, **values):
    """The slot that a process left behind."""
    slot = slots.blank()
    for field, value in values.items():
        setattr(slot, field, value)
    (folder / f"{name}{slots.SUFFIX}").write_bytes(bytes(slot)[:size])


def last_heartbeat(channel):
    (heartbeat,) = Observer(channel, {}).observe(Heartbeat(rank=0, task=0, exit_code=0), log_size=0)
    return heartbeat


def test_the_table_of_measurements_and_the_heartbeat_agree():
    names = [measurement.name for measurement in STORED + COMPUTED]
    fields = {field.name for field in dataclasses.fields(Heartbeat)}
    assert len(set(names)) == len(names)
    copied = {measurement.name for measurement in REPORTED}
    assert copied <= fields
    assert fields & set(names) - copied == {
        "rank",
        "activity",
        "call",
        "frozen_on_cuda",
        "metrics",
        "exit_stack",
        "exit_message",
        "exited_in_a_handler",
    }  # the observer's

    # A slot in which nothing was measured leaves every field at its default.
    blank, defaults = slots.blank(), Heartbeat(rank=0, task=0, pid=os.getpid())
    for measurement in REPORTED:
        value = getattr(blank, measurement.name)
        assert (value or None) == (getattr(defaults, measurement.name) or None), measurement.name


def test_the_processes_of_a_rank_are_combined(tmp_path):
    publish(tmp_path, "1", beats=5, position=9, new_stacks=1, stop_seen=1, notes=b"a\nb\n")
    publish(tmp_path, "2", beats=2, position=4, new_stacks=7, cooperates=1, saving=1, notes=b"b\nc\ntorn")
    heartbeat = last_heartbeat(tmp_path)
    assert (heartbeat.steps, heartbeat.position, heartbeat.new_stacks) == (7, 9, 7)
    assert heartbeat.stop_seen is heartbeat.cooperates is True
    assert sorted(heartbeat.notes) == ["a", "b", "c"]
    assert not heartbeat.saving  # a dead process is not


def test_the_fields_of_the_first_release_stay_where_they_are():
    names = [field.name for field in STORED]
    released = names[: names.index(LAST_RELEASED_FIELD) + 1]
    places = [(name, getattr(slots.Slot, name).offset, getattr(slots.Slot, name).size) for name in released]
    assert zlib.crc32(repr(places).encode()) == 1208384040, "add fields only at the end"


def test_the_shorter_slot_of_an_older_release_is_read(tmp_path):
    last = getattr(slots.Slot, LAST_RELEASED_FIELD)
    assert last.offset + last.size < ctypes.sizeof(slots.Slot)
    publish(tmp_path, "old", size=last.offset + last.size, beats=3)
    heartbeat = last_heartbeat(tmp_path)
    assert (heartbeat.steps, heartbeat.steps_since_sigterm) == (3, NONE)


PRELUDE = """
import os, pickle, signal, subprocess, sys, threading, time
from signal import signal as set_handler
handled = []

def handler(*_):
    handled.append(True)

def train(steps):
    import clusterrun
    for _ in range(steps):
        clusterrun.beat()

def wait_for_the_handler():
    while not handled:
        time.sleep(0.001)
    handled.clear()

def sigterm_from_outside():
    subprocess.run(["sh", "-c", f"kill -TERM {os.getpid()}"])
    wait_for_the_handler()
"""
HANDLES = "train(5); set_handler(signal.SIGTERM, handler)\n"

SIGTERMS = {  # the program, and its steps since
    "none comes": (HANDLES, NONE),
    "the handler is set after the probe loads": (HANDLES + "sigterm_from_outside(); train(2)", 2),
    "the handler is set before": ("set_handler(signal.SIGTERM, handler); train(5); sigterm_from_outside()", 0),
    "the handler exits": ("train(5); set_handler(signal.SIGTERM, lambda *_: os._exit(0)); sigterm_from_outside()", 0),
    "the last one counts": (HANDLES + "sigterm_from_outside(); train(9); sigterm_from_outside(); train(1)", 1),
    "sent to itself by kill": (HANDLES + "os.kill(os.getpid(), 15); wait_for_the_handler()", NONE),
    "by killpg": (HANDLES + "os.killpg(0, 15); wait_for_the_handler()", NONE),
    "by raise_signal": (HANDLES + "signal.raise_signal(15); wait_for_the_handler()", NONE),
    "by pthread_kill": (HANDLES + "signal.pthread_kill(threading.get_ident(), 15); wait_for_the_handler()", NONE),
    "by another of its threads": (
        HANDLES + "threading.Thread(target=os.kill, args=(os.getpid(), 15)).start(); wait_for_the_handler()",
        NONE,
    ),
    "first its own, then another's": (
        HANDLES + "signal.raise_signal(15); wait_for_the_handler(); sigterm_from_outside()",
        0,
    ),
    "its own is ignored, another's is handled": (
        "train(1); set_handler(15, signal.SIG_IGN); signal.raise_signal(15)\n" + HANDLES + "sigterm_from_outside()",
        0,
    ),
    "a forked child handles it": (HANDLES + "os.wait() if os.fork() else sigterm_from_outside()", NONE),
    "a helper handles it": (
        "if sys.argv[1:]: train(0); set_handler(15, handler); sigterm_from_outside()\n"
        "else: train(5); subprocess.run([sys.executable, __file__, 'helper'], check=True)",
        NONE,
    ),
}


def run_probed(code, folder):
    program = folder / "program.py"
    program.write_text(PRELUDE + code)
    env = os.environ | {"CLUSTERRUN_CHANNEL": str(folder), "PYTHONPATH": str(BOOT)}
    done = subprocess.run([sys.executable, program], env=env, start_new_session=True, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


@pytest.mark.parametrize("case", SIGTERMS)
def test_the_steps_since_a_sigterm(case, tmp_path):
    code, expected = SIGTERMS[case]
    run_probed(code, tmp_path)
    assert last_heartbeat(tmp_path).steps_since_sigterm == expected


SEES_ITS_OWN_HANDLERS = """
import faulthandler
assert set_handler(signal.SIGTERM, handler) is signal.SIG_DFL
faulthandler.register(signal.SIGTERM, sys.stdout, all_threads=False, chain=True)
train(1)
assert signal.getsignal(signal.SIGTERM) is handler
sigterm_from_outside()
assert signal.signal(signal.SIGTERM, print) is handler
assert signal.signal(signal.SIGTERM, signal.SIG_IGN) is print
assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
assert pickle.loads(pickle.dumps(os.kill)) is os.kill
"""


def test_the_program_finds_its_handlers_as_it_set_them(tmp_path):
    assert "in sigterm_from_outside" in run_probed(SEES_ITS_OWN_HANDLERS, tmp_path)
