"""From what was seen of a program to a word on its start, its shrink, its world and its lost batches."""

from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from clusterrun.records.attempt import Attempt, Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Restart, Route
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import FirstStep, Observations, ReadFile, SeenBatches, Start
from clusterrun.rules.checks.shrink import judge_shrink
from clusterrun.rules.checks.start import judge_start, must_resume
from clusterrun.rules.checks.training import losing_batches, split_world
from clusterrun.rules.checks.wording import checkpoint_of, resume_lines

PRETRAINED = ReadFile("p", True, "/models/base.pt")
CHECKPOINT = ReadFile("c", True, "/exp/last.pt")
FEATURES = ReadFile("f", False, "/data/cmvn.pt")
FRESH = FirstStep(seed="1", weights=1, writes=2, optimizer_restored=False)
RESEEDED = replace(FRESH, seed="2", weights=2)
LOADED = replace(RESEEDED, writes=4)


def seen(first_step=FRESH, *files, **more):
    return Observations(ranks=1, first_step=first_step, files_read=files, **more)


def attempt(observed, *, batch=Batch(32, 1), cause=Cause.KILLED, route=Route.RELAUNCH, steps=20):  # noqa: B008
    outcome = Outcome(steps=steps, observed=observed)
    decision = Restart("", routes=(route,))
    return Attempt(1, None, batch, (), 0, diagnosis=Diagnosis(cause, ""), outcome=outcome, decision=decision)


SAVED = {"checkpoints_saved": 2}
STARTS = {  # the first attempt, the second, and (started_over, resumed_from)
    "it loads what the first wrote": (seen(**SAVED), seen(LOADED, CHECKPOINT), (False, "/exp/last.pt")),
    "after its pretrained weights": (
        seen(FRESH, PRETRAINED, **SAVED),
        seen(LOADED, PRETRAINED, CHECKPOINT),
        (False, "/exp/last.pt"),
    ),
    "pretrained weights alone": (seen(FRESH, PRETRAINED, **SAVED), seen(FRESH, PRETRAINED), (True, None)),
    "it reads the checkpoint, and doesn't use it": (seen(**SAVED), seen(FRESH, CHECKPOINT), (True, None)),
    "no key of the checkpoint may have matched": (seen(**SAVED), seen(RESEEDED, CHECKPOINT), (None, None)),
    "it reads a cache that the first did not": (seen(**SAVED), seen(RESEEDED, FEATURES), (True, None)),
    "new random weights, though it had saved": (seen(**SAVED), seen(RESEEDED), (True, None)),
    "the same weights, with nothing saved": (seen(), seen(), (True, None)),
    "new weights, with nothing seen saved": (seen(), seen(RESEEDED), (None, None)),
    "weights written by an unseen load": (seen(**SAVED), seen(LOADED), (None, None)),
    "other weights from the same seed": (seen(**SAVED), seen(replace(FRESH, weights=9)), (None, None)),
    "it may have skipped its finished folds": (seen(trains_several_times=True, **SAVED), seen(), (None, None)),
    "its step numbers go on": (seen(None, first_position=1), seen(None, first_position=11), (False, None)),
    "its step numbers begin again": (seen(None, first_position=1), seen(None, first_position=1), (True, None)),
    "nothing is seen of it": (Observations(), Observations(), (None, None)),
    "an older release ran the first": (Observations(), seen(LOADED, PRETRAINED), (None, "/models/base.pt")),
}


@pytest.mark.parametrize("rule", STARTS)
def test_a_start(rule):
    first, second, expected = STARTS[rule]
    start = judge_start(second, None, [attempt(first)])
    assert (start.started_over, start.resumed_from) == expected


def test_a_first_attempt_resumes_only_if_it_takes_over_an_optimizer():
    assert judge_start(seen(LOADED, PRETRAINED), None, []) == Start()
    restored = replace(LOADED, optimizer_restored=True)
    assert judge_start(seen(restored, CHECKPOINT), None, []) == Start(False, "/exp/last.pt", foreign=True)


def test_an_attempt_that_made_no_step_leaves_nothing_to_start_over_from():
    assert judge_start(seen(), None, [attempt(Observations(), steps=0)]) == Start()


def test_only_a_whole_allocation_that_was_too_short_proves_that_a_program_cannot_finish():
    ran_out = attempt(seen(), cause=Cause.TIME_LIMIT, route=Route.REQUEUE)
    assert must_resume([ran_out])
    assert must_resume([ran_out, attempt(seen(), steps=0)])
    assert not must_resume([attempt(seen(), cause=Cause.PREEMPTED, route=Route.REQUEUE)])
    assert not must_resume([attempt(seen(), route=Route.RELAUNCH), ran_out])


