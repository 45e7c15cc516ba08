"""The warning for GPU ranks that would get one CPU each, beside the jobs that look most like them."""

import re

import pytest

from clusterrun.spec.cluster import Cluster
from clusterrun.spec.plan import make_plan
from clusterrun.spec.reading.documents import Document

FOUR_GPUS = "resources: {gpus_per_node: 4}"
WARNED = {  # the job, the cluster file, and words of the warning
    "a rank for each GPU": (FOUR_GPUS, "", "each rank gets one CPU"),
    "GPUs by the site's default": ("", "defaults: {gpus_per_node: 4}", "each rank gets one CPU"),
    "a partition that says nothing": (FOUR_GPUS, "partitions: {gpu: }", "for example to 4."),
    "a launcher's ranks": (f"{FOUR_GPUS}\nlaunch: self", "", "the 4 ranks of a node share one CPU"),
    "one process for all GPUs": ("resources: {gpus_per_node: 4, tasks_per_node: 1}", "", "for example to 16."),
    "a rank's CPUs given to a launcher": (
        "resources: {gpus_per_node: 4, cpus_per_task: 4}\nlaunch: self",
        "",
        "is for a whole node",
    ),
    "nodes shared with one's own jobs": (f"{FOUR_GPUS}\nsbatch: {{exclusive: user}}", "", "one CPU"),
    "the site's directive removed": (
        f"{FOUR_GPUS}\nsbatch: {{exclusive: null}}",
        "sbatch: {exclusive: true}",
        "one CPU",
    ),
    "small nodes": (FOUR_GPUS, "limits: {cpus_per_node: 10}", "for example to 2."),
}
SOUND = {  # the job, and the cluster file
    "no GPUs": ("resources: {tasks_per_node: 4}", ""),
    "CPUs asked for": ("resources: {gpus_per_node: 4, cpus_per_task: 2}", ""),
    "one CPU by choice": ("resources: {gpus_per_node: 4, cpus_per_task: 1}", ""),
    "enough for a launcher": ("resources: {gpus_per_node: 4, cpus_per_task: 8}\nlaunch: self", ""),
    "the site's default": (FOUR_GPUS, "defaults: {cpus_per_task: 7}"),
    "the site's default, which a launcher gets for each rank": (
        f"{FOUR_GPUS}\nlaunch: self",
        "defaults: {cpus_per_task: 2}",
    ),
    "CPUs by the GPU": (f"{FOUR_GPUS}\nsbatch: {{cpus-per-gpu: 6}}", ""),
    "CPUs by the GPU, from the site": (FOUR_GPUS, "sbatch: {cpus-per-gpu: 6}"),
    "CPUs by the node": (f"{FOUR_GPUS}\nsbatch: {{mincpus: 16}}", ""),
    "whole nodes": (f"{FOUR_GPUS}\nsbatch: {{exclusive: true}}", ""),
    "a site that gives whole nodes": (FOUR_GPUS, "gpu_request: none"),
    "nodes with no more CPUs than GPUs": (FOUR_GPUS, "limits: {cpus_per_node: 4}"),
}


@pytest.mark.parametrize("case", WARNED)
def test_it_warns_and_its_remedy_ends_the_warning(desk, case):
    job, cluster, words = WARNED[case]
    (warning,) = desk.plan(job, cluster=cluster).warnings
    assert words in warning
    example = re.search(r"for example to (\d+)", warning)[1]
    assert desk.plan(job, f"resources.cpus_per_task={example}", cluster=cluster).warnings == ()


@pytest.mark.parametrize("case", SOUND)
def test_a_job_with_its_cpus_gets_no_warning(desk, case):
    job, cluster = SOUND[case]
    assert desk.plan(job, cluster=cluster).warnings == ()


def test_a_run_that_asks_slurm_for_nothing_gets_none(desk):
    assert desk.plan(FOUR_GPUS, local=True).warnings == ()
    document = Document(desk.job_file, {"command": "python train.py", "resources": {"gpus_per_node": "4"}})
    assert make_plan(document, Cluster(), local=False).warnings
    assert make_plan(document, Cluster(), local=False, allocated=True).warnings == ()
