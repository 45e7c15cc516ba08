"""A training loop that can be saved at any moment, and resumed at a smaller batch with the same samples."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from clusterrun.probe import program
from clusterrun.probe.oom import is_oom

from . import feasibility, resumption, seeds
from .batching import Batching
from .exchange import Exchange
from .group import Group
from .keeper import Keeper, NotRescuable
from .loading import Collate, Loader, size_of
from .notes import tell
from .order import DataOrder, Lengths, PlannedStep, Position
from .replicas import Replicas
from .restoring import Restoration, open_checkpoints
from .samplers import EvaluationSampler
from .settings import Settings
from .standby import Standby
from .state import Stateful, TrackedState
from .step import Machinery, Step
from .termination import Termination

_RESCUE_SECONDS = 600.0


class PlannedStop(SystemExit):
    """All ranks have agreed to stop, and the checkpoint is written."""


class Loop:
    """Use it in a `with` block. Under a run, the job's batch and checkpoint settings win over these arguments."""

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        accumulation: int = 1,
        batch_scope: str = "rank",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | str = "15m",
        checkpoint_keep: int = 3,
        device: str | torch.device | None = None,
    ) -> None:
        folder = None if checkpoint_dir is None else Path(checkpoint_dir)
        asked = Settings(batch_size, accumulation, batch_scope, folder, keep=checkpoint_keep)
        self._settings = asked.saving_every(checkpoint_every).overruled_by(os.environ)
        if self._settings.batch_size is None:
            raise ValueError("There is no batch size. Pass Loop(batch_size=...), or set batch.size in the job file.")
        self.batch_size: int = self._settings.batch_size
        self.accumulation = self._settings.accumulation
        self._device_asked = device
        self._state, self._replicas = TrackedState(), Replicas()
        self._machinery: Machinery | None = None
        self._restoration: Restoration | None = None
        self._step: Step | None = None  # while the program has it, or has left it with `break`
        self._stages = itertools.count()
        self._loaders: set[Loader] = set()
        self._told: set[str] = set()

    def __enter__(self) -> Loop:
        settings = self._settings
        program.cooperate(accumulates=True)
        seeds.prepare()
        group = Group(settings, self._device_asked)
        self.rank, self.world_size, self.device = group.rank, group.size, group.device
        with contextlib.ExitStack() as undo:
            undo.callback(group.leave)
            checkpoints = None
            if settings.checkpoint_dir is not None:
                checkpoints, self._restoration = open_checkpoints(settings.checkpoint_dir, settings.keep, group)
            undo.pop_all()
        if settings.world_size not in (None, group.size):
            self._tell(f"The job asks for {settings.world_size} rank(s), but the program has {group.size}.")
        self.resumed_step = self._restoration.step if self._restoration else 0
        keeper = Keeper(self._state, checkpoints, group.device, self.resumed_step)
        self._machinery = Machinery(group, self._replicas, Exchange(group), self._state, keeper, self._vote)
        self._saved_at = time.monotonic()
        self._standby = Standby(keeper.rescue)
        self._termination = Termination(keeper.rescue)
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer_step))
        program.resumed(self.resumed_step)
        program.offer_rescue(keeper.rescue)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        group = self._shared.group
        ends_well = error is None or (isinstance(error, SystemExit) and not error.code)
        program.inside_step(False)
        try:
            if ends_well:
                self._save_after_break()
            elif error is not None and not isinstance(error, PlannedStop):
                self._rescue_after(error)
        finally:
            program.offer_rescue(None)
            program.rescuable(None)
            self._hook.remove()
            self._standby.dismiss()
            for loader in list(self._loaders):
                loader.close()
            self._termination.close()
            self._machinery = self._step = None
        # After an error the peers may be anywhere, and leaving the group would wait for them.
        if ends_well or isinstance(error, PlannedStop) or group.size == 1:
            group.leave()
        if self._termination.requested and isinstance(error, Exception):
            tell(f"Stopping after SIGTERM, on {type(error).__name__}: {error}")  # as a rule, a peer has gone first
            raise SystemExit(program.PLANNED_STOP_STATUS) from error

    def ddp(self, module: nn.Module, **options: Any) -> DistributedDataParallel:
        """Move `module` to this rank's device, and wrap it. `options` go to DistributedDataParallel."""
        device = self._shared.group.device
        if device.type == "cuda":
            options.setdefault("device_ids", [device.index])
        model = DistributedDataParallel(module.to(device), **options)
        self._replicas.adopt(model)
        return model

    def track(self, **objects: Stateful) -> None:
        """Put these in every checkpoint, and restore them from the newest. They must be alike on all ranks."""
        self._require_open()
        for name, item in objects.items():
            self._state.add(name, item)
            for layer in item.modules() if isinstance(item, nn.Module) else ():
                if isinstance(layer, DistributedDataParallel):
                    self._replicas.adopt(layer)
        if self._restoration is not None:
            self._restoration.restore(self._state, objects)

    def steps(
        self,
        dataset: Any,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        order: str = "shuffle",
        lengths: Lengths | None = None,
        budget: bool = False,
        last: str = "keep",
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        seed_samples: bool = True,
    ) -> Iterator[Step]:
        """The optimizer steps that are still to do, up to `epochs` or step `max_steps`; with neither, one epoch."""
        self._require_open()
        stage = next(self._stages)
        if stage:
            seed = seeds.derive(seed, stage)
        data = DataOrder(size_of(dataset), seed=seed, order=order, lengths=lengths, last=last)
        batching = Batching(self.batch_size, self.accumulation, self.world_size, self._settings.batch_scope, budget)
        conditions = resumption.Conditions(stage, data.identity, batching)
        self._save_after_break()
        start, notes = self._starting_point(conditions)
        if start is None:
            return iter(())
        if epochs is None and max_steps is None:
            epochs = 1
        plans = itertools.chain.from_iterable(
            data.steps(batching, self.rank, start if epoch == start.epoch else Position(epoch))
            for epoch in (itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs))
        )
        left = None if max_steps is None else max(0, max_steps - self._shared.keeper.step)

        def last_step(number: int, plan: PlannedStep) -> int:
            by_epochs = None if epochs is None else number + plan.steps_after(epochs)
            return min(limit for limit in (by_epochs, max_steps) if limit is not None)

        def load(ahead: Iterator[PlannedStep]) -> Loader:
            requests = (
                (indices, seeds.derive(seed, plan.epoch, "samples") if seed_samples else None)
                for plan in ahead
                for indices in plan.micro_batches
            )
            return Loader(dataset, requests, self.device, collate_fn, num_workers)

        return self._run(itertools.islice(plans, left), conditions, notes, load, last_step)

    def evaluate(
        self,
        dataset: Any,
        *,
        batch_size: int | None = None,
        lengths: Lengths | None = None,
        budget: bool = False,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
    ) -> Iterator[Any]:
        """This rank's batches, in eval mode and without gradients. Each sample comes once, on one rank.

        Ranks may get different numbers of batches, so combine their results afterwards, with `total`.
        """
        self._require_open()
        size: float = self.batch_size if batch_size is None else batch_size
        if batch_size is None and self._settings.batch_scope == "global":
            size = size / self.world_size if budget else max(1, size // self.world_size)
        batches = EvaluationSampler(size_of(dataset), size, lengths=lengths, budget=budget)
        requests = ((indices, seeds.derive("evaluation")) for indices in batches)
        models = [*self._replicas.models, *self._state.modules]
        modes = [(layer, layer.training) for model in models for layer in model.modules()]
        with self._loading(Loader(dataset, requests, self.device, collate_fn, num_workers)) as loader:
            try:
                for model in models:
                    model.eval()
                with torch.no_grad(), program.phase("evaluation"):
                    for _ in range(len(batches)):
                        yield loader.fetch()
            finally:
                for layer, training in modes:
                    layer.training = training

    def total(self, **values: SupportsFloat) -> dict[str, float]:
        """Each value summed over the ranks, all of which must call this with the same names."""
        names = sorted(values)
        sums = dict(zip(names, self._shared.group.total([_number(values[name]) for name in names]), strict=True))
        return {name: sums[name] for name in values}

    def log(self, **metrics: SupportsFloat) -> None:
        """Show the latest value of each figure in the run's views."""
        program.log({name: _number(value) for name, value in metrics.items()})

    def _starting_point(self, now: resumption.Conditions) -> tuple[Position | None, list[str]]:
        """No position, if the checkpoint is from a later call of `steps`."""
        batch_statistics = self._state.uses_batch_statistics()
        saved = self._restoration.progress if self._restoration else None
        if saved is None or saved["stage"] < now.stage:
            shrunk = batch_statistics and self._settings.attempt > 1 and self.accumulation > 1
            return Position(), [resumption.batch_statistics_note(now.batching)] if shrunk else []
        return resumption.resume(saved, now, batch_statistics) if saved["stage"] == now.stage else (None, [])

    def _run(
        self,
        plans: Iterator[PlannedStep],
        conditions: resumption.Conditions,
        notes: list[str],
        load: Callable[[Iterator[PlannedStep]], Loader],
        last_step: Callable[[int, PlannedStep], int],
    ) -> Iterator[Step]:
        first = next(plans, None)
        if first is None:
            return
        self._begin_training(notes)
        shared, seed, every = self._shared, conditions.order["seed"], self._settings.every_steps
        needs_lockstep = self._replicas.why_lockstep(self._state.modules)
        plans, ahead = itertools.tee(itertools.chain([first], plans))
        with self._loading(load(ahead)) as loader:
            for number, plan in enumerate(plans, start=shared.keeper.step + 1):
                feasibility.check_step(plan, self.rank, len(self._replicas.models), needs_lockstep)
                program.expect_steps(last_step(number, plan))
                step_seed = seeds.derive(seed, number, self.rank)
                self._step = step = Step(number, plan, step_seed, loader, shared, conditions.progress(plan.after))
                yield step
                agreed = step._end()
                self._step = None
                if agreed.stop:
                    self._save(all_wait=True)
                    raise PlannedStop(program.PLANNED_STOP_STATUS)
                if agreed.save or (every and number % every == 0):
                    self._save(all_wait=False)
            self._save(all_wait=True)

    def _begin_training(self, notes: list[str]) -> None:
        if self._restoration is not None:
            notes = [*notes, *self._restoration.mismatches(self._state)]
            self._restoration = None  # it holds a second copy of the weights
        if self._settings.checkpoint_dir is not None:
            notes = [*notes, *feasibility.check_tracking(self._state, self._replicas)]
        for note in notes:
            self._tell(note)

    def _vote(self) -> tuple[bool, bool]:
        every = self._settings.every_seconds
        save_is_due = self.rank == 0 and every is not None and time.monotonic() - self._saved_at >= every
        return self._termination.requested or program.stop_requested(), save_is_due

    def _save(self, *, all_wait: bool) -> None:
        keeper = self._shared.keeper
        keeper.save(writes=self.rank == 0)
        self._saved_at = time.monotonic()
        if all_wait:  # a launcher ends all ranks once one has exited
            self._shared.group.wait_for_all()
            keeper.saved_elsewhere()

    def _before_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        is_tracked = any(optimizer is tracked for tracked in self._state.optimizers)
        if self._step is not None and is_tracked:
            self._step._allow_optimizer_step()  # while this rank's state is still worth rescuing
        self._shared.keeper.begin_change()

    def _save_after_break(self) -> None:
        """`break` and an exception look alike from inside `steps`; only now is it clear which it was."""
        step, keeper, self._step = self._step, self._shared.keeper, None
        if step is None:
            return
        if step._has_gradients and (keeper.changing or step._committed):
            step._progress["left_early"] = True
            step.commit()
        if self._state.sharded_names:
            self._save(all_wait=True)
            return
        try:
            keeper.rescue()  # no collective: perhaps this rank alone has left
        except NotRescuable as reason:
            self._tell(f"No checkpoint was taken after `break`: {reason}.")

    def _rescue_after(self, error: BaseException) -> None:
        keeper = self._shared.keeper
        keeper.release_reserve()
        failure = self._standby.run(_RESCUE_SECONDS)
        if self._step is not None and is_oom(error):
            tell(f"Step {self._step.number} did not fit on rank {self.rank}, at samples {self._step.indices[:32]}.")
        if failure:
            tell(f"A rank could not save step {keeper.step} after {type(error).__name__}: {failure}")

    @contextlib.contextmanager
    def _loading(self, loader: Loader) -> Iterator[Loader]:
        self._loaders.add(loader)
        try:
            yield loader
        finally:
            self._loaders.discard(loader)
            loader.close()

    def _tell(self, text: str) -> None:
        if self.rank == 0 and text not in self._told:
            self._told.add(text)
            tell(text)

    def _require_open(self) -> Machinery:
        if self._machinery is None:
            raise RuntimeError("This call belongs inside `with Loop(...) as loop:`.")
        return self._machinery

    @property
    def _shared(self) -> Machinery:
        return self._require_open()


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
