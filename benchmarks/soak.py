"""Seeded random faults on real processes. Every run must end with an undisturbed run's weights, and leave nothing."""

from __future__ import annotations

import argparse
import json
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import clusterrun
from benchmarks.workspace import complete, processes_in, program, submit, until, workspace
from clusterrun.records.attempt import Attempt
from clusterrun.records.causes import Cause
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir

FAULTS_A_RUN = 20
STEPS_A_FAULT = 8
STEPS = (FAULTS_A_RUN + 1) * STEPS_A_FAULT
SAVE_EVERY = 4
MOST_OOMS = 6  # of the eight halvings that the batch allows; a hang may take another
TOLERANCE = 1e-9
JOB = {"batch": {"size": 256}, "checkpoint": {"every": SAVE_EVERY}, "watchdog": {"step_timeout": "5s"}}

IN_STEP = ("before forward", "before backward")
ANYWHERE = (*IN_STEP, "before the optimizer", "after the optimizer")
KINDS = {  # where it may strike, and the cause that the journal must give
    "silent_oom": (IN_STEP, Cause.OUT_OF_MEMORY),
    "raised_oom": (IN_STEP, Cause.OUT_OF_MEMORY),
    "hang": (IN_STEP, Cause.HANG),
    "stop": (ANYWHERE, Cause.KILLED),
    "kill": (ANYWHERE, Cause.KILLED),
    "kill_in_save": (ANYWHERE[-1:], Cause.KILLED),
    "kill_worker": (ANYWHERE, Cause.KILLED),
    "kill_supervisor": (ANYWHERE, Cause.KILLED),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    step: int
    place: str
    share: float  # of the checkpoint that is written before a kill in a save


@dataclass
class Report:
    recovered: list[str] = field(default_factory=list)  # the kind of each fault
    problems: list[str] = field(default_factory=list)
    other_restarts: int = 0  # a starved machine can hold a step up for longer than the soak's short timeout
    difference: float = 0.0


def draw_faults(seed: str, count: int) -> list[Fault]:
    chance, faults = random.Random(seed), list[Fault]()
    for number in range(count):
        ooms = sum(fault.kind.endswith("oom") for fault in faults)
        kind = chance.choice([kind for kind in KINDS if ooms < MOST_OOMS or not kind.endswith("oom")])
        # Two steps apart at least, so that no rescue can save past the next fault.
        rank, step = chance.randrange(2), number * STEPS_A_FAULT + chance.randint(2, STEPS_A_FAULT)
        if kind == "kill_in_save":
            rank, step = 0, math.ceil(step / SAVE_EVERY) * SAVE_EVERY
        faults.append(Fault(kind, rank, step, chance.choice(KINDS[kind][0]), chance.random()))
    return faults


def start(folder: Path, faults: list[Fault]) -> RunDir:
    folder.mkdir()
    (folder / "faults.json").write_text(json.dumps([asdict(fault) for fault in faults]))
    (folder / "fired.jsonl").touch()
    return submit(folder, program("soaked", STEPS), **JOB)


def soak(folder: Path, faults: list[Fault], reference: list[float]) -> Report:
    run = start(folder, faults)
    status = clusterrun.wait(run.path)
    struck = {line["attempt"]: fault for line, fault in zip(_lines(folder, "fired"), faults, strict=False)}

    report = Report(other_restarts=len(status.attempts) - len(struck) - 1)
    for number, fault in struck.items():
        if problem := _fault_problem(fault, status.attempts[number - 1], status):
            report.problems.append(f"attempt {number}, {fault}: {problem}")
        else:
            report.recovered.append(fault.kind)
    if len(struck) < len(faults):
        report.problems.append(f"only {len(struck)} of {len(faults)} faults fired")
    if status.state is State.COMPLETED:
        report.difference = max(abs(a - b) for a, b in zip(_weights(folder), reference, strict=True))
    else:
        report.problems.append(f"the run {status.state}: {status.reason}")
    if not report.difference <= TOLERANCE:
        report.problems.append(f"the weights differ by {report.difference:.1e}")
    report.problems += _leftovers(folder, run)
    print(
        f"{folder.name}: {len(report.recovered)} of {len(faults)} recovered", *report.problems, sep="\n  ", flush=True
    )
    return report


def _fault_problem(fault: Fault, attempt: Attempt, status: RunStatus) -> str | None:
    diagnosis = attempt.diagnosis
    if diagnosis is None or diagnosis.cause is not KINDS[fault.kind][1]:
        return f"diagnosed as {diagnosis}"
    if fault.kind != "kill_supervisor" and diagnosis.culprit_ranks != (fault.rank,):
        return f"blamed on ranks {diagnosis.culprit_ranks}"
    if not any((later.outcome.position or 0) > fault.step for later in status.attempts[attempt.number :]):
        return "training never got past it" if status.state is not State.COMPLETED else None
    return None


def _leftovers(folder: Path, run: RunDir) -> Iterator[str]:
    until(lambda: not processes_in(folder), 60)
    yield from (f"process {process.pid} is left" for process in processes_in(folder))
    files = [*Path("/dev/shm").glob(f"clusterrun-{run.key}-*"), *run.checkpoints.glob(".*.partial")]
    yield from (f"{path} is left" for path in files)
    counts = [line["supervisor"] for line in _lines(folder, "descriptors")]
    if counts and max(counts) > counts[0] + 1:  # one may be a file that it is just reading
        yield f"the supervisor's descriptors grew: {counts}"


def _lines(folder: Path, name: str) -> list[dict[str, Any]]:
    path = folder / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _weights(folder: Path) -> list[float]:
    return json.loads((folder / "weights.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=5, help="runs side by side")
    options = parser.parse_args()
    plans = {
        f"run-{number}": draw_faults(f"{options.seed}:{number}", min(FAULTS_A_RUN, options.faults - first))
        for number, first in enumerate(range(0, options.faults, FAULTS_A_RUN), start=1)
    }
    began = time.monotonic()
    with workspace() as folder, ThreadPool(options.at_once) as pool:
        print(f"{options.faults} faults in {len(plans)} run(s), in {folder}", flush=True)
        complete(start(folder / "undisturbed", []))
        reference = _weights(folder / "undisturbed")
        reports = pool.map(lambda name: soak(folder / name, plans[name], reference), plans, chunksize=1)
        recovered = Counter(kind for report in reports for kind in report.recovered)
        print(
            f"{recovered.total()} of {options.faults} faults recovered in {(time.monotonic() - began) / 60:.0f} min: "
            f"{', '.join(f'{recovered[kind]} {kind}' for kind in KINDS)}.\n"
            f"Largest difference in a weight: {max(report.difference for report in reports):.1e}. "
            f"Restarts without a fault: {sum(report.other_restarts for report in reports)}."
        )
        if any(report.problems for report in reports):
            sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
