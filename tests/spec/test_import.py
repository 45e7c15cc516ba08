"""What `import` writes, marks and notes. tests/slurm/test_import_side_by_side.py runs what it writes."""

from pathlib import Path

import pytest
import yaml

from clusterrun.errors import BadInput
from clusterrun.importer.convert import import_sbatch
from tests.support.manual import code_blocks

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def convert(desk, monkeypatch):
    """Imports a script. One given as text gets a first line, so that its own begin with line 2."""
    monkeypatch.chdir(desk.folder)

    def convert(script):
        path = desk.folder / "old.sbatch"
        path.write_bytes(script if isinstance(script, bytes) else f"#!/bin/bash\n{script}\n".encode())
        return import_sbatch(path)

    return convert


@pytest.fixture
def imported(desk, convert):
    """The job for a script of which nothing is unsettled."""

    def job_for(script):
        result = convert(script)
        assert result.unsettled == ()
        assert result.line_change is None
        return desk.plan(result.text).job

    return job_for


def test_a_data_parallel_script_asks_slurm_for_the_same(desk):
    result = import_sbatch(SCRIPTS / "data_parallel.sbatch")
    job = desk.plan(result.text).job
    assert (job.name, job.launch, job.setup[1:]) == ("asr-fr", "self", ("module load 2021", "source activate sb"))
    assert job.command.startswith("CUDA_LAUNCH_BLOCKING=1 python -u ~/train.py hparams/fr.yaml \\\n")
    assert set(desk.directives(result.text)) >= {
        *("--partition=gpu", "--nodes=1", "--ntasks-per-node=1", "--gres=gpu:v100:4", "--cpus-per-task=12"),
        *("--mem=32000M", "--time=3-00:15:00", "--mail-type=END,FAIL"),
    }
    assert job.sbatch == {"mail-type": "END,FAIL"}
    assert result.notes == ("line 17: to let `--batch_size 32` shrink, write {batch_size} there and set batch.size.",)
    assert "# Transducer on French, one node\n" in result.text


def test_torchrun_becomes_ranks_that_share_the_nodes_cpus(imported):
    job = imported((SCRIPTS / "torchrun.sbatch").read_bytes())
    assert job.command == 'python train.py --lr 3e-4 --name "long run"'
    assert (job.launch, job.tasks_per_node, job.world_size, job.resources.cpus_per_task) == ("ranks", 4, 8, 4)
    assert job.setup[-1] == "if [ -d .venv ]; then\n    source .venv/bin/activate\nfi"


def test_a_script_from_windows_imports_alike(convert):
    script = (SCRIPTS / "data_parallel.sbatch").read_bytes()
    assert convert(b"\xef\xbb\xbf" + script.replace(b"\n", b"\r\n")) == convert(script)


def test_the_manual_shows_what_is_written(convert):
    (script,) = code_blocks("An example", "bash", page="import.md")
    (job_file,) = code_blocks("An example", page="import.md")
    assert convert(script.encode()).text == job_file


SHAPES = {  # the script; launch, nodes, tasks and GPUs on a node, CPUs of a task
    "#SBATCH -N 2 -n 8 --gres gpu:4 -c3\nsrun python a.py": ("ranks", 2, 4, 4, 3),
    "#SBATCH --ntasks=2 --tasks-per-node=1 --gpus-per-task=1\nsrun python a.py": ("ranks", 2, 1, 1, None),
    "#SBATCH -N2 -G a100:8 --ntasks-per-node=4\nsrun python a.py": ("ranks", 2, 4, 4, None),
    "#SBATCH --gres=gpu\npython a.py": ("self", 1, 1, 1, None),
    "#SBATCH -n 4 -c 2\npython a.py": ("self", 1, 1, 0, 8),
    "#SBATCH -N2 --gres=gpu:4 -c 8\nsrun python a.py": ("self", 2, 1, 4, 8),
    "#SBATCH -N2 --gres=gpu:4\nsrun -n8 -c 2 python a.py": ("ranks", 2, 4, 4, 2),
    "#SBATCH -N2 --gres=gpu:4\nsrun -n $((SLURM_NNODES * 4)) python a.py": ("ranks", 2, 4, 4, None),
    "#SBATCH --gres=gpu:4 -c8\ntorchrun --standalone --nproc-per-node 2 a.py": ("ranks", 1, 2, 4, 4),
    "#SBATCH --gres=gpu:4\ntorchrun --nproc-per-node=gpu a.py": ("ranks", 1, 4, 4, None),
    "#SBATCH --gres=gpu:4\ntorchrun --nproc-per-node=$SLURM_GPUS_ON_NODE a.py": ("ranks", 1, 4, 4, None),
    "#SBATCH --gres=gpu:4\naccelerate launch a.py": ("self", 1, 1, 4, None),
    "#SBATCH --gres=gpu:4\nsrun apptainer exec a.sif torchrun a.py": ("self", 1, 1, 4, None),
}


