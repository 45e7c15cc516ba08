"""Whatever stops a run, it goes on from its last step, and ends as an undisturbed one does."""

import os
import resource
import signal
import sys
import threading
import time

import psutil
import pytest
import torch

from clusterrun.probe.program import PLANNED_STOP_STATUS
from clusterrun.training.checkpoint import folder as checkpoint_folder
from tests.training.experiment import STEPS, Experiment, at
from tests.training.ranks import hang, wait_until

HALF = {"batch_size": 4, "accumulation": 2}


def assert_ends_as(undisturbed, experiment, resumed, tolerance=1e-5, **settings):
    result = experiment.finish(**settings)
    assert result["resumed"] == resumed
    assert experiment.samples_by_step() == undisturbed["samples"]
    torch.testing.assert_close(result["weights"], undisturbed["weights"], rtol=0, atol=tolerance)
    return result


def hang_then_rescue(experiment, number, rescuer, culprit=1, **settings):
    flag = experiment.folder / f"hung-{number}"
    with experiment.start(at("forward", [culprit], number, lambda: (flag.touch(), hang())), **settings) as ranks:
        wait_until(lambda: flag.exists() and ranks.slot(rescuer).rescuable_position == number - 1)
        assert ranks.rescue(rescuer) == ""
        assert ranks.slot(rescuer).saved_position == number - 1
        return ranks.slot(rescuer).total_position


def run_out_of_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data, resource.RLIM_INFINITY))
    torch.empty(1 << 30)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_stuck_in_the_all_reduce_rescues_the_last_step_exactly(experiment, undisturbed):
    assert hang_then_rescue(experiment, 7, rescuer=0) == STEPS
    assert experiment.saved_steps() == [6]
    assert_ends_as(undisturbed, experiment, resumed=6, tolerance=0)


def test_two_shrinks_in_a_row_the_second_at_an_epochs_last_step(experiment, undisturbed):
    hang_then_rescue(experiment, 3, rescuer=1)
    hang_then_rescue(experiment, 8, rescuer=1, culprit=0, **HALF)
    result = assert_ends_as(undisturbed, experiment, resumed=7, batch_size=2, accumulation=4)
    assert result["notes"] == ""


def test_buffers_and_dropout_are_exact_from_any_rank_and_a_shrink_is_called_inexact(tmp_path):
    plain, hung, shrunk = (Experiment(tmp_path / name, batch_statistics=True) for name in "abc")
    undisturbed = {**plain.finish(), "samples": plain.samples_by_step()}
    for experiment in hung, shrunk:
        hang_then_rescue(experiment, 6, rescuer=1)  # its forward pass has already updated its running means
    assert assert_ends_as(undisturbed, hung, resumed=5, tolerance=0)["notes"] == ""
    assert "BatchNorm now takes its statistics from micro-batches of 4" in shrunk.finish(**HALF)["notes"]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_ranks_peer_saves(experiment, undisturbed, victim):
    with experiment.start(at("forward", [victim], 6, die)) as ranks:
        assert sorted(ranks.statuses()) == [-signal.SIGKILL, 1]
    assert_ends_as(undisturbed, experiment, resumed=5)


def test_of_many_failing_ranks_one_writes(experiment, monkeypatch):
    write = checkpoint_folder._write

    def counted(*arguments):
        (experiment.folder / f"writer-{os.getpid()}").touch()
        write(*arguments)

    monkeypatch.setattr(checkpoint_folder, "_write", counted)
    with experiment.start(at("forward", range(4), 3, lambda: 1 / 0), ranks=4, batch_size=4) as ranks:
        assert ranks.statuses() == [1] * 4
    assert len(list(experiment.folder.glob("writer-*"))) == 1
    assert [path.name for path in (experiment.folder / "checkpoints").iterdir()] == ["step-000000002.pt"]


