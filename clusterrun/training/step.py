"""One optimizer step on one rank: its micro-batches, and the sum of their gradients over all ranks.

`Loop.steps` makes a `Step`, and the program iterates over it. Gradients accumulate locally until the last micro-batch,
whose backward pass reduces them. With that pass goes one small message (`ddp/exchange.py`), by which the ranks agree
whether to save or stop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from clusterrun.probe import program
from clusterrun.training import seeds
from clusterrun.training.checkpoint.loop_commits import LoopCommits
from clusterrun.training.checkpoint.tracked_state import TrackedState
from clusterrun.training.data.loading import Loader
from clusterrun.training.data.order import PlannedStep
from clusterrun.training.ddp.exchange import Exchange, Tally
from clusterrun.training.ddp.group import Group
from clusterrun.training.ddp.replicas import Replicas


class UnfinishedStep(RuntimeError):
    """The program went on without the gradients of some of a step's samples."""


@dataclass(frozen=True)
class LoopParts:
    """What all the steps of a loop share."""

    group: Group
    replicas: Replicas
    exchange: Exchange
    state: TrackedState
    committed: LoopCommits
    vote: Callable[[], tuple[bool, bool]]  # whether to stop, and whether to save, after this step


class Step:
    """One optimizer step. Iterate over it for this rank's micro-batches, and call `backward` once for each."""

    def __init__(
        self, number: int, plan: PlannedStep, seed: int, loader: Loader, shared: LoopParts, progress: dict[str, Any]
    ) -> None:
        self.number = number
        self.epoch = plan.epoch
        self.ends_epoch = plan.ends_epoch
        self.samples = plan.samples
        self.indices: list[int] = []  # of the micro-batch at hand
        self._micro_batches = plan.micro_batches
        self._seed = seed
        self._loader = loader
        self._shared = shared
        self._progress = progress
        self._begun = False
        self._weighted = False
        self._committed = False
        self._fetched = 0
        self._backwards = 0
        self._weight = 0.0
        self._failure: Exception | None = None
        self._agreed: Tally | None = None
        seeds.seed_all(seed, shared.group.device)

    def __len__(self) -> int:
        return len(self._micro_batches)

    def __iter__(self) -> Iterator[Any]:
        if self._begun:
            raise RuntimeError(f"The micro-batches of step {self.number} can be read only once.")
        self._begun = True
        return self._read()

    def _read(self) -> Iterator[Any]:
        shared = self._shared
        try:
            for indices in self._micro_batches:
                self.indices = indices
                yield self._fetch()
                if self._backwards < self._fetched and self._trains:
                    raise self._unfinished()
                program.inside_step(False)
            if self._agreed is None:
                program.inside_step(True)
                shared.replicas.reduce_in_next_pass(True)
                self._reduce(shared.replicas.idle_forward())
        finally:
            program.inside_step(False)

    def _fetch(self) -> Any:
        batch = self._loader.fetch()
        self._fetched += 1
        # Seed again, so that dropout is the same whether the loading drew random numbers here or in a worker.
        seeds.seed_all(self._seed + self._fetched, self._shared.group.device)
        self._shared.replicas.reduce_in_next_pass(self._fetched == len(self))
        program.inside_step(True)
        return batch

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Add a micro-batch's gradients. `loss` is a mean over its samples, or over `weight` things, such as tokens.

        After the last micro-batch, every rank holds the gradient of the mean over the whole step.
        """
        if self._failure is not None:
            raise self._unfinished()  # some of its gradients are in already, and some may have been sent
        if self._backwards == self._fetched:
            raise RuntimeError(
                "step.backward() is called once for each micro-batch, inside `for batch in step`. "
                "Add several losses up first."
            )
        amount = len(self.indices) if weight is None else float(weight)
        if not 0 <= amount < math.inf:
            raise ValueError(f"weight is {amount}, but must be finite and not negative.")
        self._weight += amount
        if weight is not None:
            self._weighted = True
        # DDP divides by the number of ranks. The sum of the weights is not known yet, so the samples stand in for it.
        scale = amount * self._shared.group.size / self.samples
        scaled = loss if scale == 1 else loss * scale
        try:
            if self._fetched == len(self):
                self._reduce(scaled)
            else:
                scaled.backward()
        except Exception as error:
            self._failure = error
            raise
        self._backwards += 1

    def commit(self) -> None:
        """Say that this step has made all its changes to the tracked objects, so that a rescue may save it.

        Returning to `loop.steps` says the same. Call this before long work in the loop's body, such as validation.
        """
        self._require_gradients()
        self._shared.committed.commit(self.number, self._progress)
        if not self._committed:
            self._committed = True
            program.beat(self.number)

    # The rest is for Loop.

    def _reduce(self, loss: torch.Tensor | None, passed: bool = False) -> None:
        """Run the step's last backward pass, if there is a `loss`, and exchange this rank's tally with the others.

        `passed` says that the program went by the step without touching it.
        """
        shared = self._shared
        stop, save = shared.vote()
        buffers = shared.replicas.buffers()
        shared.exchange.start(Tally(stop, save, passed, self._weighted, self._weight), buffers)
        if loss is not None:
            loss.backward()
            shared.replicas.check_reduced()
        total = shared.exchange.finish(buffers)
        if 0 < total.passed < shared.group.size:
            raise UnfinishedStep(f"Only {total.passed} of {shared.group.size} ranks left out step {self.number}.")
        if total.weighted and total.weight:
            self._scale_gradients(self.samples / total.weight)
        if not shared.state.optimizers:
            shared.committed.begin_change()  # nothing will tell us when the program updates its weights
        self._agreed = total

    def _scale_gradients(self, factor: float) -> None:
        replicated = [parameter for model in self._shared.replicas.models for parameter in model.parameters()]
        once_each = {id(parameter): parameter.grad for parameter in [*replicated, *self._shared.state.parameters()]}
        gradients = [gradient for gradient in once_each.values() if gradient is not None]
        with torch.no_grad():
            if dense := [gradient for gradient in gradients if not gradient.is_sparse]:
                torch._foreach_mul_(dense, factor)
            for gradient in gradients:
                if gradient.is_sparse:
                    gradient.mul_(factor)

    def _end(self) -> Tally:
        """Commit the step once control is back in `loop.steps`, and return what the ranks have agreed on."""
        if self._agreed is None and not (self._begun and self._trains):
            for _ in range(len(self) - self._fetched):
                self._loader.fetch()
            self._reduce(None, passed=self._trains)
        self.commit()
        assert self._agreed is not None
        return self._agreed

    @property
    def _trains(self) -> bool:
        return bool(self._shared.replicas.models or self._shared.state.optimizers)

    @property
    def _has_gradients(self) -> bool:
        return self._agreed is not None

    def _allow_optimizer_step(self) -> None:
        self._require_gradients()
        if self._committed:
            self._shared.committed.begin_change()  # what was committed lacks this update
            raise RuntimeError(f"The optimizer stepped after step.commit() in step {self.number}. Commit last.")

    def _require_gradients(self) -> None:
        if not self._has_gradients:
            raise self._unfinished()

    def _unfinished(self) -> UnfinishedStep:
        reason = f" It had failed with {type(self._failure).__name__}: {self._failure}" if self._failure else ""
        error = UnfinishedStep(
            f"Step {self.number} went on after step.backward() for only {self._backwards} of its {len(self)} "
            f"micro-batches. Let errors pass, and give weight=0 to a micro-batch that should not count.{reason}"
        )
        error.__cause__ = self._failure
        return error
