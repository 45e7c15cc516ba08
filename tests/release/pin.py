"""Have a release write the fixtures that every later version must still open.

    python -m tests.release.pin NAME PYTHON [CASE ...]

PYTHON is the interpreter of an environment that has the release and its `dev` extra. The fixtures go to
`pinned/NAME/`, where the tests find them. It needs SLURM, and takes a few minutes. Pin each release once, and never
edit what it wrote.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.release import storage, surface
from tests.support.cluster import Cluster
from tests.support.waiting import until

FIRST_JOB_ID = 1000  # far from the ids that a test's cluster gives to a resumed run
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
LEFT_OUT = ("submitit", "environment.json", "lock", "reserve", "training_args.bin")

COUNTING = {"command": "python counting.py", "batch": {"size": 8}, "watchdog": {"step_timeout": "2s"}}
LOOPING = {"command": "python looping.py", "resources": {"tasks_per_node": 2}, "batch": {"size": 8}}
ON_TWO_NODES = {"resources": {"nodes": 2, "gpus_per_node": 1, "time": "30m"}}


class Desk:
    """A user's folder, with the release's commands."""

    def __init__(self, python, scratch):
        self.python = python
        self.folder = scratch / "folder"
        storage.copy_project(self.folder)
        self.site_file = scratch / "cluster.yaml"
        self.site_file.write_text("partitions: {}\n")
        (scratch / "slurm.conf").touch()
        self.env = {
            "PATH": os.pathsep.join([str(python.parent), os.environ["PATH"]]),
            "HOME": str(scratch),
            "LANG": "C.UTF-8",
            "OMP_NUM_THREADS": "1",
            "SLURM_CONF": str(scratch / "slurm.conf"),
            "CLUSTERRUN_CLUSTER": str(self.site_file),
        }

    def interpret(self, *arguments, check=True):
        argv = [self.python, *map(str, arguments)]
        done = subprocess.run(argv, cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert not (check and done.returncode), f"{argv}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def cli(self, *arguments, check=True):
        return self.interpret("-m", "clusterrun", *arguments, check=check)

    def submit(self, job, *arguments):
        (self.folder / "job.yaml").write_text(yaml.safe_dump(job))
        self.cli("submit", "job.yaml", "--run-dir", "run", *arguments)

    def status(self, run="run"):
        return json.loads(self.cli("status", run, "--json"))

    def finish(self, state, run="run"):
        self.cli("wait", run, check=False)
        assert self.status(run)["state"] == state, self.cli("explain", run)

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def remove(self, *patterns):
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    @contextlib.contextmanager
    def staged(self, name):
        """A file that the programs take as a fault."""
        (self.folder / name).touch()
        yield
        self.remove(name)

    @contextlib.contextmanager
    def slurm(self):
        cluster = Cluster(EXTRA=f"FirstJobId={FIRST_JOB_ID}")
        cluster.up()
        self.env |= cluster.env
        try:
            yield cluster
            until(lambda: not cluster.queue())
        finally:
            cluster.down()

    def views(self, run="run"):
        """What the release shows of a run that has ended."""
        return {
            "status": self.status(run),
            "run_status": json.loads(self.interpret("surface.py", run)),
            "log": self.cli("logs", run),
            "first_log": self.cli("logs", run, "--attempt", 1, "--rank", 0),
            "job_log": self.cli("logs", run, "--job"),
        }


def completed(desk):
    """Loop swallows an out-of-memory error, is rescued, and completes at a smaller batch."""
    with desk.staged("leak"):
        desk.submit(LOOPING | {"watchdog": {"step_timeout": "5s"}}, "--local")
        desk.finish("completed")
    desk.remove("run/checkpoints", "result-*")
    return desk.views()


def failed(desk):
    """Hangs, shrinks and raises, then raises again after a resume on changed code. Its notifier fails too."""
    (desk.folder / "helper.py").write_text("")
    with desk.staged("broken"):
        desk.submit(COUNTING | {"notify": {"command": "false", "on": "recovery"}}, "--local")
        desk.finish("failed")
        desk.remove("helper.py")
        desk.cli("resume", "run", "recovery.max_retries=2")
        desk.finish("failed")
    return desk.views()


def cancelled(desk):
    """Loop is cancelled in mid-epoch, and leaves a checkpoint."""
    desk.submit(LOOPING, "--local")
    desk.finish("completed")
    undisturbed = [desk.read(f"result-{rank}.json") for rank in range(2)]
    desk.remove("run", "result-*")
    with desk.staged("hold"):
        desk.submit(LOOPING, "--local")
        until(lambda: (desk.status()["step"] or 0) >= 2)
        desk.cli("cancel", "run")
        desk.finish("cancelled")
    assert desk.status()["attempts"][0]["saved_step"] % 7, "the checkpoint is at an epoch's end: pin this case again"
    return desk.views() | {"undisturbed": undisturbed}


def swept(desk):
    """The second run of a sweep."""
    desk.submit(COUNTING, "--local", "--sweep", "batch.size=2,4")
    desk.cli("wait", "run")
    desk.remove("run/01")
    return desk.views("run/02")


def requeued(desk):
    """On SLURM: hangs, shrinks through a requeue, and is cancelled."""
    with desk.slurm(), desk.staged("hold"):
        desk.submit(COUNTING | ON_TWO_NODES | {"recovery": {"via": "requeue"}})
        until(lambda: desk.status()["step"] == 6)
        desk.cli("cancel", "run")
        desk.finish("cancelled")
    return desk.views()


def resubmitted(desk):
    """On SLURM: hangs, shrinks through a new job, and raises. Each attempt leaves a usage summary."""
    usage = desk.folder / "usage"
    usage.mkdir()
    desk.site_file.write_text(yaml.safe_dump({"usage_dir": str(usage)}))
    with desk.slurm(), desk.staged("broken"):
        desk.submit(COUNTING | ON_TWO_NODES | {"recovery": {"via": "resubmit"}})
        desk.finish("failed")
    groupings = ("partition", "node", "cause")
    totals = {by: json.loads(desk.cli("cluster", "usage", "--by", by, "--json")) for by in groupings}
    return desk.views() | {"usage": totals}


def queued(desk):
    """A job that waits in the queue. What is expected of it is what the release did once it started."""
    desk.env["CLUSTERRUN_CLUSTER"] = str(desk.folder / "cluster.yaml")
    waiting = desk.folder.with_name("waiting")
    with desk.slurm() as cluster:
        cluster.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
        submitted = json.loads(desk.cli("submit", "every-key.yaml", "--run-dir", "run", "--json"))
        shutil.copytree(desk.folder, waiting)
        cluster.run("scontrol", "update", "PartitionName=gpu", "State=UP")
        until(lambda: surface.all_ranks_step(desk.status()))
        expected = {
            "job_id": submitted["slurm_job_id"],
            "keys_while_running": sorted(surface.json_keys(desk.status())),
            "keys_in_a_list": sorted(surface.json_keys(json.loads(desk.cli("status", "--json")))),
        }
        (desk.folder / "finish").touch()
        desk.finish("completed")
        until((desk.folder / "notice").exists)
    expected["told"] = [desk.read(f"told-{rank}.json") for rank in range(2)]
    expected["notice"] = dict(re.findall(r"^(CLUSTERRUN_\w+)=(.*)", (desk.folder / "notice").read_text(), re.M))
    shutil.rmtree(desk.folder)
    waiting.rename(desk.folder)
    return expected


def frameworks(desk):
    """A checkpoint of each framework after two of an epoch's six steps, and the result of an undisturbed epoch."""
    desk.cli("submit", "frameworks.yaml", "--local", "--wait", "--run-dir", "run")
    undisturbed = desk.read("result.json")
    desk.remove("run", "checkpoints")
    with desk.staged("broken"):
        desk.cli("submit", "frameworks.yaml", "--local", "--wait", "--run-dir", "run")
    desk.remove("run", "result.json")
    return undisturbed


