"""A training loop that can be saved at any moment, and resumed at a smaller batch with the same samples.

Entering a `Loop` joins the process group and finds the newest checkpoint. `steps` then plans each step from the data
order, and hands it to the program as a `Step`. When control comes back, the step is committed: from then until the
optimizer next steps, any thread can save it without the other ranks. That is what happens in a hang, after an
exception, and on a SIGTERM that finds the rank stuck. Periodic saves and planned stops happen at a step's end, by a
vote of all ranks.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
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
from clusterrun.probe.failures.oom import is_oom
from clusterrun.probe.notes import tell
from clusterrun.probe.rescue.committed_step import RESCUE_SECONDS, NotRescuable
from clusterrun.probe.rescue.sigterm import SigtermHandler
from clusterrun.probe.settings import TrainingSettings
from clusterrun.training import feasibility, seeds
from clusterrun.training.checkpoint.finite_state import RecentSamples
from clusterrun.training.checkpoint.loop_commits import LoopCommits
from clusterrun.training.checkpoint.restoring import LoadedCheckpoint, open_checkpoints
from clusterrun.training.checkpoint.tracked_state import Stateful, TrackedState
from clusterrun.training.data import resumption
from clusterrun.training.data.batching import Batching
from clusterrun.training.data.loading import Collate, Loader, size_of
from clusterrun.training.data.order import DataOrder, Lengths, PlannedStep, Position
from clusterrun.training.ddp.exchange import Exchange
from clusterrun.training.ddp.group import Group
from clusterrun.training.ddp.replicas import Replicas
from clusterrun.training.samplers import EvaluationSampler
from clusterrun.training.step import LoopParts, Step


class PlannedStop(SystemExit):
    """All ranks have agreed to stop, and the checkpoint is written."""


class Loop:
    """One rank's training loop, to be used in a `with` block.

    Under a run, the job's batch and checkpoint settings win over these arguments.
    """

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
        asked = TrainingSettings(batch_size, accumulation, batch_scope, folder, keep=checkpoint_keep)
        self._settings = asked.saving_every(checkpoint_every).overruled_by(os.environ)
        if self._settings.batch_size is None:
            raise ValueError("There is no batch size. Pass Loop(batch_size=...), or set batch.size in the job file.")
        self.batch_size: int = self._settings.batch_size
        self.accumulation = self._settings.accumulation
        self._device_asked = device
        self._state = TrackedState()
        self._replicas = Replicas()
        self._samples = RecentSamples()
        self._parts: LoopParts | None = None
        self._loaded: LoadedCheckpoint | None = None
        self._step: Step | None = None  # while the program has it, or has left it with `break`
        self._stages = itertools.count()
        self._loaders: set[Loader] = set()
        self._told: set[str] = set()

    def __enter__(self) -> Loop:
        settings = self._settings
        program.cooperate(accumulates=True)
        seeds.prepare()
        group = Group(settings, self._device_asked)
        self.rank = group.rank
        self.world_size = group.size
        self.device = group.device
        with contextlib.ExitStack() as undo:
            undo.callback(group.leave)
            checkpoints = None
            if settings.checkpoint_dir is not None:
                checkpoints, self._loaded = open_checkpoints(settings.checkpoint_dir, settings.keep, group)
            undo.pop_all()
        if settings.world_size not in (None, group.size):
            self._tell(f"The job asks for {settings.world_size} rank(s), but the program has {group.size}.")
        self.resumed_step = self._loaded.step if self._loaded else 0
        committed = LoopCommits(self._state, checkpoints, group.device, self.resumed_step)
        self._parts = LoopParts(group, self._replicas, Exchange(group), self._state, committed, self._vote)
        self._saved_at = time.monotonic()
        self._sigterm = SigtermHandler(committed.rescue, also=signal.getsignal(signal.SIGTERM))
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer_step))
        program.resumed(self.resumed_step)
        program.offer_rescue(committed.rescue)
        program.offer_samples(self._samples.of)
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
            for loader in list(self._loaders):
                loader.close()
            self._sigterm.close()
            self._parts = None
            self._step = None
        # After an error the peers may be anywhere, and leaving the group would wait for them.
        if ends_well or isinstance(error, PlannedStop) or group.size == 1:
            group.leave()
        if self._sigterm.received and isinstance(error, Exception):
            tell(f"Stopping after SIGTERM, on {type(error).__name__}: {error}")  # usually a peer has exited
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
        if self._loaded is not None:
            self._loaded.restore(self._state, objects)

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
        left = None if max_steps is None else max(0, max_steps - self._shared.committed.step)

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
        """Where this call of `steps` begins, and what to tell the user about it.

        The position is None if the checkpoint is from a later call, so that this one has nothing left to do.
        """
        batch_statistics = self._state.uses_batch_statistics()
        saved = self._loaded.progress if self._loaded else None
        if saved is None or saved["stage"] < now.stage:
            shrunk = batch_statistics and self._settings.attempt > 1 and self.accumulation > 1
            return Position(), [resumption.batch_statistics_note(now.batching)] if shrunk else []
        if saved["stage"] > now.stage:
            return None, []
        return resumption.resume(saved, now, batch_statistics)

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
        shared = self._shared
        seed = conditions.order["seed"]
        every = self._settings.every_steps
        needs_lockstep = self._replicas.why_lockstep(self._state.modules)
        plans, ahead = itertools.tee(itertools.chain([first], plans))
        with self._loading(load(ahead)) as loader:
            for number, plan in enumerate(plans, start=shared.committed.step + 1):
                feasibility.check_step(plan, self.rank, len(self._replicas.models), needs_lockstep)
                program.expect_steps(last_step(number, plan))
                self._samples.add(number, plan.micro_batches)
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
            self._save(all_wait=True, is_last=True)

    def _begin_training(self, notes: list[str]) -> None:
        if self._loaded is not None:
            notes = [*notes, *self._loaded.mismatches(self._state)]
            self._loaded = None  # it holds a second copy of the weights
        if self._settings.checkpoint_dir is not None:
            notes = [*notes, *feasibility.check_tracking(self._state, self._replicas)]
        self._shared.committed.finite_state.note_masks()
        for note in notes:
            self._tell(note)

    def _vote(self) -> tuple[bool, bool]:
        """Whether this rank wants all to stop after the present step, and whether it wants them to save."""
        every = self._settings.every_seconds
        save_is_due = self.rank == 0 and every is not None and time.monotonic() - self._saved_at >= every
        return self._sigterm.received or program.stop_requested(), save_is_due

    def _save(self, *, all_wait: bool, is_last: bool = False) -> None:
        committed = self._shared.committed
        committed.save(writes=self.rank == 0, is_last=is_last)
        self._saved_at = time.monotonic()
        if all_wait:  # for the writer, because a launcher ends all ranks once one has exited
            self._shared.group.wait_for_all()
            committed.saved_elsewhere()

    def _before_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        is_tracked = any(optimizer is tracked for tracked in self._state.optimizers)
        if self._step is not None and is_tracked:
            self._step._allow_optimizer_step()  # it raises before the step can spoil the committed state
        self._shared.committed.begin_change()

    def _save_after_break(self) -> None:
        """Commit and save a step that the program left with `break`.

        This can't be done inside `steps`, to which a `break` and an exception look alike.
        """
        step = self._step
        committed = self._shared.committed
        self._step = None
        if step is None:
            return
        if step._has_gradients and (committed.changing or step._committed):
            step._progress["left_early"] = True
            step.commit()
        if self._state.sharded_names:
            self._save(all_wait=True, is_last=True)
            return
        try:
            committed.rescue()  # which needs no collective: this may be the only rank that has left
        except NotRescuable as reason:
            self._tell(f"No checkpoint was taken after `break`: {reason}.")

    def _rescue_after(self, error: BaseException) -> None:
        committed = self._shared.committed
        committed.release_reserve()
        failure = program.rescue_now(RESCUE_SECONDS)
        if self._step is not None and is_oom(error):
            tell(f"Step {self._step.number} did not fit on rank {self.rank}, at samples {self._step.indices[:32]}.")
        if failure:
            tell(f"A rank could not save step {committed.step} after {type(error).__name__}: {failure}")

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

    def _require_open(self) -> LoopParts:
        if self._parts is None:
            raise RuntimeError("This call belongs inside `with Loop(...) as loop:`.")
        return self._parts

    @property
    def _shared(self) -> LoopParts:
        return self._require_open()


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
