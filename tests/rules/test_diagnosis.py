"""Scenes that real processes on a CPU can't stage: GPUs, NCCL, cgroups, lost nodes."""

from dataclasses import replace

import pytest

from clusterrun.probe.measurements import Unfinished
from clusterrun.probe.stacks.activity import DEVICE_SYNC, GRADIENT_SYNC, Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.crashes import diagnose_crash
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.hangs import diagnose_hang
from clusterrun.rules.diagnosis.log_text import examine
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.rules.diagnosis.victims import diagnose_victims
from clusterrun.rules.ranks import mark_device_waits, name_ranks
from clusterrun.rules.saving import choose_rescuer, worth_waiting_for_a_commit

WAITING = {"activity": Activity.BACKWARD, "call": GRADIENT_SYNC}
BARRIER = {"activity": Activity.COLLECTIVE, "call": "barrier"}
SYNCING = {"activity": Activity.OTHER, "call": DEVICE_SYNC}
IDLE = {"activity": Activity.OTHER}
OOM_LINE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
TIMED_OUT = {"exit_code": -6, "log": "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"}
VICTIM = {"exit_code": 1, "log": "RuntimeError: Connection reset by peer"}


def scene(states, **more):
    ranks, logs = [], {}
    for n, state in enumerate(states):
        fields = {"steps": 9, "started": True, "activity": Activity.EXITED, **state}
        logs[n] = examine([fields.pop("log", "")], Signatures(), earlier=[fields.pop("earlier", "")])
        ranks.append(Heartbeat(n, n, node=f"n{n}", **fields))
    return Evidence(ranks, logs, **more)


HANGS = {
    "a loader's process killed for memory": (
        [WAITING, {"activity": Activity.DATA, "host_oom_kills": 1}],
        "host_memory",
        [1],
    ),
    "a GPU off the bus": ([WAITING, WAITING | {"gpu_fault": "GPU 1 has fallen off the bus"}], "hardware", [1]),
    "a link down": ([SYNCING, SYNCING | {"log": "NET/IB : Got async event : port error"}], "network", [1]),
    "no evidence: the fewest collectives": ([SYNCING | {"collectives": 7}, SYNCING | {"collectives": 6}], "hang", [1]),
    "no evidence: the one that waits for nobody": ([WAITING, IDLE], "hang", [1]),
    "nothing points at a rank": ([WAITING, WAITING], "hang", []),
    "an OOM in the log alone": ([WAITING, IDLE | {"log": "WARNING: out of memory, skipping"}], "out_of_memory", [1]),
    "an old one, at the epoch's end": ([WAITING, BARRIER | {"earlier": "OOM, skipping batch"}], "out_of_memory", [1]),
    "an old OOM doesn't explain a stuck loader": (
        [WAITING | {"ooms": 1}, {"activity": Activity.DATA}],
        "data_stall",
        [1],
    ),
    "a rank short of batches, under NCCL": (
        [SYNCING | {"backwards_begun": 10}, BARRIER | {"backwards_begun": 9}],
        "rank_mismatch",
        [1],
    ),
    "a rank merely ahead is no mismatch": ([WAITING | {"collectives": 7}, BARRIER | {"collectives": 8}], "hang", [0]),
    "different calls in different groups are none either": (
        [BARRIER | {"groups": "0=4 1=9"}, BARRIER | {"call": "broadcast", "groups": "0=4 2=7"}],
        "hang",
        [],
    ),
    "a stall that spreads through sub-groups": (
        [BARRIER | {"groups": "0=4 1=9"}, WAITING | {"groups": "0=4 1=8 2=6"}, WAITING | {"groups": "0=4 2=5"}],
        "hang",
        [2],
    ),
    "ranks that wait for each other in two groups": (
        [WAITING | {"groups": "0=4 1=9", "backwards_begun": 9}, BARRIER | {"groups": "0=5 1=8", "backwards_begun": 8}],
        "rank_mismatch",
        [1],
    ),
    "a send and its receive": ([BARRIER | {"call": "send"}, BARRIER | {"call": "recv"}], "hang", []),
    "an OOM of an earlier validation explains no mismatch": (
        [WAITING, BARRIER | {"ooms": 1, "oom_outside_training": True}],
        "rank_mismatch",
        [1],
    ),
    "one rank exited with 0": ([SYNCING, {"exit_code": 0}], "rank_mismatch", [1]),
    "an error, then a barrier in `finally`": ([WAITING, BARRIER | {"handling": "KeyError: x"}], "error", [1]),
}


