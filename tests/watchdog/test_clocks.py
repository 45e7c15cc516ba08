"""Only one monotonic clock decides anything."""

import ast
import os
import time
from pathlib import Path

import clusterrun
from clusterrun.runs.resume_glob import usable_checkpoints
from clusterrun.watchdog.attempt.workers import Clock

WALL_CLOCK = {"time", "time_ns", "now", "utcnow"}
RECORDED = {"st_mtime", "st_mtime_ns", "st_ctime", "getmtime", "started_at", "created_at"}
EXCUSED = {
    "watchdog/usage_recorder.py": "for the admins' view",
    "control/avoiding.py": "for how old another run's blame is, where minutes don't matter",
    "probe/frameworks/huggingface/attachment.py": "the Trainer wants it for the speed that it logs",
    "watchdog/attempt/reporter.py": "for the views",
    "probe/code/index.py": "only to report code that is newer than the snapshot",
}


def reads_a_wall_clock(node):
    if not isinstance(node, ast.Attribute):
        return False
    return node.attr in RECORDED or (node.attr in WALL_CLOCK and ast.unparse(node.value).endswith("time"))


def test_no_code_that_decides_reads_a_wall_clock_or_a_files_time():
    root = Path(clusterrun.__file__).parent
    packages = ("control", "watchdog", "rules", "backends", "worker", "probe", "training")
    files = [file for package in packages for file in (root / package).rglob("*.py")]
    readers = [file for file in files if any(map(reads_a_wall_clock, ast.walk(ast.parse(file.read_text()))))]
    assert {str(file.relative_to(root)) for file in readers} == set(EXCUSED)


def test_the_supervisors_clock_stands_still_while_it_does(monkeypatch):
    readings = iter([100.0, 100.5, 4000.0, 4000.25])
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: next(readings))
        clock = Clock()
        seen = [clock.now() for _ in range(3)]
    assert seen == [0.5, 2.5, 2.75]


def test_the_newest_checkpoint_is_not_the_one_last_touched(tmp_path):
    for epoch in (2, 9, 10):
        (tmp_path / f"epoch-{epoch}.pt").touch()
        os.utime(tmp_path / f"epoch-{epoch}.pt", (0, 1000 - epoch))
    assert usable_checkpoints("epoch-*.pt", tmp_path, ())[-1].path.name == "epoch-10.pt"