def fixed(samples, batches_in_a_step=1, passes=None, steps=10):
    passes = batches_in_a_step if passes is None else passes
    counts = {"steps": steps, "batches_in_a_step": batches_in_a_step, "passes_in_a_step": passes}
    return SeenBatches(batches=20, samples=samples, samples_declared=True, elements=100 * samples, **counts)


def time_first(frames, elements, passes=1):
    return replace(fixed(frames, passes), samples_declared=False, elements=elements)


def dynamic(samples, elements, passes=1):
    return replace(fixed(samples, passes), samples_vary=True, samples_declared=False, elements=elements)


SHRINKS = {  # batches at 32 x 1 and at 16 x 2, and (size_took, accumulation_ignored, effective_changed)
    "both arrive": (fixed(32), fixed(16, 2), (True, False, False)),
    "neither arrives": (fixed(32), fixed(32), (False, False, False)),
    "only the accumulation arrives": (fixed(32), fixed(32, 2), (False, False, True)),
    "only the size arrives": (fixed(32), fixed(16), (True, True, True)),
    "the program splits each loaded batch itself": (fixed(32), fixed(32, 1, passes=2), (True, False, False)),
    "two backward passes for each batch": (fixed(32, 1, passes=2), fixed(16, 2, passes=4), (True, False, False)),
    "the first step fetched a batch ahead": (fixed(32, 2, passes=1, steps=1), fixed(16, 2), (True, False, False)),
    "likewise, and only the size arrives": (fixed(32, 2, passes=1, steps=1), fixed(16), (True, True, True)),
    "likewise, and neither arrives": (fixed(32, 2, passes=1, steps=1), fixed(32), (False, False, False)),
    "time first, with as many frames as samples": (time_first(32, 1024), time_first(32, 512, 2), (True, False, False)),
    "a global size, on one of four ranks": (fixed(8), fixed(4, 2), (True, False, False)),
    "a budget halves": (dynamic(9, 1000), dynamic(5, 510, 2), (True, False, False)),
    "a budget halves, among shorter clips": (dynamic(9, 1000), dynamic(12, 490, 2), (True, False, False)),
    "a budget stays, among longer clips": (dynamic(9, 1000), dynamic(4, 980, 2), (False, False, True)),
    "a fall that is neither": (dynamic(9, 1000), dynamic(7, 780, 2), None),
    "too few steps so far": (fixed(32), fixed(32, steps=2), None),
    "no batch was seen before": (SeenBatches(), fixed(32), None),
}


@pytest.mark.parametrize("rule", SHRINKS)
def test_a_shrink(rule):
    before, after, expected = SHRINKS[rule]
    effect = judge_shrink(attempt(seen(batches=before)), Batch(16, 2), seen(batches=after), ended=False)
    assert (effect and (effect.size_took, effect.accumulation_ignored, effect.effective_changed)) == expected


@pytest.mark.parametrize(("worlds", "split"), [((1, 1), True), ((2, 2, 2, 2), True), ((2, 2), False), ((0, 0), False)])
def test_the_world_must_hold_all_ranks_that_train(worlds, split):
    ranks = [Heartbeat(rank, rank, world_size=world, backwards_begun=1) for rank, world in enumerate(worlds)]
    assert bool(split_world(ranks, len(ranks))) == split


@pytest.mark.parametrize(
    ("lost", "trained", "too_many"), [(5, 0, False), (6, 0, True), (9, 1000, False), (11, 1000, True)]
)
def test_more_than_a_few_lost_batches_and_over_one_percent(lost, trained, too_many):
    assert bool(losing_batches([Heartbeat(0, 0, lost_batches=lost, backwards_begun=trained)])) == too_many


@pytest.mark.parametrize(
    ("saved", "glob"),
    [
        ("/work/exp/epoch=3-loss=0.27.ckpt", "exp/epoch=*-loss=*.ckpt"),
        ("/work/out/checkpoint-500/optimizer.pt", "out/checkpoint-*"),
        ("/work/more_steps_v2/last.pt", "more_steps_v2/last.pt"),
        ("/work/runs/a/last.pt", "{run_dir}/last.pt"),
        ("/scratch/x[1]/ckpt_7.pt", "/scratch/x[[]1]/ckpt_*.pt"),
    ],
)
def test_the_lines_to_paste(saved, glob):
    folders = PurePosixPath("/work"), PurePosixPath("/work/runs/a")
    lines = resume_lines(checkpoint_of(PurePosixPath(saved), *folders), *folders)
    assert lines.endswith(f'resume: {{glob: "{glob}", args: "--resume {{checkpoint}}"}}')


@pytest.mark.parametrize("folder", ["/exp/epoch100/step2", "/exp/epoch100", "/runs/iter-3"])
def test_a_folder_that_holds_the_job_is_no_checkpoint_whatever_its_name(folder):
    saved = PurePosixPath(folder, "last.pt")
    assert checkpoint_of(saved, PurePosixPath("/exp/epoch100/step2"), PurePosixPath("/runs/iter-3")) == saved
