"""The check of each new allocation on real SLURM, and the bad nodes that one run tells the next of."""

import os
from pathlib import Path

import pytest
import yaml

from clusterrun.records.events import NodesChecked
from tests.support.own_script import script
from tests.support.user import DONE, story

FIRST, SECOND, THIRD = "127.0.0.11", "127.0.0.12", "127.0.0.13"
WHERE = {"command": "echo $SLURMD_NODENAME >> trained-on"}


def site(**keys):
    Path(os.environ["CLUSTERRUN_CLUSTER"]).write_text(yaml.safe_dump(keys))


def fails_on(*nodes):
    return [
        "echo reading the fans",
        *(f'test $SLURMD_NODENAME != {node} || ! echo "fan 3 stands still"' for node in nodes),
    ]


def trained_on(user):
    path = user.folder / "trained-on"
    return sorted(path.read_text().split()) if path.exists() else []


def checks(run):
    return [event for event in run.journal().history if isinstance(event, NodesChecked)]


def test_a_healthy_allocation_is_checked_once_and_in_silence(slurm, user):
    site(health_check=[f"echo $SLURMD_NODENAME >> {user.folder}/checked", "(sleep 1000 &)"])
    run = user.submit(command="test {attempt} = 2 || kill -KILL $$", resources={"nodes": 3, "gpus_per_node": 1})
    status = run.finish("completed")
    assert (len(status["attempts"]), status["node_faults"], len(checks(run))) == (2, [], 1)
    assert sorted((user.folder / "checked").read_text().split()) == [FIRST, SECOND, THIRD]
    assert run.dir.node_check_log.read_text().count("begins network") == 3
    assert "check" not in user.cli("logs", run.path, "--job").stdout


@pytest.mark.parametrize("routes", [["relaunch", "resubmit"], ["relaunch", "requeue"]], ids=lambda routes: routes[1])
def test_a_failing_health_check_keeps_this_job_and_the_next_off_a_node(slurm, user, routes):
    site(health_check=fails_on(FIRST), policy={"routes": routes})
    run = user.submit(**WHERE, resources={"nodes": 2}, before=["echo $SLURMD_NODENAME >> trained-on"])
    status = run.finish("completed")
    assert (story(status), status["excluded_nodes"]) == ([DONE], [FIRST])
    assert trained_on(user) == [SECOND, SECOND, THIRD]
    evidence = ["reading the fans", "fan 3 stands still", "it exited with status 1"]
    assert status["node_faults"] == [{"node": FIRST, "check": "health_check", "evidence": evidence}]
    assert run.shows(f"{FIRST}: fan 3 stands still", "explain") and run.shows("fan 3 stands still", "report")

    warning = " ".join(user.cli("submit", "job.yaml", "--dry-run").stderr.split())
    assert f"{FIRST} failed the site's health_check in {status['id']}" in warning
    following = user.submit(**WHERE)
    assert following.finish("completed")["attempts"][0]["nodes"] == [SECOND]
    assert len(checks(following)) == 1


def test_a_known_bad_node_is_avoided_only_by_its_finder_and_only_where_the_job_can_do_without(slurm, user, monkeypatch):
    site(health_check=fails_on(FIRST))
    user.submit(**WHERE).finish("completed")
    site()  # it has been mended

    def nodes_of(*overrides):
        return user.submit(*overrides, **WHERE).finish("completed")["attempts"][0]["nodes"]

    assert nodes_of() == [SECOND]
    assert nodes_of("resources.nodes=3") == [FIRST, SECOND, THIRD]
    assert nodes_of(f"sbatch.nodelist={FIRST}") == nodes_of("recovery.check_nodes=false") == [FIRST]
    monkeypatch.setenv("CLUSTERRUN_HOME", str(user.folder / "another user's home"))
    assert nodes_of() == [FIRST]


@pytest.mark.parametrize(("nodes", "where"), [(2, "on every node"), (1, "on new nodes too")])
def test_a_check_that_fails_everywhere_stops_the_run_and_blames_no_node(slurm, user, nodes, where):
    site(health_check=["dcgmj diag"])
    run = user.submit(**WHERE, resources={"nodes": nodes})
    status = run.finish("failed")
    assert f"It fails {where}, so the check itself may be wrong" in status["reason"]
    assert "dcgmj: command not found" in status["reason"]
    assert (status["excluded_nodes"], trained_on(user), len(slurm.all_jobs())) == ([], [], 3 - nodes)
    assert "avoids" not in user.cli("submit", "job.yaml", "--dry-run").stderr


def test_a_job_that_needs_the_bad_node_stops(slurm, user):
    site(health_check=fails_on(SECOND))
    status = user.submit(**WHERE, resources={"nodes": 3}).finish("failed")
    assert "SLURM gave it to the job again" in status["reason"] and trained_on(user) == []


def test_a_health_check_that_hangs_fails_at_its_timeout(slurm, user):
    site(health_check=[f"test $SLURMD_NODENAME != {FIRST} || sleep 1000"], health_check_timeout="2s")
    (fault,) = user.submit(**WHERE).finish("completed")["node_faults"]
    assert (fault["evidence"], trained_on(user)) == (["it did not end within 2s"], [SECOND])


def test_a_job_cannot_switch_off_the_sites_check_and_via_none_only_reports(slurm, user):
    site(health_check=fails_on(FIRST))
    run = user.submit(**WHERE, recovery={"via": "none", "check_nodes": False})
    assert run.finish("completed")["excluded_nodes"] == [] and trained_on(user) == [FIRST]
    assert run.shows("failed the site's health_check. The run goes on", "explain")


def test_in_ones_own_script_nothing_trains_on_the_bad_node(slurm, user):
    site(health_check=fails_on(FIRST))
    own = script(slurm, user, "clusterrun run -- sh -c 'echo $SLURMD_NODENAME >> trained-on'")
    own.submit()
    own.await_end()
    own.runs()[0].finish("completed")
    assert trained_on(user) == [SECOND]
