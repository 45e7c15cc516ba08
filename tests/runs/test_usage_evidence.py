"""What a run tells the whole site of a node that it blames."""

import threading

import pytest

from clusterrun.records.attempt import Attempt, Diagnosis
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import ExcludeNodes, Stop
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.usage import evidence, writing
from clusterrun.runs.usage.blame import record_blame
from clusterrun.runs.usage.reading import read_folder
from clusterrun.runs.usage.summaries import summarise

FROM_A_LOG = {
    "rank 3: GPU 3 has fallen off the bus": "GPU 3 has fallen off the bus",
    "rank 0: /home/ann/secret.py:7 RuntimeError: CUDA error: uncorrectable ECC error": "uncorrectable ECC error",
    "NVRM: Xid (PCI:0000:3b:00): 79, pid=4, name=secret": "Xid (PCI:0000:3b:00): 79",
    "rank 1: other processes (41) held 70.0 GiB of GPU 1 at the start": "held 70.0 GiB of GPU 1 at the start",
    "a secret line that a site's own signature matched": "what showed it is in the run's own logs",
}
FROM_A_CHECK = {
    "| GPU 0 | Fail: 3/4 links, 12.5 GB/s, N/A |": "| GPU 0 | Fail: 3/4 links, 12.5 GB/s, N/A |",
    "can't open /dev/nvidia0: gone": "can't open /dev/nvidia0: gone",
    "bash: /home/ann/secret/x.sh: not found": "bash: <path> not found",
    "can't write to '/scratch/my secret/run' (28)": "can't write to <path> (28)",
    "dir=~/secret or secret/file or /dev/shm/secret": "<path> or <path> or <path>",
    "\x1b[31mFail\x1b[0m\a\t now": "Fail now",
    "x" * 10**5: "x" * 255,
}


@pytest.mark.parametrize("line", FROM_A_LOG)
def test_only_known_phrases_are_taken_from_a_log(line):
    diagnosis = Diagnosis(Cause.HARDWARE, "rank 3 met a hardware fault", evidence=(line,), traceback="secret")
    assert evidence.of_diagnosis(diagnosis) == (FROM_A_LOG[line],)


@pytest.mark.parametrize("line", FROM_A_CHECK, ids=lambda line: ascii(line[:20]))
def test_a_checks_output_loses_its_paths(line):
    assert evidence.of_check([line]) == (FROM_A_CHECK[line],)


@pytest.mark.parametrize(
    ("cause", "decision", "blamed"),
    [
        (Cause.HARDWARE, ExcludeNodes("", ("n2",)), ("n2",)),
        (Cause.HARDWARE, Stop("no retries are left"), ("n2",)),
        (Cause.HARDWARE, Stop("the fault follows the job", readmit=("n3",)), ()),
        (Cause.ERROR, Stop("the program failed"), ()),
    ],
)
def test_which_endings_blame_a_node(cause, decision, blamed):
    diagnosis = Diagnosis(cause, "", culprit_nodes=("n2",))
    attempt = Attempt(1, "17", Batch(8, 1), ("n1", "n2"), 0, diagnosis=diagnosis, decision=decision)
    summary = summarise("id", None, attempt, None)
    assert (summary.blamed_nodes, bool(summary.evidence)) == (blamed, bool(blamed))


def test_a_failed_check_is_recorded_with_its_last_lines_and_without_the_runs_name(tmp_path):
    run = RunStatus(tmp_path / "my secret plan", id="secret-7k2q", job_ids=["17"])
    output = [*(f"line {number}\n\n" for number in range(20)), f"{run.id} can't write {run.run_dir}/a now"]
    record_blame(tmp_path, run, ["n2"], "health_check", output)
    (blame,) = (each.content for each in read_folder(tmp_path).blames)
    assert (blame.nodes, blame.job_id, blame.check) == (("n2",), "17", "health_check")
    assert blame.evidence == (*(f"line {number}" for number in range(13, 20)), "<path> can't write <path> now")
    assert "secret" not in repr(blame)


def test_a_folder_that_does_not_answer_is_not_waited_for(tmp_path, monkeypatch):
    called, answers = threading.Event(), threading.Event()
    monkeypatch.setattr("clusterrun.runs.usage.blame.publish", lambda *_: called.set() or answers.wait())
    monkeypatch.setattr(writing, "PATIENCE_SECONDS", 0.01)
    record_blame(tmp_path, RunStatus(tmp_path), ["n2"], "health_check", [])
    assert called.wait(60)
    answers.set()
