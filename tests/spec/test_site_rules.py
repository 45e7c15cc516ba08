"""A cluster file's limits and rules, and the ways round them that must stay shut."""

import json
import subprocess
from dataclasses import replace

import pytest

from clusterrun.backends.slurm.own_job import OwnJob
from clusterrun.cli.views.cluster_show import print_partitions
from clusterrun.control.own_job.planning import plan_inside, read_job
from clusterrun.errors import BadInput
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan, write_plan
from clusterrun.spec import cluster_files
from clusterrun.spec.cluster_files import load_cluster
from clusterrun.spec.plan import load_plan, with_overrides
from clusterrun.spec.rules import PARTITION_VARIABLE

SITE = """\
default_partition: open
policy: {max_attempts: 20, max_idle: 1h}
health_check: [echo all]
partitions:
  open:
    policy: {max_idle: 4h}
  strict:
    slurm_partition: gpu
    limits: {gpus: 4}
    forbid: [reservation]
    policy: {max_attempts: 5, routes: [relaunch]}
    health_check: [echo strict]
    health_check_timeout: 10m
"""
LIMITS = "limits: {gpus: 6, gpus_per_node: 4, cpus_per_node: 16, memory: 64G}\n"
TWO_GPUS = "resources: {gpus_per_node: 2}\n"

OVER_A_LIMIT = {  # more of the cluster file, the job, and how the refusal ends or begins
    "GPUs over the nodes": ("", "resources: {nodes: 2, gpus_per_node: 4}", "8 GPUs in all", "resources.nodes=1"),
    "whole nodes": ("", "resources: {nodes: 2}\nsbatch: {exclusive: true}", "takes whole nodes", "resources.nodes=1"),
    "GPUs by tres-per-task": ("", TWO_GPUS + "sbatch: {tres-per-task: 'gres/gpu:a100=3'}", "6 GPUs on a", None),
    "memory per CPU": (
        "",
        "resources: {tasks_per_node: 2, cpus_per_task: 4}\nsbatch: {mem-per-cpu: 9G}",
        "job.yaml:3: sbatch.mem-per-cpu is '9G', which makes 72G on a node, but this cluster allows 64G",
        "sbatch.mem-per-cpu=8G",
    ),
    "memory per GPU, abbreviated": (
        "",
        TWO_GPUS + "sbatch: {mem_per_g: 33000}",
        "sbatch.mem_per_g is 33000, which makes 66000M",
        "sbatch.mem-per-gpu=32G",
    ),
    "CPUs per GPU": ("", TWO_GPUS + "sbatch: {cpus-per-gpu: 9}", "18 CPUs", "sbatch.cpus-per-gpu=8"),
    "memory per CPU, with CPUs per GPU": (
        "sbatch: {cpus-per-gpu: 8}",
        TWO_GPUS + "sbatch: {mem-per-cpu: 5G}",
        "80G",
        "sbatch.mem-per-cpu=4G",
    ),
    "the site's own memory per CPU": (
        "sbatch: {mem-per-cpu: 8G}",
        "resources: {cpus_per_task: 16}",
        "sbatch.mem-per-cpu is 8G by default",
        "sbatch.mem-per-cpu=4G",
    ),
    "mincpus": ("", "sbatch: {mincpus: 17}", "17 CPUs", "sbatch.mincpus=16"),
    "CPUs by tres-per-task": ("", TWO_GPUS + "sbatch: {tres-per-task: cpu=9}", "18 CPUs", "sbatch.tres-per-task=cpu=8"),
    "GPUs that tasks can't share": (
        "gpu_request: gpus-per-task",
        "resources: {gpus_per_node: 4, tasks_per_node: 3}",
        "can't share 4 evenly",
        "resources.tasks_per_node=4",
    ),
}


@pytest.mark.parametrize("rule", OVER_A_LIMIT)
def test_a_job_over_a_limit_is_refused_with_a_remedy_that_works(desk, rule):
    cluster, job, words, remedy = OVER_A_LIMIT[rule]
    refusal = desk.refusal(job, cluster=LIMITS + cluster)
    assert words in refusal
    if remedy:
        assert f"Pass {remedy}" in refusal
        assert desk.directives(job, remedy, cluster=LIMITS + cluster)