def names(desk):
    """The commands, the keys and the Python names, and what the release makes of files that use every key."""
    desk.env["CLUSTERRUN_CLUSTER"] = str(desk.folder / "cluster.yaml")
    return {
        "command_lines": surface.command_lines(lambda *command: desk.cli(*command, "--help")),
        "manifest_flags": sorted(set(re.findall(r"--[\w-]+", desk.interpret("-m", "clusterrun.jobs.manifests", "-h")))),
        "ready_made_jobs": re.findall(r"^\w+", desk.cli("init", "--list"), re.M),
        "keys": {kind: surface.schema_keys(json.loads(desk.cli("schema", kind))) for kind in ("job", "cluster")},
        "modules": json.loads(desk.interpret("surface.py")),
        "cluster_show": json.loads(desk.cli("cluster", "show", "--json")),
        "script": desk.cli("submit", "every-key.yaml", "--run-dir", "run", "--dry-run"),
    }


CASES = [completed, failed, cancelled, swept, requeued, resubmitted, queued, frameworks, names]


def store(desk, target):
    """Copy what the release added to the user's folder, without anything that is particular to this machine."""
    where = "import sys, clusterrun; print(sys.prefix, clusterrun.__path__[0], sys.base_prefix, sep='\\n')"
    environment, package, base = desk.interpret("-c", where).splitlines()
    replacements = {
        str(desk.folder): storage.FOLDER,
        str(desk.python): storage.PYTHON,
        environment: "/opt/environment",
        package: "/opt/clusterrun",
        base: "/opt/python",
    }
    given = {path.name for path in storage.PROJECT.iterdir()} | {"surface.py", "__pycache__"}
    shutil.rmtree(target, ignore_errors=True)
    for source in sorted(desk.folder.rglob("*")):
        relative = source.relative_to(desk.folder)
        if not source.is_file() or relative.parts[0] in given or set(relative.parts) & set(LEFT_OUT):
            continue
        content = source.read_bytes()
        if source.suffix not in CHECKPOINT_SUFFIXES:
            text = re.sub(r"(/[\w.-]+)+/site-packages", "/opt/site-packages", content.decode())
            for ours, general in replacements.items():
                text = text.replace(ours, general)
            content = re.sub(rf"\b{re.escape(socket.gethostname())}\b", storage.HOST, text).encode()
        assert tempfile.gettempdir().encode() + b"/" not in content, f"{relative} names a path of this machine"
        (target / relative).parent.mkdir(parents=True, exist_ok=True)
        (target / relative).write_bytes(content)


def main(name, python, *chosen):
    for case in CASES:
        if chosen and case.__name__ not in chosen:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            desk = Desk(Path(python).absolute(), Path(scratch).resolve())
            expected = case(desk)
            lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
            (desk.folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
            store(desk, storage.PINNED / name / case.__name__)
        print(f"Pinned {case.__name__}.", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