@pytest.mark.parametrize("script", SHAPES)
def test_shape(imported, script):
    job = imported(script)
    asked = job.resources
    assert (job.launch, asked.nodes, job.tasks_per_node, asked.gpus_per_node, asked.cpus_per_task) == SHAPES[script]


@pytest.mark.parametrize(
    "script",
    [
        "torchrun $ARGS a.py",
        "torchrun --nproc-per-node $UNKNOWN a.py",
        "N=2\nif true; then N=4; fi\ntorchrun --nproc-per-node $N a.py",
        "N=2\n[ -e small ] || N=4\ntorchrun --nproc-per-node $N a.py",
        "N=2\nmore() { N=4; }\nmore\ntorchrun --nproc-per-node $N a.py",
        "N=2\nsource settings.sh\ntorchrun --nproc-per-node $N a.py",
        "N=2 true\ntorchrun --nproc-per-node $N a.py",
        "torchrun --run-path a.py",
        "torchrun a.py '--id=${local_rank}'",
        "WORLD_SIZE=1 torchrun --nproc-per-node 2 a.py",
        "#SBATCH --gres=gpu:4\nCUDA_VISIBLE_DEVICES=0,1 torchrun --nproc-per-node gpu a.py",
        "python -O -m torch.distributed.run a.py",
    ],
)
def test_torchrun_stays_where_its_ranks_are_not_certain(desk, imported, script):
    (desk.folder / "settings.sh").write_text("N=4\n")
    job = imported(script)
    assert (job.launch, job.command) == ("self", script.split("\n")[-1])


COMMANDS = {
    "A=1 srun -l -K --cpu-bind none -W 60 python a.py -n 3": "A=1 python a.py -n 3",
    "cd x && srun -u ./program >> log 2>&1": "./program >> log 2>&1",
    "srun python a.py 2>&1 | tee log": "set -o pipefail\npython a.py 2>&1 | tee log",
    "srun python a.py &\nwait": "python a.py",
    "python a.py || exit 1": "python a.py",
    "torchrun -m pkg.train --x 1": "python -m pkg.train --x 1",
    "/torchrun/bin/torchrun a.py": "/torchrun/bin/python a.py",
    "/env/bin/torchrun --no-python ./a": "./a",
    "python3 -u -m torch.distributed.run a.py": "python3 -u a.py",
    "python -m torch.distributed.launch a.py -x": "python a.py --local-rank=$LOCAL_RANK -x",
    "python prepare.py\npython train.py\npython score.py": "python train.py",
    "srun cp a /tmp\npython a.py\npython -c 'print(1)'\nkill 1234": "python a.py",
    "f() {\n  python b.py\n}\n./program\necho done": "./program",
    "say()\n{\n  echo $1\n}\nsay a\npython a.py": "python a.py",
    "python - <<END\nprint(1)\n\nEND\necho done": "python - <<END\nprint(1)\n\nEND",
    "PYTHON=/env/bin/python\n$PYTHON a.py": "$PYTHON a.py",
    "set -u\npython a.py $OUT": "set -u\npython a.py $OUT",
    "exec python a.py\npython b.py": "exec python a.py",
    "#SBATCH -c 4\npython a.py $SLURM_CPUS_PER_TASK $SLURM_JOB_ID": "python a.py $SLURM_CPUS_PER_TASK $SLURM_JOB_ID",
    "python a.py $RANDOM ${SLURM_JOB_NAME%.*}": "python a.py $SCRIPT_RANDOM ${SCRIPT_JOB_NAME%.*}",
    "srun env A=1 python a.py": "env A=1 python a.py",
    "P=python\nsrun $P a.py --shell bash": "$P a.py --shell bash",
    "#SBATCH --gres=gpu:1\nsrun --gres=gpu:1 python a.py": "python a.py",
    "python a.py `# why` --b": "python a.py `# why` --b",
    "#SBATCH --wrap='python a.py'": "python a.py",
}


