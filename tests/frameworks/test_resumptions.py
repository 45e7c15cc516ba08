import json
import subprocess
import sys
from pathlib import Path


def exact(step, phase="validation"):
    return {"repeated": 0, "skipped": 0, "from": step, "phases": [phase]}


def test_what_a_resumption_repeats_and_skips(tmp_path, monkeypatch):
    """One process for all cases: the imports are slow, and SpeechBrain's changes torch's loaders for good."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = Path(__file__).with_name("resumptions.py")
    without_gc = "import gc, runpy, sys; gc.disable(); runpy.run_path(sys.argv[1], run_name='__main__'); gc.freeze()"
    done = subprocess.run([sys.executable, "-c", without_gc, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)

    # Should one of these become exact, docs/frameworks.md and the job files warn of something that is gone.
    for name in "SpeechBrain alone", "Lightning alone", "Lightning alone, same size":
        assert min(results.pop(name).values()) > 0, name
    assert results.pop("Lightning alone, with max_steps and max_epochs") == {"repeated": 0, "skipped": 100}
    # Here no run directory records what an earlier start added, so each start keeps two of its own.
    the_trainers, of_each_start = (5, 10, 15, 20, 25, 26), (3, 7, 18, 23)
    assert set(results["Trainer, SIGTERM"].pop("kept")) == {f"checkpoint-{n}" for n in the_trainers + of_each_start}
    assert set(results["Trainer, a save due at an epoch's end"].pop("kept")) == {"checkpoint-13", "checkpoint-26"}
    assert results == {
        "SpeechBrain": exact(5),
        "SpeechBrain, dynamic batches": exact(5),
        "SpeechBrain, 8 x 2 to 4 x 4": exact(3),
        "SpeechBrain, a half-written checkpoint": exact(5),
        "SpeechBrain, SIGTERM in an epoch's last step": exact(13),
        "SpeechBrain, a recipe that never accumulates": exact(5) | {"warned": True},
        "Lightning alone, from an epoch's end": {"repeated": 0, "skipped": 0},
        "Lightning": exact(5),
        "Lightning, dynamic batches": exact(5),
        "Lightning, from an epoch's end": exact(13),
        "Lightning, from an epoch's end, with max_steps": exact(13),
        "Lightning, from an epoch's last batch": exact(13),
        "Lightning, from a validation in mid-step": exact(2),
        "Lightning, SIGTERM in an epoch's last step, from last.ckpt": exact(13),
        "Trainer alone": {"repeated": 0, "skipped": 0},
        "Trainer, a save due at an epoch's end": exact(13, "evaluation"),
        "Trainer, SIGTERM": exact(7, "evaluation"),
    }
