import random

import numpy
import pytest
import torch

from clusterrun.probe.frameworks.randomness import RandomState, RanksRandomness


def seed(python):
    random.seed(python)
    numpy.random.seed(1)
    torch.manual_seed(1)


def draws():
    return [random.random(), numpy.random.rand(), torch.rand(()).item()]


@pytest.mark.parametrize(
    ("rank", "python_seed", "taken"), [(1, 5, [True] * 3), (0, 1, [True] * 3), (0, 2, [False, True, True])]
)
def test_a_rank_takes_the_writers_generators_if_it_is_the_writer_or_was_seeded_alike(rank, python_seed, taken):
    seed(1)
    writer = RanksRandomness(rank=1)
    draws()
    dumped = writer.dump(RandomState.now())
    expected = draws()

    seed(python_seed)
    RanksRandomness(rank).load(dumped).restore()
    assert [ours == theirs for ours, theirs in zip(draws(), expected, strict=True)] == taken


def test_pythons_state_is_the_present_one_after_every_kind_of_change():
    random.seed(1)
    first = random.getstate()
    changes = [
        random.random,
        lambda: None,
        lambda: random.getrandbits(32 * 624),  # back to the same position, with another key
        lambda: random.gauss(0, 1),
        lambda: random.gauss(0, 1),  # the second of a pair draws nothing
        lambda: random.seed(2),
        lambda: random.setstate(first),
    ]
    for change in changes:
        change()
        assert RandomState.now().python == random.getstate()
