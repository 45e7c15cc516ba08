"""Which earlier run a `clusterrun run` goes on with, if any. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clusterrun.control.own_job.memory import Start
from clusterrun.errors import BadInput
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import lost_its_allocation

Statuses = Mapping[str, RunStatus]  # by run directory, of those runs that can still be read


@dataclass(frozen=True)
class Choice:
    run: RunStatus | None = None  # None for a new run
    remark: str = ""
    changed_variables: tuple[str, ...] = ()  # since that run's last start


def after_a_requeue(
    starts: Sequence[Start], statuses: Statuses, restarts: int, fingerprint: str, variables: Mapping[str, str]
) -> Choice:
    """`starts` are this job's. Its script may have several such lines, and each must find its own run."""
    taken = {start.run_dir for start in starts if start.restarts == restarts}
    # A run's latest start says what it is now. Its first gives its place in the script.
    free = {start.run_dir: start for start in starts if start.run_dir in statuses and start.run_dir not in taken}
    for run_dir, start in free.items():
        if start.fingerprint == fingerprint and start.variables == variables:
            return Choice(statuses[run_dir])

    # The line reads differently this time, as with a date or a random port in it. Or it is a new line.
    unfinished = [statuses[run_dir] for run_dir in free if _is_unfinished(statuses[run_dir])]
    if not unfinished:
        return Choice()
    if len(free) == 1:
        (only,) = free.values()
        return Choice(unfinished[0], changed_variables=_differing(only.variables, variables))
    raise BadInput(
        "This command, or a variable that it reads, differs from all that the script ran before it was requeued. So it "
        f"is not clear whether it is to go on with {unfinished[0].id}.\n"
        "Give each `clusterrun run` in the script a --run-dir. "
        f"That of {unfinished[0].id} is {unfinished[0].run_dir}"
    )


def in_a_new_job(alike: Sequence[Start], statuses: Statuses, variables: Mapping[str, str]) -> Choice:
    """`alike` have this start's fingerprint. Only a run that stopped for lack of an allocation is taken up unasked."""
    latest = {start.run_dir: start for start in alike if start.run_dir in statuses}
    stopped = [start for start in reversed(latest.values()) if lost_its_allocation(statuses[start.run_dir])]
    for start in stopped:
        if start.variables == variables:
            return Choice(statuses[start.run_dir])
    if not stopped:
        return Choice()
    other = stopped[0]
    differing = _differing(other.variables, variables)
    return Choice(
        remark=f"{statuses[other.run_dir].id} is unfinished and has the same command, but another value of "
        f"{', '.join(differing)}, so this is a new run. To go on with that one, pass --run-dir {other.run_dir}"
    )


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(sorted({name for name, _ in old.items() ^ new.items()}))


def _is_unfinished(run: RunStatus) -> bool:
    return not run.state.final or lost_its_allocation(run)
