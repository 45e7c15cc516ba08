"""Unchanged programs that are less well behaved than the plainest: their samplers, hooks, folders and job files."""

import pytest
import torch

from tests.frameworks import toys
from tests.support.covering import cases
from tests.support.user import DONE, story

pytestmark = pytest.mark.timeout(1200)  # each start of a library can take minutes on a busy machine

OOM = ["raised OOM", "first", 6]
CUT = ("out_of_memory", [0], "shrink")
SIZE = {"batch": {"size": 32, "accumulation": 2}}
RESTARTS_A_HANG = {"watchdog": {"step_timeout": "5s"}, "recovery": {"on_hang": "restart"}}

EXACT_AFTER_AN_OOM = {
    "SpeechBrain, dynamic batches": ("speechbrain", 2, {"sampler": "dynamic", "workers": 1}),
    "SpeechBrain, DataParallel, a summed loss": ("speechbrain", 1, {"data_parallel": True, "reduction": "sum"}),
    "SpeechBrain, a fit_batch around Brain's": ("speechbrain", 1, {"brain": "WrapsFitBatch"}),
    "SpeechBrain, a fit_batch of its own": ("speechbrain", 1, {"brain": "AccumulatesItself"}),
    "Lightning, new folders, its old name": (
        "lightning",
        1,
        {"new_folder": True, "package": "pytorch_lightning", "progress_bar": True, "workers": 1},
    ),
    "Lightning, inquisitive hooks": ("lightning", 1, {"module": "Inquisitive"}),
    "Lightning, batches of one sample on one rank": (
        "lightning",
        2,
        {"sampler": "own", "trainer": {"use_distributed_sampler": False, "max_epochs": 2}},
    ),
    "the Trainer, new folders, steps": (
        "trainer",
        1,
        {
            "new_folder": True,
            "linear": True,
            "settings": {"eval_strategy": "steps", "eval_steps": 5, "save_steps": 5, "save_strategy": "steps"},
        },
    ),
}


@pytest.mark.parametrize(
    "case",
    cases(
        EXACT_AFTER_AN_OOM,
        always=[
            "SpeechBrain, a fit_batch of its own",
            "Lightning, new folders, its old name",
            "Lightning, inquisitive hooks",
        ],
    ),
)
def test_it_goes_on_exactly_after_an_oom(user, case):
    framework, ranks, options = EXACT_AFTER_AN_OOM[case]
    run, toy = toys.submit(user, framework, OOM, ranks=ranks, **options)
    status = run.finish("completed")

    assert story(status) == [("out_of_memory", [ranks - 1], "shrink"), DONE]
    assert toy.redone() == [0] and toy.largest_pass(2) < toy.largest_pass(1)
    toy.assert_ends_like(toys.plain_run(user, framework, ranks, **options))
    assert toys.notes(status) == ""


@pytest.mark.parametrize("framework", cases(toys.FRAMEWORKS, always=["lightning"]))
def test_dropout_and_batch_norm_come_through_a_rescue_unchanged(user, framework):
    """The hung forward pass has drawn random numbers, and moved BatchNorm's statistics."""
    options = {"dropout": 0.2, "batch_norm": True}
    run, toy = toys.submit(user, framework, ["hang", "last", 5], ranks=1, job=RESTARTS_A_HANG, **options)
    assert story(run.finish("completed")) == [("hang", [0], "restart"), DONE]
    assert toy.redone() == [0]
    toy.assert_ends_like(toys.plain_run(user, framework, 1, **options))


@pytest.mark.parametrize("framework", cases(["lightning", "trainer"], always=["lightning"]))
def test_a_fault_in_the_last_validation_makes_no_step_more_and_leaves_none_out(user, framework):
    options = {"trainer": {"max_epochs": -1, "max_steps": 8}, "settings": {"max_steps": 8}}
    run, toy = toys.submit(user, framework, ["raised OOM", "validation", 2], ranks=1, **options)
    assert story(run.finish("completed")) == [CUT, DONE]
    assert toy.steps(2) == {} and toy.lines("validation", 2)
    toy.assert_ends_like(toys.plain_run(user, framework, 1, **options))


