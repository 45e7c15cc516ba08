import itertools
import json
import random

import pytest
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from clusterrun.probe.frameworks import ranks, rest_of_epoch
from clusterrun.probe.frameworks.integration import Integration
from clusterrun.probe.frameworks.ranks import Ranks
from clusterrun.probe.frameworks.rest_of_epoch import RecordedBatches

CASES = {  # what each rank had left at size 4; the size now; whether it is fixed; what each rank gets
    "the same size changes nothing": ([[[0, 1, 2, 3]], [[4, 5]]], 4, True, [[[0, 1, 2, 3]], [[4, 5]]]),
    "a step keeps its samples": ([[[0, 1, 2, 3]], [[4, 5, 6, 7]]], 2, True, [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]),
    "a short batch that fits stays whole": ([[[0, 1]], [[2, 3]]], 2, True, [[[0, 1]], [[2, 3]]]),
    "a batch filled by duration is halved": ([[[0, 1]], [[2, 3]]], 2, False, [[[0], [2]], [[1], [3]]]),
    "ranks get equally many": ([[[0]], [[1, 2, 3]]], 2, False, [[[0], [2]], [[1], [3]]]),
    "only single samples are repeated for that": ([[[0]], [[1, 2]]], 2, False, [[[0], [2]], [[1], [2]]]),
    "another number of ranks": ([[[0, 1], [2, 3]]], 4, True, [[[0, 1]], [[2, 3]]]),
    "nothing is left": ([[], []], 2, True, [[], []]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rest_of_an_epoch_is_dealt_out(case):
    left, size, fixed, expected = CASES[case]
    loader = DataLoader(range(8), size) if fixed else DataLoader(range(8), batch_sampler=[[0]])
    for rank, share in enumerate(expected):
        batches = RecordedBatches.of(loader, Ranks(rank, len(expected)), size, lists_any=False)
        assert batches.share_of(json.dumps({"size": 4, "ranks": left})) == share


def recorded(loader, lists_any=False):
    return RecordedBatches.of(loader, Ranks(), 4, lists_any=lists_any)


UNLISTABLE = {
    "endless": itertools.count(),
    "as good as endless": RandomSampler(range(8), replacement=True, num_samples=10**10),
}


@pytest.mark.parametrize("case", UNLISTABLE)
def test_an_epoch_that_can_not_be_listed_is_read_as_it_goes(case):
    batches = recorded(DataLoader(range(8), 4, sampler=UNLISTABLE[case]), lists_any=True)
    assert len(next(iter(batches))) == 4 and not batches.batches


class DrawsAsItGoes:
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return ([self.draw(100)] for _ in range(6))

    def __len__(self):
        return 6


def test_a_sampler_of_the_programs_own_draws_what_it_would_have():
    """The program draws from the same generator between batches, as dropout and augmentation do."""
    loader = DataLoader(range(100), batch_sampler=DrawsAsItGoes(random.randrange))
    drawn = []
    for sampler in loader.batch_sampler, recorded(loader):
        random.seed(0)
        drawn.append([(batch, random.random()) for batch in sampler])
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("repeats", [True, False])
def test_it_is_replayed_on_a_resume_and_the_user_is_told_if_that_fails(repeats, monkeypatch):
    monkeypatch.setattr(rest_of_epoch, "tell", (told := []).append)
    loader = DataLoader(range(100), batch_sampler=DrawsAsItGoes((random if repeats else random.Random(0)).randrange))
    before = recorded(loader)
    epoch = list(before)
    before.share()
    after = recorded(loader)
    assert after.go_on(before.epoch.place(2, rank=0), len(loader)) == 2
    assert (list(after) == epoch[2:], len(told)) == ((True, 0) if repeats else (False, 1))


class Stream(IterableDataset):
    def __iter__(self):
        return itertools.count()


MISMATCHED = {
    "listed": (DataLoader(range(8), 8), True),
    "a stream": (DataLoader(Stream(), 8), True),
    "of the job's size": (DataLoader(Stream(), 4), False),
    "that makes no batches itself": (DataLoader(Stream(), None), False),
}


@pytest.mark.parametrize("case", MISMATCHED)
def test_with_the_added_line_a_loader_that_ignores_the_jobs_size_is_reported(case, monkeypatch):
    loader, reported = MISMATCHED[case]
    monkeypatch.setenv("CLUSTERRUN_BATCH_SIZE", "4")
    monkeypatch.setattr(ranks, "tell", (told := []).append)
    integration = Integration("Lightning", Ranks(), asked=True)
    integration.plan_batches(1, loader, accumulates=True)
    integration.end(None)
    assert ["makes batches of 8" in text for text in told] == ([True] if reported else [])


def test_the_program_still_finds_its_batch_samplers_attributes():
    batches = recorded(DataLoader(range(8), 4, drop_last=True))
    assert (batches.batch_size, batches.drop_last) == (4, True)


def test_indices_that_are_no_plain_values_do_not_fail_a_save():
    batches = recorded(DataLoader(range(8), batch_sampler=[[slice(0, 4)]]))
    assert list(batches)
    batches.share()
    assert batches.epoch.place(0, rank=0) == {}
