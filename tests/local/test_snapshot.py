"""Runs with `snapshot: true`. Each waits in `setup` until the test has changed the workdir."""

import shutil

import pytest

import clusterrun.api
from clusterrun.backends.errors import Refused
from clusterrun.runs.provenance import read_provenance
from tests.support.user import DONE, story

WAIT = "until [ -e {}/go ]; do sleep 0.05; done"


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)


def edit(folder, files):
    write(folder, {name: text.replace("old", "new") for name, text in files.items()})


def delete(folder, files):
    for name in files:
        (folder / name).unlink()
    for name in {name.split("/")[0] for name in files if "/" in name}:
        shutil.rmtree(folder / name)


def run_after(user, change, *, setup=(), **job):
    run = user.submit(local=True, **{"snapshot": True, **job}, setup=[WAIT.format(user.folder), *setup])
    change()
    (user.folder / "go").touch()
    return run, run.finish("completed")


PROJECT = {
    "train.py": """
import json, multiprocessing, pathlib, sys
import sibling, pkg.net

def child():
    print("child: old", sibling.WORD)

if __name__ == "__main__":
    print("script: old", sibling.WORD, pkg.net.WORD)
    print(open(sys.argv[1]).read(), pathlib.Path("conf/unnamed.toml").read_text(), json.load(open("conf/b.json")))
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
""",
    "sibling.py": "WORD = 'old'",
    "pkg/__init__.py": "",
    "pkg/net.py": "WORD = 'old'",
    "pkg/train.py": "from . import net; print('module: old', net.WORD)",
    "conf/a.yaml": "a: old",
    "conf/unnamed.toml": "b = 'old'",
    "conf/b.json": '"old"',
    "run.sh": 'echo "bash: old $1 in $(dirname "${BASH_SOURCE[0]}")"\npython train.py conf/a.yaml',
}


@pytest.mark.parametrize("change", [edit, delete])
def test_python_and_bash_get_the_files_as_they_were(user, change):
    write(user.folder, PROJECT)
    command = "bash ./run.sh 'a b' && python -m pkg.train"
    run, status = run_after(user, lambda: change(user.folder, PROJECT), command=command, resources={"nodes": 2})
    for rank in (0, 1):
        assert run.log(rank=rank).splitlines() == [
            "bash: old a b in .",
            "script: old old old",
            "a: old b = 'old' old",
            "child: old old",
            "module: old old",
        ]
    assert not status["code_changed"]
    assert "Changed since the snapshot: conf/a.yaml" in " ".join(run.explain().split())


def test_a_changed_script_runs_as_a_script_does(user):
    script = "import sys; print('old', __name__, __file__, __spec__, __package__, sys.argv, sys.path[0]); sys.exit(3)"
    files = {"src/train.py": script, "run.sh": "#!/bin/bash -e\necho old $0 $#\nfalse\necho went on"}
    write(user.folder, files)
    command = "python src/train.py x; echo $?; ./run.sh 1 2; echo $?"
    plain, _ = run_after(user, lambda: None, command=command, snapshot=False)
    (user.folder / "go").unlink()
    frozen, _ = run_after(user, lambda: edit(user.folder, files), command=command)
    assert frozen.log() == plain.log()
    assert plain.log().endswith("3\nold ./run.sh 2\n1\n")


def test_links_an_editable_package_and_a_setup_that_moves(user):
    files = {
        "shared/tools.py": "WORD = 'old'",
        "project/src/lib/__init__.py": "WORD = 'old'",
        "project/egs/a.yaml": "old",
        "project/egs/train.py": "import lib, utils.tools as t; print(lib.WORD, t.WORD, open('now.yaml').read())",
    }
    write(user.folder, files)
    recipe = user.folder / "project/egs"
    (recipe / "utils").symlink_to("../../shared")
    (recipe / "loop").symlink_to("..")
    (recipe / "now.yaml").symlink_to("a.yaml")
    write(user.folder, {"site/sitecustomize.py": f"import site; site.addsitedir('{user.folder}/site')"})
    write(user.folder, {"site/lib.pth": f"{user.folder}/project/src"})

    def change():
        edit(user.folder, files)
        write(recipe, {"b.yaml": "other"})
        (recipe / "now.yaml").unlink()
        (recipe / "now.yaml").symlink_to("b.yaml")

    job = {"workdir": "project", "env": {"PYTHONPATH": f"{user.folder}/site"}, "command": "python train.py"}
    run, status = run_after(user, change, setup=["cd egs"], **job)
    assert (run.log(), status["code_changed"]) == ("old old old\n", False)


def test_hydra_composes_the_configuration_as_it_was(user):
    files = {
        "train.py": "import hydra\n@hydra.main('conf', 'main', version_base=None)\ndef f(c): print(c)\nf()  # old",
        "conf/main.yaml": "defaults: [{exp: a}, {model: b}, _self_]\ntop: old",
        "conf/exp/a.yaml": "x: old",
    }
    write(user.folder, files | {"conf/model/b.yaml": "y: old"})

    def change():
        edit(user.folder, files)
        shutil.rmtree(user.folder / "conf/model")

    run, status = run_after(user, change, command="python train.py")
    assert run.log() == "{'exp': {'x': 'old'}, 'model': {'y': 'old'}, 'top': 'old'}\n"
    assert list(user.folder.glob("outputs/*/*/.hydra/config.yaml"))
    assert not status["code_changed"]


