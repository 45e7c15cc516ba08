"""`clusterrun import`: converts an sbatch script into a job file that runs the same programs with the same arguments.

Only what is known to mean the same is converted in silence. All else is marked under the job's `unsettled`, and
`submit` refuses the job while a mark is left. The script is read, never run:

1. `script.py` reads it, and `directives.py` sorts its `#SBATCH` lines.
2. `training.py` finds the line that trains, and `launch_line.py` takes srun and torchrun off it.
3. `resources.py` gives the job the same tasks, and `steps.py` places the other lines in `setup`, `before` and `after`.
4. `variables.py` and `shell_options.py` add the lines that keep values and failures as they were.
5. `pitfalls.py` and `other_scripts.py` mark the words for which there is no such remedy.
6. If anything is marked, `one_line.py` offers `clusterrun run` instead.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterrun.errors import BadInput
from clusterrun.importer import bash, pitfalls, shell_options
from clusterrun.importer.constants import constants_after
from clusterrun.importer.directives import Directives, check_array, shape_of, slurm_variables, sort_directives
from clusterrun.importer.findings import Findings
from clusterrun.importer.launch_line import STARTS_TASKS, LaunchLine, Surroundings, check_launch_line, read_launch_line
from clusterrun.importer.one_line import LineChange, line_to_change
from clusterrun.importer.other_scripts import check_other_scripts
from clusterrun.importer.resources import choose_layout, container_for, resources_for
from clusterrun.importer.script import Script, read_script
from clusterrun.importer.steps import Steps, place
from clusterrun.importer.training import Parts, divide
from clusterrun.importer.variables import Lines, carry_variables, changed_by_the_job
from clusterrun.spec.checks.advice import hides_status_in_pipe
from clusterrun.spec.cluster import Cluster
from clusterrun.spec.plan import make_plan
from clusterrun.spec.reading.documents import Document
from clusterrun.spec.reading.yaml_output import comment, to_yaml
from clusterrun.spec.reading.yaml_text import parse_yaml
from clusterrun.spec.shell.statements import Statement


@dataclass(frozen=True)
class ImportedJob:
    text: str
    notes: tuple[str, ...]
    unsettled: tuple[str, ...] = ()
    line_change: LineChange | None = None  # only where something is unsettled


def import_sbatch(path: Path) -> ImportedJob:
    """The job file that does what the script at `path` does, or says where it may not. Raises BadInput."""
    findings = Findings()
    script = read_script(path, findings)
    directives = sort_directives(script.options, findings)
    parts = divide(script.code, findings)
    if parts is None:
        raise BadInput(f"{path}: no line starts a program.\nImport a script with a line like `srun python train.py`.")
    if "array" in script.options:
        check_array(script.options["array"], any("SLURM_ARRAY_" in each.text for each in script.code), findings)

    surroundings = _surroundings(path, parts, directives)
    job = _convert(path, parts, directives, surroundings, findings)
    _check_result(path, job, findings)
    unsettled = findings.marks.in_order()
    notes = findings.notes.in_order()
    change = line_to_change(script.code, directives, surroundings) if unsettled else None
    return ImportedJob(_job_file(path, script, job, findings, change), notes, unsettled, change)


def _surroundings(path: Path, parts: Parts, directives: Directives) -> Surroundings:
    texts = [statement.text for statement in parts.earlier]
    return Surroundings(
        allocated=shape_of(directives.counts),
        directives={name: option.value for name, option in directives.options.items()},
        known=constants_after(parts.earlier, slurm_variables(directives)),
        hides_gpus="CUDA_VISIBLE_DEVICES" in bash.assigned("\n".join(texts)),
        functions={name for name in map(bash.function_name, texts) if name},
        task_starters=bash.variables_made_from(
            STARTS_TASKS, [each.text for each in parts.earlier if not each.is_compound]
        ),
        folders=[Path(directives.value("chdir") or ""), path.parent],
    )


def _convert(
    path: Path, parts: Parts, directives: Directives, surroundings: Surroundings, findings: Findings
) -> dict[str, Any]:
    """The keys of the job file, without `unsettled`."""
    launch = read_launch_line(parts.training, surroundings)
    layout = choose_layout(directives, launch, findings)
    changed = changed_by_the_job(directives, layout, path.name)
    keeps_tasks = layout.copies_per_node == surroundings.allocated.tasks_per_node
    steps = place(parts, surroundings.functions, keeps_tasks, findings)

    if not parts.is_tangled:
        check_launch_line(launch, surroundings, findings)
    pitfalls.check_words(steps, launch, changed, findings)
    pitfalls.check_environment(steps.setup, launch, layout, surroundings.known, findings)
    pitfalls.check_command(launch, layout, findings)
    pitfalls.check_torchrun(steps.setup, launch, layout, findings)
    pitfalls.advise_on_command(steps.setup, launch, findings)
    code = [*steps.setup, *steps.before, Statement(launch.command, launch.line), *steps.after]
    check_other_scripts(code, surroundings, changed, findings)

    lines = _bash_lines(steps, launch, changed)
    job = {
        "name": directives.value("job-name"),
        "command": "\n".join(lines.command),
        "workdir": directives.value("chdir"),
        "setup": lines.setup,
        "before": lines.before,
        "after": lines.after,
        "container": container_for(directives, launch, findings),
        "launch": layout.launch if layout.launch != "ranks" else None,
        "resources": resources_for(directives, layout),
        "sbatch": directives.sbatch,
    }
    return {key: value for key, value in job.items() if value}


def _bash_lines(steps: Steps, launch: LaunchLine, changed: dict[str, str | None]) -> Lines:
    lines = carry_variables(steps, launch.command, changed, by_srun=launch.by_srun)
    options = shell_options.options_after(steps.setup)
    setup = [*shell_options.opening_of_setup(steps.setup), *lines.setup]
    if (launch.torchrun_ranks or 0) > 1 and "OMP_NUM_THREADS" not in bash.assigned("\n".join(setup)):
        setup.append("export OMP_NUM_THREADS=${OMP_NUM_THREADS-1}  # as torchrun does")
    command = lines.command
    if "nounset" in options and bash.read_variables(launch.command):
        command = ["set -u", *command]
    if hides_status_in_pipe(launch.command):  # or tee would make a crash look like success
        command = ["set -o pipefail", *command]
    before = shell_options.as_phase(lines.before, options, ends_the_script=False)
    after = shell_options.as_phase(lines.after, options, ends_the_script=True)
    return Lines(setup, before, command, after)


def _check_result(path: Path, job: dict[str, Any], findings: Findings) -> None:
    """Adds to the notes what else `submit` would say of the job file."""
    try:
        data: dict[str, Any] = parse_yaml(to_yaml(job), str(path))[0]
        for key in ("workdir", "container"):  # the script may be for another machine
            data.pop(key, None)
        warnings = make_plan(Document(path, data), Cluster(), local=False).warnings
        # While the job is still to be edited, they would only repeat the marks. `submit` gives those that remain.
        problems = () if findings.marks.entries else warnings
    except BadInput as error:
        problems = (str(error),)
    for problem in problems:
        findings.note(0, "in the job file, " + problem.replace(f"{path}: ", "").replace("\n", " "))


def _job_file(path: Path, script: Script, job: dict[str, Any], findings: Findings, change: LineChange | None) -> str:
    parts = [comment(f"Imported from {path.name}. Keep it in the folder where you ran sbatch.")]
    parts.append(to_yaml(job))
    if unsettled := findings.marks.in_order():
        parts.append("\n" + comment("`submit` refuses this job until you have settled each of these, and deleted it."))
        parts.append(to_yaml({"unsettled": list(unsettled)}))
    if change:
        parts.append(comment(str(change)))
    if notes := findings.notes.in_order():
        parts.append("\n" + comment("To check:\n" + "\n".join(f"- {note}" for note in notes)))
    if script.comments:
        parts.append("\n" + comment("The script's comments:\n" + "\n".join(script.comments)))
    return "".join(parts)