@pytest.mark.parametrize("rule", HANGS)
def test_a_hang(rule):
    states, cause, culprits = HANGS[rule]
    diagnosis = diagnose_hang(scene(states), "no step for 60s")
    assert (diagnosis.cause, list(diagnosis.culprit_ranks), diagnosis.hung) == (cause, culprits, True)
    assert not (diagnosis.confirmed and cause == "hang")  # a shrink on no evidence is marked as a guess


def test_a_silent_node_is_suspected():
    diagnosis = diagnose_hang(scene([WAITING, WAITING], silent={1: "n1"}), "")
    assert (diagnosis.cause, diagnosis.culprit_nodes, diagnosis.confirmed) == ("node_failure", ("n1",), False)


CRASHES = {
    "a damaged file in mid-training is no checkpoint": (
        [{"exit_code": 1, "log": "EOFError: Ran out of input"}],
        "error",
        [0],
    ),
    "a launcher's complaint is not a victim's": ([{"exit_code": 1, "log": "errors.ChildFailedError:"}], "error", [0]),
    "the cgroup's OOM killer": ([VICTIM, {"exit_code": -9, "host_oom_kills": 1}], "host_memory", [1]),
    "the same, seen through bash": ([VICTIM, {"exit_code": 137, "host_oom_kills": 1}], "host_memory", [1]),
    "another's OOM kill doesn't explain a bug": ([VICTIM, {"exit_code": 3, "host_oom_kills": 1}], "error", [1]),
    "a segmentation fault": ([VICTIM, {"exit_code": -11}], "error", [1]),
    "a dirty GPU": ([VICTIM, {"exit_code": 1, "log": OOM_LINE, "steps": 0, "gpu_squatters": "x"}], "hardware", [1]),
    "once training ran, it is the batch": (
        [VICTIM, {"exit_code": 1, "log": OOM_LINE, "gpu_squatters": "x"}],
        "out_of_memory",
        [1],
    ),
    "DDP's complaint after a skipped batch": (
        [VICTIM, {"exit_code": 1, "log": "Expected to have finished reduction", "ooms": 1, "oom_fresh": True}],
        "out_of_memory",
        [1],
    ),
    "unused parameters": ([{"exit_code": 1, "log": "Expected to have finished reduction"}] * 2, "error", [0, 1]),
    "SLURM's word in a rank's log": (
        [{"exit_code": 1, "log": "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."}, {"exit_code": -9}],
        "host_memory",
        [1],
    ),
    "the OOM killer behind deepspeed's exit status": (
        [{"exit_code": 247, "host_oom_kills": 1, "log": "[ERROR] ['python', 'a.py'] exits with return code = -9"}],
        "host_memory",
        [0],
    ),
    "no GPU, and none asked for": ([{"exit_code": 1, "log": "RuntimeError: No CUDA GPUs are available"}], "error", [0]),
    "a port taken": ([{"exit_code": 1, "log": "name: EADDRINUSE"}, IDLE], "network", [0]),
    "too little /dev/shm": ([WAITING, {"exit_code": 1, "log": "is killed by signal: Bus error"}], "shared_memory", [1]),
}


@pytest.mark.parametrize("rule", CRASHES)
def test_a_crash(rule):
    states, cause, culprits = CRASHES[rule]
    diagnosis = diagnose_crash(scene(states))
    assert (diagnosis.cause, list(diagnosis.culprit_ranks)) == (cause, culprits)


@pytest.mark.parametrize(
    "victim", [TIMED_OUT, {"exit_code": 1, "log": "out of memory. Tried to allocate more than 1EB"}]
)
def test_a_timeout_is_judged_by_what_the_awaited_rank_was_doing(victim):
    loading = {"activity": Activity.DATA}
    after, before = [victim, loading], scene([WAITING, loading]).ranks
    assert diagnose_crash(scene(after)) is None
    idle = diagnose_victims(scene(after), before)
    assert (idle.cause, idle.culprit_ranks, idle.hung) == ("data_stall", (1,), True)
    working = diagnose_victims(scene(after, working=frozenset({(1, 1)})), before)
    assert (working.cause, working.hung) == ("error", False)
    assert "timeout" in working.advice


