"""Runs each script with sbatch, and what `import` made of it with clusterrun. Both must start the same programs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from clusterrun import api
from clusterrun.importer.convert import import_sbatch
from tests.support.manual import code_blocks
from tests.support.waiting import until

STAND_INS = Path(__file__).parents[1] / "spec" / "scripts"

CONVERTED = {
    "arrays, and words that need quotes": """
        NAME='a: "b"'
        ARGS=(--name "$NAME" '*')
        NAME=later
        if [ -z "$NOTHING" ]; then
            ARGS+=(--fp16)
        fi
        declare -A RATES=([small]=1e-3)
        python train.py "${ARGS[@]}" ${RATES[small]} "$NAME" '#' é \\
            {a,b} '$NAME' ${#ARGS[@]}  # a comment
        python score.py "${ARGS[1]}"
    """,
    "lines that fail": """
        grep -c nothing /dev/null
        read -r -d '' NOTE <<END
        two words
        END
        cd nowhere
        python prepare.py --fail
        python train.py "$NOTE"
        python score.py --fail
        python score.py again
    """,
    "the job's name and folder": """
        #SBATCH --job-name="my conformer" --gres=gpu:2
        OUT="exp/$SLURM_JOB_NAME"
        mkdir -p "$OUT" && cd "$OUT" && python $SLURM_SUBMIT_DIR/train.py "${SLURM_JOB_NAME}_1" && python ../../score.py
    """,
    "torchrun on two nodes": """
        #SBATCH --nodes=2 --ntasks-per-node=1 --gres=gpu:2 --cpus-per-task=4
        export MASTER_PORT=1234 SEEN=$SLURM_CPUS_PER_TASK
        GPUS=2
        srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $GPUS --master_port $MASTER_PORT \\
            train.py $SLURM_NTASKS $((SLURM_CPUS_PER_TASK / GPUS)) $MASTER_PORT $SLURM_NODEID
        python score.py $SLURM_NNODES
    """,
    "torchrun that stays": """
        #SBATCH --cpus-per-task=2
        torchrun --nproc_per_node ${RANKS:-2} train.py $SLURM_CPUS_PER_TASK
    """,
    "srun's tasks": """
        #SBATCH --nodes=2 --ntasks-per-node=2
        set -euo pipefail
        export WORLD_SIZE=$SLURM_NTASKS
        SEEN=prefix srun -l python train.py $SLURM_PROCID $WORLD_SIZE $SLURM_NTASKS 2>&1 | tee -a log &
        wait
    """,
    "a lone process, which is no rank": """
        #SBATCH --gres=gpu:2
        set -a; source settings.sh; set +a
        export CUDA_VISIBLE_DEVICES=1
        SIZE=8
        python train.py --devices --rank $SIZE $FROM_SETTINGS
        exit
        python score.py
    """,
    "a login shell": """
        #!/bin/bash -l
        $PYTHON_FOLDER/python train.py $FROM_PROFILE
    """,
}

TOO_CLEVER = {
    "a function": """
        #SBATCH --ntasks-per-node=2
        go() {
            srun python train.py --seed "$1"
        }
        go 7
    """,
    "torchrun in a string": """
        #SBATCH --nodes=2 --gres=gpu:2
        CMD="torchrun --nnodes 2 --nproc_per_node 2 train.py --tasks $SLURM_NNODES"
        srun bash -c "$CMD"
    """,
    "a loop": """
        #SBATCH --cpus-per-task=2
        for seed in 1 2; do
            torchrun --nproc-per-node 2 train.py $seed $SLURM_CPUS_PER_TASK
        done
    """,
}


@pytest.fixture
def make_project(tmp_path, monkeypatch):
    """Makes a folder that holds a script and the stand-ins for its programs."""
    home = tmp_path / "home"
    (home / "bin").mkdir(parents=True)
    shutil.copy(STAND_INS / "torchrun.py", home / "bin" / "torchrun")
    (home / "bin" / "torchrun").chmod(0o755)
    python_folder = Path(shutil.which("python")).parent
    (home / ".bash_profile").write_text(f"FROM_PROFILE=yes PYTHON_FOLDER={python_folder}\n")
    (home / ".profile").write_text("FROM_PROFILE='bash reads only the first profile'\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")

    def make(script):
        folder = tmp_path / f"project-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for name in ("prepare", "train", "score"):
            shutil.copy(STAND_INS / "recording.py", folder / f"{name}.py")
        (folder / "settings.sh").write_text("FROM_SETTINGS=1\n")
        text = "\n".join(line.removeprefix(" " * 8) for line in script.strip().split("\n"))
        (folder / "old.sbatch").write_text(text if text.startswith("#!") else f"#!/bin/bash\n{text}\n")
        return folder

    return make


def sbatch(folder):
    subprocess.run(["sbatch", "--quiet", "old.sbatch"], cwd=folder, check=True)


def starts_in(folder):
    """What each program saw, in the order of their starts."""
    record = folder / "starts.jsonl"
    text = record.read_text().replace(str(folder), ".") if record.exists() else ""
    return [json.loads(line) for line in text.splitlines()]


def assert_the_same_starts(slurm, pairs):
    until(lambda: not slurm.queue())
    by_script = {name: starts_in(first) for name, (first, _) in pairs.items()}
    by_clusterrun = {name: starts_in(second) for name, (_, second) in pairs.items()}
    assert all(by_script.values()), by_script
    assert by_clusterrun == by_script


@pytest.mark.filterwarnings("ignore:.*no request for CPUs")
def test_the_job_starts_what_the_script_started(slurm, make_project):
    from_the_manual = {"the manual's": code_blocks("An example", "bash", page="import.md")[0]}
    pairs = {}
    runs = {}
    for name, script in (CONVERTED | from_the_manual).items():
        pairs[name] = (make_project(script), make_project(script))
        for_sbatch, for_clusterrun = pairs[name]
        imported = import_sbatch(for_clusterrun / "old.sbatch")
        assert imported.unsettled == (), name
        (for_clusterrun / "job.yaml").write_text(imported.text)
        sbatch(for_sbatch)
        runs[name] = api.submit(for_clusterrun / "job.yaml")

    assert_the_same_starts(slurm, pairs)
    assert {name: api.status(run).state.value for name, run in runs.items()} == dict.fromkeys(runs, "completed")


def test_the_changed_line_starts_what_the_old_one_started(slurm, make_project):
    pairs = {}
    for name, script in TOO_CLEVER.items():
        pairs[name] = (make_project(script), make_project(script))
        path = pairs[name][1] / "old.sbatch"
        change = import_sbatch(path).line_change
        lines = path.read_text().split("\n")
        assert change.old in lines[change.line - 1]
        path.write_text(path.read_text().replace(change.old, change.new))
        for folder in pairs[name]:
            sbatch(folder)

    assert_the_same_starts(slurm, pairs)
