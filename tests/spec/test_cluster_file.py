from pathlib import Path

import pytest

from clusterrun.spec import cluster_files
from clusterrun.spec.cluster_files import load_cluster

CLUSTER = """\
default_partition: gpu
setup: [module load base]
env: {A: all, B: all}
partitions:
  gpu:
    slurm_partition: gpu_p2
    limits: {time: 1-00:00:00, nodes: 3, gpus_per_node: 4, cpus_per_node: 16, memory: 64G}
    defaults: {cpus_per_task: 3}
    gpu_types: [v100]
    setup: [module load cuda]
    env: {B: gpu}
  big:
    limits: {min_nodes: 4}
    require: [account, time]
  cpu:
    limits: {gpus_per_node: 0, nodes: 1}
"""
GPUS = "resources: {gpus_per_node: 2, gpu_type: a100, cpus_per_task: 4, memory: 32G}\n"

REQUESTS = {  # the cluster file, the job, directives that are there, and the starts of some that are not
    "gres by default": ("", GPUS, ["--gres=gpu:a100:2", "--mem=32G", "--requeue"], ["--partition", "--wckey"]),
    "gpus-per-node": ("gpu_request: gpus-per-node", GPUS, ["--gpus-per-node=a100:2"], ["--gres"]),
    "whole nodes": ("gpu_request: none\nmemory_request: none", GPUS, ["--ntasks-per-node=2"], ["--g", "--mem"]),
    "SLURM's name for a type": ("gpu_types: {a100: a100_80}", GPUS, ["--gres=gpu:a100_80:2"], []),
    "a type as a constraint": ("gpu_type_request: constraint", GPUS, ["--gres=gpu:2", "--constraint=a100"], []),
    "two constraints": ("gpu_type_request: constraint", GPUS + "sbatch: {C: a|b}", ['--constraint="a100&(a|b)"'], []),
    "a disk joins the GPUs": ("", GPUS + "sbatch: {gres: nvme:9}", ["--gres=gpu:a100:2,nvme:9"], []),
    "memory per CPU": ("memory_request: mem-per-cpu", GPUS, ["--mem-per-cpu=4G"], ["--mem="]),
    "memory per CPU, with CPUs per GPU": (
        "memory_request: mem-per-cpu\nsbatch: {cpus-per-gpu: 8}",
        "resources: {gpus_per_node: 2, memory: 32G}",
        ["--mem-per-cpu=2G"],
        [],
    ),
    "memory per GPU": ("memory_request: mem-per-gpu", GPUS, ["--mem-per-gpu=16G"], ["--mem="]),
    "a site removes a directive": ("sbatch: {qos: normal, mem: null}", GPUS, ["--qos=normal"], ["--mem"]),
    "a job removes the site's": ("sbatch: {qos: normal}", "sbatch: {qos: null}", [], ["--qos"]),
    "a job's memory beats the site's": ("sbatch: {mem-per-cpu: 1G}", GPUS, ["--mem=32G"], ["--mem-"]),
    "also the other way": ("defaults: {memory: 9G}", "sbatch: {mem-per-cpu: 1G}", ["--mem-per-cpu=1G"], ["--mem="]),
    "no --partition": ("partitions: {a: {slurm_partition: null}}", "", [], ["--partition"]),
    "the only partition": ("partitions: {a: }", "", ["--partition=a"], []),
    "any partition without a file": ("", "resources: {partition: 'a,b'}", ["--partition=a,b"], []),
    "SLURM's name for an entry": (CLUSTER, "resources: {partition: gpu_p2}", ["--cpus-per-task=3"], []),
    "default CPUs are per rank": (CLUSTER, "launch: self\nresources: {gpus_per_node: 4}", ["--cpus-per-task=12"], []),
    "a site meets its own requirement": ("require: A\nsbatch: {account: x}", "", ["--account=x"], []),
    "another cluster": ("partitions: {a: {sbatch: {M: far}}}", "", ["--clusters=far"], []),
    "a flag of 25.11": ("", "sbatch: {spread-segments: yes}", ["--spread-segments"], []),
    "the user's job name": ("", "sbatch: {job-name: mine}", ["--job-name=mine"], ["--job-name=job"]),
    "no recovery, no requeue": ("", "recovery: {via: none}", ["--no-requeue"], ["--requeue"]),
    "a user turns requeueing off": ("", "sbatch: {no-requeue: true}", ["--no-requeue"], ["--requeue"]),
    "policy turns it off": ("policy: {routes: relaunch}", "sbatch: {requeue: true}", ["--no-requeue"], ["--requeue"]),
}


