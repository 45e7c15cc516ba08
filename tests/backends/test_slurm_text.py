"""What SLURM's commands are given, and what is made of their replies, in the forms that 22.05 to 26.05 print."""

import os
import sys
import threading

import pytest

from clusterrun.backends.base import AllocationState
from clusterrun.backends.errors import SchedulerError, Unreachable
from clusterrun.backends.slurm.allocation import SlurmAllocation, parse_state
from clusterrun.backends.slurm.commands import error_from
from clusterrun.backends.slurm.queue import SlurmQueue
from clusterrun.backends.slurm.sbatch import job_id_in, sbatch
from clusterrun.backends.slurm.sbatch_input import exclusion, sbatch_environment, target_cluster
from clusterrun.control.cancelling import cancel
from clusterrun.control.reconcile import current_statuses
from clusterrun.records import events
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir


class Commands:
    """Stand-ins for SLURM's commands, which note their arguments and the cluster that they were sent to."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
            self.reply(name, "")

    def reply(self, name, text, status=0):
        (self.folder / f"{name}.txt").write_text(text)
        path = self.folder / name
        path.write_text(
            f'#!/bin/sh\necho "${{SLURM_CLUSTERS:-here}}: {name} $*" >> "{self.folder}/calls"\n'
            f'cat "$0.txt" >&{2 if status else 1}\nexit {status}\n'
        )
        path.chmod(0o755)

    def calls(self, name):
        return [line for line in (self.folder / "calls").read_text().splitlines() if line.split()[1] == name]


@pytest.fixture
def commands(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    (folder / "slurm.conf").write_text("ClusterName=Home\n")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return Commands(folder)


@pytest.fixture
def run(tmp_path):
    (run := RunDir(tmp_path / "a|run")).path.mkdir()
    run.script.write_text("#!/bin/bash\n")
    return run


def submitted(run, cluster):
    journal = Journal(run)
    with journal.locked():
        journal.append(events.Created("a", "a", local=False, gpus=0, batch=Batch(None, 1)))
        journal.append(events.Submitting(cluster))
        journal.append(events.Submitted("7"))
    return run


@pytest.fixture
def allocation(commands, run, monkeypatch):
    for name, value in {"JOB_ID": "7", "JOB_NODELIST": "n[1-2]", "CLUSTER_NAME": "home"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    commands.reply("scontrol", "n1\nn2\n")
    return lambda: SlurmAllocation(run, 4, ())


STATES = {
    "RUNNING|59:58|1:00:00|N/A|0|None|": AllocationState(seconds_left=3598, limit_seconds=3600),
    "RUNNING|UNLIMITED|UNLIMITED|N/A|0|None|": AllocationState(),
    "RUNNING|INVALID|1:00|N/A|0|None|": AllocationState(seconds_left=0, limit_seconds=60),
    "RUNNING|INVALID|INVALID|N/A|0|None|": AllocationState(),  # a limit of over a year
    "SIGNALING|0:09|2-00:00:00|2026-01-02T03:04:05|0|None|": AllocationState(True, 9, 172800, Cause.PREEMPTED),
    "COMPLETING|NOT_SET|NOT_SET|N/A|1|BeginTime|": AllocationState(False, ending=Cause.REQUEUED, requeued=True),
    "COMPLETING|NOT_SET|NOT_SET|N/A|0|TimeLimit|": AllocationState(False, ending=Cause.TIME_LIMIT),
    "COMPLETING|NOT_SET|NOT_SET|N/A|0|NodeDown|": AllocationState(False, ending=Cause.NODE_FAILURE),
    "COMPLETING|NOT_SET|NOT_SET|N/A|0|None|": AllocationState(False, ending=Cause.CANCELLED),
    "CANCELLED|NOT_SET|NOT_SET|N/A|1|None|": AllocationState(False, ending=Cause.CANCELLED, requeued=True),
}


@pytest.mark.parametrize("row", STATES)
def test_the_state_of_our_allocation(row):
    assert parse_state(f"{row}\n", restarts=0) == STATES[row]


@pytest.mark.parametrize(
    ("words", "passes"),
    [
        ("Unable to contact slurm controller (connect failure)", True),
        ("Rate limit exceeded, please retry momentarily", True),
        ("Controller is in standby mode, try a different controller", True),
        ("Slurm backup controller in standby mode", True),
        ("Unexpected missing socket error", True),
        ("Connection timed out reading", True),
        ("Message receive failure", True),
        ("Job can not be altered now, try again later for job 7", True),
        ("Requested operation is presently disabled for job 7", False),
        ("Invalid account or account/partition combination specified", False),
    ],
)
def test_trouble_that_passes_is_no_refusal(words, passes):
    assert isinstance(error_from(words), Unreachable) is passes


@pytest.mark.parametrize(
    "output",
    [
        "Submitted batch job 123",
        "Submitted batch job 123 on cluster far",
        "123",
        "123;far",
        "sbatch: job 99 of yours is still waiting\nSubmitted batch job 123",
        "Submitted batch job 123\nHours left:\n5000",
    ],
)
def test_the_job_id(output):
    assert job_id_in(output) == "123"


def test_a_reply_without_an_id_may_still_have_made_a_job():
    with pytest.raises(Unreachable):
        job_id_in("Queued.")


def test_sbatch_has_its_own_environment_and_leaves_ours_alone(commands, run, capfd):
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.001):
            seen.add(os.environ.get("SLURM_CONF"))

    commands.reply("sbatch", "sbatch: error: Invalid qos specification\n", status=1)
    (watcher := threading.Thread(target=watch)).start()
    try:
        with pytest.raises(SchedulerError, match="Invalid qos"):
            sbatch(run, {"PATH": os.defpath, "SLURM_CLUSTERS": "far"}, after="6", exclude=())
    finally:
        done.set()
        watcher.join()
    assert commands.calls("sbatch")[0].startswith("far: sbatch --dependency=afterany:6 ")
    assert seen == {os.environ["SLURM_CONF"]}
    assert capfd.readouterr().err == ""


def test_a_variable_fills_in_what_the_script_leaves_open_and_no_more():
    kept = ["HOME", "SLURM_CONF", "SBATCH_QOS", "SBATCH_WCKEY", "SBATCH_CLUSTERS"]
    env = dict.fromkeys([*kept, "SBATCH_ACCOUNT", "SBATCH_GRES", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK"], "x")
    assert list(sbatch_environment(env, "#!/bin/bash\n#SBATCH -A speech\n")) == kept


def test_an_exclusion_keeps_the_scripts_own():
    assert exclusion('#!/bin/bash\n#SBATCH --exclude="n[1,3]"\n', ["n5"]) == ["--exclude=n[1,3],n5"]


def test_an_exclusion_on_requeue_keeps_the_jobs_own(commands, allocation):
    commands.reply("squeue", "n[8-9]\n")
    allocation().exclude(["n2"], os.environ)
    assert commands.calls("squeue")[0].endswith("-o %x")  # before 24.05, `-O ExcNodes` prints nothing and succeeds
    assert commands.calls("scontrol")[-1] == "here: scontrol update JobId=7 ExcNodeList=n[8-9],n2"


def test_failed_nodes(commands, allocation):
    commands.reply("sinfo", "n1 mixed\nn2 down*\nn2 down*\nn3 allocated*\nn4 draining\nn5 failing\n")
    assert allocation().failed_nodes() == ("n2", "n3", "n5")


def test_the_sigterm_that_ends_a_job_spares_its_questions_to_slurm(commands, allocation):
    (sinfo := commands.folder / "sinfo").write_text(
        f"#!{sys.executable}\nimport signal\nsignal.raise_signal(signal.SIGTERM)\nprint('n2 down')\n"
    )
    sinfo.chmod(0o755)
    assert allocation().failed_nodes() == ("n2",)


def test_tasks_lie_in_the_order_of_the_node_list(commands, allocation, run):
    (attempt := run.attempt(1)).create()
    step = allocation().start_workers(attempt)
    while step.poll() is None:
        os.sched_yield()
    assert "--ntasks-per-node=4 --distribution=plane=4" in commands.calls("srun")[0]


@pytest.mark.parametrize(
    ("directive", "env", "cluster"),
    [
        ("", {}, "home"),
        ("", {"SBATCH_CLUSTERS": "far"}, "far"),
        ("", {"SBATCH_CLUSTERS": "far", "SLURM_CLUSTERS": "near"}, "near"),
        ("#SBATCH -M far", {"SLURM_CLUSTERS": "all"}, "far"),
    ],
)
def test_where_a_job_goes(commands, directive, env, cluster):
    assert target_cluster(env, directive) == cluster


@pytest.mark.parametrize("several", ["all", "near,far"])
def test_sbatch_may_not_pick_the_cluster(several):
    with pytest.raises(SchedulerError, match="one cluster"):
        target_cluster({"SLURM_CLUSTERS": several}, "")


@pytest.mark.parametrize(("cluster", "asked"), [("home", "here"), (None, "here"), ("far", "far")])
def test_a_run_is_followed_and_cancelled_on_its_own_cluster(commands, run, monkeypatch, cluster, asked):
    monkeypatch.setenv("SLURM_CLUSTERS", "another")
    commands.reply("squeue", f"7\tPENDING\t{run.path}\tPriority\n")
    cancel(submitted(run, cluster))
    assert {call.partition(":")[0] for call in commands.calls("squeue")} == {asked}
    assert commands.calls("scancel") == [f"{asked}: scancel 7"]


def test_without_a_configuration_file_the_controller_says_which_cluster_this_is(commands, monkeypatch):
    (commands.folder / "slurm.conf").write_text("Include /elsewhere\n")
    commands.reply("scontrol", "BurstBufferType         = (null)\nClusterName             = home\n")
    SlurmQueue("home").cancel("7")
    assert commands.calls("scancel") == ["here: scancel 7"]


@pytest.mark.parametrize(("cluster", "asked"), [("home", "here"), ("far", "far")])
def test_a_job_requeues_itself_on_its_own_cluster(commands, allocation, monkeypatch, cluster, asked):
    monkeypatch.setenv("SLURM_CLUSTERS", "near,far")
    monkeypatch.setenv("SLURM_CLUSTER_NAME", cluster)
    allocation().requeue()
    assert commands.calls("scontrol")[-1] == f"{asked}: scontrol requeue 7"


@pytest.mark.parametrize(
    ("slurms", "state", "reason"),
    [
        ("REQUEUE_HOLD", "pending", "a|reason"),
        ("SPECIAL_EXIT", "pending", "a|reason"),
        ("COMPLETING", "pending", "completing"),
        ("PREEMPTED", "failed", "preempted"),
        ("DEADLINE", "failed", "--deadline"),
        ("BOOT_FAIL", "failed", "failed to boot"),
        ("CANCELLED", "cancelled", "cancelled"),
    ],
)
def test_what_a_jobs_state_means_for_its_run(commands, run, slurms, state, reason):
    commands.reply("squeue", f"7\t{slurms}\t{run.path}\ta|reason\n")
    (status,) = current_statuses([submitted(run, "home")])
    assert status.state == state
    assert reason in status.reason