def test_memory_at_the_limit_is_taken_though_its_shares_are_rounded_up(desk):
    job = "resources: {cpus_per_task: 3, memory: 64G}"
    assert "--mem-per-cpu=21846M" in desk.directives(job, cluster=LIMITS + "memory_request: mem-per-cpu")


def test_a_site_that_takes_no_request_for_gpus_gives_whole_nodes_unless_it_says_otherwise(desk):
    assert "--exclusive" in desk.directives(TWO_GPUS, cluster="gpu_request: none")
    assert "--exclusive" not in desk.directives("", cluster="gpu_request: none")
    assert "--exclusive" not in desk.directives(TWO_GPUS, cluster="gpu_request: none\nsbatch: {exclusive: null}")
    assert "--exclusive" not in desk.directives(TWO_GPUS + "sbatch: {oversubscribe: yes}", cluster="gpu_request: none")


FORBIDDING = "forbid: [-q, reservation, mem, no-requeue, container-image, partition]\nsbatch: {qos: normal}"
FORBIDDEN = {
    "sbatch: {qos: high}": "job.yaml:2: sbatch.qos is 'high', but this cluster forbids a job to set --qos.",
    "sbatch: {q: high}": "job.yaml:2: sbatch.q is 'high'",
    "sbatch: {--QOS: high}": "--qos",
    "sbatch: {qos: null}": "sbatch.qos is null",
    "sbatch: {res: mine}": "sbatch.res is 'mine'",
    "sbatch: {container_im: a}": "sbatch.container_im is 'a'",
    "sbatch: {requeue: false}": "--requeue",
    "resources: {memory: 1G}": "resources.memory is '1G', but this cluster forbids",
    "resources: {partition: gpu}": "resources.partition is 'gpu'",
}


@pytest.mark.parametrize("job", FORBIDDEN)
def test_a_forbidden_directive_is_refused_in_any_spelling(desk, job):
    assert FORBIDDEN[job] in desk.refusal(job, cluster=FORBIDDING)


def test_what_is_not_forbidden_stays_open(desk):
    directives = desk.directives("sbatch: {qos: normal, container: a, mem-per-cpu: 1G}", cluster=FORBIDDING)
    assert {"--qos=normal", "--container=a", "--mem-per-cpu=1G"} <= set(directives)
    assert "--gres=gpu:2" in desk.directives(TWO_GPUS, cluster="forbid: gpus-per-task")


def test_forbid_takes_names_without_values(desk):
    assert "forbid.0 is 'qos=high', which is not the name" in desk.refusal(cluster="forbid: [qos=high]")


def test_a_variable_is_refused_where_sbatch_would_take_a_forbidden_directive_from_it(desk, monkeypatch):
    monkeypatch.setenv("SBATCH_QOS", "high")
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    assert desk.refusal(cluster="forbid: qos").startswith("$SBATCH_QOS is 'high'")
    assert "--qos=normal" in desk.directives(cluster="forbid: qos, export\nsbatch: {qos: normal}")


def test_a_null_does_not_take_away_what_is_required(desk):
    job = "resources: {time: 1h}\nsbatch: {time: null}"
    assert "sbatch.time is null, but this cluster requires it" in desk.refusal(job, cluster="require: time")


def test_a_partitions_policy_replaces_the_top_key_by_key(desk):
    open_plan = desk.plan(cluster=SITE)
    strict = desk.plan("resources: {partition: strict}", cluster=SITE)
    assert (open_plan.site.max_idle_seconds, open_plan.job.recovery.max_attempts) == (14400, 20)
    assert (strict.site.max_idle_seconds, strict.job.recovery.max_attempts) == (3600, 5)
    assert (len(open_plan.site.routes), strict.site.routes) == (3, ("relaunch",))


def test_a_job_cannot_reach_a_partition_without_its_rules(desk, monkeypatch):
    no_default = SITE.replace("default_partition: open\n", "")
    assert "has rules for open, strict" in desk.refusal(cluster=no_default)
    assert "removes --partition" in desk.refusal("sbatch: {partition: null}", cluster=SITE)
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    site = desk.plan(cluster=no_default).site
    assert (site.routes, site.forbid, site.health_check) == (
        ("relaunch",),
        ("reservation",),
        ("echo all", "echo strict"),
    )