DEVICE_WAITS = {  # for each frozen rank: its collectives, whether its GPU spins, and whether it waits
    "ahead of a peer, even without NVML": [(9, False, True), (8, False, False)],
    "all stuck in one collective": [(9, True, True), (9, True, True)],
    "a long kernel, with a peer at the barrier": [(8, True, False), (9, True, True)],
    "a long call on every rank's CPU": [(9, False, False), (9, False, False)],
    "alone": [(9, True, False)],
}


@pytest.mark.parametrize("rule", DEVICE_WAITS)
def test_who_waits_for_a_peer_on_cuda(rule):
    rows = DEVICE_WAITS[rule]
    ranks = scene(
        [IDLE | {"frozen_on_cuda": True, "collectives": count, "gpu_spins": spins} for count, spins, _ in rows]
    ).ranks
    mark_device_waits(ranks)
    assert [rank.call == DEVICE_SYNC for rank in ranks] == [waits for _, _, waits in rows]


@pytest.mark.parametrize(("unfinished", "waits"), [(Unfinished.NONE, False), (Unfinished.SOME, True)])
def test_the_flight_recorder_outweighs_a_gpus_utilisation(unfinished, waits):
    ranks = scene([IDLE | {"frozen_on_cuda": True, "gpu_spins": not waits, "unfinished": unfinished}] * 2).ranks
    mark_device_waits(ranks)
    assert [rank.call == DEVICE_SYNC for rank in ranks] == [waits] * 2


def test_a_node_without_the_gpus_that_the_job_asked_for():
    states = [VICTIM, {"exit_code": 1, "steps": 0, "log": "RuntimeError: No CUDA GPUs are available"}]
    diagnosis = diagnose_crash(scene(states, asked_for_gpus=True))
    assert (diagnosis.cause, diagnosis.culprit_nodes) == ("hardware", ("n1",))


def test_a_failed_task_launch_names_its_node():
    lines = [
        "srun: error: Task launch for StepId=7.0 failed on node n5: Invalid job credential",
        "srun: Job step aborted",
    ]
    diagnosis = diagnose_crash(Evidence([], launcher=examine(lines, Signatures())))
    assert (diagnosis.cause, diagnosis.culprit_nodes) == ("node_failure", ("n5",))


def test_words_in_a_log_confirm_nothing_alone():
    assert not diagnose_hang(scene([WAITING, IDLE | {"log": "WARNING: out of memory, skipping"}]), "").confirmed
    assert diagnose_hang(scene([WAITING, IDLE | {"ooms": 1, "oom_fresh": True}]), "").confirmed


def test_an_error_that_the_program_survived_does_not_explain_its_exit():
    lines = ["OSError: [Errno 101] Network is unreachable", "logging offline instead", "no such test set"]
    rank = Heartbeat(0, 0, exit_code=1, activity=Activity.EXITED, exit_stack="/a/train.py:8 in main")
    diagnosis = diagnose_crash(Evidence([rank], {0: examine(lines, Signatures())}))
    assert diagnosis.summary == "rank 0 failed: exited with status 1, at train.py:8 in main"
    assert diagnose_crash(Evidence([rank], {0: examine(lines[:1], Signatures())})).cause == "network"


def test_an_error_that_the_program_prints_and_exits_over_explains_its_exit():
    def cause(lines, **more):
        rank = Heartbeat(0, 0, exit_code=1, activity=Activity.EXITED, exit_stack="/a/train.py:8 in main", **more)
        return diagnose_crash(Evidence([rank], {0: examine(lines, Signatures())})).cause

    error = "OSError: [Errno 116] Stale file handle"
    assert cause([error, "giving up"]) == "error"
    assert cause([error, "giving up"], exited_in_a_handler=True) == "storage"
    assert cause([error, "Warning: destroy_process_group() was not called before program exit"]) == "storage"
    assert cause(["CUDA error: uncorrectable ECC error encountered", "giving up"]) == "hardware"


