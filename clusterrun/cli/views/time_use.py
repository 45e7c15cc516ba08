"""Where a run's step time goes, and what stands out in it, in words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from clusterrun.cli import formatting, output
from clusterrun.cli.views import summary
from clusterrun.records.attempt import Attempt
from clusterrun.rules.ranks import name_ranks
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live import timing
from clusterrun.runs.live.last_seen import last_heartbeats
from clusterrun.runs.live.progress import read_history, read_progress
from clusterrun.runs.live.timing import PARTS, Slowdown, Split, Straggler

_MOST_RANKS = 8
_MOST_HISTORIES = 10
_STALL_SHARE = 0.15  # more of an attempt than this, and its samples describe the stall and not its steps


@dataclass(frozen=True)
class TimeUse:
    attempt: int = 0
    splits: dict[int, Split] = field(default_factory=dict)  # by rank
    straggler: Straggler | None = None
    slowdown: Slowdown | None = None

    def findings(self) -> list[str]:
        found = []
        if late := self.straggler:
            own = formatting.step_time(late.own.part(late.part))
            peers = formatting.step_time(late.peers.part(late.part))
            found.append(
                f"Straggler: {name_ranks(late.ranks)}, with {own} a step "
                f"of {PARTS[late.part]}, against {peers} on the other ranks. "
                f"They lose {late.peers.share('waiting'):.0%} of each step to that."
            )
        if timing.starved(self.splits):
            share = timing.typical(self.splits.values()).share("data")
            found.append(f"{share:.0%} of each step goes on waiting for data. More loader workers may help.")
        if slow := self.slowdown:
            before, now = (formatting.step_time(1000 * window.seconds_per_step) for window in (slow.before, slow.now))
            text = f"Slowdown: a step takes {slow.factor:.1f} times as long as it did at first ({before}, now {now})."
            if part := slow.part:
                was, grown = (formatting.step_time(window.split.part(part)) for window in (slow.before, slow.now))
                text += f" What grew most is {PARTS[part]}, from {was} to {grown}."
            found.append(text)
        return found

    def table(self, indent: str = "") -> list[str]:
        rows: list[tuple[str, ...]] = [("RANK", "STEP", "DATA WAIT", "COMPUTE", "WAIT FOR RANKS", "OTHER")]
        rows += [
            (label, formatting.step_time(split.total), *(f"{split.share(part):.0%}" for part in PARTS))
            for label, split in self._rows()
        ]
        return output.columns(rows, indent) if self.splits else []

    def as_json(self) -> dict[str, Any]:
        late = self.straggler
        slow = self.slowdown
        return {
            "attempt": self.attempt or None,
            "ranks": [
                {"rank": rank, **{f"{name}_ms": round(ms, 3) for name, ms in asdict(split).items()}}
                for rank, split in self.splits.items()
            ],
            "straggler": late and {"ranks": late.ranks, "part": late.part},
            "slowdown": slow and {"factor": round(slow.factor, 2), "part": slow.part},
            "findings": self.findings(),
        }

    def _rows(self) -> Iterator[tuple[str, Split]]:
        """Of many ranks, those that wait least: the others wait for them."""
        ordered = sorted(self.splits, key=lambda rank: self.splits[rank].waiting)
        shown = _MOST_RANKS if len(ordered) <= _MOST_RANKS else _MOST_RANKS // 2
        yield from ((str(rank), self.splits[rank]) for rank in sorted(ordered[:shown]))
        if rest := ordered[shown:]:
            yield f"{len(rest)} more", timing.typical(self.splits[rank] for rank in rest)


def time_use(run: RunStatus) -> TimeUse:
    """The split is that of the latest attempt with enough steps and no long stall."""
    folder = RunDir(run.run_dir)
    alike = [attempt for attempt in run.attempts if attempt.batch == run.attempts[-1].batch]
    compared = alike if len(alike) <= _MOST_HISTORIES else [*alike[: _MOST_HISTORIES - 2], *alike[-2:]]
    slowdown = timing.find_slowdown(read_history(folder.attempt(attempt.number)) for attempt in compared)
    for attempt in reversed(run.attempts[-3:]):
        if _ran_freely(folder, attempt) and (
            splits := timing.split_by_rank(last_heartbeats(folder.attempt(attempt.number)))
        ):
            return TimeUse(attempt.number, splits, timing.find_straggler(splits), slowdown)
    return TimeUse(slowdown=slowdown)


def _ran_freely(folder: RunDir, attempt: Attempt) -> bool:
    progress = read_progress(folder.attempt(attempt.number))
    if progress is None:
        return False
    # After a crash too, the other ranks stand still until the attempt is ended.
    if attempt.ended_at and not summary.troubled(attempt):
        return True
    sampled_ms = progress.data_ms + progress.compute_ms + progress.waiting_ms + progress.other_ms
    return 1000 * progress.stalled_seconds <= max(_STALL_SHARE * sampled_ms, 2 * sampled_ms / max(progress.steps, 10))
