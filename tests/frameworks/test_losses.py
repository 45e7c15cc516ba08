"""Cut batches give the whole batch's gradient for every usual form of loss, or the user is told that they don't."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from clusterrun.probe.frameworks import ranks
from clusterrun.probe.frameworks.cutting.cutter import Cutter
from clusterrun.probe.frameworks.cutting.parts import Part, parts_of
from clusterrun.probe.frameworks.patches import Patches

SAMPLES = 11  # in parts of 5 and 6
GENERATOR = torch.Generator().manual_seed(0)
FRAMES = torch.randn(SAMPLES, 9, 4, generator=GENERATOR, dtype=torch.float64)
LENGTHS = torch.tensor([9, 3, 8, 4, 9, 2, 3, 3, 7, 2, 4])
TOKENS = torch.randint(1, 4, (SAMPLES, 9), generator=GENERATOR).masked_fill(torch.arange(9) >= LENGTHS[:, None], -100)


def ctc(scores, batch, reduction):
    targets = TOKENS[batch, :1]
    return F.ctc_loss(scores.log_softmax(2).transpose(0, 1), targets, LENGTHS[batch], LENGTHS[batch] ** 0, 0, reduction)


def each(scores):
    return scores.square().flatten(1).sum(1)


def of_tokens(scores, batch, reduction):
    return F.cross_entropy(scores.flatten(0, 1), TOKENS[batch].flatten(), reduction=reduction)


def contrastive(scores, _):
    return F.cross_entropy(scores[:, 0] @ scores[:, 1].T, torch.arange(len(scores)))


EXACT = {
    "cross entropy": lambda scores, batch: F.cross_entropy(scores[:, 0], TOKENS[batch, 0]),
    "with label smoothing": lambda scores, batch: F.cross_entropy(scores[:, 0], TOKENS[batch, 0], label_smoothing=0.1),
    "summed cross entropy": lambda scores, batch: of_tokens(scores, batch, "sum"),
    "CTC": lambda scores, batch: ctc(scores, batch, "mean"),
    "summed CTC": lambda scores, batch: ctc(scores, batch, "sum"),
    "SpeechBrain's batchmean": lambda scores, batch: ctc(scores, batch, "sum") / len(batch),
    "a sum times one over the count": lambda scores, batch: each(scores).sum() * (1 / len(batch)),
    "a sum over a fixed batch size": lambda scores, _: each(scores).sum() / SAMPLES,
    "a sum of shares": lambda scores, batch: (each(scores) / len(batch)).sum(),
    "squared error": lambda scores, _: F.mse_loss(scores, scores.detach() * 0),
    "summed squared error": lambda scores, _: F.mse_loss(scores, scores.detach() * 0, reduction="sum"),
    "two weighted means": lambda scores, batch: 0.3 * ctc(scores, batch, "mean") + 0.7 * each(scores).mean(),
    "two weighted sums": lambda scores, batch: 0.3 * ctc(scores, batch, "sum") + 0.7 * each(scores).sum(),
    "the mean of replicas' losses": lambda scores, _: each(scores).mean().unsqueeze(0).mean(),
}
INEXACT = {
    "a mean over tokens": (lambda scores, batch: of_tokens(scores, batch, "mean"), "a mean over frames, tokens"),
    "a sum over the frames' count": (lambda scores, batch: each(scores).sum() / LENGTHS[batch].sum(), "a mean over"),
    "contrastive": (contrastive, "compares a batch's samples with one another"),
    "a sum and a mean": (lambda scores, batch: ctc(scores, batch, "sum") + each(scores).mean(), "adds a sum"),
    "a root": (lambda scores, _: each(scores).mean().sqrt(), "could not be seen"),
}


def gradients(loss_of, monkeypatch, accumulation, scale):
    """Of the whole batch, and of its parts, and what was said."""
    monkeypatch.setattr(ranks, "tell", (told := []).append)
    weight = torch.eye(4, dtype=torch.float64, requires_grad=True)
    cutter = Cutter(ranks.Ranks())

    def backward(batch):
        loss = loss_of(FRAMES[batch] @ weight, batch) / accumulation
        (loss * torch.tensor(scale) if scale else loss).backward()

    with cutter.reading(Part(None, SAMPLES, 1.0), accumulation):
        backward(torch.arange(SAMPLES))
    whole, weight.grad = weight.grad, None
    cutter.parts = 2
    loader = DataLoader(range(SAMPLES), SAMPLES)
    with Patches() as patches:
        cutter.cut(loader, patches)
        parts = parts_of(next(iter(loader)))
    for part in parts:
        with cutter.weighted(part, accumulation, SAMPLES):
            backward(part.batch)
    return whole, weight.grad, " ".join(told)


@pytest.mark.parametrize(("accumulation", "scale"), [(1, None), (3, None), (5, 1024.0)])
@pytest.mark.parametrize("name", EXACT)
def test_the_parts_add_up_to_the_whole(name, accumulation, scale, monkeypatch):
    whole, in_parts, told = gradients(EXACT[name], monkeypatch, accumulation, scale)
    assert torch.allclose(whole, in_parts, rtol=1e-12)
    assert "changes this program's numbers" not in told


@pytest.mark.parametrize("name", INEXACT)
def test_where_they_do_not_the_user_is_told(name, monkeypatch):
    loss_of, words = INEXACT[name]
    whole, in_parts, told = gradients(loss_of, monkeypatch, 1, None)
    assert not torch.allclose(whole, in_parts, rtol=1e-6)
    assert words in told


def test_a_mean_over_augmented_copies_is_not_taken_for_a_share_of_the_whole():
    """As in SpeechBrain's recipes: half of 8 samples, each with a copy, and their sum divided by 8."""
    loss = torch.ones(8, requires_grad=True).square().sum() / 8
    with Cutter(ranks.Ranks()).weighted(Part(None, 4, 0.5), 1, 8) as weight:
        loss.backward()
    assert weight == [0.5]


def test_batch_norm_is_named_and_never_gets_a_single_sample(monkeypatch):
    monkeypatch.setattr(ranks, "tell", (told := []).append)
    cutter = Cutter(ranks.Ranks())
    cutter.parts = 4
    cutter.look_at(torch.nn.Sequential(torch.nn.BatchNorm1d(2)))
    loader = DataLoader(range(13), 8)
    with Patches() as patches:
        cutter.cut(loader, patches)
        assert [[part.samples for part in parts_of(batch)] for batch in loader] == [[2, 2, 2, 2], [2, 3]]
    assert "BatchNorm" in told[0]
    assert [len(batch) for batch in loader] == [8, 5]
