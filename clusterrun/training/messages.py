"""Small collectives. Torch's own for objects use pickle, and anyone on the network can try to join a process group."""

from __future__ import annotations

import torch
import torch.distributed as dist


def default_device() -> torch.device:
    """One that the default process group can send from."""
    if "gloo" in dist.get_backend():
        return torch.device("cpu")
    # torch.accelerator is new in 2.6.
    return (hasattr(torch, "accelerator") and torch.accelerator.current_accelerator()) or torch.device("cuda")


def gather_texts(own: str, device: torch.device) -> list[str]:
    """Every rank's text, in the order of the ranks."""
    encoded = own.encode(errors="surrogateescape")
    longest = torch.tensor(len(encoded) + 1, device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    sent = torch.frombuffer(bytearray(encoded.ljust(int(longest), b"\0")), dtype=torch.uint8).to(device)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(received, sent)
    texts, room = [], bytearray(len(sent))
    for tensor in received:
        torch.frombuffer(room, dtype=torch.uint8).copy_(tensor)
        texts.append(room.rstrip(b"\0").decode(errors="surrogateescape"))
    return texts