@pytest.mark.parametrize(
    ("framework", "arguments"),
    cases(
        [("lightning", "{batch_size}"), ("speechbrain", "{batch_size} {accumulation}")],
        exhaustive=[("lightning", "{batch_size}")],
    ),
)
def test_placeholders_are_used_where_the_command_has_them(user, framework, arguments):
    run, toy = toys.submit(user, framework, OOM, ranks=1, arguments=arguments, job=SIZE)
    status = run.finish("completed")

    assert (status["batch_size"], status["accumulation"], status["parts"]) == (16, 4, 1)
    assert toy.redone() == [0] and not status["effective_batch_changed"]
    assert toy.steps(2)[0, 6] == toys.plain_run(user, framework, 1).steps(1)[0, 6]
    assert len(toy.final_steps()) == 4 * toys.STEPS_IN_AN_EPOCH[framework]


@pytest.mark.parametrize("framework", cases(toys.FRAMEWORKS, always=["trainer"]))
def test_a_size_that_has_no_effect_gives_way_to_cutting_before_any_step_is_made(user, framework):
    run, toy = toys.submit(user, framework, OOM, ranks=1, arguments="32 {accumulation} --size {batch_size}", job=SIZE)
    status = run.finish("completed")

    assert (status["batch_size"], status["accumulation"], status["parts"]) == (32, 2, 2)
    assert run.shows("`--size {batch_size}` had no effect, so each batch is now cut into 2 parts", "explain")
    assert not status["effective_batch_changed"]
    toy.assert_ends_like(toys.plain_run(user, framework, 1))


UNSAFE = {
    "manual optimization": ("lightning", {"module": "Manual"}),
    "fit_batch can't accumulate": ("speechbrain", {"brain": "StepsEachBatch"}),
}


@pytest.mark.parametrize("why", UNSAFE)
def test_where_cutting_is_unsafe_the_run_saves_stops_and_says_what_to_pass(user, why):
    framework, options = UNSAFE[why]
    run, _ = toys.submit(user, framework, OOM, ranks=1, **options)
    status = run.finish("failed")

    assert story(status) == [("out_of_memory", [0], "stop")]
    assert why in status["reason"] and "{batch_size}" in status["reason"]
    assert status["attempts"][0]["saved_step"] == 5


def test_weights_that_a_validation_has_swapped_are_not_saved_for_the_models(user):
    options = {"module": "SwapsInAnAverage"}
    run, toy = toys.submit(user, "lightning", ["raised OOM", "validation", 2], ranks=1, **options)
    status = run.finish("completed")

    assert "has changed its parameters since step 8" in toys.notes(status)
    assert min(toy.steps(2)) == (0, 5)


@pytest.mark.parametrize("skips_done", cases([False, True], always=[True]))
def test_of_several_folds_the_interrupted_one_is_resumed(user, skips_done):
    options = {"folds": 3, "epochs": 2, "new_folder": True, "fault_in_fit": 1}
    run, toy = toys.submit(user, "lightning", OOM, ranks=1, skips_done=skips_done, **options)
    assert story(run.finish("completed")) == [CUT, DONE]

    assert sorted(toy.steps(2)) == [(1, 6), (1, 7), (1, 8), *((2, step) for step in range(1, 9))]
    plain = toys.plain_run(user, "lightning", 1, **options)
    for fold in range(3):
        assert toy.result(fold)["weights"] == pytest.approx(plain.result(fold)["weights"], abs=1e-11)


def test_a_fold_that_had_stopped_early_trains_no_further_and_still_has_its_metrics(user):
    options = {"folds": 2, "fault_in_fit": 1, "stops_early": True}
    run, toy = toys.submit(user, "lightning", OOM, ranks=1, **options)
    run.finish("completed")
    assert sorted(toy.steps(2)) == [(1, 6), (1, 7), (1, 8)] and toy.result(0)["logged"] == ["flat", "loss"]


