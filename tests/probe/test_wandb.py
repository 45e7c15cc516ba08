"""The real wandb, offline, under the probe. Each attempt is one process, and each project in it a case of its own."""

import json

import pytest

from tests.probe.programs import run
from tests.support.loggers import offline_wandb

PRELUDE = """
import json, os, sys, wandb

ATTEMPT = int(os.environ["CLUSTERRUN_ATTEMPT"])

def begin(label, **arguments):
    run = wandb.init(**arguments)
    os.write(1, (json.dumps([label, run.id]) + "\\n").encode())
    return run
"""


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs a program as one attempt. Returns the id of each run that it began, by its label, and its stderr."""
    variables = offline_wandb(tmp_path) | {"CLUSTERRUN_RUN_DIR": str(tmp_path / "run"), "WANDB_SILENT": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def start(number, code, status=0):
        monkeypatch.setenv("CLUSTERRUN_ATTEMPT", str(number))
        done, _ = run(PRELUDE + code, tmp_path, status=status)
        return dict(map(json.loads, done.stdout.splitlines())), done.stderr

    return start


CASES = """
size = 8 // ATTEMPT

try:
    try:
        begin("finished while it failed", project="finally", config={"size": size})
        raise MemoryError
    finally:
        wandb.finish()
except MemoryError:
    pass

begin("finished as failed", project="status", config={"size": size}).finish(exit_code=1)

# The second attempt skips the fold that is done.
with begin("next fold", project="folds", config={"fold": ATTEMPT}):
    pass

begin("own id", project="own", id=f"mine-{ATTEMPT}").finish(exit_code=1)
begin("never", project="never", resume="never").finish(exit_code=1)

for rank in "01":
    os.environ["RANK"] = rank
    begin(f"rank {rank}", project="ranks").finish(exit_code=1)
del os.environ["RANK"]

for which in ("first", "second")[:ATTEMPT]:
    begin(f"{which} of two alike", project="alike").finish(exit_code=1)

begin("left open", project="crash", config={"size": size})
begin("asked for again", project="crash", config={"size": size})
raise MemoryError
"""


def test_what_goes_on_in_the_next_attempt_and_what_does_not(attempt):
    first, silence = attempt(1, CASES, status=1)
    second, notes = attempt(2, CASES, status=1)

    assert "clusterrun" not in silence
    assert {label for label in second if second[label] != first.get(label)} == {
        "next fold",
        "own id",
        "never",
        "second of two alike",
    }
    assert second["own id"] == "mine-2"
    assert second["asked for again"] == second["left open"]
    assert len(set(second.values())) == len(second) - 1
    assert notes.count("goes on with the run") == 6
    assert notes.count("is a new run") == 1
    assert f"{second['next fold']} is a new run" in notes


def test_a_script_that_ran_to_its_end_leaves_the_next_seed_a_run_of_its_own(attempt):
    code = 'begin("run", config={"seed": ATTEMPT})'
    first, _ = attempt(1, code)
    second, _ = attempt(2, code)
    assert second["run"] != first["run"]


STOPPED = """
import signal, subprocess, threading, clusterrun

told = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: told.set())
run = begin("run", name=f"begun at {ATTEMPT}")
subprocess.run(["kill", "-TERM", str(os.getpid())], check=True)
told.wait()
run.finish()
"""


def test_a_run_that_was_finished_on_a_sigterm_goes_on(attempt):
    first, _ = attempt(1, STOPPED)
    second, _ = attempt(2, STOPPED)
    assert second == first


SPAWNED = """
import multiprocessing

def rank(number):
    begin(f"rank {number}").finish(exit_code=1)

if __name__ == "__main__":
    ranks = [multiprocessing.get_context("spawn").Process(target=rank, args=(number,)) for number in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
"""


def test_spawned_ranks_each_go_on_with_their_own(attempt):
    first, _ = attempt(1, SPAWNED)
    second, _ = attempt(2, SPAWNED)
    assert second == first
    assert len(set(second.values())) == 2


# A server answers a resumed run with the configuration that it holds. Offline there is none, so this stands in for it.
WITH_THE_SERVERS_CONFIG = """
Run = wandb.sdk.wandb_run.Run
take_answer = Run._set_run_obj

def take_answer_with_config(run, answer):
    if ATTEMPT > 1:
        answer.config.update.add(key="size", value_json="8")
    take_answer(run, answer)

Run._set_run_obj = take_answer_with_config
run = begin("run", config={"model": "small"})
run.config.update({"size": 8 // ATTEMPT})
assert dict(run.config) == {"model": "small", "size": 8 // ATTEMPT}
run.finish(exit_code=1)
"""


def test_a_resumed_run_takes_a_smaller_batch_into_its_config(attempt):
    first, _ = attempt(1, WITH_THE_SERVERS_CONFIG)
    second, _ = attempt(2, WITH_THE_SERVERS_CONFIG)
    assert second == first


def test_records_that_cant_be_kept_cost_only_a_note(attempt, tmp_path):
    (tmp_path / "run").write_text("not a folder")
    began, notes = attempt(1, 'begin("run").log({"loss": 1})')
    assert began["run"]
    assert "W&B: runs can't be kept across attempts (NotADirectoryError" in notes


def test_a_folder_of_logs_is_not_taken_for_the_library(tmp_path):
    (tmp_path / "wandb").mkdir()
    code = """
import sys
sys.path[:] = [entry for entry in sys.path if "site-packages" not in entry]
import wandb
print(hasattr(wandb, "init"))
"""
    done, _ = run(code, tmp_path)
    assert (done.stdout, done.stderr) == ("False\n", "")
