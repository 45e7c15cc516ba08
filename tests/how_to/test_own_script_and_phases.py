"""The manual's examples for a user's own script, and for steps before and after the training."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from clusterrun import api
from tests.frameworks import shipped
from tests.support.manual import code_blocks
from tests.support.own_script import Script
from tests.support.user import DONE, story
from tests.support.waiting import until


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_a_two_node_script_with_one_line_changed_survives_a_time_limit_and_a_silent_oom(slurm, user, monkeypatch):
    """An ordinary Lightning program. Its steps are slowed in attempt 1, so that the limit comes first."""
    shutil.copy(shipped.copy_job(user, "lightning") / "train.py", user.folder)
    monkeypatch.setenv("PYTHONPATH", str(Path(shipped.__file__).with_name("observer")))
    monkeypatch.setenv("STAGED", json.dumps({1: ["wait", -1], 2: ["oom", 390]}))
    own = Script(slurm, user, *code_blocks("Your own sbatch script", "bash", page="own-script.md"))
    own.submit("--time=2")
    run = own.await_run()
    until(lambda: any(attempt.diagnosis for attempt in run.journal().attempts))
    slurm.run("scontrol", "update", "JobId=1", "TimeLimit=20")
    own.await_end()
    status = run.finish("completed")

    assert story(status) == [("time_limit", [], "restart"), shipped.SHRUNK, DONE]
    assert (own.runs(), slurm.all_jobs(), slurm.job(1, "RestartCnt")) == ([run], ["1"], "1")
    assert shipped.first_step(run, 2) == max(shipped.ledger(run, 1)) + 1
    assert (shipped.first_step(run, 3), shipped.largest_batch(run, 3)) == (391, 8)
    assert shipped.uses(run) == {40: shipped.RECORDINGS}
    assert own.output().count("The training ended") == 1 and own.output().endswith("status 0\n")


def test_prepare_train_decode(slurm, user):
    programs = {
        "prepare": "open(sys.argv[2], 'a').write('prepared ')",
        "train": "open(sys.argv[4], 'a').write(open(sys.argv[2]).read())",
        "decode": "print(open(sys.argv[2]).read())",
    }
    for name, code in programs.items():
        (user.folder / f"{name}.py").write_text(f"import sys; {code}")
    job = yaml.safe_load(*code_blocks("Before and after", page="job-file.md"))
    assert api.prepare(user.job_file(**job)).warnings == ()
    run = user.submit(**job)
    run.finish("completed")
    assert user.cli("logs", run.path, "--after").stdout.split() == ["prepared", "prepared"]  # one for each rank


def test_a_placeholder_that_a_phase_cannot_have_is_pointed_out(user):
    (warning,) = api.prepare(user.job_file(command="true", after=["echo {attempt} {run_id}"]), local=True).warnings
    assert "holds {attempt}, which is left as it is" in warning