@pytest.mark.parametrize("script", COMMANDS)
def test_command(imported, script):
    assert imported(script).command == COMMANDS[script]


PLACES = {  # the script after `set -e`; the rest of setup, before and after
    "cd x\nrm -r out\nmkdir out\npython train.py": (["cd x"], ["rm -r out", "mkdir out"], []),
    "cp a.tar $TMPDIR\npython train.py": (["cp a.tar $TMPDIR"], [], []),
    "cp first.ckpt out/last.ckpt\npython train.py": ([], ["cp first.ckpt out/last.ckpt"], []),
    "cd x; python train.py && python a.py || true": (["cd x"], [], ["python a.py || true"]),
    "cd x &&\n  # why\n  python train.py": (["cd x || exit"], [], []),
    "python train.py\necho done at $(date)\nconda deactivate\nexit 0": ([], [], []),
    "python train.py\necho done > flag": ([], [], ["echo done > flag"]),
}


@pytest.mark.parametrize("script", PLACES)
def test_where_the_other_lines_go(imported, script):
    job = imported(f"set -e\n{script}")
    assert job.command == "python train.py"
    assert (list(job.setup[1:]), list(job.before), list(job.after)) == PLACES[script]


@pytest.mark.parametrize(
    ("lines", "goes_on"),
    [("false", True), ("set -e\nfalse", False), ("set -e\nset +e\nfalse", True), ("X=$(false)\nset -e", True)],
)
def test_a_failing_line_ends_the_job_only_if_it_ended_the_script(desk, convert, lines, goes_on):
    done = desk.run(convert(f"{lines}\npython train.py").text, "echo started")
    assert ("started" in done.stdout) == goes_on