def test_a_lone_rank_saves_with_no_memory_to_spare(experiment, undisturbed):
    with experiment.start(at("forward", [0], 6, run_out_of_memory), ranks=1, batch_size=16) as ranks:
        assert ranks.statuses() == [1]
        assert "Step 6 did not fit on rank 0, at samples [" in ranks.slot(0).read("notes")
    assert_ends_as(undisturbed, experiment, resumed=5, **HALF)  # on two ranks, too


def test_a_hung_rank_rescues_with_no_memory_to_spare(experiment):
    def swallow():
        try:
            run_out_of_memory()
        except RuntimeError:
            hang()

    with experiment.start(at("forward", [1], 6, swallow)) as ranks:
        wait_until(lambda: ranks.slot(1).ooms)
        assert ranks.rescue(1) == ""
    assert experiment.saved_steps() == [5]


def test_a_rank_that_hangs_after_its_optimizer_step_refuses_and_its_peer_saves(experiment, undisturbed):
    flag = experiment.folder / "hung"
    with experiment.start(at("stepped", [0], 6, lambda: (flag.touch(), hang()))) as ranks:
        wait_until(lambda: flag.exists() and ranks.slot(1).rescuable_position == 6)
        assert ranks.slot(0).rescuable_position < 0
        assert "step 6, which was not committed" in ranks.rescue(0)
        assert ranks.rescue(1) == ""
    assert_ends_as(undisturbed, experiment, resumed=6, tolerance=0)


def test_an_error_after_the_optimizer_step_leaves_the_periodic_checkpoint_and_says_so(experiment, undisturbed):
    with experiment.start(at("stepped", [0, 1], 7, lambda: 1 / 0), checkpoint_every_steps=5) as ranks:
        assert ranks.statuses() == [1, 1]
        assert "could not save step 6 after ZeroDivisionError" in ranks.slot(0).read("notes")
    assert_ends_as(undisturbed, experiment, resumed=5, tolerance=0)


def test_a_step_that_was_committed_early_survives_an_error_in_validation(experiment, undisturbed):
    def validate(place, _rank, step, _model):
        if place == "stepped" and step.ends_epoch:
            step.commit()
            raise RuntimeError("in validation")

    with experiment.start(validate) as ranks:
        assert ranks.statuses() == [1, 1]
    assert_ends_as(undisturbed, experiment, resumed=4, tolerance=0)


def test_weights_that_the_program_overwrote_are_not_saved(experiment):
    def overwrite(place, _rank, step, model):
        if place == "reduced" and step.number == 3:
            model.load_state_dict({name: value * 0 for name, value in model.state_dict().items()})
            raise RuntimeError("with other weights loaded")

    with experiment.start(overwrite) as ranks:
        assert ranks.statuses() == [1, 1]
        assert "changed its parameters since step 2" in ranks.log(0)
    assert experiment.saved_steps() == []


def test_a_rank_that_wakes_during_the_rescue_waits_for_it(experiment, undisturbed, monkeypatch):
    writing, write = threading.Event(), checkpoint_folder._write
    flag = experiment.folder / "hung"

    def write_once_the_trainer_waits(*arguments):
        writing.set()
        main = threading.main_thread().ident
        wait_until(lambda: sys._current_frames()[main].f_code.co_name == "begin_change")
        write(*arguments)

    def fault(place, rank, step, _model):
        if (place, rank, step.number) == ("forward", 1, 6):
            flag.touch()
            writing.wait()
        elif (place, step.number) == ("forward", 7):
            hang()

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_folder, "_write", write_once_the_trainer_waits)
        with experiment.start(fault) as ranks:
            wait_until(flag.exists)
            assert ranks.rescue(1) == ""
            wait_until(lambda: ranks.slot(1).position == 6)
    assert_ends_as(undisturbed, experiment, resumed=5, tolerance=0)


def test_a_stop_that_one_rank_hears_of_stops_all_at_the_same_step(experiment, undisturbed):
    flag = experiment.folder / "asked"
    with experiment.start(at("forward", [1], 6, lambda: wait_until(flag.exists))) as ranks:
        wait_until(lambda: ranks.slot(1).position == 5)
        ranks.slot(1).stop_requested = 1
        flag.touch()
        assert ranks.statuses() == [PLANNED_STOP_STATUS] * 2
        assert [ranks.slot(rank).position for rank in (0, 1)] == [6, 6]
    assert_ends_as(undisturbed, experiment, resumed=6, tolerance=0)


