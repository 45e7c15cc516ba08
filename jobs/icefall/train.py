"""A program of the shape of icefall's recipes: it spawns its own ranks, and lhotse fills batches by duration."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import lhotse
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset, OnTheFlyFeatures
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from clusterrun.jobs.clips import MEL_BANDS, SAMPLE_RATE, Classifier
from clusterrun.jobs.words import Recording, find_words


def make_cuts(recordings: list[Recording]) -> lhotse.CutSet:
    cuts = []
    for recording in recordings:
        name = f"{recording.word}-{recording.path.stem}"
        cut = lhotse.Recording.from_file(recording.path, name).to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(name, name, 0, cut.duration, text=recording.word)]
        cuts.append(cut if cut.sampling_rate == SAMPLE_RATE else cut.resample(SAMPLE_RATE))
    return lhotse.CutSet.from_cuts(cuts)


def make_loader(recordings: list[Recording], options: argparse.Namespace, **sampling: Any) -> DataLoader[Any]:
    fbank = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=SAMPLE_RATE, num_filters=MEL_BANDS))
    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(fbank))
    cuts = make_cuts(recordings)
    sampler = DynamicBucketingSampler(cuts, max_duration=options.max_duration, num_buckets=3, **sampling)
    return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=options.num_workers)


def run(rank: int, options: argparse.Namespace) -> None:
    device = torch.device("cuda", rank) if options.gpus else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    os.environ.setdefault("MASTER_ADDR", "localhost")
    os.environ.setdefault("MASTER_PORT", "12354")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", rank=rank, world_size=options.world_size)

    torch.manual_seed(0)
    corpus = find_words(options.data)
    words = corpus.words
    model = Classifier(len(words)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    if options.start_epoch > 1:
        saved = torch.load(options.exp_dir / f"epoch-{options.start_epoch - 1}.pt", "cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    parallel = DistributedDataParallel(model)
    training: Any = make_loader(corpus.train, options, shuffle=True)
    held_out = make_loader(corpus.test, options, world_size=1, rank=0)

    def classify(network: torch.nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        truth = torch.tensor([words.index(text) for text in batch["supervisions"]["text"]], device=device)
        return network(batch["inputs"].to(device).transpose(1, 2)), truth

    for epoch in range(options.start_epoch, options.num_epochs + 1):
        training.sampler.set_epoch(epoch)
        for batch in training:
            F.cross_entropy(*classify(parallel, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:
            with torch.no_grad():
                results = (classify(model, batch) for batch in held_out)
                correct = sum(int((scores.argmax(dim=1) == truth).sum()) for scores, truth in results)
            print(f"epoch {epoch}, held-out accuracy {correct / len(corpus.test):.1%}")
            partial = options.exp_dir / "partial.pt"
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, partial)
            partial.replace(options.exp_dir / f"epoch-{epoch}.pt")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="bundled", help="a folder of spoken words, or 'bundled'")
    parser.add_argument("--exp-dir", type=Path, default=Path("exp"))
    parser.add_argument("--max-duration", type=float, default=8, help="seconds of audio in each rank's batch")
    for name, default in {"world-size": 1, "gpus": 0, "num-epochs": 10, "start-epoch": 1, "num-workers": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.exp_dir.mkdir(parents=True, exist_ok=True)
    torch.multiprocessing.spawn(run, (options,), nprocs=options.world_size)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