@pytest.mark.parametrize("rule", REQUESTS)
def test_request(desk, rule):
    cluster, job, present, absent = REQUESTS[rule]
    directives = desk.directives(job, cluster=cluster)
    assert set(present) <= set(directives)
    assert [each for each in directives if each.startswith(tuple(absent))] == []


def test_a_partition_inherits_what_is_set_for_all(desk):
    site = desk.plan(cluster=CLUSTER).site
    assert (site.partition_name, site.slurm_partition) == ("gpu", "gpu_p2")
    assert site.setup == ("module load base", "module load cuda")
    assert site.env == {"A": "all", "B": "gpu"}


def test_a_job_over_a_limit_learns_which_partitions_would_take_it(desk):
    assert desk.refusal("resources: {nodes: 4}", cluster=CLUSTER) == (
        "job.yaml:2: resources.nodes is 4, but partition 'gpu' allows 3.\n"
        "Pass resources.nodes=3. These partitions would take the job: big (pass resources.partition=big)."
    )


REFUSED_JOBS = {
    "{time: 25h}": "resources.time is '25h', but partition 'gpu' allows 1-00:00:00",
    "{time: unlimited}": "allows 1-00:00:00",
    "{gpus_per_node: 5}": "No partition would take the job",
    "{memory: 65G}": "allows 64G",
    "{tasks_per_node: 6}": "resources.cpus_per_task is 3 by default, which makes 18 CPUs",
    "{gpus_per_node: 1, gpu_type: V10}": "Did you mean v100?",
    "{partition: cpu, gpus_per_node: 1}": "would take the job: gpu",
    "{partition: big}": "resources.nodes is 1 by default, but partition 'big' needs at least 4",
    "{partition: big, nodes: 4}": "sbatch.account is not set, but partition 'big' requires it",
    "{partition: big, nodes: 4}\nsbatch: {A: x}": "resources.time is not set",
    "{partition: gpus}": "Did you mean gpu?",
}


@pytest.mark.parametrize("resources", REFUSED_JOBS)
def test_refused_job(desk, resources):
    assert REFUSED_JOBS[resources] in desk.refusal(f"resources: {resources}", cluster=CLUSTER)


def test_a_variable_that_sbatch_will_read_meets_a_requirement(desk, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "speech")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "5")  # which `submit` drops
    assert "resources.time is not set" in desk.refusal(cluster="require: [account, time]")


def test_a_job_at_every_limit_is_taken(desk):
    job = "resources: {nodes: 3, gpus_per_node: 4, cpus_per_task: 4, memory: 65536M, time: 24h}"
    assert "--nodes=3" in desk.directives(job, cluster=CLUSTER)


def test_a_local_run_ignores_partitions(desk):
    plan = desk.plan("resources: {partition: other, nodes: 9}", cluster=CLUSTER + "require: account", local=True)
    assert (plan.site.setup, plan.site.partition_name, plan.job.resources.cpus_per_task) == ((), None, None)


REFUSED_FILES = {
    "partitions:\n  a:\n    limts: {}": "cluster.yaml:3: partitions.a.limts is not a known key.\nDid you mean limits?",
    "partitions: {a: {limits: {time: soon}}}": "cluster.yaml:1: partitions.a.limits.time is 'soon'",
    "partitions: {a: {nodes: 3}}": "Did you mean limits.nodes?",
    "partitions: [a, b]": "partitions is ['a', 'b'], which is not a mapping",
    "default_partition: gpus\npartitions: {gpu: }": "Did you mean gpu?",
    "template: none.j2": "template is 'none.j2', but none.j2 is not a file",
    "setup: echo it's": "The cluster file's setup is [\"echo it's\"], which bash can't parse",
    "master_addr: head-ib": "around {node}",
    "signatures: [{cause: storage, pattern: 'a('}]": "signatures.0.pattern is 'a('",
    "signatures: [{cause: storage, pattern: 'a|'}]": "matches every line",
    "policy: {routes: [requeue, restart]}": "policy.routes.1 is 'restart'",
    "sbatch: {output: x}": "--output is reserved",
    "sbatch: {M: [near, far]}": "a run stays on one cluster",
    "require: [array]": "no job can give --array",
    "srun_args: [--ntasks=3]": "clusterrun sets --ntasks",
    "runs_dir: $NOT_SET_ANYWHERE/runs": "cluster.yaml:1: runs_dir is '$NOT_SET_ANYWHERE/runs', but $NOT_SET_ANYWHERE",
}


