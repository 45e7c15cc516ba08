"""What a job's steps get on real SLURM, under each way that a site has of giving GPUs and variables."""

import pytest

from tests.support.own_script import script

SEEN = 'echo "$CUDA_VISIBLE_DEVICES" >> seen-by-'
EVERY_STEP = {
    "command": SEEN + "ranks",
    "before": SEEN + "before",
    "stage": SEEN + "stage",
    "resources": {"nodes": 2, "gpus_per_node": 2, "gpu_type": "fake", "memory": "2G"},
}
SITES = {  # the cluster file, more of the job, and the GPUs that the ranks see
    "whole nodes": ("gpu_request: none", {}, ["0,1"] * 4),
    "by task": (
        "gpu_request: gpus-per-task\nmemory_request: mem-per-gpu\nsbatch: {gpu-bind: none, cpus-per-gpu: 2}",
        {},
        ["0,1"] * 4,
    ),
    "by task, with a launcher": ("gpu_request: gpus-per-task", {"launch": "self"}, ["0,1"] * 2),
    "by task, and bound": ("gpu_request: gpus-per-task\nsbatch: {gpu-bind: 'per_task:1'}", {}, ["0", "0", "1", "1"]),
}


def seen_by(user, step):
    return sorted((user.folder / f"seen-by-{step}").read_text().splitlines())


@pytest.mark.parametrize("site", SITES)
def test_every_step_sees_the_jobs_gpus(slurm, user, cluster_file, site):
    cluster, job, of_ranks = SITES[site]
    cluster_file.write_text(cluster)
    user.submit(**EVERY_STEP, **job).finish("completed")
    assert seen_by(user, "ranks") == of_ranks
    assert (seen_by(user, "stage"), seen_by(user, "before")) == (["0,1"] * 2, ["0,1"])


@pytest.mark.parametrize(
    ("directives", "of_ranks"),
    [
        ("--exclusive", ["0,1,2,3"] * 4),
        ("--ntasks-per-node=1 --gpus-per-task=2 --cpus-per-task=2", ["0,1"] * 2),
        ("--ntasks-per-node=2 --gpus-per-task=1", ["0", "1"]),
    ],
)
def test_the_ranks_in_a_users_own_job_get_its_gpus(slurm, user, directives, of_ranks):
    own = script(slurm, user, f"clusterrun run -- bash -c '{SEEN}ranks'", directives=f"--nodes=1 {directives}")
    own.submit()
    own.await_run().finish("completed")
    assert seen_by(user, "ranks") == of_ranks


@pytest.mark.parametrize("without_path", [False, True])
def test_a_sites_export_holds_for_a_resubmission_and_for_a_run_that_waits(slurm, user, monkeypatch, without_path):
    """`without_path` is a site where only the login shell finds SLURM's commands."""
    monkeypatch.setenv("SBATCH_EXPORT", "PATH=/nowhere" if without_path else "NONE")
    monkeypatch.setenv("OF_THE_SHELL", "leaked")
    note = 'echo "$OF_THE_SHELL|$OF_SETUP|$OF_THE_JOB" >> seen-by-'
    job = {"setup": "OF_SETUP=a", "env": {"OF_THE_JOB": "b"}, "stage": note + "stage", "after": note + "after"}
    # The first attempt is killed, once the second run has been told to wait for it.
    killed_once = "[ {attempt} = 2 ] || { until [ -e go ]; do sleep 0.1; done; kill -KILL $$; }"
    first = user.submit(**job, command=f"{note}ranks; {killed_once}", recovery={"via": "resubmit"})
    second = user.submit("--after", first.path, **job, command=note + "second")
    (user.folder / "go").touch()

    assert len({attempt["slurm_job_id"] for attempt in first.finish("completed")["attempts"]}) == 2
    second.finish("completed")
    lines = [seen_by(user, step) for step in ("ranks", "second", "stage", "after")]
    assert lines == [["|a|b"] * count for count in (2, 1, 3, 2)]


def test_check_tries_the_lists_of_partitions(slurm, user, cluster_file):
    cluster_file.write_text(
        "default_partition: [gpu, low]\npartitions:\n  gpu:\n  low: {setup: module load rocm}\n"
        "  both: {slurm_partition: [debug, high], limits: {time: 1h}}"
    )
    report = user.cli("cluster", "check", expect=1).stdout
    assert "one script can't serve 'gpu' and 'low', which differ in setup" in report
    assert "note  both: in debug, limits.time is 01:00:00, but SLURM allows 00:05:00." in report


def test_a_job_with_a_list_of_partitions_gets_the_check_of_the_one_that_it_starts_in(slurm, user, cluster_file):
    note = f"echo gpu >> {user.folder}/seen-by-check"
    cluster_file.write_text(
        f"partitions:\n  high: {{health_check: 'false'}}\n  gpu: {{health_check: '{note}', forbid: [qso, qos]}}"
    )
    slurm.run("scontrol", "update", "PartitionName=high", "State=DOWN")
    command = "echo began > seen-by-ranks; exit 3"
    run = user.submit(command=command, resources={"partition": ["high", "gpu"]}, recovery={"max_retries": 0})
    run.finish("failed")
    assert (seen_by(user, "check"), seen_by(user, "ranks")) == (["gpu"], ["began"])

    assert "forbids --qos" in user.cli("resume", run.path, env={"SBATCH_QOS": "high"}, expect=2).stderr
    report = user.cli("cluster", "check", expect=None).stdout
    assert "note  gpu: --qso is forbidden, but is not a standard option of sbatch. Did you mean qos?" in report
    assert "a job that names no partition is refused, as it would miss the rules for high, gpu" in report
