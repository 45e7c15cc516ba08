"""The probe's guard against non-finite weights. Each scenario is a forked child, so torch is imported only once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clusterrun.probe import slot as slots
from tests.probe.programs import BOOT

SCENARIOS = Path(__file__).with_name("diverging.py")
REFUSED = {  # the occasion, the step, and the last finite checkpoint
    "saves_in_place": ("save", 13, "last.pt"),
    "saves_a_whole_model": ("save", 13, "last.pt"),
    "saves_a_list_of_tensors": ("save", 13, ""),
    "saves_and_renames": ("save", 13, "last.pt"),
    "saves_through_memory": ("save", 13, "last.pt"),
    "saves_safetensors": ("save", 13, "last.safetensors"),
    "saves_distributed": ("save", 13, "last"),
    "saves_on_a_thread": ("save", 13, "last.pt"),
    "saves_on_sigterm": ("save", 13, "last.pt"),
    "saves_after_its_optimizer_is_gone": ("save", 13, ""),
    "truncates_first": ("removal", 13, "last.pt"),
    "prunes_first": ("removal", 13, "10/model.pt"),
    "one_value_overflows_in_the_last_step": ("save", 20, "last.pt"),
    "a_masked_parameter_diverges": ("save", 13, "last.pt"),
    "has_no_optimizer": ("save", 20, "last.pt"),
    "has_a_compiled_optimizer": ("save", 13, "last.pt"),
    "has_no_time_for_full_readings": ("save", 13, "last.pt"),
    "moves_its_weights_in_each_step": ("save", 13, "last.pt"),
}
HEALTHY = [
    "skips_steps_with_a_scaler",
    "has_every_kind_of_parameter",
    "masks_a_choice_later",
    "searches_and_saves_the_best",
    "finds_a_learning_rate",
    "finds_a_learning_rate_on_a_copy",
    "rolls_back_and_saves_the_bad_batch",
    "swaps_and_frees_its_parameters",
    "uses_files_as_ever",
]
OTHERS = [
    "trains_on",
    "ends_with_them",
    "trains_once_and_saves_its_best",
    "loads_diverged_weights",
    "only_reports",
    "is_large",
]


def play(folder, names):
    """By scenario: its exit status, what its slot says, and its folder."""
    channel = folder / "channel"
    channel.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CLUSTERRUN_", "SLURM_"))}
    env |= {"CLUSTERRUN_CHANNEL": str(channel), "PYTHONPATH": str(BOOT), "CLUSTERRUN_ON_NAN": "stop"}
    env["OMP_NUM_THREADS"] = "1"
    done = subprocess.run([sys.executable, SCENARIOS, *names], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    found = [slots.Slot.from_buffer_copy(file.read_bytes()) for file in channel.glob("*.slot")]
    findings = {slot.pid: json.loads(slot.read("divergence") or "null") for slot in found}
    ends = json.loads((folder / "ends.json").read_text())
    return {name: (status, findings[pid], folder / name) for name, (pid, status) in ends.items()}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return play(tmp_path_factory.mktemp("scenarios"), [*REFUSED, *HEALTHY, *OTHERS])


def is_finite(checkpoint):
    import torch
    from safetensors.torch import load_file

    from clusterrun.probe.divergence.finite_values import tensors_in

    if checkpoint.is_dir():
        import torch.distributed.checkpoint as dcp

        contents = {"1.bias": torch.zeros(1)}
        dcp.load(contents, checkpoint_id=checkpoint, no_dist=True)
    elif checkpoint.suffix == ".safetensors":
        contents = load_file(checkpoint)
    else:
        contents = torch.load(checkpoint, weights_only=False)
    tensors = [tensor for key, tensor in tensors_in(contents) if key != "mask"]
    return tensors and all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_save_of_diverged_weights_never_begins(played):
    for name, (occasion, step, checkpoint) in REFUSED.items():
        status, finding, folder = played[name]
        assert status == 1 and finding, name
        path = str(folder / checkpoint) if checkpoint else ""
        assert (finding["occasion"], finding["step"], finding["checkpoint"]) == (occasion, step, path), name
        assert not checkpoint or is_finite(folder / checkpoint), name
    assert played["saves_in_place"][1]["finite_step"] == 12
    assert played["has_no_time_for_full_readings"][1]["finite_step"] == 0


def test_healthy_programs_that_have_non_finite_values_are_left_alone(played):
    assert {name: played[name][:2] for name in HEALTHY} == dict.fromkeys(HEALTHY, (0, None))


def test_without_a_save_it_is_told_to_the_supervisor(played):
    for name, occasion in (
        ("trains_on", "training"),
        ("ends_with_them", "exit"),
        ("trains_once_and_saves_its_best", "exit"),
    ):
        status, finding, _ = played[name]
        assert (status, finding["occasion"], finding["step"]) == (0, occasion, 13)
    assert played["loads_diverged_weights"][1]["from_start"]


def test_report_lets_the_save_through(played):
    status, finding, folder = played["only_reports"]
    assert (status, finding["occasion"], finding["checkpoint"]) == (0, "save", str(folder / "10.pt"))
    assert not is_finite(folder / "30.pt")


def test_a_large_model_is_read_seldom(played):
    assert played["is_large"][:2] == (0, None)
    assert 1 <= int((played["is_large"][2] / "readings").read_text()) < 40  # in 400 steps


@pytest.mark.gpu
def test_on_a_gpu_no_step_waits_and_the_step_is_named(tmp_path):
    import torch

    if torch.cuda.device_count() < 1:
        pytest.skip("needs a GPU")
    played = play(tmp_path, ["diverges_on_a_gpu", "captures_a_graph"])
    status, finding, folder = played["diverges_on_a_gpu"]
    assert (status, finding["step"], finding["checkpoint"]) == (1, 113, str(folder / "last.pt"))
    assert played["captures_a_graph"][:2] == (0, None)
