"""The other way to use clusterrun: keep the script, and change the one line that starts the training."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clusterrun.importer import bash
from clusterrun.importer.constants import constants_after
from clusterrun.importer.directives import Directives, slurm_variables
from clusterrun.importer.findings import Findings, on_one_line
from clusterrun.importer.launch_line import STARTS_TASKS, LaunchLine, Surroundings, read_launch_line
from clusterrun.importer.other_scripts import check_other_scripts
from clusterrun.importer.resources import Layout, choose_layout
from clusterrun.importer.torchrun import RANK_ARGUMENT
from clusterrun.importer.training import candidates_in
from clusterrun.spec.shell.statements import Statement


@dataclass(frozen=True)
class LineChange:
    line: int
    old: str
    new: str
    left_out: str  # those of srun's options that may matter

    def __str__(self) -> str:
        text = f"Or keep the script, and on line {self.line} change\n    {on_one_line(self.old)}\n"
        text += f"to\n    {on_one_line(self.new)}"
        return f"{text}\nThat too leaves out srun's `{self.left_out}`." if self.left_out else text


def line_to_change(code: Sequence[Statement], directives: Directives, surroundings: Surroundings) -> LineChange | None:
    """None where `clusterrun run` would not start the same tasks either."""
    candidates = [each for each in candidates_in(code) if each.words[0].text not in surroundings.functions]
    if not candidates:
        return None
    chosen = candidates[0]
    if chosen.statement.is_compound:  # its own lines, or a function's callers, may have set any variable
        surroundings = replace(surroundings, known=constants_after(code, slurm_variables(directives)))
    launch = read_launch_line(Statement(chosen.text, chosen.line), surroundings)
    if RANK_ARGUMENT in launch.command:  # the script's shell knows no rank, so the launcher stays
        launch = read_launch_line(Statement(chosen.text, chosen.line), surroundings, keeps_torchrun=True)
    doubts = Findings()
    if not launch.by_srun:  # a shell script may then call srun itself
        check_other_scripts([Statement(launch.command, launch.line)], surroundings, [], doubts)
    layout = choose_layout(directives, launch, doubts)
    uses_pyxis = launch.container or directives.container
    if doubts.marks.entries or uses_pyxis or not _can_follow_two_dashes(launch, surroundings):
        return None
    new = " ".join(["clusterrun run", *_overrides(directives, layout), "--", launch.command])
    return LineChange(chosen.line, chosen.text, new, " ".join(option.written for option in launch.srun_left_out))


def _can_follow_two_dashes(launch: LaunchLine, surroundings: Surroundings) -> bool:
    """Whether the command is a program with arguments that the script's shell can work out, and starts no tasks."""
    if re.match(r"(eval|command)\s|\(", launch.command):
        return False
    through_a_variable = any(name in surroundings.task_starters for name in bash.read_variables(launch.command))
    return not through_a_variable and not STARTS_TASKS.search(launch.command)


def _overrides(directives: Directives, layout: Layout) -> list[str]:
    """Left alone, `clusterrun run` starts the allocation's tasks, or else a rank for each GPU."""
    if layout.launch == "self":
        return ["launch=self"]
    tasks = int(slurm_variables(directives).get("SLURM_NTASKS", 0)) // layout.nodes
    is_evident = layout.copies_per_node == tasks and tasks > 1
    return [] if is_evident else [f"resources.tasks_per_node={layout.copies_per_node}"]
