"""A request for all of a node's memory, in a partition with a limit."""

import pytest

ALL = "resources: {memory: 0, cpus_per_task: 4}"
LIMIT = "limits: {memory: 64G}\n"


@pytest.mark.parametrize(
    ("cluster", "directive"), [("", "--mem=64G"), ("memory_request: mem-per-cpu", "--mem-per-cpu=16G")]
)
def test_it_gets_what_the_partition_allows_and_is_told(desk, cluster, directive):
    assert [each for each in desk.directives(ALL, cluster=LIMIT + cluster) if each.startswith("--mem")] == [directive]
    (warning,) = desk.plan(ALL, cluster=LIMIT + cluster).warnings
    assert "resources.memory is 0, which is all of a node's, but this cluster allows 64G" in warning


def test_with_no_limit_it_stays(desk):
    assert "--mem=0" in desk.directives(ALL) and not desk.plan(ALL).warnings


def test_the_first_of_several_partitions_does_not_decide_for_the_others(desk):
    cluster = "partitions: {open: {}, small: {limits: {memory: 64G}}}"
    assert "differ in resources.memory" in desk.refusal(ALL, "resources.partition=open,small", cluster=cluster)


def test_0_for_each_cpu_is_refused_with_a_remedy_that_works(desk):
    job, remedy = "sbatch: {mem-per-cpu: 0}", "sbatch.mem-per-cpu=null resources.memory=64G"
    assert f"Pass {remedy}." in desk.refusal(job, cluster=LIMIT)
    assert "--mem=64G" in desk.directives(job, *remedy.split(), cluster=LIMIT)
