"""Jobs in a real container, under --local."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from tests.support.images import VARIABLES
from tests.support.manual import code_blocks
from tests.support.user import DONE, story
from tests.support.waiting import until

AWKWARD = ["$(touch ran) `touch ran` $HOME", "'quoted'", 'a,b=c "d" \\n', "two\nlines ", ""]
TELLS_ITS_VARIABLES = "import json, os; json.dump(dict(os.environ), open('variables.json', 'w'))"


def test_variables_arrive_as_text_and_the_images_search_paths_stay(container, user, monkeypatch):
    of_the_host = {"PYTHONPATH": "/host", "LD_LIBRARY_PATH": "/host", "CC": "/host/gcc", "OF_THE_IMAGE": "the host's"}
    for name, value in (of_the_host | {"INHERITED": AWKWARD[0]}).items():
        monkeypatch.setenv(name, value)
    env = {f"TEXT_{number}": text for number, text in enumerate(AWKWARD)}
    run = user.submit(
        local=True,
        command=["python", "-c", TELLS_ITS_VARIABLES],
        container=container,
        env=env | {"PYTHONPATH": "src", "PATH": "/tools"},
        setup=["FROM_SETUP='$(touch ran) \"b\"'", "LANG=C.UTF-8"],
    )
    run.finish("completed")

    seen = json.loads((user.folder / "variables.json").read_text())
    expected = env | {"FROM_SETUP": '$(touch ran) "b"', "INHERITED": AWKWARD[0], "RANK": "0", "LANG": "C.UTF-8"}
    assert {name: seen.get(name) for name in expected} == expected
    assert seen["OF_THE_IMAGE"] == VARIABLES["OF_THE_IMAGE"]
    assert seen["PYTHONPATH"].split(":")[1:] == ["src", VARIABLES["PYTHONPATH"]]
    assert seen["PATH"].startswith(f"/tools:{VARIABLES['PATH']}")
    assert seen["LD_LIBRARY_PATH"].startswith(VARIABLES["LD_LIBRARY_PATH"])
    assert [name for name, value in seen.items() if value.startswith("/host") or ":/host" in value] == []
    assert not (user.folder / "ran").exists()
    assert "the entrypoint ran" not in run.log()


def test_mounts_and_a_workdir_with_awkward_names(container, user):
    workdir = user.folder / "my work, 1:2"
    (workdir / "a, b").mkdir(parents=True)
    (workdir / "a, b/file").write_text("data\n")
    (user.folder / "link").symlink_to(workdir)
    container["mounts"] += ["a, b:/corpus:ro", "a, b:/out put"]
    command = "cat /corpus/file > '/out put/copy'; ! touch /corpus/new && pwd > {run_dir}/pwd"
    run = user.submit(local=True, command=command, workdir="link", container=container)
    run.finish("completed")

    assert sorted(path.name for path in (workdir / "a, b").iterdir()) == ["copy", "file"]
    assert (workdir / "a, b/copy").read_text() == "data\n"
    assert (run.path / "pwd").read_text() == f"{user.folder}/link\n"


def test_the_manuals_job_runs_its_snapshot_and_a_rebuilt_image_is_reported(container, user, monkeypatch):
    image = shutil.copy(container["image"], user.folder)
    job = yaml.safe_load(code_blocks("Containers", page="containers.md")[0])
    (user.folder / "run.sh").write_text("python train.py\n")
    (user.folder / "train.py").write_text("print('as submitted')\n")
    changes = ["echo false > run.sh", "echo 1/0 > train.py", f"head -c 4096 /dev/zero >> {image}"]
    # Through a variable, or the snapshot would leave out the files that the job's lines write.
    monkeypatch.setenv("CHANGES", "; ".join(changes))
    job |= {"command": "bash run.sh", "snapshot": True, "setup": ['bash -c "$CHANGES"']}
    job["container"] |= container | {"image": Path(image).name}
    run = user.submit(local=True, **job)
    status = run.finish("completed")

    assert "as submitted" in run.log()
    assert status["provenance"]["image"] == image
    assert run.shows(f"The code has changed since the run was submitted: {image}", "status")
    assert run.shows(f"Image {image}", "status") and run.shows(f"<code>{image}</code>", "report")


@pytest.mark.parametrize(("ending", "exit_code"), [("exit 3", 3), ("kill -SEGV $$", -signal.SIGSEGV)])
def test_how_the_program_ended_is_seen_and_its_children_go(container, user, ending, exit_code):
    run = user.submit(local=True, command=f"sleep 999 & {ending}", container=container, recovery={"via": "none"})
    run.finish("failed")
    assert [rank.exit_code for rank in run.ranks()] == [exit_code]


COUNTS_SIGTERMS = """
import os, pathlib, signal, subprocess, time
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
pathlib.Path("began").touch()
while not signals:
    time.sleep(0.05)
