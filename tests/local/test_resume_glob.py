import json

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from clusterrun.probe.restarts.hydra_paths import quoted
from clusterrun.runs.resume_glob import usable_checkpoints
from tests.support.user import DONE, story

READS_ITS_STATE = "import json, sys; print('from', json.load(open(sys.argv[1] + '/state.json')))"


def folders(user, states):
    for step, state in states.items():
        folder = user.folder / f"exp/checkpoint-{step}"
        folder.mkdir(parents=True)
        if state is not None:
            (folder / "state.json").write_text(state)
    return {"glob": "exp/checkpoint-*", "args": "{checkpoint}"}


def test_half_written_folders_are_passed_over(user):
    resume = folders(user, {5: "5", 10: "10", 15: '{"st', 20: None, "25.tmp": "25"})
    run = user.submit(local=True, command=["python", "-c", READS_ITS_STATE], resume=resume)
    assert story(run.finish("completed")) == [("bad_checkpoint", [0], "restart")] * 2 + [DONE]
    assert run.log(attempt=3) == "from 10\n"


def test_an_unrelated_error_stays_one(user):
    resume = folders(user, {10: "10", 15: None})
    run = user.submit(local=True, command=["python", "-c", "open('data/train.csv')"], resume=resume)
    assert story(run.finish("failed")) == [("error", [0], "stop")]


def test_a_folder_counts_again_once_a_file_in_it_is_rewritten(user):
    folders(user, {15: ""})
    damaged = [found.identity for found in usable_checkpoints("exp/*", user.folder, ())]
    assert not usable_checkpoints("exp/*", user.folder, damaged)
    (user.folder / "exp/checkpoint-15/state.json").write_text("15")
    assert usable_checkpoints("exp/*", user.folder, damaged)


PROGRAMS = {
    "hydra": "import hydra\n@hydra.main(version_base=None)\ndef f(c): print(c.path, c.epoch)\nf()",
    "only imports hydra": "import hydra, sys\nprint(*(word.partition('=')[2] for word in sys.argv[1:]))",
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_name_with_a_metric_reaches_the_program(user, kind):
    (user.folder / "train.py").write_text(PROGRAMS[kind])
    (checkpoint := user.folder / "epoch=10-val_loss=0.27.ckpt").touch()
    resume = {"glob": "*.ckpt", "args": "+path={checkpoint} +epoch={checkpoint_number_next}"}
    run = user.submit(local=True, command="python train.py", resume=resume)
    run.finish("completed")
    assert run.log() == f"{checkpoint} 11\n"


@pytest.mark.parametrize("name", ["a=1,b=2", "it's (1) [2] {3}", "a\"b\\'c\\", "${HOME}", "\\${x}", "é #1"])
def test_hydra_reads_back_any_path(name):
    override = OverridesParser.create().parse_override(quoted(f"path=/exp/{name}", f"/exp/{name}"))
    assert OmegaConf.create({"path": override.value()}).path == f"/exp/{name}"


def test_a_run_that_takes_anothers_checkpoint_says_whose(user):
    job = {"command": "mkdir -p exp; touch exp/epoch-3.pt", "resume": {"glob": "exp/epoch-*.pt"}}
    first = json.loads(user.cli("submit", user.job_file(**job), "--local", "--wait", "--json").stdout)
    assert first["foreign_checkpoint"] is None
    whose = f"{user.folder}/exp/epoch-3.pt, which {first['id']} wrote"

    def shows(text, output):
        return "".join(text.split()) in "".join(output.split())

    done = user.cli("submit", user.job_file(**job | {"command": "true"}), "--local", "--wait", "--json")
    second = json.loads(done.stdout)
    assert shows(f"resume.glob already matches {whose}", done.stderr)
    assert second["foreign_checkpoint"] == str(user.folder / "exp/epoch-3.pt")
    for view in ("status", "explain"):
        assert shows(whose, user.cli(view, second["id"]).stdout)
    assert shows("a checkpoint not its own", user.cli("status", env={"COLUMNS": "250"}).stdout)

    (user.folder / "exp/epoch-4.pt").touch()
    assert shows("epoch-4.pt, so this new run", user.cli("submit", "job.yaml", "--local", "--dry-run").stderr)
