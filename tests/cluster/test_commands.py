"""The admin's commands, and the script's directives, against real SLURM."""

import json
from pathlib import Path

import pytest

from clusterrun.spec.plan import load_plan
from clusterrun.spec.sbatch.script import render_sbatch
from tests.support.waiting import until

SITES = Path(__file__).parents[2] / "examples/sites"


def test_discover_then_check_then_submit_with_no_edit(slurm, user, cluster_file, tmp_path):
    user.cli("cluster", "discover", "--output", cluster_file)

    checked = user.cli("cluster", "check").stdout
    assert [line.split()[:2] for line in checked.splitlines()[1:]] == [
        ["ok", f"{subject}:"] for subject in ("debug", "gpu", "low", "high", "runs_dir")
    ]

    (tmp_path / "job.yaml").write_text(
        "command: echo $SLURM_JOB_PARTITION $WORLD_SIZE > rank$RANK\nresources: {gpus_per_node: 2, gpu_type: fake}"
    )
    user.cli("submit", "job.yaml", "--wait")
    assert [path.read_text() for path in tmp_path.glob("rank?")] == ["gpu 2\n"] * 2

    refused = user.cli("submit", "job.yaml", "resources.partition=debug", "resources.time=1h", expect=2).stderr
    assert "would take the job: gpu, low, high" in " ".join(refused.split())
    assert "File exists" in user.cli("cluster", "discover", "--output", cluster_file, expect=2).stderr


def test_check_reports_each_fault(slurm, user, cluster_file):
    cluster_file.write_text(
        "usage_dir: nowhere\npartitions:\n"
        "  gpu: {require: account, gpu_request: gpus-per-node, limits: {gpus_per_node: 4}}\n"
        "  debug: {limits: {time: 1h}}\n"
        "  low: {sbatch: {constraint: quantum}}\n"
    )
    report = user.cli("cluster", "check", expect=1).stdout
    assert "note  gpu: not tried, as it requires account. Pass sbatch.account=VALUE." in report
    assert "error debug: limits.time is 01:00:00, but SLURM allows 00:05:00." in report
    assert "error low: allocation failure: Invalid feature specification" in report
    assert "no job can name them: high" in report
    assert "error usage_dir:" in report
    assert "ok    gpu:" in user.cli("cluster", "check", cluster_file, "sbatch.account=speech", expect=1).stdout


def test_show_asks_slurm_where_there_is_no_file(slurm, user, tmp_path):
    if Path("/etc/clusterrun/cluster.yaml").exists():
        pytest.skip("this machine has a cluster file")
    shown = user.cli("cluster", "show", env={"CLUSTERRUN_CLUSTER": "", "XDG_CONFIG_HOME": str(tmp_path)}).stdout
    assert "gpu* 1-00:00:00 3 4 16 64000M gpu_type fake" in " ".join(shown.split())


def test_show_needs_no_slurm_where_there_is_a_file(user):
    arguments = ("cluster", "show", "--file", SITES / "lumi.yaml")
    assert user.cli(*arguments, env={"PATH": ""}).stdout.splitlines()[:2] == [
        "PARTITION   TIME        NODES  GPUS  CPUS  MEMORY  NOTES",
        "small-g*    3-00:00:00  4      8     56    -       needs account",
    ]
    assert json.loads(user.cli(*arguments, "--json").stdout)["partitions"]["dev-g"]["limits"]["time"] == "03:00:00"


def test_without_slurm_discover_says_so(user):
    assert "login node" in user.cli("cluster", "discover", expect=2, env={"PATH": ""}).stderr


def test_a_users_text_reaches_slurm_as_it_was_typed(slurm, cluster_file, tmp_path):
    comment = """a  b "c" 'd' #e %j \\ é 語 $HOME `id` --hold \\"""
    run_dir = tmp_path / """it's "50%" #é $x"""
    run_dir.mkdir()
    cluster_file.write_text("")
    job = {"command": "x\n#SBATCH --hold", "setup": ["#PBS -N other", "#SBATCH -H"], "sbatch": {"comment": comment}}
    (tmp_path / "job.yaml").write_text(json.dumps(job, ensure_ascii=False))
    plan = load_plan(tmp_path / "job.yaml", [], local=False)
    (tmp_path / "job.sbatch").write_text(render_sbatch(plan, run_id="r", run_dir=run_dir, supervisor=["pwd"]))

    job_id = slurm.run("sbatch", "--parsable", tmp_path / "job.sbatch")

    assert slurm.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%j|%k|%Z") == f"r|{comment}|{run_dir}"
    until(lambda: job_id not in slurm.queue())
    assert (run_dir / f"slurm-{job_id}.log").read_text() == f"{run_dir}\n"
