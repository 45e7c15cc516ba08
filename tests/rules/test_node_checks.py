"""From the nodes' reports to what the run does, and to what its owner's next runs remember."""

import pytest

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import ExcludeNodes, Stop
from clusterrun.records.node_check import REPORT_MARK, Check, NodeFault
from clusterrun.rules.bad_nodes import confirmed_blame
from clusterrun.rules.node_checks import failed_in_a_row, faults_in, judge


def output(*lines):
    return "\n".join(f"0: {REPORT_MARK} {line}" for line in lines)


def test_a_node_that_falls_silent_fails_the_check_that_it_had_begun():
    text = output("a passed", "b begins storage", "b begins gpus") + "\n2: execve(): python: No such file or directory"
    assert faults_in(text, "abc") == (
        NodeFault("b", Check.GPUS, ("it gave no answer",)),
        NodeFault("c", Check.START, ("execve(): python: No such file or directory", "it gave no answer")),
    )


def test_where_no_node_reaches_the_first_that_one_is_blamed():
    def blamed(nodes, cut_off):
        lines = [f"{n} {word}" for n in nodes for word in ("begins network", "failed" if n in cut_off else "passed")]
        return "".join(fault.node for fault in faults_in(output(*lines), nodes))

    assert (blamed("abc", "bc"), blamed("abc", "c"), blamed("ab", "b")) == ("a", "c", "b")


def allocations(text, check=Check.HEALTH_CHECK):
    """A word for each allocation, with a letter for each node. A capital one fails."""
    history = []
    for word in text.split():
        faults = tuple(NodeFault(node.lower(), check) for node in word if node.isupper())
        history.append(judge(tuple(word.lower()), faults, 1.0, failed_in_a_row(history)))
    return history


STORIES = {  # the allocations, words of the reason to stop after the last, and the nodes that other runs avoid
    "one bad node among good ones": ("Ab", "", "a"),
    "a job's only node, not yet compared with another": ("A", "", ""),
    "the same, once another has passed": ("A b", "", "a"),
    "every node fails": ("AB", "on every node", ""),
    "the new node fails too": ("A B", "on new nodes too", ""),
    "the replacement in a larger job fails too": ("Abc bcD", "on new nodes too", ""),
    "a second bad node, beside new ones that pass": ("Ab Cd", "", "ac"),
    "bad nodes with a sound allocation between them": ("A b C", "", "a"),
    "SLURM has no other": ("Ab Ab", "gave it to the job again", "a"),
    "a cluster full of bad nodes": ("Ab Cd Ef Gh Ij", "5 allocations in a row", "acegi"),
    "a node that passes at its second try": ("A a", "", ""),
}


@pytest.mark.parametrize("name", STORIES)
def test_what_follows_from_a_check(name):
    text, stop_reason, avoided = STORIES[name]
    history = allocations(text)
    assert stop_reason in history[-1].stop_reason and bool(stop_reason) == bool(history[-1].stop_reason)
    assert "".join(blame.node for blame in confirmed_blame(history)) == avoided


def test_a_gpu_that_was_occupied_is_not_held_against_the_node_for_long():
    assert confirmed_blame(allocations("Ab cb", Check.FREE_GPUS)) == []


def test_of_an_attempts_blame_only_what_is_confirmed_and_stands_is_remembered():
    def ended(decision, confirmed=True):
        return events.AttemptEnded(1, Diagnosis(Cause.HARDWARE, "", confirmed=confirmed), Outcome(), decision)

    history = [ended(ExcludeNodes("", ("a",))), ended(ExcludeNodes("", ("b",)), confirmed=False)]
    assert [blame.node for blame in confirmed_blame(history)] == ["a"]
    assert confirmed_blame([*history, ended(Stop("", readmit=("a",)))]) == []
