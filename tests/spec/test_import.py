import subprocess
from pathlib import Path

import pytest

from clusterrun.errors import BadInput
from clusterrun.importer.convert import import_sbatch
from clusterrun.spec.shell.placeholders import command_argv

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def imported(desk):
    def convert(script):
        path = desk.folder / "old.sbatch"
        path.write_bytes(script if isinstance(script, bytes) else f"#!/bin/bash\n{script}\n".encode())
        result = import_sbatch(path)
        return desk.plan(result.text).job, "\n".join(result.notes)

    return convert


def test_a_data_parallel_script_asks_slurm_for_the_same(desk):
    result = import_sbatch(SCRIPTS / "data_parallel.sbatch")
    job = desk.plan(result.text).job
    assert (job.name, job.launch, job.setup) == ("asr-fr", "self", ("module load 2021", "source activate sb"))
    assert job.command.startswith("CUDA_LAUNCH_BLOCKING=1 python -u ~/train.py hparams/fr.yaml \\\n")
    assert set(desk.directives(result.text)) >= {
        *("--partition=gpu", "--nodes=1", "--ntasks-per-node=1", "--gres=gpu:v100:4", "--cpus-per-task=12"),
        *("--mem=32000M", "--time=3-00:15:00", "--mail-type=END,FAIL"),
    }
    assert job.sbatch == {"mail-type": "END,FAIL"}
    assert [note.partition(":")[0] for note in result.notes] == ["line 10", "line 12", "line 17", "line 17", "line 20"]
    assert "# Transducer on French, one node\n" in result.text


def test_torchrun_becomes_ranks_that_share_the_nodes_cpus(imported):
    job, notes = imported((SCRIPTS / "torchrun.sbatch").read_bytes())
    assert job.command == 'python train.py --lr 3e-4 --name "long run"'
    assert (job.launch, job.tasks_per_node, job.world_size, job.resources.cpus_per_task) == ("ranks", 4, 8, 4)
    assert job.setup[-1] == "if [ -f env.sh ]; then\n    source env.sh\nfi"
    assert "--cpu-bind=none" in notes
    assert "--rdzv-endpoint" in notes


def test_a_script_from_windows_imports_alike(imported):
    script = (SCRIPTS / "data_parallel.sbatch").read_bytes()
    assert imported(b"\xef\xbb\xbf" + script.replace(b"\n", b"\r\n")) == imported(script)


SHAPES = {  # the script; launch, nodes, tasks and GPUs on a node, CPUs of a task
    "#SBATCH -N 2 -n 8 --gres gpu:4 -c3\nsrun python a.py": ("ranks", 2, 4, 4, 3),
    "#SBATCH --ntasks=8 --tasks-per-node=4 --gpus-per-task=1\nsrun python a.py": ("ranks", 2, 4, 4, None),
    "#SBATCH -N2 -G a100:8 --ntasks-per-gpu=1\nsrun python a.py": ("ranks", 2, 4, 4, None),
    "#SBATCH --gres=gpu\npython a.py": ("ranks", 1, 1, 1, None),
    "#SBATCH -n 4 -c 2\npython a.py": ("self", 1, 1, 0, 8),
    "#SBATCH -N2 --gres=gpu:4 -c 8\nsrun python a.py": ("self", 2, 1, 4, 8),
    "#SBATCH -N2 --gres=gpu:4\nsrun -n8 -c 2 python a.py": ("ranks", 2, 4, 4, 2),
    "#SBATCH --gres=gpu:4 -c8\ntorchrun --standalone --nproc-per-node 2 a.py": ("ranks", 1, 2, 4, 4),
    "#SBATCH --gres=gpu:4\ntorchrun --nproc-per-node=gpu a.py": ("ranks", 1, 4, 4, None),
    "#SBATCH --gres=gpu:4\ntorchrun $ARGS a.py": ("self", 1, 1, 4, None),
    "#SBATCH --gres=gpu:4\naccelerate launch a.py": ("self", 1, 1, 4, None),
    "#SBATCH --gres=gpu:4\nsrun apptainer exec a.sif torchrun a.py": ("self", 1, 1, 4, None),
}


@pytest.mark.parametrize("script", SHAPES)
def test_shape(imported, script):
    job, _ = imported(script)
    asked = job.resources
    assert (job.launch, asked.nodes, job.tasks_per_node, asked.gpus_per_node, asked.cpus_per_task) == SHAPES[script]


