"""How ranks fell out of step. Each kind has another cure, so each is named only where the counts show it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from clusterrun.probe.measurements import EXHAUSTED
from clusterrun.probe.stacks.activity import ASYNC_WAIT, BUFFER_SYNC, DEVICE_SYNC, GRADIENT_SYNC, classify
from clusterrun.probe.stacks.frames import format_frame, parse_stack, programs_line
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.words import Wording
from clusterrun.rules.diagnosis.blame import blame, quote
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.tracebacks import frames_of
from clusterrun.rules.ranks import behind, has_left, name_ranks
from clusterrun.rules.stalls import collectives

_IN_ANY_STEP = (GRADIENT_SYNC, BUFFER_SYNC, DEVICE_SYNC, ASYNC_WAIT)


def mismatch(evidence: Evidence, first_to_stop: Sequence[Heartbeat], lines: Iterable[str] = ()) -> Diagnosis:
    """`first_to_stop` are the ranks that left, or made fewer steps, if any did."""
    ranks = [_as_it_stood(rank, evidence) for rank in evidence.ranks]
    stopped = {rank.key for rank in first_to_stop}
    short = [rank for rank in ranks if rank.key in stopped]
    found = ran_short(ranks, short) or _lone_collective(ranks, short) or _of_no_known_kind(short)
    return replace(found, evidence=(*found.evidence, *lines, *describe_collectives(ranks), *_counts(ranks)))


def ran_short(ranks: Sequence[Heartbeat], short: Sequence[Heartbeat]) -> Diagnosis | None:
    """Why the `short` ranks have no more steps to make while the others have, if that can be seen."""
    stopped = {rank.key for rank in short}
    others = [rank for rank in ranks if rank.key not in stopped]
    if not (short and others):
        return None
    return _skipped_a_batch(short, others) or _epoch_ended_early(short, others) or _left_the_loop(short, others)


def describe_collectives(ranks: Sequence[Heartbeat]) -> Iterator[str]:
    """From the flight recorder: which ranks entered the collective that is stuck, from where, and which did not."""
    for meeting in collectives.failed_meetings(ranks):
        which = f"collective {meeting.number} of group {meeting.group}"
        by_call: dict[str, list[Heartbeat]] = {}
        for rank, made in meeting.entered:
            call = " ".join(filter(None, [made.kind, made.sizes, made.place and f"from {made.place}"]))
            by_call.setdefault(call, []).append(rank)
        for call, members in by_call.items():
            yield quote(members, f"entered {which}: {call}")
        if meeting.missed:
            yield quote(meeting.missed, f"never entered {which}")


def _skipped_a_batch(short: Sequence[Heartbeat], others: Sequence[Heartbeat]) -> Diagnosis | None:
    most_batches = max(rank.training_batches for rank in others)
    most_passes = max(rank.backwards_begun for rank in others)
    skippers = [
        rank
        for rank in short
        if rank.epoch_end == EXHAUSTED and rank.training_batches >= most_batches and rank.backwards_begun < most_passes
    ]
    if not skippers:
        return None
    advice = (
        "Look for a `continue` that one rank can take alone, as on an empty batch or a loss that is not finite. Let "
        "all ranks agree to skip, or make the backward pass with the loss multiplied by 0."
    )
    wording = Wording("skipped a training batch that the others did not")
    return blame(Cause.RANK_MISMATCH, skippers, wording=wording, advice=advice)


def _epoch_ended_early(short: Sequence[Heartbeat], others: Sequence[Heartbeat]) -> Diagnosis | None:
    def goes_on_for_longer(other: Heartbeat, rank: Heartbeat) -> bool:
        same_epoch = other.training_batches - other.epoch_batches == rank.training_batches - rank.epoch_batches
        return other.epoch_length > rank.epoch_batches or (same_epoch and other.epoch_batches > rank.epoch_batches)

    early = [rank for rank in short if rank.epoch_end and any(goes_on_for_longer(other, rank) for other in others)]
    if not early:
        return None
    first = early[0]
    length = max(other.epoch_length for other in others)
    how_far = f"after {first.epoch_batches} training batches" + (f" of {length}" if length else "")
    if first.epoch_end == EXHAUSTED:
        why = "its loader had no more"
        advice = (
            "The ranks' loaders are not equally long. Give each the same number of batches, or wrap the loop in DDP's "
            "join()."
        )
    else:
        why = f"its loader raised {first.epoch_end}, and the program went on"
        advice = (
            f"Find the code that catches the loader's {first.epoch_end}, and let it show the sample that raised it."
        )
    wording = Wording(f"ended its epoch early, {how_far}", f"ended their epoch early, {how_far}")
    return blame(Cause.RANK_MISMATCH, early, [quote([first], why)], wording=wording, advice=advice)


def _left_the_loop(short: Sequence[Heartbeat], others: Sequence[Heartbeat]) -> Diagnosis | None:
    gone = [rank for rank in short if rank.left_loop or (rank.ran_to_its_end and rank.backwards_begun)]
    if not gone or not any(other.backwards_begun > gone[0].backwards_begun for other in others):
        return None
    advice = "Let all ranks leave the loop together: broadcast the decision to stop from the rank that makes it."
    wording = Wording("left the training loop while the others went on")
    return blame(Cause.RANK_MISMATCH, gone, _places(gone), wording=wording, advice=advice)


def _lone_collective(ranks: Sequence[Heartbeat], short: Sequence[Heartbeat]) -> Diagnosis | None:
    waiting = [rank for rank in ranks if rank.call]
    by_place: dict[str, list[Heartbeat]] = {}
    for rank in waiting:
        by_place.setdefault(_place(rank), []).append(rank)
    if len(by_place) < 2 or any(has_left(rank) and not rank.call for rank in short):
        return None
    rarest = min(by_place.values(), key=len)
    candidates = (
        rarest if 2 * len(rarest) < len(waiting) else [],
        [rank for rank in waiting if rank.last_batch_aside and not rank.call.endswith("barrier")],
        [rank for rank in waiting if rank.call not in _IN_ANY_STEP],
    )
    lone = next((each for each in candidates if 0 < len(each) < len(waiting)), [])
    lone_keys = {rank.key for rank in lone}
    rest = [rank for rank in waiting if rank.key not in lone_keys]
    # The flight recorder says the same, and more.
    places = [] if collectives.failed_meetings(ranks) else _places([*lone, *rest])
    if not lone:
        return blame(Cause.RANK_MISMATCH, [], places, wording=Wording("has ranks in different collectives"))
    if lone[0].call == BUFFER_SYNC:
        advice = (
            "DDP broadcasts its buffers in a forward pass, also without gradients. To evaluate on one rank, call the "
            "model inside it (`model.module`)."
        )
    else:
        advice = "Have every rank reach that line. If it depends on a clock or on data, let one rank decide for all."
    wording = Wording(f"made a collective that {name_ranks(rank.rank for rank in rest)} did not")
    return blame(Cause.RANK_MISMATCH, lone, places, wording=wording, advice=advice)


def _of_no_known_kind(short: Sequence[Heartbeat]) -> Diagnosis:
    text = "stopped stepping while the others went on" if short else "has ranks in different collectives"
    return blame(Cause.RANK_MISMATCH, short, wording=Wording(text))


def _as_it_stood(rank: Heartbeat, evidence: Evidence) -> Heartbeat:
    """For a rank that the mismatch has ended, the collective that it was in is in its last stack."""
    if not has_left(rank):
        return rank
    incidents = [each for each in evidence.log(rank).incidents if rank in evidence.authors(rank.task, each)]
    stack = next(filter(None, (frames_of(each.traceback) for each in incidents)), parse_stack(rank.exit_stack))
    return replace(rank, stack="\n".join(map(format_frame, stack)), call=classify(stack)[1])


def _place(rank: Heartbeat) -> str:
    line = programs_line(parse_stack(rank.stack))
    parts = [f"in {rank.call}" if rank.call else "", f"at {line}" if line else ""]
    return ", ".join(filter(None, parts))


def _places(ranks: Sequence[Heartbeat]) -> list[str]:
    by_place: dict[str, list[Heartbeat]] = {}
    for rank in ranks:
        by_place.setdefault(_place(rank), []).append(rank)
    return [quote(members, place) for place, members in by_place.items() if place]


def _counts(ranks: Sequence[Heartbeat]) -> list[str]:
    by_counts: dict[str, list[Heartbeat]] = {}
    for rank in [*behind(ranks), *ranks]:
        text = f"began {rank.backwards_begun} backward passes"
        if rank.training_batches:
            text += f", and took {rank.training_batches} training batches"
        by_counts.setdefault(text, []).append(rank)
    return [quote(members, text) for text, members in by_counts.items()][:3] if len(by_counts) > 1 else []
