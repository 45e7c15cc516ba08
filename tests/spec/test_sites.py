"""Dry runs against each example site's cluster file: what the site's documentation asks for, and what it refuses."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from clusterrun.cli.main import app
from clusterrun.errors import BadInput

SITES = Path(__file__).parents[2] / "examples/sites"
ACCOUNT = "sbatch.account=p "

# A site, a job, and the script's lines. `no --x` says that no directive begins so. A job's bare keys are `resources`.
TAKEN = [
    ("alliance", ACCOUNT + "gpus_per_node=2 time=3h", ["--gres=gpu:2", "--mem-per-cpu=4G", "no --partition"]),
    ("alps", ACCOUNT + "nodes=2", ["--ntasks-per-node=4", "--gpus-per-task=1", "--partition=normal", "no --gres"]),
    ("alps", ACCOUNT + "launch=self", ["--ntasks-per-node=1", "--gpus-per-task=4"]),
    ("della", "gpus_per_node=2 time=24h", ["--gres=gpu:2", "--ntasks-per-node=2", "no --partition", "no --qos"]),
    ("frontier", ACCOUNT + "nodes=91 time=2h", ["--partition=batch", "--ntasks-per-node=8", "--requeue", "no --g"]),
    ("frontier", ACCOUNT + "partition=debug time=1h", ["--qos=debug", "--no-requeue"]),
    ("hipergator", "partition=gpu gpus_per_node=1", ["--partition=gpu", "--gres=gpu:1"]),
    (
        "jean-zay",
        "sbatch.account=p@v100 gpus_per_node=4 gpu_type=v100-16g partition=v100-long",
        ["--gres=gpu:4", "--constraint=v100-16g", "--qos=qos_gpu-t4", "--hint=nomultithread", "--account=p@v100"],
    ),
    ("juwels", "nodes=2", ["--gres=gpu:4", "--ntasks-per-node=4"]),
    ("leonardo", ACCOUNT + "gpus_per_node=4", ["--partition=boost_usr_prod", "--gres=gpu:4", "no --qos"]),
    ("leonardo", ACCOUNT + "partition=long time=4d", ["--partition=boost_usr_prod", "--qos=boost_qos_lprod"]),
    ("lumi", ACCOUNT + "partition=standard-g", ["--gpus-per-node=8", "--ntasks-per-node=8", "--cpus-per-task=7"]),
    (
        "mila",
        "partition=main nodes=2 gpus_per_node=1 gpu_type=l40s memory=16G",
        ["--gpus-per-task=l40s:1", "--mem-per-gpu=16G", "--requeue"],
    ),
    ("mila", "partition=main,long gpus_per_node=2", ["--partition=main,long", "--gpus-per-task=1"]),
    ("mila", "partition=long-grace gpus_per_node=4 nodes=4", ["--no-requeue"]),
    ("perlmutter", "gpus_per_node=4", ["--constraint=gpu", "--gpus-per-task=1", "--qos=regular", "no --partition"]),
    ("perlmutter", "partition=debug gpus_per_node=4", ["--qos=debug", "--no-requeue"]),
    ("puhti", ACCOUNT + "gpus_per_node=2 sbatch.gres=nvme:100", ["--gres=gpu:v100:2,nvme:100", "--partition=gpu"]),
    (
        "sherlock",
        "partition=gpu,owners gpus_per_node=2 gpu_type=32gb",
        ["--partition=gpu,owners", "--gpus-per-node=2", "--constraint=GPU_MEM:32GB"],
    ),
    ("snellius", "gpus_per_node=4", ["--partition=gpu_a100", "--cpus-per-gpu=18", "--mem-per-gpu=120G"]),
]

REFUSED = [  # a site, a job, and words of the refusal
    ("alliance", ACCOUNT, "resources.time is not set"),
    ("alliance", ACCOUNT + "time=8d", "allows 7-00:00:00"),
    ("alliance", ACCOUNT + "time=1d partition=gpubase", "doesn't have 'gpubase'"),
    ("alps", ACCOUNT + "time=13h", "would take the job: low"),
    ("della", "sbatch.qos=gpu-long", "forbids a job to set --qos"),
    ("frontier", ACCOUNT + "nodes=100 time=6h", "would take the job: medium"),
    ("frontier", ACCOUNT + "partition=debug time=1h sbatch.d=afterok:1", "forbids a job to set --dependency"),
    ("hipergator", "recovery.via=none", "ends a job that is idle for 30m"),
    ("jean-zay", ACCOUNT + "time=21h", "would take the job: v100-long"),
    ("juwels", "gpus_per_node=8", "allows 4"),
    ("leonardo", ACCOUNT + "partition=big nodes=64", "needs at least 65"),
    ("leonardo", ACCOUNT + "partition=debug nodes=3", "allows 2"),
    ("lumi", ACCOUNT + "gpus_per_node=8 sbatch.cpus-per-gpu=8", "makes 64 CPUs on a node"),
    ("mila", "partition=main nodes=2 gpus_per_node=2", "makes 4 GPUs in all, but partition 'main' allows 2"),
    ("mila", "gpus_per_node=4 gpu_type=h100", "would take the job: short-unkillable"),
    ("perlmutter", "partition=debug recovery.via=resubmit", "allows only relaunch"),
    ("perlmutter", "sbatch.qos=debug", "forbids a job to set --qos"),
    ("puhti", "gpus_per_node=1", "sbatch.account is not set"),
    ("sherlock", "", "needs at least 1"),
    ("snellius", "gpus_per_node=4 sbatch.mem-per-gpu=128G", "makes 512G on a node"),
]


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    (tmp_path / "job.yaml").write_text("command: python train.py\n")
    monkeypatch.setenv("SCRATCH", str(tmp_path))

    def run(site, job):
        monkeypatch.setenv("CLUSTERRUN_CLUSTER", str(SITES / f"{site}.yaml"))
        as_they_are = ("sbatch.", "recovery.", "launch=")
        overrides = [word if word.startswith(as_they_are) else f"resources.{word}" for word in job.split()]
        return CliRunner().invoke(app, ["submit", str(tmp_path / "job.yaml"), *overrides, "--dry-run"])

    return run


def test_both_tables_have_all_fourteen_sites():
    files = {path.stem for path in SITES.glob("*.yaml")} - {"job"}
    assert len(files) == 14
    assert {row[0] for row in TAKEN} == {row[0] for row in REFUSED} == files


@pytest.mark.parametrize(("site", "job", "lines"), TAKEN)
def test_a_site_gets_the_directives_that_it_wants(dry_run, site, job, lines):
    done = dry_run(site, job)
    assert done.exit_code == 0, done.output
    for line in lines:
        if line.startswith("no "):
            assert f"#SBATCH {line.removeprefix('no ')}" not in done.stdout
        else:
            assert f"#SBATCH {line}\n" in done.stdout


@pytest.mark.parametrize(("site", "job", "words"), REFUSED)
def test_a_job_that_breaks_a_sites_rule_is_refused(dry_run, site, job, words):
    done = dry_run(site, job)
    assert isinstance(done.exception, BadInput)
    assert words in str(done.exception)