@pytest.mark.parametrize("cluster", REFUSED_FILES)
def test_refused_cluster_file(desk, cluster):
    assert REFUSED_FILES[cluster] in desk.refusal(cluster=cluster)


def test_a_named_cluster_file_must_exist(desk, monkeypatch):
    monkeypatch.setenv("CLUSTERRUN_CLUSTER", "/no/such.yaml")
    assert desk.refusal().startswith("$CLUSTERRUN_CLUSTER is '/no/such.yaml'")


def test_folders_are_expanded(desk, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/é")
    site = desk.plan(cluster="runs_dir: ${SCRATCH}/runs\nusage_dir: usage").site
    assert (site.runs_dir, site.usage_dir) == (Path("/scratch/é/runs"), desk.folder / "usage")


@pytest.mark.parametrize("written", ["--mpi pmix -l", "[--mpi pmix, -l]", "[--mpi, pmix, -l]"])
def test_srun_arguments_are_words(desk, written):
    assert desk.plan(cluster=f"srun_args: {written}").site.srun_args == ("--mpi", "pmix", "-l")


def test_policy_caps_a_job_and_says_so(desk):
    plan = desk.plan("watchdog: {pause_timeout: 2h}", cluster="policy: {max_attempts: 5, max_idle: 20m}")
    watchdog = plan.job.watchdog
    assert (watchdog.step_timeout, watchdog.pause_timeout, watchdog.busy_timeout) == (None, 1200, 1200)
    assert (plan.job.recovery.max_attempts, plan.site.max_idle_seconds) == (5, 1200)
    (warning,) = plan.warnings
    assert warning.endswith("watchdog.pause_timeout is '2h', but the cluster's policy caps it at 20m.")


def test_a_job_cannot_step_around_the_policy(desk):
    assert "allows only relaunch" in desk.refusal("recovery: {via: resubmit}", cluster="policy: {routes: relaunch}")
    assert "idle for 1h" in desk.refusal("recovery: {via: none}", cluster="policy: {max_idle: 1h}")


def test_the_users_file_lies_over_the_sites_and_cannot_loosen_it(tmp_path, monkeypatch):
    site, user = tmp_path / "site.yaml", tmp_path / "clusterrun/cluster.yaml"
    user.parent.mkdir()
    monkeypatch.delenv("CLUSTERRUN_CLUSTER", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(cluster_files, "SITE_FILE", site)
    site.write_text(
        CLUSTER + "usage_dir: /usage\nsignatures: [{cause: storage, pattern: a}]\n"
        "policy: {max_attempts: 5, max_idle: 1h, routes: [relaunch, requeue]}"
    )
    user.write_text(
        "partitions: {gpu: {sbatch: {account: mine}}}\nusage_dir: /mine\nsignatures: [{cause: network, pattern: b}]\n"
        "policy: {max_attempts: 50, max_idle: null, max_retries: 1, routes: [requeue, resubmit]}"
    )

    cluster = load_cluster()

    gpu = cluster.partitions["gpu"]
    assert (gpu.slurm_partition, gpu.limits.nodes, gpu.sbatch) == ("gpu_p2", 3, {"account": "mine"})
    assert dict(cluster.policy) == {"max_attempts": 5, "max_retries": 1, "routes": ("requeue",), "max_idle": 3600}
    assert (cluster.usage_dir, [each.pattern for each in cluster.signatures]) == ("/usage", ["a", "b"])
