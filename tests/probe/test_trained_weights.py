"""Whether a module has weights to train, whichever module was asked about before."""

import itertools

import pytest
import torch
from torch import nn

from clusterrun.probe.steps.trained_weights import TrainedWeights


def with_a_frozen_backbone():
    return nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Sequential(nn.Linear(1, 1)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_answer_does_not_depend_on_the_last_one():
    only_a_bias = nn.Linear(1, 1)
    only_a_bias.weight = None
    trains = {
        with_a_frozen_backbone(): True,
        with_a_frozen_backbone().requires_grad_(False): False,
        torch.jit.script(with_a_frozen_backbone()): True,
        torch.jit.script(nn.ReLU()): False,
        nn.Linear(1, 1): True,
        only_a_bias: True,
        nn.Sequential(nn.ReLU(), None): False,
    }
    for pair in itertools.product(trains, repeat=2):
        weights = TrainedWeights()
        assert list(map(weights.any_in, pair)) == [trains[module] for module in pair]


def test_a_model_that_is_frozen_later_has_none():
    model = with_a_frozen_backbone()
    weights = TrainedWeights()
    assert weights.any_in(model)
    assert not weights.any_in(model.requires_grad_(False))
