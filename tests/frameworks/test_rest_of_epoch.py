import itertools
import json

import pytest
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from clusterrun.training.frameworks import integration, rest_of_epoch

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
def test_the_rest_of_an_epoch_is_dealt_out(case, monkeypatch):
    left, size, fixed, expected = CASES[case]
    loader = DataLoader(range(8), size) if fixed else DataLoader(range(8), batch_sampler=[[0]])
    batches = rest_of_epoch.RecordedBatches.install(loader, size)
    monkeypatch.setattr(rest_of_epoch, "world_size", lambda: len(expected))
    for rank, share in enumerate(expected):
        monkeypatch.setattr(rest_of_epoch, "rank", lambda rank=rank: rank)
        assert batches.load(json.dumps({"size": 4, "ranks": left})) == share


UNLISTABLE = {
    "endless": itertools.count(),
    "as good as endless": RandomSampler(range(8), replacement=True, num_samples=10**10),
}


@pytest.mark.parametrize("case", UNLISTABLE)
def test_an_epoch_that_can_not_be_listed_is_left_alone(case):
    assert rest_of_epoch.RecordedBatches.install(DataLoader(range(8), 4, sampler=UNLISTABLE[case]), 4) is None


class Stream(IterableDataset):
    def __iter__(self):
        return itertools.count()


MISMATCHED = {
    "listed": (DataLoader(range(8), 8), True),
    "too long to list": (DataLoader(range(30_000_000), 8), True),
    "a stream": (DataLoader(Stream(), 8), True),
    "of the job's size": (DataLoader(Stream(), 4), False),
    "that makes no batches itself": (DataLoader(Stream(), None), False),
}


@pytest.mark.parametrize("case", MISMATCHED)
def test_a_loader_that_ignores_the_jobs_size_is_reported(case, monkeypatch):
    loader, reported = MISMATCHED[case]
    monkeypatch.setenv("CLUSTERRUN_BATCH_SIZE", "4")
    monkeypatch.setattr(integration, "tell", (told := []).append)
    rest_of_epoch.RecordedBatches.install(loader, 4)
    integration.Integration().check_batch_size(rest_of_epoch.fixed_batch_size(loader))
    assert ["makes batches of 8" in text for text in told] == ([True] if reported else [])


def test_the_program_still_finds_its_batch_samplers_attributes():
    loader = DataLoader(range(8), 4, drop_last=True)
    rest_of_epoch.RecordedBatches.install(loader, 4)
    assert (loader.batch_sampler.batch_size, loader.batch_sampler.drop_last) == (4, True)


def test_indices_that_are_no_plain_values_do_not_fail_a_save():
    batches = rest_of_epoch.RecordedBatches.install(DataLoader(range(8), batch_sampler=[[slice(0, 4)]]), 4)
    assert list(batches) and batches.dump(0) == ""
