"""The names that a program is given on real SLURM: its run's id, and an address for its first node."""

import socket

from clusterrun.backends.slurm.master_address import master_address
from tests.support.user import program

NODE_ADDRESS = "127.0.0.1"  # of every node of the test cluster


def test_when_the_address_is_taken_and_when_the_name(slurm, monkeypatch):
    """The test cluster's names are addresses and always resolve, so a stand-in takes the resolver's place."""
    first, second, _ = slurm.nodes
    assert master_address("{node}", [first, second]) == first

    def knows_only_its_own_name(host, _port):
        if host != first:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", knows_only_its_own_name)
    assert master_address("{node}", [first]) == first
    assert master_address("{node}", [first, second]) == NODE_ADDRESS
    assert master_address("{node}-ib", [first, second]) == f"{first}-ib"
    assert master_address("{node}", ["unknown-to-slurm"]) == "unknown-to-slurm"


def test_the_runs_id_is_the_same_everywhere_and_in_a_new_job(slurm, user):
    hangs_once = program("beating", "--steps 4 --hang-at 2 --fits 4")
    run = user.submit(
        command=f'echo "command {{run_id}} $CLUSTERRUN_RUN_ID $OUT" >> seen; {hangs_once}',
        setup=['echo "setup $CLUSTERRUN_RUN_ID" >> seen'],
        env={"OUT": "exp/{run_id}"},
        batch={"size": 8},
        watchdog={"step_timeout": "1s"},
        recovery={"via": "resubmit"},
    )
    run_id = run.finish("completed")["id"]
    in_each_job = [f"setup {run_id}", f"command {run_id} {run_id} exp/{run_id}"]
    assert (user.folder / "seen").read_text().splitlines() == in_each_job * 2


def test_a_job_keeps_a_run_id_of_its_own(user):
    run = user.submit(local=True, command="echo {run_id} $CLUSTERRUN_RUN_ID", vars={"run_id": "mine"})
    run_id = run.finish("completed")["id"]
    assert run.log() == f"mine {run_id}\n"
