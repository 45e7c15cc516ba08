"""Trains M5 on manifests sorted by speaker, under a shuffle buffer and under clusterrun's global shuffle.

    python benchmarks/shuffle_comparison.py FSDD_FOLDER

All else is equal: the manifests, the first weights, the batch and the number of steps. It prints a Markdown table.
"""

from __future__ import annotations

import argparse
import csv
import random
import tempfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F

from clusterrun.jobs.m5.train import M5, Clips
from clusterrun.jobs.manifests import read_manifests
from clusterrun.jobs.words import Recording, find_words
from clusterrun.training.data.batching import Batching
from clusterrun.training.data.order import DataOrder, Position

BATCH = 16
ORDERS = ("shuffle buffer", "global shuffle")
PARTS_OF_A_SPEAKER = 3


def write_manifests(recordings: list[Recording], folder: Path) -> list[Path]:
    """One for each speaker. Within it the rows are shuffled, so that the speaker is all that is sorted."""

    def speaker_of(recording: Recording) -> str:
        return recording.path.stem.split("_")[1]

    shuffled = random.Random(0).sample(recordings, len(recordings))
    for speaker, own in groupby(sorted(shuffled, key=speaker_of), speaker_of):
        with (folder / f"{speaker}.csv").open("w", newline="") as file:
            rows = [(each.path.stem, each.path, speaker, each.word) for each in own]
            csv.writer(file).writerows([("ID", "wav", "spk_id", "wrd"), *rows])
    return sorted(folder.glob("*.csv"))


def through_buffer(stream: Iterable[int], size: int, generator: random.Random) -> Iterator[int]:
    """What a streaming loader does: hold `size` samples, and swap a random one for the next."""
    held: list[int] = []
    for index in stream:
        if len(held) < size:
            held.append(index)
        else:
            place = generator.randrange(size)
            yield held[place]
            held[place] = index
    yield from generator.sample(held, len(held))


def batches(order: str, samples: int, buffer: int, seed: int, epoch: int) -> list[list[int]]:
    if order == "global shuffle":  # what Loop.steps does
        steps = DataOrder(samples, seed=seed).steps(Batching(BATCH), 0, Position(epoch))
        return [step.micro_batches[0] for step in steps]
    indices = list(through_buffer(range(samples), buffer, random.Random(f"{seed} {epoch}")))
    return [indices[start : start + BATCH] for start in range(0, samples, BATCH)]


def train(
    order: str, seed: int, training: Clips, test: Clips, options: argparse.Namespace
) -> tuple[list[float], float]:
    """The loss at each step of the last epoch, and the test accuracy."""
    torch.manual_seed(seed)
    model = M5(len(training.words))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    losses = []
    for epoch in range(options.epochs):
        losses.clear()
        for indices in batches(order, len(training), options.buffer, seed, epoch):
            clips, words = torch.utils.data.default_collate([training[index] for index in indices])
            loss = F.cross_entropy(model(clips), words)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    clips, words = torch.utils.data.default_collate([test[index] for index in range(len(test))])
    with torch.no_grad():
        return losses, float((model.eval()(clips).argmax(dim=1) == words).float().mean())


def in_parts(values: list[float], parts: int) -> list[float]:
    return [mean(values[len(values) * part // parts : len(values) * (part + 1) // parts]) for part in range(parts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the Free Spoken Digit Dataset's folder, or 'bundled'")
    parser.add_argument("--buffer", type=int, default=100, help="samples in the shuffle buffer")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)

    words = find_words(options.data)
    with tempfile.TemporaryDirectory() as folder:
        manifests = write_manifests(words.train, Path(folder))
        corpus = read_manifests(manifests)
    training = Clips([Recording(Path(each.audio), each.text) for each in corpus], words.words, training=True)
    test = Clips(words.test, words.words, training=False)

    print(f"| Loss in epoch {options.epochs}, by thirds | " + " | ".join(path.stem for path in manifests), end=" |")
    print(" Test accuracy, by seed |\n" + "|---" * (len(manifests) + 2) + "|")
    for order in ORDERS:
        runs = [train(order, seed, training, test, options) for seed in range(options.seeds)]
        curve = [mean(step) for step in zip(*(losses for losses, _ in runs), strict=True)]
        parts = iter(f"{loss:.2f}" for loss in in_parts(curve, PARTS_OF_A_SPEAKER * len(manifests)))
        cells = [" ".join(next(parts) for _ in range(PARTS_OF_A_SPEAKER)) for _ in manifests]
        print("|", " | ".join([order, *cells, ", ".join(f"{accuracy:.0%}" for _, accuracy in runs)]), "|", flush=True)


if __name__ == "__main__":
    main()
