"""A remedy is a hypothesis, and the next attempt tests it. These rules hold a failure against the attempts before it.

One that didn't help is not repeated, and is taken back. Where a rule here has nothing to say, `recovery.py` applies
the cause's usual remedy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from clusterrun.records.attempt import Attempt, Stage
from clusterrun.records.batch import Batch
from clusterrun.records.causes import FAULTS, Cause, Remedy
from clusterrun.records.decisions import ExcludeNodes, Restart, Shrink, Stop
from clusterrun.records.observations import MemoryGrowth
from clusterrun.rules.memory_growth import describe_growth

_FEWEST_STEPS_OF_A_LEAK = 8  # two smaller counts are often alike by chance
_SAME_COUNT_WITHIN = 0.15
_FEWEST_STEPS_OF_A_CURE = 100
_LONGER_AFTER_A_CURE = 10
_SCALED = 0.7  # a shrink at least halves the batch, so an allocation that depends on it falls below this
_SHRINKS_TO_EXTRAPOLATE = 2
_MOST_EXCLUSIONS_IN_VAIN = 2
_MOST_SAMPLES_NAMED = 16

_LEAK_ADVICE = (
    "Look for something that is kept at every step or sample: a loss or an output that is stored without .detach(), a "
    "cache in the data set, or a large Python list that loader workers copy as they read it."
)


def about_memory(now: Attempt, earlier: Sequence[Attempt], least_size: int) -> Restart | Stop | None:
    """For an attempt that ran out of memory. None where a smaller batch is still the best guess."""
    failures = [attempt for attempt in earlier if attempt.cause in FAULTS]
    match _stage(now):
        case Stage.BEFORE_DATA:
            return _before_any_batch(now, failures)
        case Stage.VALIDATION:
            return _in_validation(now, failures)
    return _leak(now, failures, least_size) or _hopeless_sample(now, failures, least_size)


def same_step_again(now: Attempt, earlier: Sequence[Attempt]) -> str:
    """Advice for a step that has run out of memory at one size after another. Empty unless that is so."""
    tried = _shrinks([each for each in earlier if each.cause in FAULTS], lambda each: _at_the_same_step(each, now))
    if not tried or _stage(now):
        return ""
    sizes = ", ".join(str(each.batch) for each in tried)
    text = f"{_step_of(now).capitalize()} has run out of memory at batch {sizes} and {now.batch}."
    if growth := _growth(now):
        return f"{text} Before it, {describe_growth(growth[0])}, so it may be a leak. {_LEAK_ADVICE}"
    return f"{text} {_suspects([*tried, now]) or 'Look for one very long sample in that step.'}"


def guesses(earlier: Sequence[Attempt]) -> list[Attempt]:
    """The unexplained hangs for which the batch is now smaller, oldest first."""
    changes = [attempt for attempt in earlier if attempt.decision and attempt.decision.batch]
    return _shrinks(changes, lambda attempt: attempt.cause is Cause.HANG)


def guess_has_held(guess: Attempt, attempts: Sequence[Attempt]) -> bool:
    """Whether the run has gone on far longer at the smaller batch than it ever did before. Then the shrink did help."""
    before = max(each.outcome.steps for each in attempts[: attempts.index(guess) + 1])
    since = max(each.outcome.steps for each in attempts[attempts.index(guess) + 1 :])
    return since >= max(_FEWEST_STEPS_OF_A_CURE, _LONGER_AFTER_A_CURE * before)


def fault_follows_the_job(now: Attempt, earlier: Sequence[Attempt]) -> Stop | None:
    """A fault that comes before the first step on one set of nodes after another is not the nodes'."""
    tried = earlier[-_MOST_EXCLUSIONS_IN_VAIN:]
    in_vain = [each for each in tried if isinstance(each.decision, ExcludeNodes) and each.cause is Cause.HARDWARE]
    if len(in_vain) < _MOST_EXCLUSIONS_IN_VAIN or now.cause is not Cause.HARDWARE:
        return None
    if any(each.outcome.steps or _last_words(each) != _last_words(now) for each in [*in_vain, now]):
        return None
    nodes = tuple(node for each in in_vain if each.decision for node in each.decision.exclude)
    return Stop(
        f"the same fault came on other nodes too, so {', '.join(nodes)} are no longer excluded",
        readmit=nodes,
        advice="Look at what the job brings with it: CUDA_VISIBLE_DEVICES, the modules that it loads, its container.",
    )