MARKS = {  # the script; how its one mark begins
    "#SBATCH --array=1-4\npython a.py": "line 2: `--array=1-4` is left out, so the program runs once. For a run",
    "#SBATCH -a 0-4%1\npython a.py": (
        "line 2: `--array=0-4%1` is left out, so the program runs once. It looks like a chain"
    ),
    "#SBATCH -N 2-4\nsrun python a.py": "line 2: `--nodes=2-4` became 2",
    "#SBATCH --comment='open\npython a.py": "line 2: `#SBATCH --comment='open` is left out: it has an unfinished",
    "#SBATCH --mem 1G stray\npython a.py": "line 2: `stray` is left out",
    "#SBATCH --input=data\npython a.py": "line 2: `--input=data` is left out",
    "#SBATCH -N 1\n#SBATCH hetjob\npython a.py": "line 3: `#SBATCH hetjob` is left out",
    "#PBS -l nodes=1\npython a.py": "line 2: `#PBS -l nodes=1` is left out, though sbatch may obey it",
    "#SBATCH -N2\npython a.py": "line 3: without srun, this ran on the first node alone",
    "#SBATCH -N2\nsrun -N1 python a.py": "line 3: srun used 1 of the 2 nodes",
    "#SBATCH -N2\nsrun -n1 python a.py": "line 3: srun started 1 in all on the 2 nodes",
    "#SBATCH -N2 -n8\nsrun --ntasks-per-node 1 python a.py": "line 3: srun's --ntasks-per-node disagrees",
    "#SBATCH -N2 -G3\nsrun python a.py": "line 3: 3 GPUs don't divide among 2 nodes",
    "#SBATCH -N1 -n2 --gpus-per-task=1\nsrun python a.py": "line 2: under `--gpus-per-task` each task saw only",
    "#SBATCH -N1 -n2\nsrun torchrun a.py": "line 3: srun started torchrun 2 times on each node",
    "srun --mpi pmix python a.py": "line 2: srun's `--mpi pmix` is left out",
    "srun -n $TASKS python a.py": "line 2: srun's `-n $TASKS` is left out",
    "F='-n 4'\nsrun $F python a.py": "line 3: srun's `$F` is left out",
    'F=(-n 4)\nsrun -l "${F[@]}" python a.py': 'line 3: srun\'s `"${F[@]}"` is left out',
    "srun --container-image=a.sqsh python a.py": "line 2: Pyxis's options became `container`",
    "#SBATCH --container-image a.sqsh\npython a.py": "line 3: Pyxis's options became `container`",
    "CUDA_VISIBLE_DEVICES=1 srun python a.py": "line 2: CUDA_VISIBLE_DEVICES was set for srun",
    "timeout 1h srun python a.py": "line 2: `srun` stays in the command",
    "mpirun -np 4 python a.py": "line 2: `mpirun` stays in the command",
    "go() { srun python a.py; }\ngo": "line 3: the program is hidden in the function `go`",
    'C="python a.py"\nsrun bash -c "$C"': 'line 3: the program is hidden in `bash -c "$C"`',
    'C="python a.py"\n$C': "line 3: the program is hidden in `$C`",
    'C="python a.py"\neval $C': "line 3: the program is hidden in `eval $C`",
    'L="srun -l"\nC="$L python"\ntimeout 1h $C a.py': "line 4: the program is hidden in `$C`",
    "for x in 1 2; do\n  python a.py $x\ndone": "line 3: the training runs inside `for x in 1 2; do ...`",
    "(cd x; python a.py)": "line 2: the training runs inside",
    "python a.py || touch failed": "line 2: `||` ties the training",
    "python a.py | grep loss": "line 2: `grep` shares the training's line",
    "python a.py &\nsleep 60": "line 2: the training ran in the background",
    "python a.py \\ \n  --lr 1": "line 2: a space follows the closing backslash",
    "python prepare_train_data.py\npython main.py": "line 3: `python main.py` is taken for the training",
    "python train.py --dry\ntorchrun a.py": "line 2: `python train.py --dry` is taken for the training",
    "python a.py --out $(date +%s)": "line 2: `$(date +%s)` was worked out once",
    "#SBATCH -N1 -n2\nsrun python a.py > log": "line 3: each rank would overwrite the file",
    "#SBATCH -N1 -n2\nsrun python a.py | tee log": "line 3: each rank would overwrite the file",
    "python a.py 'model-{attempt}'": "line 2: a job fills in {attempt}",
    "python a.py ${!NAME}": "line 2: `${!...}` may name a variable",
    'python a.py "$@"': "line 2: `$@` reads the script's arguments",
    "CONFIG=${1:-a}\npython a.py": "line 2: `${1:-a}` reads the script's arguments",
    "cd $(dirname $0)\npython a.py": "line 2: `$0` gives the script's own path",
    "python a.py $SLURM_ARRAY_TASK_ID": "line 2: $SLURM_ARRAY_TASK_ID is empty",
    "python a.py $SLURM_RESTART_COUNT": "line 2: $SLURM_RESTART_COUNT may have another value",
    "python a.py $SLURM_NTASKS": "line 2: $SLURM_NTASKS may have another value",
    "#SBATCH -D /tmp\ncd $SLURM_SUBMIT_DIR\npython a.py": "line 3: $SLURM_SUBMIT_DIR may have another value",
    "python a.py 'name=${oc.env:SLURM_JOB_NAME}'": "line 2: SLURM_JOB_NAME is passed on by name",
    "unset SLURM_JOB_ID\npython a.py": "line 2: SLURM_JOB_ID is changed here",
    "export RANK=3\npython a.py": "line 2: the program won't see this RANK",
    "#SBATCH -N2 -n8\nexport WORLD_SIZE=2\nsrun python a.py": "line 3: the program won't see this WORLD_SIZE",
    "WANDB_MODE=offline\npython a.py": "line 2: the script does not export WANDB_MODE",
    'A="PYTHONPATH=src python"\nenv $A a.py': "line 2: this string sets PYTHONPATH",
    "trap 'scontrol requeue $SLURM_JOB_ID' USR1\npython a.py": "line 2: `trap 'scontrol requeue",
    "[ -e done ] || ID=$(sbatch old)\npython a.py": "line 2: `[ -e done ] || ID=$(sbatch old)` is left out",
    "python a.py\nsbatch next.sbatch": "line 3: `sbatch next.sbatch` is left out",
    "again() { sbatch old.sbatch; }\nagain\npython a.py": "line 2: `again() { sbatch old.sbatch; }` holds `sbatch`",
    "rm -r out\nexport A=1\npython a.py": "line 2: `rm -r out` is in `setup`, which runs again",
    "D=$TMPDIR/d\npython unpack.py $D\npython train.py": "line 3: `python unpack.py $D` is in `setup`",
    "D=$(python split.py)\npython train.py": "line 2: `python split.py` is in `setup`",
    "#SBATCH --gres=gpu:2\nsrun cp a /tmp\ntorchrun --nproc-per-node 2 a.py": "line 3: `srun cp a /tmp` would start",
    "shopt -s nullglob\npython a.py *.txt": "line 2: `shopt -s nullglob` changes how bash reads words",
    "IFS=,\npython a.py $LIST": "line 2: `IFS=,` changes how bash reads words",
    "exec > log\npython a.py": "line 2: `exec > log` does not redirect the command",
    "[ -e done ] && exit 0\npython a.py": "line 2: `[ -e done ] && exit 0` can end the script as a success",
    "python a.py\nS=$?": "line 3: `S=$?` is in `after`, which runs only once the training has completed, and can't",
    "python train.py\nsrun python b.py": "line 3: `srun python b.py` is in `after`, which is one task",
    "python a.py\ncp -r $TMPDIR/out .": "line 3: `cp -r $TMPDIR/out .` is in `after`, which runs only once",
    "f() { ls; }\npython a.py\nf": "line 4: `f` is in `after`, which runs in another shell",
    "python a.py \\\n  # --b \\\n  --c": "line 4: `--c` is in `after`, as the script's command ended above it",
    "[ ! -e out ] && python a.py": "line 2: the training ran only if `[ ! -e out ]` held",
    "set -e\nmkdir out\npython a.py": "line 3: `mkdir out` will fail in the run's next allocation",
    "#SBATCH -N2\nsrun torchrun a.py": "line 3: without --nnodes, torchrun trained on each node alone",
    "python -m pkg.train\npython -m pkg.score": "line 2: `python -m pkg.train` is taken for the training",
    "python a.py --lr\xa01": "line 2: there is a no-break space",
    "source missing.sh\npython a.py": "line 2: `missing.sh` can't be read from here",
}


