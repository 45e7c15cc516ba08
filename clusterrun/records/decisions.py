"""What follows an attempt. Each decision is a type of its own, which holds just what it needs to be carried out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from clusterrun.records.batch import Batch
from clusterrun.records.words import Word


class Action(Word):
    SHRINK = "shrink"
    RESTART = "restart"
    EXCLUDE_NODE = "exclude_node"
    STOP = "stop"


class Route(Word):
    """How the next attempt gets its nodes."""

    RELAUNCH = "relaunch"  # in this allocation
    REQUEUE = "requeue"
    RESUBMIT = "resubmit"


class Decision:
    """The journal and `RunStatus` show every decision with all of these attributes, so each has a neutral value."""

    action: ClassVar[Action | None] = None
    reason: str = ""
    batch: Batch | None = None
    routes: tuple[Route, ...] = ()  # in order of preference
    exclude: tuple[str, ...] = ()
    skip_checkpoint: str = ""
    advice: str = ""  # where the attempts before this one tell more than its diagnosis does
    readmit: tuple[str, ...] = ()

    @property
    def through_the_queue(self) -> bool:
        return bool(self.routes) and self.routes[0] is not Route.RELAUNCH


@dataclass(frozen=True)
class Complete(Decision):
    """The program has finished its work."""


@dataclass(frozen=True)
class Stop(Decision):
    action = Action.STOP
    reason: str = field()
    # These two take back remedies that did not help, so that `resume` goes on without them.
    batch: Batch | None = None
    readmit: tuple[str, ...] = ()
    advice: str = ""


@dataclass(frozen=True)
class Restart(Decision):
    """Start again with the same batch, or with the one from before a shrink that did not help."""

    action = Action.RESTART
    reason: str = field()
    routes: tuple[Route, ...] = ()
    skip_checkpoint: str = ""  # a damaged one, so that the next attempt gets the one before it
    batch: Batch | None = None
    advice: str = ""


@dataclass(frozen=True)
class Shrink(Decision):
    action = Action.SHRINK
    reason: str = field()
    batch: Batch = field()
    routes: tuple[Route, ...] = ()
    advice: str = ""


@dataclass(frozen=True)
class ExcludeNodes(Decision):
    action = Action.EXCLUDE_NODE
    reason: str = field()
    exclude: tuple[str, ...] = field()
    routes: tuple[Route, ...] = ()


Retry = Restart | Shrink | ExcludeNodes
