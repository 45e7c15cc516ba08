"""A program that saves on SIGTERM keeps its time for that, also where a shell around it dies of the signal."""

import pytest

from tests.support.waiting import until

SAVES_SLOWLY = """
import signal, sys, time
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(3)
    print("saving", flush=True)
    open("saved", "w").close()
    sys.exit()
signal.signal(signal.SIGTERM, save)
open("ready", "w").close()
time.sleep(1000)
"""


def start(user, command, **job):
    (user.folder / "train.py").write_text(SAVES_SLOWLY)
    (user.folder / "run.sh").write_text("python train.py\ntouch went-on\n")
    run = user.submit(command=command, **job)
    until((user.folder / "ready").exists)
    return run


@pytest.mark.parametrize("command", ["bash run.sh", "set -o pipefail; python train.py | tee log"])
def test_when_it_is_cancelled(user, command):
    run = start(user, command, local=True)
    user.cli("cancel", run.path)
    run.finish("cancelled")
    assert (user.folder / "saved").exists() and not (user.folder / "went-on").exists()


def test_when_it_is_preempted(slurm, user):
    run = start(user, "bash run.sh", resources={"partition": "low"})
    slurm.run("sbatch", "-p", "high", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 1000")
    until(lambda: run.journal().attempts[0].ended_at)
    assert run.journal().attempts[0].cause == "preempted"
    assert (user.folder / "saved").exists() and not (user.folder / "went-on").exists()