def test_sigterm_to_every_process_loader_workers_included_leads_to_a_checkpoint(tmp_path, undisturbed):
    experiment = Experiment(tmp_path, options={"num_workers": 1})
    flag = tmp_path / "signalled"
    with experiment.start(at("forward", [1], 6, lambda: wait_until(flag.exists))) as ranks:
        wait_until(lambda: ranks.slot(0).position == ranks.slot(1).position == 5)
        workers = [child for rank in ranks.processes for child in psutil.Process(rank.pid).children()]
        ranks.signal(signal.SIGTERM)
        flag.touch()
        assert ranks.statuses() == [PLANNED_STOP_STATUS] * 2
        assert "DataLoader worker" not in ranks.log(0) + ranks.log(1)
        assert len(workers) == 2
        assert not psutil.wait_procs(workers, timeout=60)[1]
    saved = experiment.saved_steps()[-1]
    assert saved >= 5  # 6, unless the machine is so busy that the side threads come first
    assert_ends_as(undisturbed, experiment, resumed=saved, tolerance=0)


def test_sigterm_during_a_hang_leads_to_a_checkpoint_too(experiment, undisturbed):
    with experiment.start(at("forward", [1], 6, hang)) as ranks:
        wait_until(lambda: ranks.slot(0).position == ranks.slot(1).position == 5)
        os.kill(ranks.processes[0].pid, signal.SIGTERM)  # inside the all-reduce, it runs no handler
        assert wait_until(lambda: ranks.processes[0].exitcode) == PLANNED_STOP_STATUS
        assert ranks.slot(0).sigterms == 1  # by which the supervisor tells this exit from an error
    assert_ends_as(undisturbed, experiment, resumed=5, tolerance=0)


def test_only_rank_0s_clock_times_a_periodic_checkpoint(experiment):
    def jump(place, rank, step, _model):
        if place == "stepped" and step.number == (5, 2)[rank]:
            real = time.monotonic
            time.monotonic = lambda: real() + 4000

    with experiment.start(jump, checkpoint_every_seconds=3600) as ranks:
        ranks.results()
    assert experiment.saved_steps() == [6, STEPS]


def test_a_finished_run_does_nothing_more_unless_it_is_given_more_epochs(experiment, undisturbed):
    experiment.options = {"epochs": 2}
    weights = experiment.finish()["weights"]
    again = experiment.finish()
    assert (again["resumed"], experiment.saved_steps()) == (8, [8])
    torch.testing.assert_close(again["weights"], weights, rtol=0, atol=0)
    experiment.options = {}
    assert_ends_as(undisturbed, experiment, resumed=8, tolerance=0)


def test_another_effective_batch_loses_no_sample_and_is_noted(experiment):
    experiment.options = {"epochs": 1}
    hang_then_rescue(experiment, 2, rescuer=0)
    assert "The effective batch changed from 16 to 15" in experiment.finish(ranks=3, batch_size=5)["notes"]
    assert sorted(i for samples in experiment.samples_by_step().values() for i in samples) == list(range(49))


def test_a_damaged_checkpoint_falls_back_and_none_at_all_fails_on_every_rank(experiment, undisturbed):
    experiment.finish(checkpoint_every_steps=5)
    folder = experiment.folder / "checkpoints"
    (folder / "step-000000012.pt").write_bytes(b"")
    result = assert_ends_as(undisturbed, experiment, resumed=10, tolerance=0)
    assert "A damaged checkpoint was set aside, and an earlier one is used: step-000000012.pt" in result["notes"]

    for path in folder.glob("*.pt"):
        path.write_bytes(path.read_bytes()[:-100])
    with experiment.start() as ranks:
        assert ranks.statuses() == [1, 1]
        assert all("no checkpoint can be loaded" in ranks.log(rank).splitlines()[-1] for rank in (0, 1))
