"""Which nodes a run has confirmed as faulty, so that its owner's next runs can keep away from them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import ExcludeNodes
from clusterrun.records.events import Event
from clusterrun.records.node_check import FAILINGS, Check

REMEMBERED_SECONDS = 24 * 3600
MOST_AVOIDED = 8  # each that SLURM insists on costs two more calls of sbatch
# A process that another job left is soon gone, and a node that gave no sign of life may only have been slow.
_PASSING = (Check.FREE_GPUS, Check.START)


@dataclass(frozen=True)
class Blame:
    node: str
    why: str
    time: float


def confirmed_blame(history: Iterable[Event]) -> list[Blame]:
    """Oldest first. A failed check counts once it has been seen to pass on another node."""
    confirmed: list[Blame] = []
    untested: list[Blame] = []
    for event in history:
        match event:
            case events.NodesChecked():
                lasting = (each for each in event.faults if each.node in event.exclude and each.check not in _PASSING)
                untested += [Blame(fault.node, FAILINGS[fault.check], event.time) for fault in lasting]
                sound = set(event.nodes) - {fault.node for fault in event.faults}
                confirmed = [blame for blame in confirmed if blame.node not in event.readmit]
                untested = [blame for blame in untested if blame.node not in (*event.readmit, *sound)]
                if sound:
                    confirmed += untested
                    untested = []
            case events.AttemptEnded(
                decision=ExcludeNodes(exclude=nodes), diagnosis=Diagnosis(confirmed=True) as found
            ):
                why = "had a hardware fault" if found.cause is Cause.HARDWARE else "was lost"
                confirmed += [Blame(node, why, event.time) for node in nodes]
            case events.AttemptEnded():
                confirmed = [blame for blame in confirmed if blame.node not in event.decision.readmit]
    return confirmed
