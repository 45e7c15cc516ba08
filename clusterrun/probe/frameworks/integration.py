"""What the framework integrations share: one fit's resume, its commits, and when it saves and stops.

The framework owns the loop and the checkpoint's format. Its attachment calls an `Integration` as the fit begins, before
and after each step, and around each save. An error in here must never reach the program: the rank then stands aside,
and at the next vote all ranks do.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from pathlib import Path
from typing import Any, Callable, Iterator, NoReturn, Protocol

import torch

from .. import program
from ..notes import tell
from ..rescue.committed_step import RESCUE_SECONDS, Diverged
from ..rescue.sigterm import SigtermHandler
from ..settings import TrainingSettings
from . import loader_workers
from .attaching import say_stands_aside
from .cutting.cutter import RECORDED_READINGS
from .cutting.losses import Term
from .fit_batches import FitBatches
from .patches import Patches
from .randomness import RandomState, RanksRandomness
from .ranks import Ranks
from .rest_of_epoch import RecordedBatches
from .saving.commits import FitCommits
from .saving.fit_folder import Saved
from .saving.identity import Ending, Identity
from .saving.resuming import KnownFit
from .saving.snapshot import Commit, Snapshot, Weights
from .step_watch import StepWatch
from .voting import AfterStep, Votes

SHARDED = "the state is sharded, so no rank holds all of it, and the periodic checkpoint stands"
PLACE_FORMAT = 2  # of what is added to a framework's checkpoint; the first had no number

_SECONDS_BETWEEN_LOSSES = 0.5


class PlannedStop(SystemExit):
    """All ranks have agreed to stop, and the checkpoint is written."""


class FrameworkState(Protocol):
    def weights(self) -> Weights: ...

    def writer(self, snapshot: Snapshot, *, step_just_ended: bool) -> Callable[[Path], Path]:
        """Freeze the rest of the state into `snapshot`. Returns the function that later writes the checkpoint."""


class Integration:
    def __init__(self, framework: str, ranks: Ranks, *, asked: bool) -> None:
        self.settings = TrainingSettings().overruled_by(os.environ)
        self.ranks = ranks
        self.asked = asked  # the program has the added line
        self.patches = Patches()  # undone when the fit ends
        self.randomness = RanksRandomness(ranks.rank)
        self.batches = FitBatches(framework, self.settings, ranks, asked=asked)
        self.cutter = self.batches.cutter
        self.watch = StepWatch(self._before_change)
        self.active = True  # until all ranks have agreed to stand aside
        self.step = 0
        self._framework = framework
        self._failed = False
        self._fit: KnownFit | None = None
        self._state: FrameworkState | None = None
        self._commits: FitCommits | None = None
        self._votes = Votes(ranks, after_every_step=asked)
        self._sigterm: SigtermHandler | None = None
        # An unchanged program still hears of a SIGTERM. One with the added line has left that to us.
        self._programs_sigterm_handler = None if asked else signal.getsignal(signal.SIGTERM)
        self._undo = contextlib.ExitStack()
        self._loaders_generators: list[torch.Generator] = []
        self._saved_random_state: RandomState | None = None
        self._saved_after_fetch = False
        self._saved_step = 0
        self._saved_at = 0.0
        self._extras: list[str] = []  # for `displaced_by`, where the fit has no record to hold them
        self._loss_due_at = 0.0
        self._has_stepped = False
        self._between_steps = False  # a validation or an epoch's end has come since the last commit
        loader_workers.obey_only_their_parent(self.patches)

    # Errors of our own

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Around the integration's own work. No collective may be inside, since the other ranks would wait in it."""
        try:
            yield
        except Exception as error:
            if not self._failed:
                self._failed = True
                program.offer_rescue(None)
                program.rescuable(None)
                say_stands_aside(self._framework, f"{type(error).__name__}: {error}")

    # The beginning

    def find_checkpoint(self, identify: Callable[[], Identity]) -> Saved | None:
        """This run's newest checkpoint of this fit, if it has one. All ranks must call this."""
        if self.settings.checkpoint_dir is not None:
            with self.guarded():
                self._fit = KnownFit.find(identify, self.settings, self.ranks)
                self.cutter.readings = [[Term(*term) for term in terms] for terms in self._fit.record.losses]
        return self._fit.saved if self._fit else None

    @property
    def ended_before(self) -> Ending | None:
        """How this fit ended in an earlier attempt, if it did and nobody has changed the job since."""
        return self._fit.ending if self._fit else None

    def plan_batches(self, own_accumulation: int, loader: Any, *, accumulates: bool) -> int:
        """Decide on the cutting, once `cutter.obstacle` is known. Returns the accumulation to train with."""
        before = self._fit.record.batches if self._fit else {}
        plan = self.batches.plan(own_accumulation, loader, before, accumulates=accumulates)
        if self._fit:
            self._fit.update(batches=plan.as_json())
        return plan.accumulation

    def recorder_for(self, loader: Any) -> RecordedBatches | None:
        batches = RecordedBatches.of(loader, self.ranks, self.batches.size_in_force, lists_any=self.asked)
        self._loaders_generators = [] if batches is None else batches.generators
        if batches is not None and not loader.num_workers:  # then its samples draw from this process's generators
            batches.at_the_place = self.restore_randomness
        return batches

    def begin(self, step: int, last_step: float | None, state: FrameworkState | None, obstacle: str = "") -> None:
        """Training goes on after `step`. `obstacle` says why no rank can save alone; without a `state`, none can save.

        From here to the end, SIGTERM asks for a stop.
        """
        self._end_training()
        self.step = step
        self._restart_the_interval(step)
        self._has_stepped = False
        self._state = state
        self.batches.report(later_fit=self._steps_before > 0)
        if state is None:
            return
        if step or not self._steps_before:
            program.resumed(self._steps_before + step)
        is_known = last_step and 0 < last_step < math.inf
        program.expect_steps(self._steps_before + int(last_step or 0) if is_known else None)
        program.cooperate(accumulates=self.batches.accumulates)
        if self._fit is not None:
            with self.guarded():
                self._offer_rescue(self._fit, state, obstacle)
        rescue = self._commits.rescue if self._commits and not obstacle else None
        self._sigterm = SigtermHandler(rescue, also=self._programs_sigterm_handler)
        self._undo.callback(self._sigterm.close)

    def _offer_rescue(self, fit: KnownFit, state: FrameworkState, obstacle: str) -> None:
        weights = Weights((), ()) if obstacle else state.weights()
        self._commits = FitCommits(fit.folder, self.settings, weights, self.step, self._steps_before)
        self._commits.obstacle = obstacle
        if obstacle:
            self.ranks.tell(f"No checkpoint can be taken during a hang: {obstacle}.")
        program.offer_rescue(self._commits.rescue)

    @property
    def _steps_before(self) -> int:
        return self._fit.record.steps_before if self._fit else 0

    # The place in the run, which goes into every checkpoint

    def place(self, *, after_fetch: bool = False) -> Callable[[], dict[str, Any]]:
        """Take the place now, to be spelt out if it is ever saved. `after_fetch` of the next step's first batch."""
        state = RandomState.now(self._loaders_generators)
        size = self.batches.size_in_force
        return lambda: {
            "format": PLACE_FORMAT,
            "size": size,
            "random": self.randomness.dump(state),
            "after_fetch": after_fetch,
        }

    def loaded(self, place: dict[str, Any]) -> None:
        """Take note of what a checkpoint's `place` was."""
        if place.get("format", 1) > PLACE_FORMAT:
            raise RuntimeError("its checkpoint was written by a later release of clusterrun")
        if "random" in place:
            self._saved_random_state = self.randomness.load(place["random"])
            self._saved_after_fetch = place["after_fetch"]

    def restore_randomness(self, *, after_fetch: bool = False) -> None:
        """Go on with the checkpoint's random numbers, once the program is back where they were taken."""
        state = self._saved_random_state
        if state is not None and after_fetch >= self._saved_after_fetch:
            self._saved_random_state = None
            with self.guarded():
                state.restore(self._loaders_generators)

    # Steps

    def step_begins(self) -> None:
        """Once the step's first batch is fetched, and before the framework counts it."""
        self.restore_randomness(after_fetch=True)
        self.watch.step_begins()
        if self._between_steps:
            self._between_steps = False
            self._commit(step_just_ended=False)

    def between_steps(self) -> None:
        """A validation or an epoch's end comes now. It is committed in turn, so that a rescue need not repeat it."""
        self._between_steps = self._has_stepped

    def _before_change(self) -> None:
        if self._commits is not None:
            self._commits.begin_change()

    def log_loss(self, loss: torch.Tensor | float, factor: float = 1) -> None:
        """Only now and then, since reading it makes the host wait for the GPU."""
        now = time.monotonic()
        if now >= self._loss_due_at:
            self._loss_due_at = now + _SECONDS_BETWEEN_LOSSES
            program.log({"loss": float(loss) * factor})

    def step_ended(self, step: int, *, is_whole: bool = True) -> AfterStep:
        """Commit the step, and agree with the other ranks on what all are to do now. All ranks must call this.

        Unless it `is_whole`, gradients may be waiting for a later optimizer step, so it is not committed.
        """
        if not self.active:
            return AfterStep.NOTHING
        self.step = step
        program.beat(self._steps_before + step)
        self._has_stepped = True
        self._record_readings()
        if self._state is None:
            return AfterStep.NOTHING
        if is_whole:
            self._commit(step_just_ended=True)
            if self._save_is_due() and self._saves_alone():
                self._save_alone()
        after_step = self._votes.after_step(self._own_vote())
        if after_step is AfterStep.STAND_ASIDE:
            self.active = False
            self._end_training()
            program.stop_cooperating()
            return AfterStep.NOTHING
        if after_step is AfterStep.SAVE:  # whether or not the framework's save turns out to be one to resume from
            self._restart_the_interval(step)
        if after_step is AfterStep.SAVE_AND_STOP and self._sigterm:
            self._sigterm.stand_down()
        return after_step

    def _record_readings(self) -> None:
        readings = self.cutter.readings[:RECORDED_READINGS]
        if self._fit is not None and len(self._fit.record.losses) < len(readings):
            self._fit.update(losses=readings)

    def _commit(self, *, step_just_ended: bool) -> None:
        commits = self._commits
        state = self._state
        if commits is None or state is None or self._failed:
            return

        def take_snapshot() -> Commit:
            # A model gets its shape in its first step, and programs change it between epochs.
            if not step_just_ended or not commits.has_committed:
                commits.weights = state.weights()
            snapshot = Snapshot(commits.weights)
            return Commit(snapshot, state.writer(snapshot, step_just_ended=step_just_ended))

        with self.guarded():
            commits.commit(self.step, take_snapshot)

    def _own_vote(self) -> AfterStep:
        if self._failed:
            return AfterStep.STAND_ASIDE
        if program.stop_requested() or (self._sigterm and self._sigterm.received):
            return AfterStep.SAVE_AND_STOP
        return AfterStep.SAVE if self._save_is_due() and not self._saves_alone() else AfterStep.NOTHING

    # Saving

    def _save_is_due(self) -> bool:
        steps = self.settings.every_steps
        seconds = self.settings.every_seconds
        if steps:
            return self.step - self._saved_step >= steps
        return bool(seconds and time.monotonic() - self._saved_at >= seconds)

    def _restart_the_interval(self, step: int) -> None:
        self._saved_step = step
        self._saved_at = time.monotonic()

    def _saves_alone(self) -> bool:
        """A periodic checkpoint that the program didn't ask for is kept out of its folder, where it would count."""
        return not self.asked and self._commits is not None and not self._commits.obstacle

    def _save_alone(self) -> None:
        assert self._commits is not None
        self._restart_the_interval(self.step)
        if self.ranks.rank != 0 or self._failed:
            return
        try:
            with program.phase("saving"):
                self._commits.save_periodically()
        except Diverged:
            program.saves_diverged_weights()
        except Exception as error:
            tell(f"A periodic checkpoint could not be written, and training goes on: {error}")

    def save_together(self, step: int, write: Callable[[], Path | None]) -> None:
        """Around the framework's own save. `write` returns the checkpoint's path, if training can go on from it."""
        with program.phase("saving"), program.saving(None):
            program.before_save()
            path = write()
            if path is not None:
                self._note_own_checkpoint(step, path)

    def _note_own_checkpoint(self, step: int, path: Path) -> None:
        # One that is in an object store, or is still being written by a thread, does not stand in for ours.
        with contextlib.suppress(OSError):
            if self._commits is not None:
                self._commits.saved_by_the_program(step, path if self.ranks.rank == 0 else None)
            self._restart_the_interval(step)
        program.saved(self._steps_before + step)

    def displaced_by(self, extra: str) -> list[str]:
        """The job has had `extra` saved in the program's folder. Returns the earlier ones that are now too many.

        They are known from the fit's record, and not by their names: other fits and runs may share that folder.
        """
        earlier = self._fit.record.extras if self._fit else self._extras
        extras = [*(each for each in earlier if each != extra), extra]
        self._extras = extras[-self.settings.keep :]
        if self._fit:
            self._fit.update(extras=self._extras)
        return extras[: -self.settings.keep]

    def stop(self) -> NoReturn:
        if self._commits is not None and self._commits.has_unsaved_steps and not self._commits.obstacle:
            self._save_alone()  # the next attempt would not find what the framework has saved
        if self.ranks.rank == 0:
            print(f"clusterrun: Stopping as asked, with a checkpoint of step {self.step}.", flush=True)
        raise PlannedStop(program.PLANNED_STOP_STATUS)

    # The end

    def end(self, error: BaseException | None, metrics: dict[str, float] | None = None) -> None:
        """The fit is over, or `error` is leaving it. `metrics` are what the program may read of it afterwards."""
        program.inside_step(False)
        got_sigterm = self._sigterm is not None and self._sigterm.received
        try:
            if error is None and self._fit is not None:
                self._fit.update(steps=self.step, ending=Ending(self.step, metrics or {}))
            elif error is not None and not isinstance(error, PlannedStop):
                self._rescue_after(error)
        finally:
            self._end_training()
            self.watch.close()
            self.patches.undo()
        if error is None and not self.asked:
            program.stop_cooperating()
            if got_sigterm and not callable(self._programs_sigterm_handler):
                signal.raise_signal(signal.SIGTERM)  # it came too late for a vote, and must not be lost
        if got_sigterm and isinstance(error, Exception):
            tell(f"Stopping after SIGTERM, on {type(error).__name__}: {error}")  # usually a peer has exited
            raise SystemExit(program.PLANNED_STOP_STATUS) from error

    def _rescue_after(self, error: BaseException) -> None:
        commits = self._commits
        if commits is None or commits.obstacle or self._failed:
            return
        commits.release_reserve()
        failure = program.rescue_now(RESCUE_SECONDS)
        if failure:
            tell(f"A rank could not save step {commits.step} after {type(error).__name__}: {failure}")

    def _end_training(self) -> None:
        if self._commits is not None:
            program.offer_rescue(None)
            program.rescuable(None)
        self._commits = None
        self._undo.close()
