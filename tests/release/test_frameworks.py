"""Each framework's checkpoint, written under a release's integration in mid-epoch, resumes exactly."""

import json

import pytest

from tests.release.storage import unpack
from tests.release.surface import broken_calls
from tests.support.user import Run

SAMPLES_IN_THE_CHECKPOINT = 2 * 8


def test_each_framework_ends_as_an_undisturbed_run_after_a_shrink(user, release):
    expected = unpack(release, "frameworks", user.folder)
    user.runs.append(Run(user, user.folder / "run"))
    user.cli("submit", "frameworks.yaml", "batch.size=4", "batch.accumulation=2", "--local", "--run-dir", "run")
    user.runs[-1].finish("completed")

    results = json.loads((user.folder / "result.json").read_text())
    assert list(results) == list(expected) == ["speechbrain", "lightning", "huggingface"]
    for name, undisturbed in expected.items():
        result = results[name]
        assert result["samples"] == undisturbed["samples"][SAMPLES_IN_THE_CHECKPOINT:], name
        assert result["last_step"] == undisturbed["last_step"], name
        assert result["weights"] == pytest.approx(undisturbed["weights"], abs=1e-5), name
        assert broken_calls(undisturbed["parameters"], result["parameters"], name) == []