def _before_any_batch(now: Attempt, failures: Sequence[Attempt]) -> Restart | Stop | None:
    if not failures or _stage(failures[-1]) is not Stage.BEFORE_DATA:
        return Restart("no batch had been loaded, so the batch is not the likely cause; restarting unchanged, once")
    tried = _shrinks(failures, lambda each: _stage(each) is Stage.BEFORE_DATA)
    if not tried or _asked(tried[-1]) != _asked(now):
        return None  # the program may set memory aside by its batch size
    return Stop(
        f"memory runs out before any batch is loaded, at a smaller batch too{_going_back(tried)}",
        batch=tried[0].batch,
        advice="What the program sets up does not fit by itself. Load checkpoints with map_location='cpu', check that "
        "each rank takes its own GPU, or ask for more memory.",
    )


def _in_validation(now: Attempt, failures: Sequence[Attempt]) -> Stop | None:
    size = _validation_batch(now)
    tried = _shrinks(failures, lambda each: _stage(each) is Stage.VALIDATION and _validation_batch(each) == size)
    if not (size and tried):
        return None
    return Stop(
        f"validation ran out of memory again, and the shrink did not change its batch of {size}{_going_back(tried)}",
        batch=tried[0].batch,
        advice="Look for one very long sample in the validation set."
        if size.startswith("1 ")
        else "Lower the program's own batch size for validation, or pass {batch_size} to that option too.",
    )


def _leak(now: Attempt, failures: Sequence[Attempt], least_size: int) -> Restart | Stop | None:
    """A leak fails after as many steps wherever the attempt began. One bad sample fails at the same place."""
    growth = _growth(now)
    # A GPU's cache grows without any leak too, as longer batches come. So alone, only the host's growth counts.
    host_grew = any(each.holder != "gpu" for each in growth)
    last = failures[-1] if failures and _ran_out(failures[-1]) else None
    as_many_steps = last is not None and _after_as_many_steps(last, now)
    tried = _shrinks(failures, lambda each: _ran_out(each) and _after_as_many_steps(each, now))
    if _on_a_gpu(now) and not growth and len(tried) == 1 and (_size(now) or 0) // 2 >= least_size:
        return None  # long batches may come that evenly by chance; a third time will tell
    seen = [describe_growth(each) for each in growth]
    if as_many_steps:
        seen.append(f"memory ran out after about {now.outcome.steps} steps again{', at a smaller batch' * bool(tried)}")
    finding = f"this looks like a leak: {'; '.join(seen)}"
    batch = tried[0].batch if tried else None

    if now.outcome.further and (host_grew or (last and as_many_steps and _began_elsewhere(last, now))):
        how = f"at batch {batch} again, as the shrink did not help" if batch else "unchanged"
        return Restart(f"{finding}. Restarting {how}", batch=batch, advice=_LEAK_ADVICE)
    if host_grew and tried:
        reason = f"{finding}. The run gets no further between restarts{_going_back(tried)}"
        return Stop(reason, batch=batch, advice=f"{_LEAK_ADVICE} Until then, save a checkpoint more often.")
    return None


def _hopeless_sample(now: Attempt, failures: Sequence[Attempt], least_size: int) -> Stop | None:
    """Where the allocation falls with the batch, it tells what the smallest batch would ask for."""
    tried = _shrinks(failures, lambda each: _at_the_same_step(each, now))
    size = _size(now)
    if len(tried) < _SHRINKS_TO_EXTRAPOLATE or not (size and now.diagnosis and _asked(now)):
        return None
    if any(_asked(after) > _SCALED * _asked(before) for before, after in itertools.pairwise([*tried, now])):
        return None
    least_bytes = _asked(now) * min(least_size, size) / size
    total_bytes = now.diagnosis.shortage.total_bytes
    if not 0 < total_bytes < least_bytes:
        return None
    return Stop(
        f"{_step_of(now)} fits at no size: even at {least_size} it would ask for about {least_bytes / 2**30:,.0f} GiB, "
        f"of {total_bytes / 2**30:,.0f} GiB in all{_going_back(tried)}",
        batch=tried[0].batch,
        advice=same_step_again(now, failures),
    )


