"""The kinds of file in `usage_dir`, with the bounds that a reader holds them to.

None names a user: a file's owner is its user, so nobody can write one for another. None holds a run's name, a command,
a path or a line of a user's log. Readers pass over fields that they don't know, so a new field only needs a default.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from clusterrun.runs.journal.status import RunStatus

VERSION = 1

# The first release reads every file that ends in .json as a Summary, so the other kinds end otherwise.
SUMMARY = ".json"
LIVE = ".live"  # a Holding, for as long as its allocation lasts
ENDED = ".ended"  # the same, afterwards
BLAME = ".blame"

LONGEST_TEXT = 255
MOST_EVIDENCE_LINES = 8

Text = Annotated[str, Meta(max_length=LONGEST_TEXT)]
Count = Annotated[int, Meta(ge=0, lt=10**9)]
Seconds = Annotated[float, Meta(ge=0, lt=10**9)]
Percent = Annotated[float, Meta(ge=0, le=100)]
Evidence = Annotated[tuple[Text, ...], Meta(max_length=MOST_EVIDENCE_LINES)]
SecondsByReason = Annotated[dict[Text, Seconds], Meta(max_length=50)]


@dataclass(frozen=True)
class Use:
    """What became of a stretch of time on all of a job's GPUs."""

    waste: SecondsByReason = field(default_factory=dict)
    measured_seconds: Seconds = 0.0  # for how long the GPUs' utilisation was known
    utilisation: Percent = 0.0  # the mean over that time


@dataclass(frozen=True)
class Summary:
    """An attempt that has ended."""

    run_id: Text
    partition: Text | None
    nodes: tuple[Text, ...]
    blamed_nodes: tuple[Text, ...]
    gpus: Count  # on all nodes together
    seconds: Seconds
    lost_seconds: Seconds  # the part of `seconds` whose work was not kept
    hung: bool
    cause: Text | None
    action: Text | None

    # The first release wrote none of these.
    attempt: Count = 0
    job_id: Text | None = None
    use: Use = field(default_factory=Use)
    confirmed: bool | None = None
    evidence: Evidence = ()  # against `blamed_nodes`
    cleared_nodes: tuple[Text, ...] = ()  # the run blamed them earlier, and takes that back

    def __post_init__(self) -> None:
        _require_printable(
            [self.run_id, self.partition, self.cause, self.action, self.job_id, *self.nodes, *self.blamed_nodes]
        )
        _require_printable(self.evidence)


@dataclass(frozen=True)
class OpenAttempt:
    number: Count
    seconds: Seconds = 0.0
    seconds_since_step: Seconds | None = None  # None before the first
    utilisation_now: Percent | None = None
    use: Use = field(default_factory=Use)


@dataclass(frozen=True)
class Holding:
    """An allocation, as far as it has come."""

    token: Text  # the same in each file about this allocation
    run_id: Text
    job_id: Text
    partition: Text | None
    nodes: tuple[Text, ...]
    gpus: Count
    seconds: Seconds  # since its script began
    reason: Text  # for idling, at this moment
    outside_attempts: SecondsByReason = field(default_factory=dict)
    attempt: OpenAttempt | None = None

    def __post_init__(self) -> None:
        _require_printable([self.run_id, self.job_id, self.partition, *self.nodes])


@dataclass(frozen=True)
class Blame:
    """Nodes that failed a check, outside any attempt."""

    run_id: Text
    job_id: Text | None
    nodes: tuple[Text, ...]
    check: Text
    evidence: Evidence
    withdrawn: bool = False  # the run blamed them earlier, and takes that back

    def __post_init__(self) -> None:
        _require_printable([self.run_id, self.job_id, self.check, *self.nodes, *self.evidence])


def public_id(run: RunStatus) -> str:
    """Stands for the run in `usage_dir`. Its own id begins with its name, which may be private."""
    identity = f"{run.id} {run.created_at!r}"  # with the time in it, a guess at the name is hard to confirm
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:12]


def _require_printable(texts: Iterable[str | None]) -> None:
    """They will reach an admin's terminal."""
    if not "".join(filter(None, texts)).isprintable():
        raise ValueError("not printable text")
