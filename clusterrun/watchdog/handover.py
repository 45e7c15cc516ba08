"""Go on in a new allocation: requeue this job, or submit another."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence

from clusterrun.backends.slurm.allocation import SlurmAllocation
from clusterrun.backends.slurm.commands import SlurmError, Unreachable, sigterm_held_back
from clusterrun.backends.slurm.inventory import try_script
from clusterrun.backends.submission import queue_for, readmission, send
from clusterrun.records.attempt import Cause, Route, State
from clusterrun.runs.files import read_json
from clusterrun.watchdog.tenure import Tenure

_LONGEST_RETRY_SECONDS = 60


def hand_over(tenure: Tenure, routes: Sequence[Route]) -> None:
    """Tries each route in turn, and sits out an outage of the controller."""
    refusals = []
    for route in routes:
        pause = 1.0
        while True:
            try:
                with sigterm_held_back():
                    _take(tenure, route)
                return
            except Unreachable:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
            except SlurmError as refusal:
                refusals.append(f"{route}: {refusal}")
                break
    tenure.say("finished", state=State.FAILED, reason=f"SLURM gave it no new allocation. {' '.join(refusals)}")


def _take(tenure: Tenure, route: Route) -> None:
    allocation = tenure.allocation
    assert isinstance(allocation, SlurmAllocation), "this machine has no queue"
    with tenure.owning() as status:
        # The environment of the first submission: ours has been through `setup` already.
        env = read_json(tenure.journal.run.environment)["env"]
        facts = allocation.facts()
        # `scontrol requeue` would revive even a cancelled job.
        if status.cancel_requested or _was_cancelled(tenure) or (facts.cancelled and not tenure.logged_ending()):
            tenure.say("finished", state=State.CANCELLED, reason="cancelled during a recovery")
        elif facts.requeued or route is Route.REQUEUE:
            if not facts.requeued:
                allocation.requeue()
            tenure.say("requeued")
            _exclude_from_requeue(tenure, allocation, env, status.excluded_nodes)
        else:
            job_id = send(tenure.journal, env, after=allocation.job_id)
            if _was_cancelled(tenure):
                tenure.say("finished", state=State.CANCELLED, reason="cancelled during a recovery")
                with contextlib.suppress(SlurmError):  # or it starts, finds the run ended, and exits
                    queue_for(tenure.journal.status()).cancel(job_id)


def _exclude_from_requeue(
    tenure: Tenure, allocation: SlurmAllocation, env: Mapping[str, str], nodes: Sequence[str]
) -> None:
    if not nodes:
        return
    try:
        script = tenure.journal.run.script.read_text(encoding="utf-8")
        try_script(script, env, nodes)  # `scontrol` would accept a list that leaves too few
        allocation.exclude(nodes)
    except SlurmError as refusal:
        tenure.say("note", **readmission(nodes[-1], refusal))


def _was_cancelled(tenure: Tenure) -> bool:
    ending = tenure.logged_ending()
    return bool(ending and ending.cause is Cause.CANCELLED)