system = subprocess.check_output(["uname"], text=True).strip()  # not yet read from the image
pathlib.Path("saved").write_text(f"{len(signals)} {system}")
"""


def test_a_cancelled_program_gets_one_sigterm_and_keeps_its_image(container, user):
    run = user.submit(local=True, command=["python", "-c", COUNTS_SIGTERMS], container=container)
    until((user.folder / "began").exists)
    user.cli("cancel", run.path)
    run.finish("cancelled")
    assert (user.folder / "saved").read_text() == "1 Linux"


def test_nothing_outlives_a_worker_that_is_killed(container, user):
    command = "[ {attempt} = 2 ] || { touch began; sleep 999; }"
    run = user.submit(local=True, command=command, container=container)
    until((user.folder / "began").exists)
    (worker,) = [process for process in run.processes() if "clusterrun.worker" in process.cmdline()]
    worker.kill()
    assert story(run.finish("completed")) == [("killed", [], "restart"), DONE]


WORKS_AND_THEN_HOLDS_THE_GIL = """
import ctypes, os, time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    model(torch.ones(2)).sum().backward()
    optimizer.step()
def hold_the_gil():
    ctypes.PyDLL(None).sleep(999)
for _ in range(3):
    step()
os.system("python -c 'while not __import__(\\"os\\").path.exists(\\"go\\"): pass'")
step()
while True:
    hold_the_gil()
"""


def test_a_childs_work_counts_and_a_hang_has_its_stack(container, user):
    (user.folder / "train.py").write_text(WORKS_AND_THEN_HOLDS_THE_GIL)
    run = user.submit(
        local=True,
        command="python train.py",
        container=container,
        watchdog={"step_timeout": "4s", "pause_timeout": "4s"},
        recovery={"max_attempts": 1},
    )
    run.await_steps(3)
    before = run.ranks()[0].busy_ticks
    until(lambda: run.ranks()[0].busy_ticks > before + 6 or run.journal().state.final)  # longer than the timeouts
    (user.folder / "go").touch()
    status = run.finish("failed")

    assert story(status) == [("hang", [0], "stop")]
    assert status["attempts"][0]["steps"] == 4
    assert run.shows("in hold_the_gil", "explain")


def test_an_image_that_the_runtime_refuses_ends_the_run_at_once(container, runtime, user):
    (user.folder / "broken.img").write_text("not an image\n")
    run = user.submit(local=True, command="true", container={"image": "./broken.img", "runtime": runtime})
    assert story(run.finish("failed")) == [("error", [0], "stop")]
    assert run.shows(f"the container did not start: {runtime} said:", "status")
    assert run.shows("broken.img", "explain")


@pytest.mark.parametrize("runtime", ["enroot"], indirect=True)
def test_a_container_that_enroot_has_unpacked_is_started_by_its_name(container, user):
    shutil.copy(container["image"], user.folder)
    job = yaml.safe_load(code_blocks("enroot and Pyxis", page="containers.md")[0])
    run = user.submit(local=True, **job | {"command": 'echo "$OF_THE_IMAGE"'})
    run.finish("completed")
    assert run.log() == "the image's\n"
