"""`cluster top` and `cluster usage` over a folder of 10,000 files."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.results import Figure
from clusterrun.runs.usage.formats import ENDED, LIVE, SUMMARY, Holding, OpenAttempt, Summary, Use
from clusterrun.runs.usage.writing import dated_name, new_token, publish

CLUSTERRUN = str(Path(sys.executable).with_name("clusterrun"))
FILES = 10_000
NODES = 500
USE = Use({"startup": 95.0, "data_wait": 410.5, "straggler": 12.0, "stall": 60.0}, 7100.0, 71.5)


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    history = _site(folder / "history", live=FILES // 20)
    crowd = _site(folder / "crowd", live=FILES)
    cases = [
        (f"usage over {FILES:,} files", history, ["usage", "--by", "node"]),
        (f"top over {FILES:,} files, {FILES // 20} of them live", history, ["top"]),
        (f"top over {FILES:,} live files", crowd, ["top"]),
    ]
    for what, cluster_file, command in cases:
        argv = [CLUSTERRUN, "cluster", *command, "--file", str(cluster_file), "--format"]
        if json.loads(subprocess.check_output([*argv, "json"]))["skipped_files"]:
            raise RuntimeError("the made-up files no longer fit the format")
        for form in ("table", "json", "prometheus"):
            passed, worked = zip(*(_seconds([*argv, form]) for _ in range(repeats)), strict=True)
            yield Figure(what, form, passed, "s", at_most=2, note=f"{median(worked):.2f} s of processor time")


def _seconds(argv: list[str]) -> tuple[float, float]:
    """The time that passed, and the processor time."""
    before = os.times()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    worked = after.children_user + after.children_system - before.children_user - before.children_system
    return after.elapsed - before.elapsed, worked


def _site(usage_dir: Path, *, live: int) -> Path:
    """The cluster file of a site with so many live runs. Two in three of its other files are of attempts."""
    usage_dir.mkdir()
    chance = random.Random(0)
    for number in range(FILES):
        nodes = tuple(f"node{each:03}" for each in chance.sample(range(NODES), 4))
        if number < live:
            holding = _holding(number, nodes, OpenAttempt(1, 7200.0, 0.4, 68.0, USE))
            publish(usage_dir / f"{holding.token}{LIVE}", holding)
        elif number % 3:
            publish(usage_dir / dated_name(SUMMARY), _summary(number, nodes, blames=chance.random() < 0.05))
        else:
            publish(usage_dir / dated_name(ENDED), _holding(number, nodes, None))
    cluster_file = usage_dir.with_suffix(".yaml")
    cluster_file.write_text(f"usage_dir: {usage_dir}")
    return cluster_file


def _holding(number: int, nodes: tuple[str, ...], attempt: OpenAttempt | None) -> Holding:
    outside = {"setup": 20.0, "stage": 60.0, "startup": 2.0}
    return Holding(new_token(), f"{number:012x}", str(number), "gpu", nodes, 32, 7282.0, "data_wait", outside, attempt)


def _summary(number: int, nodes: tuple[str, ...], *, blames: bool) -> Summary:
    return Summary(
        f"{number:012x}",
        "gpu",
        nodes,
        blamed_nodes=nodes[:1] if blames else (),
        gpus=32,
        seconds=7200.0,
        lost_seconds=300.0,
        hung=False,
        cause="hardware" if blames else "time_limit",
        action="exclude_node" if blames else "restart",
        attempt=1,
        job_id=str(number),
        use=USE,
        evidence=("GPU 3 has fallen off the bus",) if blames else (),
    )