@pytest.mark.parametrize("script", MARKS)
def test_what_may_mean_something_else_is_marked(convert, script):
    result = convert(script)
    (mark,) = result.unsettled
    assert mark.startswith(MARKS[script])
    assert yaml.safe_load(result.text)["unsettled"] == [mark]


def test_submit_refuses_the_job_until_its_marks_are_deleted(user):
    (user.folder / "old.sbatch").write_text("#!/bin/bash\npython a.py $1\n")
    job = yaml.safe_load(user.cli("import", "old.sbatch").stdout)
    refusal = user.cli("submit", user.job_file(**job), "--dry-run", expect=2).stderr
    assert "line 2: `$1` reads the script's arguments" in refusal
    assert "delete its entry under `unsettled`" in refusal
    user.cli("submit", user.job_file(**job | {"unsettled": None}), "--dry-run")


def test_another_shell_is_marked(convert):
    assert "a job in plain bash" in convert(b"#!/bin/zsh\npython a.py").unsettled[0]


@pytest.mark.parametrize(
    ("inner", "word"),
    [("srun python a.py", "srun"), ("python a.py $SLURM_JOB_NAME", "SLURM_JOB_NAME"), ("python a.py # no srun", None)],
)
def test_the_scripts_that_it_runs_are_read_too(desk, convert, inner, word):
    (desk.folder / "src").mkdir()
    (desk.folder / "src" / "outer.sh").write_text("source inner.sh\n")
    (desk.folder / "src" / "inner.sh").write_text(f"source outer.sh\n{inner}\n")
    marks = [mark.partition(",")[0] for mark in convert("cd src\nbash outer.sh").unsettled]
    assert marks == ([f"line 3: `inner.sh` uses {word}"] if word else [])


def test_pyxis_becomes_a_container(convert):
    text = convert("I=/a.sqsh\nsrun --container-image=$I --container-mounts /data:/data,/b:/c python a.py").text
    assert yaml.safe_load(text)["container"] == {
        "image": "/a.sqsh",
        "mounts": ["/data:/data", "/b:/c"],
        "runtime": "enroot",
    }


NOTES = {  # the script; how its one note begins
    "#SBATCH --signal=USR1@60\npython a.py": "line 2: `--signal=USR1@60` is left out",
    "echo\n#SBATCH --mem=1G\npython a.py": "line 3: `#SBATCH --mem=1G` is left out: sbatch ignores it too",
    "#SBATCH -n 4\nsrun python a.py": "line 3: SLURM could spread the 4 tasks",
    "#SBATCH --export=NONE\nsrun python a.py": "line 2: `--export=NONE` could hide",
    "ID=$SLURM_JOB_ID\nOUT=out/$ID\npython a.py $OUT": "line 4: an argument holds the job's id",
    "[ -e last.ckpt ] && R=--resume\npython a.py $R": "line 3: `setup` looks for a checkpoint once",
    "python a.py > log": "line 2: clusterrun can't read errors",
    "apptainer exec a.sif python a.py": "line 2: clusterrun may not see into this container",
    "PYTHONPATH=src python a.py": "in the job file, command overwrites PYTHONPATH",
}