def test_a_loader_that_keeps_its_own_place_loses_no_batch_after_a_validation(user):
    options = {"stateful": True, "trainer": {"val_check_interval": 2, "max_epochs": 1}}
    run, toy = toys.submit(user, "lightning", ["raised OOM", "first", 2], ranks=1, **options)
    run.finish("completed")
    assert set().union(*toy.final_steps().values()) == set(range(208))


def test_ranks_that_agree_to_skip_a_batch_go_on_as_they_would_have(user):
    options = {"brain": "AgreesToSkip", "accumulation": 1, "seconds": 0.3, "epochs": 1}
    run, toy = toys.submit(user, "speechbrain", ["raised OOM", "first", 3], **options)
    assert story(run.finish("completed")) == [DONE] and len(toy.steps(1)) == 6


def test_a_planned_stop_is_resumable_though_the_trainer_saves_only_models(user):
    run, toy = toys.submit(user, "trainer", ["planned stop", "first", 6], ranks=1, settings={"save_only_model": True})
    run.finish("completed")
    assert toy.redone() == [0] and toy.result()["weights"] == toys.plain_run(user, "trainer", 1).result()["weights"]


def test_the_runs_own_checkpoint_comes_before_the_pretrained_one_that_the_program_is_given(user):
    pretrained = next(toys.plain_run(user, "lightning", 1, epochs=1).folder.glob("exp/*.ckpt"))
    run, toy = toys.submit(user, "lightning", ["raised OOM", "first", 7], ranks=1, start_from=str(pretrained))
    run.finish("completed")
    assert (min(toy.steps(1)), min(toy.steps(2))) == ((0, 5), (0, 7))


def test_last_ckpt_goes_on_being_the_last_and_no_name_of_ours_troubles_hydra(user):
    run, toy = toys.submit(user, "lightning", ["planned stop", "first", 2], ranks=1, save_last=True)
    run.finish("completed")

    assert [path.name for path in toy.folder.glob("exp/*clusterrun*")] == ["epoch-0-step-2-clusterrun.ckpt"]
    (last,) = toy.folder.glob("exp/last*")
    assert last.name == "last.ckpt" and torch.load(last)["global_step"] == 16


def test_attach_none_leaves_the_program_alone(user):
    run, _ = toys.submit(user, "lightning", OOM, ranks=1, job={"attach": "none"})
    status = run.finish("failed")
    assert "no batch.size" in status["reason"] and not list(run.path.glob("checkpoints/fit-*"))


BREAKAGES = {
    "an unknown release": (
        "import lightning.pytorch.loops.training_epoch_loop as m; m._ManualOptimization = m.loops._Loop",
        "has no Trainer.fit_loop.epoch_loop.manual_optimization.run",
        1,
    ),
    "an error on one rank": (
        "if RANK == 1: torch.Tensor.as_strided = None",
        "TypeError: 'NoneType' object is not callable",
        2,
    ),
}


@pytest.mark.parametrize("case", BREAKAGES)
def test_it_stands_aside_with_a_note_and_the_training_is_unharmed(user, case):
    code, words, ranks = BREAKAGES[case]
    run, toy = toys.submit(user, "lightning", ranks=ranks, first=code, trainer={"num_sanity_val_steps": 0})
    status = run.finish("completed")

    assert "The integration with Lightning stands aside" in toys.notes(status) and words in toys.notes(status)
    assert toy.result() == toys.plain_run(user, "lightning", ranks).result()


@pytest.mark.exhaustive
def test_it_attaches_where_the_programs_environment_has_no_clusterrun(user):
    hide = "import sys; sys.modules['clusterrun'] = None"
    run, toy = toys.submit(user, "speechbrain", OOM, ranks=1, first=hide)
    assert story(run.finish("completed")) == [CUT, DONE] and toy.redone() == [0]
