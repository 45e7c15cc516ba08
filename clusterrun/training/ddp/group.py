"""This rank's device, and its process group."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from clusterrun.probe.peers.collectives import gather_texts
from clusterrun.probe.settings import TrainingSettings
from clusterrun.training.checkpoint.folder import CheckpointError

_GATHERED_BYTES = 64 * 1024

# If gloo's own thread is the last to let go of a tensor, it needs the GIL to free it. A process group that is
# destroyed at that moment holds the GIL and waits for the thread: a deadlock at exit. So we let go last.
_recent_work: deque[object] = deque(maxlen=4)
# A forked child must never free its parent's: gloo would join threads that the child does not have.
_inherited_work: list[object] = []
os.register_at_fork(after_in_child=lambda: _inherited_work.extend(_recent_work))


def choose_device(gpus_asked: int | None, gpus_seen: int, local_rank: int) -> torch.device:
    """The device of this rank. `gpus_asked` is None outside a run, where any GPU that is there is used."""
    if gpus_asked and not gpus_seen:
        raise RuntimeError(
            f"The job asks for {gpus_asked} GPU(s) a node, but torch {torch.__version__} sees none "
            f"(CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')!r}). "
            "Install a build of torch for this node's driver, or pass resources.gpus_per_node=0 to train on the CPU."
        )
    if gpus_asked == 0 or not gpus_seen:
        return torch.device("cpu")
    if gpus_seen == 1:  # as with --gpus-per-task=1, where each rank sees only its own
        return torch.device("cuda", 0)
    if local_rank >= gpus_seen:
        raise RuntimeError(f"Local rank {local_rank} has no GPU: torch sees {gpus_seen}. Start one rank for each GPU.")
    return torch.device("cuda", local_rank)


class Group:
    """Joins the process group, unless the program has done so, and chooses the rank's device.

    A lone process gets a group of one, so that a script behaves the same however it is started.
    """

    def __init__(self, settings: TrainingSettings, device: str | torch.device | None) -> None:
        if device is None or torch.device(device) == torch.device("cuda"):
            gpus_asked = settings.gpus_per_node if device is None else settings.gpus_per_node or 1
            gpus_seen = torch.cuda.device_count() if gpus_asked != 0 and torch.cuda.is_available() else 0
            device = choose_device(gpus_asked, gpus_seen, int(os.environ.get("LOCAL_RANK", 0)))
        self.device = torch.device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self._is_ours = not dist.is_initialized()
        if self._is_ours:
            self._join(settings.group_timeout_seconds)
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def _join(self, timeout_seconds: float | None) -> None:
        options: dict[str, Any] = {}
        if timeout_seconds is not None:
            options["timeout"] = timedelta(seconds=timeout_seconds)
        if "RANK" not in os.environ:
            if int(os.environ.get("PET_NNODES", 1)) > 1:
                raise RuntimeError(
                    "RANK is not set, so each node would train alone. Use `launch: ranks`, or start the script with "
                    "torchrun."
                )
            options.update(store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", **options)

    def decided_by_rank_0(self, decide: Callable[[], str]) -> str:
        """Call `decide` on rank 0, and give all ranks its result. If it fails, all raise, and so log the cause."""
        decision = ""
        failure = None
        if self.rank == 0:
            try:
                decision = decide()
            except Exception as error:
                failure = error
        words = json.dumps([decision, failure and f"{type(failure).__name__}: {failure}"]) if self.rank == 0 else ""
        decision, reason = json.loads(gather_texts(words, self.device)[0])
        if reason:
            raise failure or CheckpointError(f"Rank 0 failed with {reason}")
        return str(decision)

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Begin to sum `tensor` over all ranks, in place. Returns the call that waits for the sum."""
        parts = []
        # gloo gathers in a quarter of the messages that it reduces in, and each one takes a core from the training.
        if tensor.is_cpu and tensor.nbytes * self.size <= _GATHERED_BYTES:
            with torch.inference_mode(False):  # in older torch, gloo's thread can't write to inference tensors
                parts = [torch.empty_like(tensor) for _ in range(self.size)]
        work: Any = dist.all_gather(parts, tensor, async_op=True) if parts else dist.all_reduce(tensor, async_op=True)
        if tensor.is_cpu:
            _recent_work.append(work)

        def finish() -> None:
            work.wait()
            if parts:
                torch.sum(torch.stack(parts), 0, out=tensor)

        return finish

    def total(self, values: list[float]) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64, device=self.device)
        self.start_sum(sums)()
        return sums.tolist()

    def wait_for_all(self) -> None:
        self.total([0.0])

    def leave(self) -> None:
        if self._is_ours and dist.is_initialized():
            dist.destroy_process_group()