WRITER = """
import os, pathlib, sys
here = pathlib.Path(__file__).parent
attempt = os.environ["CLUSTERRUN_ATTEMPT"]
print(sys.argv[1:], open("state.json").read(), open("mine/used.yaml").read(), open("data/train.json").read())
open("state.tmp", "w").write(attempt)
os.replace("state.tmp", "state.json")
pathlib.Path("mine/used.yaml").write_text(attempt)
os.makedirs("fresh", exist_ok=True)
open(f"fresh/epoch-{attempt}.pt", "w").close()
open("fresh/dump.yaml", "w").write(attempt)
(here / "beside.txt").write_text(open("fresh/dump.yaml").read() + open("made.yaml").read())
if attempt == "1":
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("snapshot", [True, False])
def test_outputs_and_data_are_the_workdirs_own(user, snapshot):
    earlier = dict.fromkeys(["state.json", "mine/used.yaml", "made.yaml", "data/train.json"], "0")
    write(user.folder, {"src/train.py": WRITER, **earlier})
    run, status = run_after(
        user,
        lambda: write(user.folder, {"data/train.json": "more"}),
        snapshot=snapshot,
        command="printf made > made.yaml; exec python src/train.py",
        resume={"glob": "fresh/*.pt", "args": "{checkpoint_number}"},
    )
    assert story(status) == [("killed", [0], "restart"), DONE]
    assert run.log(attempt=2) == "['1'] 1 1 more\n"
    assert not status["code_changed"]
    assert not any(attempt["notes"] for attempt in status["attempts"])
    shutil.rmtree(run.path)
    assert (user.folder / "src/beside.txt").read_text() == "2made"
    assert (user.folder / "fresh/epoch-2.pt").exists()


def test_what_the_snapshot_cannot_cover_is_reported(user):
    files = {"path.sh": "echo old", "results/best.yaml": "old", "unused.sh": "old"}
    write(user.folder, files | {"train.py": "import late; print(open('results/best.yaml').read())"})

    def change():
        edit(user.folder, files | {"late.py": "print('new')"})

    run, status = run_after(user, change, command="source path.sh; python train.py")
    assert run.log().split() == ["new"] * 3
    assert status["code_changed"]
    assert "submitted: late.py, path.sh, results/best.yaml. The snapshot does not" in run.journal().code_change


def test_without_a_snapshot_untracked_configuration_is_reported(user):
    files = {"conf/model/big.yaml": "old", "settings.json": "old", "exp/1/hyperparams.yaml": "old"}
    write(user.folder, files)
    run, _ = run_after(user, lambda: edit(user.folder, files), command="true", snapshot=False)
    assert "submitted: conf/model/big.yaml, settings.json. Attempt 1 runs the new code" in run.journal().code_change


def test_the_users_own_bash_env_is_still_read(user):
    write(user.folder, {"run.sh": "echo $GREETING", "profile": "GREETING=hello"})
    run, _ = run_after(user, lambda: None, command="bash run.sh", env={"BASH_ENV": str(user.folder / "profile")})
    assert run.log() == "hello\n"


def test_resume_takes_a_new_snapshot_unless_it_is_refused(user, monkeypatch):
    write(user.folder, {"train.py": "raise SystemExit('old')"})
    run = user.submit(local=True, command="python train.py", snapshot=True)
    run.finish("failed")
    write(user.folder, {"train.py": "print('mended')"})
    before = read_provenance(run.dir)

    def refuse(*_, **__):
        raise Refused("no")

    with monkeypatch.context() as patch, pytest.raises(clusterrun.BadInput):
        patch.setattr("clusterrun.control.starting.send", refuse)
        clusterrun.resume(run.path)
    assert read_provenance(run.dir) == before
    assert not run.dir.code(2).path.exists()
    assert not run.status()["code_changed"]

    said = " ".join(user.cli("resume", run.path).stderr.split())
    assert "Took a new snapshot" in said
    assert "submitted: train.py" in said
    assert run.finish("completed")["code_changed"]
    assert run.log(attempt=2) == "mended\n"


def test_a_sweep_runs_one_version_and_a_dry_run_writes_nothing(user):
    write(user.folder, {"train.py": "print('old')"})
    job = user.job_file(command="python train.py {n}", snapshot=True, vars={"n": 0})
    user.cli("submit", job, "--local", "--dry-run")
    assert sorted(path.name for path in user.folder.iterdir()) == ["job.yaml", "train.py"]

    submissions = clusterrun.api.prepare_sweep(job, {"vars.n": [1, 2]}, local=True)
    write(user.folder, {"train.py": "print('new')"})
    for run in map(clusterrun.wait, clusterrun.api.start_all(submissions)):
        assert (run.run_dir / "attempts/1/logs/rank-0.log").read_text() == "old\n"


def test_the_starter_turns_it_on(user):
    user.cli("init")
    assert clusterrun.api.prepare(user.folder / "job.yaml").plan.job.snapshot


ADDS_ITS_ENTRY = """
import json
for name in "results.json", "table.json":
    entries = json.load(open(name))
    json.dump([*entries, "mine"], open(name, "w"))
"""


def test_what_another_run_added_to_a_shared_file_is_not_lost(user):
    shared = ["results.json", "table.json"]
    write(user.folder, {"train.py": ADDS_ITS_ENTRY, **dict.fromkeys(shared, "[]")})
    run, status = run_after(
        user, lambda: write(user.folder, dict.fromkeys(shared, '["theirs"]')), command="python train.py"
    )
    assert (user.folder / "results.json").read_text() == '["theirs", "mine"]'
    (kept,) = (run.path / "attempts/1/overwritten").rglob("*.json")
    assert (kept.name, kept.read_text()) == ("table.json", '["theirs"]')
    assert any(str(kept) in note for note in status["attempts"][0]["notes"])
