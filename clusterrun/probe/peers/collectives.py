"""Small collectives that use no pickle, as torch's own for objects do: anyone on the network can try to join."""

from __future__ import annotations

import torch
import torch.distributed as dist


def default_device() -> torch.device:
    """A device that the default process group can send from."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]  # as in "cpu:gloo,cuda:nccl"
    if "cpu" in kinds or (kinds[0] == "cuda" and not torch.cuda.is_available()):
        return torch.device("cpu")
    return torch.device(kinds[0])


def on_any_rank(holds: bool) -> bool:
    vote = torch.tensor(int(holds), device=default_device())
    dist.all_reduce(vote, dist.ReduceOp.MAX)
    return bool(vote)


@torch.inference_mode(False)  # in older torch, gloo's thread can't write to inference tensors
def gather_texts(own: str, device: torch.device) -> list[str]:
    """Every rank's text, in the order of the ranks."""
    encoded = own.encode(errors="surrogateescape")
    longest = torch.tensor(len(encoded) + 1, device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    sent = torch.frombuffer(bytearray(encoded.ljust(int(longest), b"\0")), dtype=torch.uint8).to(device)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(received, sent)
    texts = []
    room = bytearray(len(sent))
    for tensor in received:
        torch.frombuffer(room, dtype=torch.uint8).copy_(tensor)
        texts.append(room.rstrip(b"\0").decode(errors="surrogateescape"))
    return texts
