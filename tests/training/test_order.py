"""No sample is lost or repeated, whatever the data set, the ranks, the batch, the shrink and the resume point."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from clusterrun.training import EvaluationSampler, TrainingSampler
from clusterrun.training.data.batching import Batching, split_evenly, split_within
from clusterrun.training.data.order import ORDERS, DataOrder, Position

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@dataclass(frozen=True)
class Case:
    lengths: tuple
    order: str
    batching: Batching
    last: str = "keep"

    @property
    def everything(self):
        return list(range(len(self.lengths)))

    def steps(self, start=None, seed=0):
        """Each step, as all its ranks plan it."""
        data = DataOrder(len(self.lengths), seed=seed, order=self.order, lengths=self.lengths, last=self.last)
        start = Position.from_plain((start or Position()).to_plain())
        ranks = (data.steps(self.batching, rank, start) for rank in range(self.batching.world_size))
        return list(zip(*ranks, strict=True))

    def with_batch(self, **changes):
        return replace(self, batching=replace(self.batching, **changes))


@st.composite
def cases(draw, budget=None):
    budget = draw(st.booleans()) if budget is None else budget
    chance = random.Random(draw(st.integers(0, 99)))
    lengths = tuple(chance.randint(0, 24) / 4 for _ in range(draw(st.integers(1, 90))))
    size, accumulation, ranks = (draw(st.integers(1, most)) for most in (16 if budget else 8, 3, 4))
    return Case(lengths, draw(st.sampled_from(ORDERS)), Batching(size, accumulation, ranks, budget=budget))


def samples_of(*steps):
    return sorted(index for step in steps for plan in step for batch in plan.micro_batches for index in batch)


@quick
@given(cases())
def test_an_epoch_has_each_sample_once_in_micro_batches_that_fit(case):
    steps = case.steps()
    assert samples_of(*steps) == case.everything
    assert [step[0].ends_epoch for step in steps] == [False] * (len(steps) - 1) + [True]
    for step in steps:
        assert {plan.samples for plan in step} == {len(samples_of(step))}
        assert step[0].micro_batches
        assert not step[0].in_lockstep or len({len(plan.micro_batches) for plan in step}) == 1
        for batch in (batch for plan in step for batch in plan.micro_batches):
            held = sum(case.lengths[index] for index in batch) if case.batching.budget else len(batch)
            assert len(batch) == 1 or (batch and held <= case.batching.size)


@quick
@given(cases(), st.sampled_from(["keep", "fill"]), st.data())
def test_a_resume_after_a_shrink_takes_the_same_steps(case, last, data):
    case = replace(case, last=last)
    steps, product = case.steps(), case.batching.size * case.batching.accumulation
    size = data.draw(st.sampled_from([size for size in range(1, case.batching.size + 1) if product % size == 0]))
    done = data.draw(st.integers(0, len(steps) - 1))
    shrunk = case.with_batch(size=size, accumulation=product // size)
    rest = shrunk.steps(steps[done - 1][0].after if done else None)
    assert list(map(samples_of, rest)) == list(map(samples_of, steps[done:]))


@quick
@given(cases(), st.data())
def test_any_changes_of_batch_and_ranks_within_an_epoch_lose_and_repeat_nothing(case, data):
    position, taken = Position(), []
    for _ in range(3):
        steps = case.steps(position)
        taken += steps[: data.draw(st.integers(0, len(steps) - 1))]
        position = taken[-1][0].after if taken else position
        case = case.with_batch(size=data.draw(st.integers(1, 9)), world_size=data.draw(st.integers(1, 4)))
    assert samples_of(*taken, *case.steps(position)) == case.everything


@quick
@given(cases(budget=False))
def test_counted_steps_do_not_depend_on_the_number_of_ranks(case):
    ranks, size = case.batching.world_size, case.batching.size
    expected = list(map(samples_of, case.steps()))
    for same in case.with_batch(size=size * ranks, world_size=1), case.with_batch(size=size * ranks, scope="global"):
        assert list(map(samples_of, same.steps())) == expected


@quick
@given(cases())
def test_the_last_batch_is_dropped_or_filled_from_the_others(case):
    *whole, last = map(samples_of, kept := case.steps())
    filled = replace(case, last="fill").steps()
    assert list(map(samples_of, filled[:-1])) == whole
    assert all(plan.micro_batches for plan in filled[-1])
    assert not Counter(last) - Counter(samples_of(filled[-1]))
    if not case.batching.budget:
        assert len(samples_of(filled[-1])) == filled[-1][0].samples == case.batching.cut.effective
    if whole:
        assert len(set(samples_of(filled[-1]))) == len(samples_of(filled[-1])) or case.batching.budget
        was_short = samples_of(filled[-1]) != samples_of(kept[-1])
        assert list(map(samples_of, replace(case, last="drop").steps())) == (whole if was_short else [*whole, last])


def test_the_orders():
    chance = random.Random(0)
    lengths = tuple(chance.uniform(1, 30) for _ in range(2048))

    def by_step(order, **options):
        steps = Case(lengths, order, Batching(4, 1, 2)).steps(**options)
        return [sorted(lengths[index] for index in samples_of(step)) for step in steps]

    assert [length for step in by_step("ascending") for length in step] == sorted(lengths)
    assert by_step("descending") == by_step("ascending")[::-1]
    bucketed = by_step("bucketed")
    assert max(step[-1] - step[0] for step in bucketed) < 3
    assert max(map(max, bucketed[:20])) - min(map(min, bucketed[:20])) > 15
    for order in "shuffle", "bucketed":
        assert by_step(order) == by_step(order) != by_step(order, seed=1) != by_step(order, start=Position(1))


def test_splits_are_even():
    assert list(map(len, split_evenly(list(range(16)), Batching(5).parts(16)))) == [4, 4, 4, 4]
    assert split_within([0, 1, 2, 3], [1, 1, 1, 1], 3) == [[0, 1], [2, 3]]
    assert split_within([0, 1, 2, 3], [9, 1, 1, 1], 3) == [[0], [1, 2, 3]]


@quick
@given(cases())
def test_alone_the_sampler_gives_every_rank_a_part_in_every_step(case):
    batching, samples = case.batching, len(case.lengths)
    assume(samples >= len(case.steps()) * batching.world_size)
    options = {"accumulation": batching.accumulation, "budget": batching.budget, "world_size": batching.world_size}
    samplers = [
        TrainingSampler(samples, batching.size, order=case.order, lengths=case.lengths, rank=rank, **options)
        for rank in range(batching.world_size)
    ]
    parts = [list(sampler.micro_batches()) for sampler in samplers]
    assert sorted(index for sampler in samplers for batch in sampler for index in batch) == case.everything
    assert list(map(len, samplers)) == list(map(len, parts))
    (steps,) = {sum(part.ends_step for part in rank) for rank in parts}
    assert sum(part.scale for rank in parts for part in rank) == pytest.approx(steps * batching.world_size)


def test_a_plain_dataloader_resumes_at_a_smaller_batch_without_reading_what_it_skips():
    read = []

    class Data:
        def __getitem__(self, index):
            read.append(index)
            return index

    first, seen = TrainingSampler(30, 8), []
    batches = iter(DataLoader(Data(), batch_sampler=first))
    for _ in range(2):
        seen += next(batches).tolist()
        first.advance()
    second = TrainingSampler(30, 4, accumulation=2)
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    for batch, part in zip(DataLoader(Data(), batch_sampler=second), second.micro_batches(), strict=True):
        seen += batch.tolist()
        if part.ends_step:
            second.advance()
    assert sorted(seen) == sorted(read) == list(range(30))
    assert second.epoch == 1
    with pytest.raises(ValueError, match="within an epoch"):
        TrainingSampler(31, 8).load_state_dict(first.state_dict())


@quick
@given(cases(), st.booleans())
def test_evaluation_sees_each_sample_once(case, by_length):
    batching = case.batching
    lengths = case.lengths if by_length or batching.budget else None
    options = {"lengths": lengths, "budget": batching.budget, "world_size": batching.world_size}
    ranks = [EvaluationSampler(len(case.lengths), batching.size, rank=r, **options) for r in range(batching.world_size)]
    batches = [batch for rank in ranks for batch in rank]
    assert sorted(index for batch in batches for index in batch) == case.everything
    assert all(batches) and len(batches) == sum(map(len, ranks))


MISTAKES = {
    "The data set is empty": lambda: TrainingSampler(0, 1),
    "must be one of: shuffle": lambda: TrainingSampler(3, 1, order="random"),
    "'ascending' needs `lengths`": lambda: TrainingSampler(3, 1, order="ascending"),
    "budget=True needs `lengths`": lambda: list(TrainingSampler(3, 1, budget=True)),
    "there are 3 samples": lambda: TrainingSampler(3, 1, lengths=[1, 2]),
    r"lengths\[1\] is nan": lambda: TrainingSampler(2, 1, lengths=torch.tensor([1, torch.nan])),
    "leaves no step": lambda: list(TrainingSampler(3, 4, last="drop")),
    "Use last='fill' or last='drop'": lambda: list(TrainingSampler(3, 1, rank=0, world_size=2)),
    "can't be divided among 3 ranks": lambda: Batching(8, 1, 3, "global"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    ("order", "samples"),
    [
        ("shuffle", [28580, 159693, 5408, 77604]),
        ("ascending", [84238, 88244, 92250, 96256]),
        ("descending", [116342, 112336, 108330, 104324]),
        ("bucketed", [129833, 134550, 176893, 117729]),
    ],
)
def test_a_position_in_a_stored_checkpoint_keeps_its_meaning(order, samples):
    lengths = (torch.arange(200_000) * 7919 % 2003) / 100
    data, batching = DataOrder(len(lengths), seed=1, order=order, lengths=lengths), Batching(4, world_size=2)
    position = Position.from_plain({"epoch": 2, "taken": [[8, None, None, 20_000]]})
    assert data.identity["lengths"] == 52186646853939250
    assert next(data.steps(batching, 1, position)).micro_batches == [samples]