def test_resume_holds_a_stored_plan_to_the_partition_that_it_moves_to(desk):
    run = RunDir(desk.folder)
    write_plan(run, desk.plan(cluster=SITE))
    assert with_overrides(read_plan(run), ["resources.partition=strict"]).site.routes == ("relaunch",)
    with pytest.raises(BadInput, match="forbids a job to set --reservation"):
        with_overrides(read_plan(run), ["resources.partition=strict", "sbatch.reservation=r"])


def test_a_plan_from_before_partitions_had_a_policy_keeps_the_clusters(desk):
    run = RunDir(desk.folder)
    write_plan(run, desk.plan(cluster="policy: {max_attempts: 7}\npartitions: {a: }"))
    stored = json.loads(run.plan.read_text())
    del stored["plan"]["cluster"]["partitions"]["a"]["policy"]
    run.plan.write_text(json.dumps(stored))
    assert with_overrides(read_plan(run), ["recovery.max_attempts=50"]).job.recovery.max_attempts == 7


def checks_run_in(partition, site):
    script = "\n".join(site.health_check)
    env = {PARTITION_VARIABLE: partition}
    return subprocess.run(["/bin/bash", "-ec", script], env=env, capture_output=True, text=True).stdout.split()


LISTS = {  # more of the cluster file, and the job's partition
    "in a YAML list": ("", "[open, strict]"),
    "with commas, and by SLURM's name": ("", "'open, gpu'"),
    "as an entry": ("  both: {slurm_partition: [open, gpu]}", "both"),
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_has_the_rules_of_all_and_the_health_check_of_where_it_starts(desk, form):
    more, partition = LISTS[form]
    job = f"resources: {{partition: {partition}}}"
    site = desk.plan(job, cluster=SITE + more).site
    assert (site.slurm_partition, site.routes, site.max_idle_seconds) == ("open,gpu", ("relaunch",), 3600)
    assert (checks_run_in("open", site), checks_run_in("gpu", site)) == (["all"], ["all", "strict"])
    assert site.health_check_timeout == 600
    assert "allows 4" in desk.refusal(job, "resources.gpus_per_node=5", cluster=SITE + more)
    assert "forbids" in desk.refusal(job, "sbatch.reservation=r", cluster=SITE + more)


def test_partitions_in_a_list_must_agree_on_what_the_job_leaves_open(desk):
    cluster = (
        "default_partition: [a, b]\npartitions:\n  a: {defaults: {time: 1h}}\n  b: {defaults: {time: 2h}}\n"
        "  c: {setup: module load rocm}\n  d: {slurm_partition: null}"
    )
    assert "differ in resources.time.\nSet resources.time in the job" in desk.refusal(cluster=cluster)
    assert "--partition=a,b" in desk.directives("resources: {time: 1h}", cluster=cluster)
    assert "differ in setup" in desk.refusal("resources: {partition: [a, c], time: 1h}", cluster=cluster)
    assert "'d' leaves the partition to SLURM" in desk.refusal("resources: {partition: [a, d]}", cluster=cluster)
    assert "doesn't have 'e'" in desk.refusal("resources: {partition: [a, e]}", cluster=cluster)


@pytest.fixture
def with_users_file(tmp_path, monkeypatch):
    """The plan of a job, with a user's cluster file over `SITE`."""
    monkeypatch.delenv("CLUSTERRUN_CLUSTER")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(cluster_files, "SITE_FILE", tmp_path / "site.yaml")
    (tmp_path / "site.yaml").write_text(SITE)
    (tmp_path / "job.yaml").write_text("command: x")
    (tmp_path / "clusterrun").mkdir()

    def plan(text, partition):
        (tmp_path / "clusterrun/cluster.yaml").write_text(text)
        return load_plan(tmp_path / "job.yaml", [f"resources.partition={partition}"], local=False)

    return plan


LOOSER = "{policy: {max_attempts: 99, routes: [relaunch, requeue]}, forbid: [], limits: {gpus: 99}, health_check: []}"
USERS_FILES = {  # a user's file, and the entry that leads to SLURM's partition `gpu`
    "looser at the top": (LOOSER, "strict"),
    "looser in the entry": (f"partitions: {{strict: {LOOSER}}}", "strict"),
    "no time for the check": ("partitions: {strict: {health_check_timeout: 0.1s}}", "strict"),
    "a new name": ("partitions: {mine: {slurm_partition: gpu}}", "mine"),
    "SLURM's name": ("partitions: {gpu: }", "gpu"),
    "another entry pointed there": ("partitions: {open: {slurm_partition: gpu}}", "open"),
    "a list": ("partitions: {mine: {slurm_partition: [other, gpu]}}", "mine"),
    "SLURM's default": ("partitions: {open: {slurm_partition: null}}", "open"),
}


@pytest.mark.parametrize("way", USERS_FILES)
def test_a_users_file_cannot_loosen_a_partitions_rules(with_users_file, way):
    plan = with_users_file(*USERS_FILES[way])
    site = plan.site
    assert (plan.job.recovery.max_attempts, site.routes, site.max_idle_seconds) == (5, ("relaunch",), 3600)
    assert (site.forbid, site.limits.gpus, site.health_check_timeout) == (("reservation",), 4, 600)
    assert set(checks_run_in("gpu", site)) == {"all", "strict"}


def test_a_users_file_can_tighten_them(with_users_file):
    site = with_users_file("policy: {max_idle: 5m}\nhealth_check: echo mine\nlimits: {gpus: 2}", "strict").site
    assert (site.max_idle_seconds, site.limits.gpus) == (300, 2)
    assert site.health_check == ("echo all", "echo strict", "echo mine")


def test_a_users_file_cannot_give_a_forbidden_directive(with_users_file):
    with pytest.raises(BadInput, match=r"cluster.yaml:1: sbatch.reserv is 'r', .* for partition 'strict'.\nMove"):
        with_users_file("sbatch: {reserv: r}", "open")
    with pytest.raises(BadInput, match=r"partitions.mine.sbatch.reservation is 'r'"):
        with_users_file("partitions: {mine: {slurm_partition: gpu, sbatch: {reservation: r}}}", "mine")
    assert with_users_file("partitions: {open: {sbatch: {reservation: r}}}", "open").site.sbatch == {"reservation": "r"}


OWN_JOB = OwnJob("7", None, 0, "gpu", "/", None, 1, frozenset({0}), frozenset(), is_batch=True, can_requeue=True)
BY_QOS = (
    "partitions: {a: {slurm_partition: gpu}, b: {slurm_partition: gpu, sbatch: {qos: q}, policy: {routes: relaunch}}}"
)


@pytest.mark.parametrize(
    ("cluster", "qos", "routes"),
    [
        (SITE, "", ("relaunch",)),
        ("partitions: {a: {slurm_partition: [x, gpu], policy: {routes: requeue}}}", "", ("requeue",)),
        ("partitions: {a: {slurm_partition: null, policy: {routes: requeue}}}", "", ("requeue",)),
        (BY_QOS, "q", ("relaunch",)),
        (BY_QOS, "normal", ("relaunch", "requeue")),
    ],
)
def test_a_run_in_the_users_own_job_has_its_partitions_policy(desk, cluster, qos, routes):
    desk.cluster_file.write_text(cluster)
    assert plan_inside(replace(OWN_JOB, qos=qos), read_job(None, [], ["true"])).site.routes == routes


IMAGE = "container: {image: /images/site.sif, runtime: apptainer}\n"
BY_DEFAULT = IMAGE + "container_by_default: true"


@pytest.mark.parametrize(
    ("cluster", "job", "image"),
    [
        (IMAGE, "", None),
        (BY_DEFAULT, "", "/images/site.sif"),
        (BY_DEFAULT, "container:", "/images/site.sif"),
        (BY_DEFAULT, "container: {image: /elsewhere/own.sif}", "/elsewhere/own.sif"),
        (BY_DEFAULT, "container: none", None),
        (BY_DEFAULT, "container: false", None),
        (BY_DEFAULT + "\npartitions: {a: {container_by_default: no}}", "", None),
    ],
)
def test_the_default_container(desk, cluster, job, image):
    plan = desk.plan(job, cluster=cluster)
    for each in (plan, with_overrides(plan, ["name=resumed"])):
        assert (each.job.container and each.job.container.image) == image


def test_show_tells_users_each_partitions_rules(desk, capsys):
    desk.cluster_file.write_text(SITE + BY_DEFAULT)
    print_partitions(load_cluster(), [desk.cluster_file])
    shown = " ".join(capsys.readouterr().out.split())
    assert "at most 4 GPUs in all; forbids reservation; runs in /images/site.sif, unless `container: none`" in shown
    assert "Policy for strict: at most 5 attempts; idle for at most 1h; recovery by relaunch." in shown
