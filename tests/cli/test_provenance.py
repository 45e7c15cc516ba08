import subprocess

import pytest

import clusterrun
from clusterrun.runs.layout import RunDir
from clusterrun.runs.provenance import changed_files, read_provenance, record_provenance
from clusterrun.spec.plan import load_plan
from tests.cli.stage import hanging_job, stepper


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def test_a_restart_keeps_the_job_and_reports_changed_code(user):
    (user.folder / "model.py").write_text("width = 1\n")
    user.job_file(command="true")
    git(user.folder, "init")
    git(user.folder, "add", ".")
    git(user.folder, "commit", "-m", "Begin")
    (user.folder / "model.py").write_text("width = 2\n")
    job = hanging_job("--say", "as-submitted")
    job["command"] = f"echo 'width = 3' > model.py; echo 'command: false' > job.yaml; {job['command']}"
    run = user.submit(local=True, notify="true hunter2", **job)
    status = run.finish("completed")

    assert "as-submitted" in run.log(attempt=2)
    assert status["code_changed"]
    assert " ".join(run.explain().split()).count("The code has changed since the run was submitted: model.py.") == 1
    origin = status["provenance"]
    assert (origin["git_commit"], origin["git_dirty"]) == (git(user.folder, "rev-parse", "HEAD").strip(), True)
    assert {"python", "clusterrun", "torch"} <= set(origin["versions"])
    diff = (run.path / "uncommitted.diff").read_text()
    assert "+width = 2" in diff
    assert "hunter2" not in diff


def test_only_files_that_were_there_count(tmp_path):
    for name in ("train.py", "net/__init__.py", "net/layers.py", "conf/big.yaml", "results/train.py", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("old")
    (tmp_path / "job.yaml").write_text("command: python ./train.py conf/big.yaml")
    record_provenance(RunDir(tmp_path), load_plan(tmp_path / "job.yaml", [], local=True))
    provenance = read_provenance(RunDir(tmp_path))
    assert changed_files(RunDir(tmp_path), provenance) == {}
    for name in ("net/layers.py", "conf/big.yaml", "results/train.py", "notes.txt", "new.py"):
        (tmp_path / name).write_text("new")
    (tmp_path / "train.py").unlink()
    assert sorted(changed_files(RunDir(tmp_path), provenance)) == ["conf/big.yaml", "net/layers.py", "train.py"]


def test_python_callers_are_warned_of_a_changing_effective_batch(user):
    job = user.job_file(command="false {batch_size}", batch={"size": 8})
    with pytest.warns(UserWarning, match="effective batch") as warned:
        run = clusterrun.wait(clusterrun.submit(job, local=True))
        for each in clusterrun.sweep(job, {"env.SEED": [1, 2]}, local=True):
            clusterrun.wait(each)
    assert [warning.filename for warning in warned] == [__file__] * 2
    with pytest.warns(UserWarning) as warned:
        clusterrun.wait(clusterrun.resume(run, {"batch.size": 3}))
    assert "The effective batch differs" in str(warned[-1].message)


def test_the_python_interface_from_submit_to_resume(user):
    job = user.job_file(command=stepper("--until", "go"))
    run = clusterrun.submit(job, {"batch.size": 4, "name": "api"}, local=True)
    try:
        with pytest.raises(TimeoutError, match="is still"):
            clusterrun.wait(run, timeout=0)
        assert next(each for each in clusterrun.follow(run.id) if each.step).batch.size == 4
    finally:
        assert clusterrun.cancel("api").state is clusterrun.State.CANCELLED

    (user.folder / "go").touch()
    user.job_file(command="false")
    warnings = []
    clusterrun.resume(run, warn=warnings.append)
    assert "job.yaml has changed, but a run keeps the job as it was submitted" in warnings[0]
    assert clusterrun.wait(run.run_dir).state == "completed"
    assert [each.id for each in clusterrun.statuses()] == [run.id]
    with pytest.raises(clusterrun.BadInput, match="No run has the id"):
        clusterrun.status("nothing")
