"""Gives the job the tasks, CPUs and GPUs that the script's directives and its launch line gave the program."""

import re
from dataclasses import dataclass
from typing import Any

from clusterrun.importer.directives import Directives, Shape, shape_of
from clusterrun.importer.findings import Findings
from clusterrun.importer.launch_line import LaunchLine
from clusterrun.spec.checks.launchers import makes_own_ranks

TORCHRUN = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")


@dataclass(frozen=True)
class Layout:
    """How the job starts its command."""

    launch: str
    nodes: int
    copies_per_node: int
    gpus_per_node: int
    cpus_per_copy: int | None

    @property
    def copies(self) -> int:
        return self.nodes * self.copies_per_node


def choose_layout(directives: Directives, launch: LaunchLine, findings: Findings) -> Layout:
    """Marks each way in which the job's copies of the command differ from the script's."""
    counts = directives.counts
    allocated = shape_of(counts)
    srun_counts = _counts_for_srun(counts, launch, allocated)

    # Without srun, the script ran one copy of the command, which had all the CPUs of its node.
    tasks = 1
    cpus_per_node = allocated.tasks_per_node * counts.get("cpus-per-task", 1)
    if launch.by_srun:
        tasks = shape_of(srun_counts).tasks_per_node
        if "cpus-per-task" in srun_counts:
            cpus_per_node = tasks * srun_counts["cpus-per-task"]
    _check_nodes(allocated, srun_counts, launch, findings)
    _check_tasks(directives, tasks, launch, findings)

    copies = launch.torchrun_ranks or tasks
    # A lone process gets `self`: RANK=0 would send some programs down their distributed path.
    is_alone = allocated.nodes == 1 or allocated.gpus_per_node > 1 or makes_own_ranks(launch.command)
    style = "self" if launch.torchrun_ranks is None and tasks == 1 and is_alone else "ranks"
    needs_cpus = "cpus-per-gpu" not in directives.sbatch and (cpus_per_node > copies or "cpus-per-task" in srun_counts)
    cpus = max(1, cpus_per_node // copies) if needs_cpus else None
    return Layout(style, allocated.nodes, copies, allocated.gpus_per_node, cpus)


def _counts_for_srun(counts: dict[str, int], launch: LaunchLine, allocated: Shape) -> dict[str, int]:
    """The directives' counts, overridden by srun's. Its number of tasks replaces every way of giving one."""
    inherited = counts | {"nodes": allocated.nodes}
    if "ntasks" in launch.srun_counts:
        inherited = {name: count for name, count in inherited.items() if not name.startswith("ntasks")}
    elif "ntasks-per-node" in launch.srun_counts:
        inherited.pop("ntasks-per-gpu", None)
    return inherited | launch.srun_counts


def _check_nodes(allocated: Shape, srun_counts: dict[str, int], launch: LaunchLine, findings: Findings) -> None:
    nodes = allocated.nodes
    tasks = srun_counts.get("ntasks", 0)
    remedy = "Set `resources.nodes` and `resources.tasks_per_node` to what you need."
    if nodes > 1 and not launch.by_srun:
        problem = f"without srun, this ran on the first node alone. The job runs it on each of the {nodes}."
    elif not launch.by_srun:
        return
    elif srun_counts["nodes"] != nodes:
        problem = f"srun used {srun_counts['nodes']} of the {nodes} nodes. The job runs the command on all of them."
    elif tasks % nodes:
        problem = f"srun started {tasks} in all on the {nodes} nodes. The job starts as many tasks on each node."
    elif tasks and launch.srun_counts.get("ntasks-per-node", tasks // nodes) != tasks // nodes:
        problem = f"srun's --ntasks-per-node disagrees with the {tasks} tasks that were asked for."
    else:
        return
    findings.mark(launch.line, f"{problem} {remedy}")


def _check_tasks(directives: Directives, tasks: int, launch: LaunchLine, findings: Findings) -> None:
    """`tasks` are those that srun started on each node."""
    counts = directives.counts
    line = launch.line
    nodes = shape_of(counts).nodes
    if tasks > 1 and (launch.torchrun_ranks or TORCHRUN.search(launch.command)):
        findings.mark(line, f"srun started torchrun {tasks} times on each node. Check the job's number of ranks.")
    if counts.get("gpus", 0) % nodes:
        findings.mark(line, f"{counts['gpus']} GPUs don't divide among {nodes} nodes. Check `resources.gpus_per_node`.")
    binding = next((name for name in ("gpus-per-task", "ntasks-per-gpu") if counts.get(name)), None)
    if binding and tasks > 1:
        findings.mark(
            directives.options[binding].line,
            f"under `--{binding}` each task saw only its own GPU. In the job each sees all of the node's. Check that "
            "the program picks one by LOCAL_RANK, and not always the first.",
        )
    if tasks > 1 and "nodes" not in counts and "ntasks-per-node" not in counts:
        findings.note(
            line, f"SLURM could spread the {tasks} tasks over any nodes. The job asks for one: check it fits."
        )
    exported = directives.value("export") or "ALL"
    if launch.by_srun and not exported.upper().startswith("ALL"):
        findings.note(
            directives.options["export"].line,
            f"`--export={exported}` could hide the script's variables from srun's tasks. The job's command sees them.",
        )


def resources_for(directives: Directives, layout: Layout) -> dict[str, Any]:
    """The job's `resources`, in the order of the manual. A key whose default says the same is left out."""
    given = dict(directives.resources)
    has_usual_ranks = layout.launch == "self" or layout.copies_per_node == (layout.gpus_per_node or 1)
    ordered = {
        "partition": given.pop("partition", None),
        "nodes": layout.nodes if layout.nodes > 1 or "nodes" in directives.counts else None,
        "gpus_per_node": layout.gpus_per_node or None,
        "gpu_type": given.pop("gpu_type", None),
        "tasks_per_node": None if has_usual_ranks else layout.copies_per_node,
        "cpus_per_task": layout.cpus_per_copy,
        **given,
    }
    return {key: value for key, value in ordered.items() if value is not None}


def container_for(directives: Directives, launch: LaunchLine, findings: Findings) -> dict[str, Any]:
    """The job's `container`, from the options of Pyxis. It is always marked, as Pyxis has defaults of the site's."""
    options = directives.container | launch.container
    if not options:
        return {}
    image = options.pop("container-image", None)
    mounts = options.pop("container-mounts", None)
    left_out = "".join(f" `--{name}` is left out." for name in options)
    findings.mark(
        launch.line,
        "Pyxis's options became `container`. The command now starts in `workdir`, not in the image's own folder; "
        f"`before` and `after` run in the image, and `setup` outside it.{left_out} Check that the program finds its "
        "files, and that the image and the mounts are plain paths.",
    )
    container = {"image": image, "mounts": mounts.split(",") if mounts else None, "runtime": "enroot"}
    return {key: value for key, value in container.items() if value}