def test_a_crash_at_exit_claims_the_work_done_only_with_no_sign_against_it():
    def claims_it(**more):
        diagnosis = diagnose_crash(scene([{"exit_code": -11, "ran_to_its_end": True, **more}]))
        return "done its work" in (diagnosis.stop_reason or "")

    assert claims_it()
    assert not claims_it(position=9, total_position=100)
    assert not claims_it(ooms=1, oom_fresh=True)


def test_nobody_waits_on_cuda_for_a_rank_that_has_finished():
    ranks = scene([IDLE | {"frozen_on_cuda": True, "collectives": 9}, {"exit_code": 0, "collectives": 2}]).ranks
    mark_device_waits(ranks)
    assert ranks[0].call == ""


def test_victims_alone_mean_the_network():
    diagnosis = diagnose_victims(scene([VICTIM, VICTIM]), [])
    assert (diagnosis.cause, diagnosis.culprit_ranks, diagnosis.confirmed) == ("network", (), False)


def test_the_rescuer_is_the_furthest_rank_that_can_answer():
    states = [
        WAITING | {"rescuable_position": 8, "saved_position": 5},
        WAITING | {"rescuable_position": 9, "oom_fresh": True},
        WAITING | {"rescuable_position": 9},
        WAITING | {"rescuable_position": 10, "holds_gil": True},
        {"activity": Activity.STOPPED, "rescuable_position": 10},
        WAITING | {"rescuable_position": 5},
    ]
    ranks, tried = scene(states).ranks, []
    while rescuer := choose_rescuer(ranks, tried):
        tried.append(rescuer.rank)
    assert tried == [2, 1, 0]


def test_ranks_are_named_briefly():
    assert [name_ranks(ranks) for ranks in ([3], [1, 0], [5, 0, 1, 2])] == ["rank 3", "ranks 0, 1", "ranks 0-2, 5"]
    assert name_ranks(range(0, 9000, 2)).endswith("(4500 in all)")


@pytest.mark.parametrize(
    ("survivor", "waits"),
    [
        ({"activity": Activity.OPTIMIZER}, True),
        ({"activity": Activity.OPTIMIZER, "saved_position": 9}, False),
        ({"activity": Activity.BACKWARD, "rescuable_position": 9}, False),
        ({"activity": Activity.EXITING}, False),
    ],
)
def test_a_recovery_waits_for_a_commit_only_where_that_can_save_steps(survivor, waits):
    trained = {"resumed_position": 0, "saved_position": 5, "position": 9}
    assert worth_waiting_for_a_commit(scene([trained, trained | survivor]).ranks) == waits


def test_a_programs_own_words_are_never_edited():
    words = "KeyError: its key was not found"
    failed = {"exit_code": 1}
    evidence = scene([failed, failed])
    log = examine(["Traceback (most recent call last):", '  File "a.py", line 1', words], Signatures())
    assert diagnose_crash(replace(evidence, logs={0: log, 1: log})).summary == f"ranks 0, 1 failed: {words}"
    phase = IDLE | {"phase": "what was left of its data"}
    assert diagnose_hang(scene([phase, phase, WAITING]), "").summary.endswith(f"were stuck in phase {phase['phase']!r}")


SIGTERMS = {  # the rank as it ended, and whether SIGTERM is what ended it
    "it exits with 0 at once": ({"exit_code": 0, "steps_since_sigterm": 0}, True),
    "it finishes its step, saves, and exits with a status of its own": (
        {"exit_code": 75, "steps_since_sigterm": 1},
        True,
    ),
    "it trains on to its end": ({"exit_code": 0, "steps_since_sigterm": 500}, False),
    "it was at its last step": ({"exit_code": 0, "steps_since_sigterm": 1, "position": 9, "total_position": 9}, False),
    "it got none": ({"exit_code": 0}, False),
}


@pytest.mark.parametrize("rule", SIGTERMS)
def test_a_program_that_handles_sigterm(rule):
    state, killed = SIGTERMS[rule]
    diagnosis = diagnose_crash(scene([state]))
    assert (diagnosis and diagnosis.cause) == ("killed" if killed else None)


def test_the_sigterm_that_a_launcher_sends_to_its_other_ranks_hides_no_failure():
    ranks = [Heartbeat(0, 0, exit_code=1), Heartbeat(1, 0, exit_code=1, steps_since_sigterm=0)]
    assert diagnose_crash(Evidence(ranks)).cause == "error"
