"""Checks the nodes of a new allocation, before anything of the job's own runs on them."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from clusterrun.backends.base import Tasks
from clusterrun.interpreter import own_python
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.node_check import Check
from clusterrun.rules import node_checks
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.usage.blame import record_blame
from clusterrun.spec.plan import Plan
from clusterrun.watchdog import bash_lines
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt import launching
from clusterrun.watchdog.attempt.ports import reserved_port
from clusterrun.watchdog.attempt.workers import Clock
from clusterrun.watchdog.owned_journal import OwnedJournal, RunLost
from clusterrun.worker.node_check import Order

_ANSWER_SECONDS = 300  # from the first node's first word; Python may load slowly from shared storage
_FIRST_WORD_SECONDS = 600
_POLL_SECONDS = 0.05
_MOST_FINDINGS_TOLD = 4  # each may wait for a slow folder


def check_nodes(plan: Plan, journal: OwnedJournal, watch: AllocationWatch) -> Diagnosis | None:
    """Returns what keeps the run from training in this allocation, if anything."""
    if plan.local or not (plan.job.recovery.check_nodes or plan.site.health_check):
        return None
    status = journal.status()
    if status.node_check:  # by an earlier supervisor of this allocation
        return node_checks.obstacle_in(status.node_check)

    nodes = watch.allocation.nodes
    log = journal.run.node_check_log
    began = time.monotonic()
    if interruption := _run_on_each_node(plan, status, watch, log):
        if interruption.cause is Cause.TIME_LIMIT:
            interruption = node_checks.out_of_time(interruption, _read(log), nodes)
            journal.record(events.Note(f"{interruption.summary[:1].upper()}{interruption.summary[1:]}."))
        return interruption
    output = _read(log)
    faults = node_checks.faults_in(output, nodes)
    if faults and (ending := watch.interruption() or watch.schedulers_word(watch.ask_scheduler())):
        return ending  # as when preemption's SIGTERM has cut the check short
    if not node_checks.has_begun(output):
        # That says nothing of any one node. If no step can start here, the attempt will show why.
        last_line = output.strip().rpartition("\n")[2]
        journal.record(events.Note(f"The nodes could not be checked. {last_line}"))
        return None

    earlier = node_checks.failed_in_a_row(status.history)
    seconds = round(time.monotonic() - began, 3)
    checked = node_checks.judge(nodes, faults, seconds, earlier, only_reports=plan.job.recovery.via == "none")
    journal.record(checked)
    _tell_the_admins(plan, status, checked)
    return node_checks.obstacle_in(checked)


def _tell_the_admins(plan: Plan, status: RunStatus, checked: events.NodesChecked) -> None:
    """Where the run doubts the check, they still get its evidence: the check may be theirs to mend."""
    usage_dir = plan.site.usage_dir
    nodes_by_finding: dict[tuple[Check, tuple[str, ...]], list[str]] = {}
    for fault in checked.faults:
        nodes_by_finding.setdefault((fault.check, fault.evidence), []).append(fault.node)
    for (check, evidence), nodes in list(nodes_by_finding.items())[:_MOST_FINDINGS_TOLD]:
        if checked.doubted is check:
            record_blame(usage_dir, status, [*checked.readmit, *nodes], check, evidence, withdrawn=True)
        else:
            record_blame(usage_dir, status, nodes, check, evidence)


def _run_on_each_node(plan: Plan, status: RunStatus, watch: AllocationWatch, log: Path) -> Diagnosis | None:
    """Returns what interrupted it."""
    allocation = watch.allocation
    if log.exists():  # the last supervisor may have died during it
        bash_lines.end(allocation.left_running(log))
    site = plan.site
    order = Order(health_check="\n".join(site.health_check), health_check_seconds=site.health_check_timeout)
    with contextlib.ExitStack() as stack:
        if plan.job.recovery.check_nodes:
            order = replace(order, run_dir=str(status.run_dir), gpus=plan.job.resources.gpus_per_node)
        # After `salloc` the supervisor may be on a login node, where it can't listen in the first node's place.
        is_on_the_first_node = os.environ.get("SLURMD_NODENAME") == allocation.nodes[0]
        if plan.job.recovery.check_nodes and len(allocation.nodes) > 1 and is_on_the_first_node:
            port = stack.enter_context(_listening())
            order = replace(order, master_address=allocation.master_address(site.master_addr), master_port=port)
        argv = [*own_python(in_workdir=True), "-m", "clusterrun.worker.node_check"]
        env = bash_lines.environment(plan, status) | order.as_environment()
        tasks = allocation.start_on_each_node(argv, env, str(launching.workdir(plan.job)), log)
        patience = _ANSWER_SECONDS + (site.health_check_timeout if site.health_check else 0)
        try:
            interruption = _await(tasks, log, watch, patience)
        except RunLost:
            tasks.kill()
            raise
        bash_lines.end(tasks)
        return interruption


@contextlib.contextmanager
def _listening() -> Iterator[int]:
    """On a port such as the ranks will use."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with (
        reserved_port() as port,
        socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both) as server,
    ):
        acceptor = threading.Thread(target=_accept_all, args=(server,), daemon=True)
        acceptor.start()
        try:
            yield port
        finally:
            server.shutdown(socket.SHUT_RDWR)  # which ends a waiting `accept`; to close the socket would not
            acceptor.join()


def _accept_all(server: socket.socket) -> None:
    """The kernel keeps only so many connections waiting, on many systems 128. Further nodes would get no answer."""
    with contextlib.suppress(OSError):
        while True:
            server.accept()[0].close()


def _await(tasks: Tasks, log: Path, watch: AllocationWatch, seconds: float) -> Diagnosis | None:
    """The `seconds` count from a node's first word. Until then `srun` may be sitting out an outage."""
    clock = Clock()  # time in which the job was suspended, or storage stood still, counts against no node
    give_up = clock.now() + _FIRST_WORD_SECONDS
    has_begun = False
    while tasks.poll() is None and clock.now() < give_up:
        if interruption := watch.interruption():
            return interruption
        if not has_begun and node_checks.has_begun(_read(log)):
            has_begun = True
            give_up = clock.now() + seconds
        time.sleep(_POLL_SECONDS)
    return None


def _read(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace")
