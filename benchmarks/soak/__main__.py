"""Seeded faults that must all be recovered, and seeded healthy runs that must all be left alone."""

from __future__ import annotations

import argparse
import fnmatch
import functools
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from benchmarks.cluster import HOW_TO_GET_IT, has_slurm
from benchmarks.soak.faults import runs_with_faults
from benchmarks.soak.judging import Report
from benchmarks.soak.oddities import healthy_runs
from benchmarks.soak.plan import Plan
from benchmarks.soak.running import carry_out
from benchmarks.soak.summary import describe, summarize
from benchmarks.soak.undisturbed import undisturbed_weights
from benchmarks.workspace import workspace


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["*"],
        metavar="NAME",
        help="only these runs: one's name, or a pattern such as 'faults-*', 'healthy-*', '*-lightning*' or '*-local'",
    )
    parser.add_argument("--faults", type=int, default=200, metavar="COUNT")
    parser.add_argument("--healthy", type=int, default=200, metavar="COUNT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=8, metavar="COUNT", help="runs side by side")
    parser.add_argument("--list", action="store_true", help="show the runs, and start none")
    return parser.parse_args()


def choose_plans(options: argparse.Namespace) -> list[Plan]:
    """The runs with faults are the long ones, so they come first."""
    plans = [*runs_with_faults(options.seed, options.faults), *healthy_runs(options.seed, options.healthy)]
    return [plan for plan in plans if any(fnmatch.fnmatchcase(plan.name, pattern) for pattern in options.names)]


def soak(plans: list[Plan], folder: Path, at_once: int) -> list[Report]:
    trainings = list(dict.fromkeys(plan.training for plan in plans))
    reports = []
    pool = ProcessPoolExecutor(at_once)
    try:
        weights = dict(zip(trainings, pool.map(functools.partial(undisturbed_weights, folder), trainings), strict=True))
        for done in as_completed([pool.submit(carry_out, plan, folder, weights[plan.training]) for plan in plans]):
            reports.append(done.result())
            print(f"[{len(reports)}/{len(plans)}] {describe(reports[-1])}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return reports


def main() -> None:
    options = parse_options()
    plans = choose_plans(options)
    if not plans:
        sys.exit("No run is chosen. --list shows their names.")
    if options.list:
        for plan in plans:
            incidents = "; ".join(f"{each.kind} ({each.place})" for each in plan.faults or plan.oddities)
            print(f"{plan.name}, {plan.training.ranks} rank(s): {incidents}")
        return
    if any(plan.slurm for plan in plans) and not has_slurm():
        sys.exit(f"The soak {HOW_TO_GET_IT}\nWithout it, choose the runs '*-local' '*-alone' 'healthy-*'")

    began = time.monotonic()
    with workspace() as folder:
        print(f"{len(plans)} run(s) with seed {options.seed}, in {folder}. Undisturbed ones go first.", flush=True)
        reports = soak(plans, folder, options.at_once)
        print(*summarize(reports), f"It took {(time.monotonic() - began) / 60:.0f} min.", sep="\n", flush=True)
        if failed := [report.plan.name for report in reports if report.problems]:
            same = f"--seed {options.seed} --faults {options.faults} --healthy {options.healthy}"
            sys.exit(f"The soak failed. To try again: python -m benchmarks.soak {same} {' '.join(failed)}")


if __name__ == "__main__":
    main()
