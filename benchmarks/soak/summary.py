"""The soak's results in words: a line for each run, and a table by kind and program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.soak import faults, oddities
from benchmarks.soak.judging import Report
from benchmarks.soak.plan import STEPS_IN_AN_EPOCH


def describe(report: Report) -> str:
    plan = report.plan
    kinds = "; ".join(incident.kind for incident in plan.faults or plan.oddities)
    line = f"{'FAILED' if report.problems else 'ok'} {plan.name}, {report.seconds:.0f} s: {kinds}"
    return "\n    ".join([line, *report.problems, *([f"kept in {report.folder}"] if report.folder else [])])


def summarize(reports: Sequence[Report]) -> Iterator[str]:
    if faulty := [report for report in reports if report.plan.faults]:
        planned = sum(len(report.plan.faults) for report in faulty)
        on_slurm = sum(len(report.plan.faults) for report in faulty if report.plan.slurm)
        recovered = sum(len(report.passed) for report in faulty)
        yield f"\n{recovered} of {planned} faults were recovered, in {len(faulty)} runs; {on_slurm} were on SLURM."
        yield from _table(faulty, faults.KINDS)
    if healthy := [report for report in reports if report.plan.oddities]:
        left_alone = sum(not report.problems for report in healthy)
        runs = Counter(report.plan.training.program for report in healthy)
        mix = ", ".join(f"{count} {program}" for program, count in runs.most_common())
        yield f"\n{left_alone} of {len(healthy)} healthy runs were neither stopped nor falsely warned ({mix})."
        yield from _table(healthy, oddities.KINDS)
    yield f"\nThe largest difference in a weight was {max(report.difference for report in reports):.1e}."


def _table(reports: Sequence[Report], kinds: Iterable[str]) -> Iterator[str]:
    planned, passed = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for report in reports:
        plan = report.plan
        planned.update((each.kind, plan.training.program) for each in plan.faults or plan.oddities)
        passed.update((each.kind, plan.training.program) for each in report.passed)
    programs = [name for name in STEPS_IN_AN_EPOCH if any(program == name for _, program in planned)]
    yield f"{'':20}" + "".join(f"{program:>13}" for program in programs)
    for kind in kinds:
        cells = [f"{passed[kind, each]} of {planned[kind, each]}" if planned[kind, each] else "" for each in programs]
        if any(cells):
            yield f"{kind:20}" + "".join(f"{cell:>13}" for cell in cells)
