"""What the probe keeps of a run's checkpoint in an attempt that follows a time limit, until that has been judged."""

import pytest

from clusterrun.probe.restarts.held_saves import HOLD_VARIABLE, LAST_CHECKPOINT_VARIABLE
from clusterrun.runs.layout import AttemptDir
from clusterrun.watchdog.attempt.ignored_checkpoint import put_back
from tests.probe.programs import run

START = """
import os, shutil, sys, threading, time, torch
model = torch.nn.Linear(2, 1)
"""
# As a supervisor does that stops the run: it ends the program once the save is seen to wait.
TRAINS_AND_IS_STOPPED = """
model(torch.ones(2)).sum().backward()

def stop():
    while not sys._clusterrun_agent_1.slot.save_held:
        time.sleep(0.01)
    os._exit(7)

threading.Thread(target=stop, daemon=True).start()
"""
LOSSES = {
    "saves": "torch.save(model.state_dict(), 'exp/last.pt')",
    "opens": "open('exp/last.pt', 'wb')",
    "clears": "shutil.rmtree('exp')",
}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    import torch

    path = tmp_path / "exp/last.pt"
    path.parent.mkdir()
    torch.save({"step": 500}, path)
    monkeypatch.setenv(HOLD_VARIABLE, str(AttemptDir(tmp_path).held_checkpoints))
    monkeypatch.setenv(LAST_CHECKPOINT_VARIABLE, str(path))
    return path


@pytest.mark.parametrize("loss", LOSSES)
def test_after_a_step_it_waits_before_it_touches_the_file(loss, checkpoint, tmp_path):
    before = checkpoint.read_bytes()
    run(START + TRAINS_AND_IS_STOPPED + LOSSES[loss], tmp_path, status=7)
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize("loss", LOSSES)
def test_before_any_step_it_goes_on_and_the_file_can_be_put_back(loss, checkpoint, tmp_path):
    before = checkpoint.read_bytes()
    run(START + LOSSES[loss], tmp_path)
    assert not checkpoint.exists() or checkpoint.read_bytes() != before
    assert len(put_back(AttemptDir(tmp_path))) == 1
    assert checkpoint.read_bytes() == before


def test_a_checkpoint_that_was_loaded_is_not_copied(checkpoint, tmp_path):
    run(START + "torch.load('exp/last.pt')\n" + LOSSES["saves"], tmp_path)
    assert not AttemptDir(tmp_path).held_checkpoints.exists()