COMMANDS = {
    "A=1 srun -l --mpi pmix -K python a.py -n 3": "A=1 python a.py -n 3",
    "srun --het-group 0 --accel-bind g python a.py": "python a.py",
    "cd x && srun -u ./run.sh > log 2>&1": "cd x && ./run.sh > log 2>&1",
    "srun python a.py 2>&1 | tee log": "set -o pipefail\npython a.py 2>&1 | tee log",
    "srun python a.py &\nwait": "python a.py",
    "python a.py \\ \n  --lr 1": "python a.py \\\n  --lr 1",
    "torchrun -m pkg.train --x 1": "python -m pkg.train --x 1",
    "/env/bin/torchrun --no-python ./a": "./a",
    "python3 -u -m torch.distributed.run a.py": "python3 -u a.py",
    "python -m torch.distributed.launch a.py -x": "python a.py --local-rank=$LOCAL_RANK -x",
    "python prepare.py\npython train.py\npython score.py": "python train.py",
    "srun cp a /tmp\npython a.py\npython -c 'print(1)'\nsrun hostname": "python a.py",
    "f() {\n  python b.py\n}\n./program\necho done": "./program",
    "python - <<END\nprint(1)\n\nEND\necho done": "python - <<END\nprint(1)\n\nEND",
    "for x in 1 2; do\n  python a.py $x\ndone": "for x in 1 2; do\n  python a.py $x\ndone",
    "#SBATCH --wrap='python a.py'": "python a.py",
}


@pytest.mark.parametrize("script", COMMANDS)
def test_command(imported, script):
    assert imported(script)[0].command == COMMANDS[script]


NOTED = {
    "ip=$(srun -N1 hostname -i)\npython a.py": "sets MASTER_ADDR",
    "#SBATCH --array=1-4": "line 2: `--array=1-4` is left out",
    "#SBATCH --signal=USR1@60": "times the limit itself",
    "#SBATCH -N 2-4": "becomes 2",
    "#SBATCH -t 5\n#SBATCH -t 6": "line 2: `--time=5` is left out: line 3 overrides it",
    "# SBATCH --mem=1G": "it is disabled",
    "  #SBATCH --mem=1G": "it is disabled",
    "echo\n#SBATCH --mem=1G": "after the first command",
    "#SBATCH --comment='open": "unfinished quote",
    "#SBATCH --mem 1G stray": "`stray` is left out",
    "#SBATCH --mem": "`--mem` is left out",
    "#SBATCH -N 1\n#SBATCH hetjob\n#SBATCH -N 2": "line 4: `#SBATCH -N 2` is left out",
    "#PBS -l nodes=1": "not SLURM's",
    "#SBATCH -N2": "first node alone",
    "trap 'scontrol requeue $SLURM_JOB_ID' USR1": "handles signals",
    "rm -rf out": "runs again in each new allocation",
    "OUT=out/$SLURM_JOB_ID": "changes on a restart",
    "CONFIG=$1": "the script's arguments",
    "python prepare.py": "is in setup, unwatched",
}


@pytest.mark.parametrize("lines", NOTED)
def test_nothing_is_dropped_silently(imported, lines):
    assert NOTED[lines] in imported(f"{lines}\npython train.py")[1]


def test_directives_keep_their_values(imported):
    job, notes = imported(
        "#SBATCH --comment 'a # b' --exclusive -C \"x|y\" # why\n#SBATCH --gres=gpu:1,nvme:9 --no-requeue\n"
        "#SBATCH --container-image a.sqsh --job-name=null\npython a.py"
    )
    assert (job.name, notes) == ("null", "")
    assert job.sbatch == {
        **{"comment": "a # b", "exclusive": True, "constraint": "x|y", "gres": "nvme:9"},
        **{"requeue": False, "container-image": "a.sqsh"},
    }


def test_the_program_gets_the_arguments_that_it_got_before(desk, imported):
    script = "NAME='a: b'\nARGS=(\n  --x \"$NAME\"\n)\nARGS+=(é)\ncd $SLURM_SUBMIT_DIR\n./show \"${ARGS[@]}\" \\\n  '#'"
    (desk.folder / "show").write_text("#!/bin/bash\nprintf '<%s>' \"$@\"\n")
    (desk.folder / "show").chmod(0o755)
    job, _ = imported(script)
    (desk.folder / "command.sh").write_text(command_argv(job.command, {})[-1])

    after = desk.run(desk.job_file.read_text(), 'cd "$CLUSTERRUN_WORKDIR" && bash command.sh')

    environment = {"SLURM_SUBMIT_DIR": desk.folder}
    before = subprocess.check_output(["/bin/bash", desk.folder / "old.sbatch"], env=environment, text=True)
    assert after.stdout == before == "<--x><a: b><é><#>"


def test_a_value_that_submit_would_refuse_is_noted(tmp_path):
    (tmp_path / "old.sbatch").write_text("#SBATCH --time=$LIMIT\npython a.py")
    assert "resources.time is '$LIMIT'" in import_sbatch(tmp_path / "old.sbatch").notes[0]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (b"#SBATCH -N1\necho hi", "no line starts a program"),
        (b"#!/usr/bin/env python\nprint(1)", "is not bash"),
        (b"python a.py 'open", "bash can't parse"),
        (b"\n\x1b[31mpython a.py", "old.sbatch:2: holds the unprintable"),
        (b"command: python a.py\n", "is already a job file"),
    ],
)
def test_what_is_no_training_script_is_refused(imported, script, cause):
    with pytest.raises(BadInput, match=cause):
        imported(script)