def _shrinks(attempts: Sequence[Attempt], alike: Callable[[Attempt], bool]) -> list[Attempt]:
    """The last of `attempts`, as far back as each is `alike` and was answered with a shrink. Oldest first."""
    latest = itertools.takewhile(lambda each: isinstance(each.decision, Shrink) and alike(each), reversed(attempts))
    return list(latest)[::-1]


def _going_back(tried: Sequence[Attempt]) -> str:
    return f"; {back_to(tried[0].batch)}"


def back_to(batch: Batch) -> str:
    return f"the batch goes back to {batch}" if batch.size or batch.parts > 1 else "batches are no longer cut"


def _after_as_many_steps(before: Attempt, now: Attempt) -> bool:
    steps = now.outcome.steps
    # Where a shrink changed the effective batch, the same samples make more steps.
    counts = before.outcome.steps, before.outcome.steps * (before.batch.effective or 1) / (now.batch.effective or 1)
    return steps >= _FEWEST_STEPS_OF_A_LEAK and any(abs(steps - each) <= _SAME_COUNT_WITHIN * steps for each in counts)


def _began_elsewhere(before: Attempt, now: Attempt) -> bool:
    old, new = before.outcome, now.outcome
    if old.position is not None and new.position is not None:
        return new.position - new.steps > old.position - old.steps + _SAME_COUNT_WITHIN * new.steps
    has_a_new_checkpoint = now.checkpoint != before.checkpoint or old.observed.checkpoints_saved > 0
    return has_a_new_checkpoint and not now.started_over


def _at_the_same_step(before: Attempt, now: Attempt) -> bool:
    if not _ran_out(before):
        return False
    if before.outcome.position is not None and now.outcome.position is not None:
        return before.outcome.position == now.outcome.position
    if _began_elsewhere(before, now):  # then only the samples can tell
        return bool(_samples(now)) and _samples(now) <= _samples(before)
    return before.outcome.steps == now.outcome.steps


def _step_of(attempt: Attempt) -> str:
    if attempt.outcome.position is not None:
        return f"step {attempt.outcome.position + 1}"
    step = f"step {attempt.outcome.steps + 1}"
    return f"{step} after the checkpoint" if attempt.started_over is False else step


def _suspects(attempts: Sequence[Attempt]) -> str:
    samples = sorted(set.intersection(*map(_samples, attempts)))
    if not 0 < len(samples) <= _MOST_SAMPLES_NAMED:
        return ""
    if len(samples) == 1:
        return f"Look at sample {samples[0]} of the data set, which was in that batch each time."
    return f"Look for a very long one among samples {', '.join(map(str, samples))} of the data set."


def _growth(attempt: Attempt) -> list[MemoryGrowth]:
    """Of the kind of memory that ran out."""
    return [each for each in attempt.outcome.growth if (each.holder == "gpu") == _on_a_gpu(attempt)]


def _on_a_gpu(attempt: Attempt) -> bool:
    diagnosis = attempt.diagnosis
    return diagnosis is not None and diagnosis.cause is Cause.OUT_OF_MEMORY and not diagnosis.shortage.on_the_host


def _size(attempt: Attempt) -> int | None:
    """How many samples go through the model at once."""
    return attempt.batch.size if attempt.batch.parts == 1 else attempt.outcome.observed.batches.samples


def _ran_out(attempt: Attempt) -> bool:
    return attempt.cause is not None and attempt.cause.traits.remedy is Remedy.SHRINK


def _stage(attempt: Attempt) -> Stage | None:
    return attempt.diagnosis.stage if attempt.diagnosis and _ran_out(attempt) else None


def _asked(attempt: Attempt) -> int:
    return attempt.diagnosis.shortage.asked_bytes if attempt.diagnosis else 0


def _samples(attempt: Attempt) -> set[int]:
    return set(attempt.diagnosis.shortage.samples) if attempt.diagnosis else set()


def _validation_batch(attempt: Attempt) -> str:
    return attempt.diagnosis.shortage.validation_batch if attempt.diagnosis else ""


def _last_words(attempt: Attempt) -> str:
    """Its first line of evidence, without the rank's name."""
    return attempt.diagnosis.evidence[0].split(": ", 1)[-1] if attempt.diagnosis and attempt.diagnosis.evidence else ""