@pytest.mark.parametrize("script", NOTES)
def test_what_is_worth_a_look_is_noted(convert, script):
    result = convert(script)
    (note,) = result.notes
    assert note.startswith(NOTES[script])
    assert result.unsettled == ()


@pytest.mark.parametrize(
    "lines",
    [
        "#SBATCH -t 5\n#SBATCH -t 6",
        "##SBATCH --mem=1G\n# SBATCH --mem=2G",
        "#SBATCH -o log -e errors --open-mode=append",
        "#SBATCH -c 4\nexport SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
        "export MASTER_ADDR=$(srun -N1 -n1 hostname -i)\nexport MASTER_PORT=$((10000 + SLURM_JOB_ID % 1000))",
        'echo "$0 $@ runs with sbatch as $SLURM_JOB_ID, on $(date), try $SLURM_RESTART_COUNT"',
        'eval "$(conda shell.bash hook)"\nconda activate a\nsource ~/.bashrc',
        "nvidia-smi -l 60 > gpus.txt &",
        'case $USER in\n  a|b) A=1 ;;\n  *) A=2 ;;\nesac\nif [[ -n $A && $A != 1 ]]; then echo "$A"; fi',
        "mkdir out\nset -e\nmkdir -p a\nenv > variables.txt",
        "cd x || exit 1\nls | awk '{print $1}'",
    ],
)
def test_what_needs_no_action_is_not_mentioned(convert, lines):
    result = convert(f"{lines}\npython a.py")
    assert (result.unsettled, result.notes) == ((), ())


CHANGES = {  # a script that has a mark; the line to write, if there is one
    "#SBATCH -N2 --ntasks-per-node=2\nsrun -l python a.py $1 > log": "clusterrun run -- python a.py $1 > log",
    "#SBATCH --gres=gpu:4\npython a.py $1": "clusterrun run launch=self -- python a.py $1",
    "torchrun --nproc-per-node 2 a.py $1": "clusterrun run resources.tasks_per_node=2 -- python a.py $1",
    "python -m torch.distributed.launch a.py $1": (
        "clusterrun run launch=self -- python -m torch.distributed.launch a.py $1"
    ),
    "#SBATCH -a 1-3\n./a $SLURM_ARRAY_TASK_ID": "clusterrun run launch=self -- ./a $SLURM_ARRAY_TASK_ID",
    "#SBATCH -N2\npython a.py": None,
    "mpirun python a.py": None,
    'C="srun python a.py"\n$C': None,
    "eval $C": None,
    "srun --container-image a.sqsh python a.py": None,
    "bash starts_tasks.sh": None,
}


@pytest.mark.parametrize("script", CHANGES)
def test_the_line_to_change(desk, convert, script):
    (desk.folder / "starts_tasks.sh").write_text("srun python a.py\n")
    result = convert(script)
    assert result.unsettled
    assert (result.line_change and result.line_change.new) == CHANGES[script]


def test_the_command_prints_the_job_and_tells_what_is_unsettled(user):
    (user.folder / "old.sbatch").write_text("#!/bin/bash\nsrun $FLAGS python a.py\n")
    done = user.cli("import", "old.sbatch")
    (mark,) = yaml.safe_load(done.stdout)["unsettled"]
    assert f"`submit` will refuse this job until you have settled these lines:\n  {mark}\n" in done.stderr
    assert done.stderr.endswith(
        "on line 2 change\n    srun $FLAGS python a.py\nto\n    clusterrun run launch=self -- python a.py\n"
        "That too leaves out srun's `$FLAGS`.\n"
    )


def test_directives_keep_their_values(imported):
    job = imported(
        "#SBATCH --comment 'a # b' --exclusive -C \"x|y\" # why\n#SBATCH --gres=gpu:1,nvme:9 --no-requeue\n"
        "#SBATCH --plugin a --job-name=null\npython a.py"
    )
    assert job.name == "null"
    assert job.sbatch == {
        **{"comment": "a # b", "exclusive": True, "constraint": "x|y", "gres": "nvme:9"},
        **{"requeue": False, "plugin": "a"},
    }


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
def test_what_is_no_training_script_is_refused(convert, script, cause):
    with pytest.raises(BadInput, match=cause):
        convert(script)
