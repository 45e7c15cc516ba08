"""`init`: a first job file, or a copy of a ready-made job."""

from __future__ import annotations

import shlex
import shutil
import sys
from importlib import resources
from pathlib import Path

from clusterrun.cli import output
from clusterrun.cli.commands.output_file import write_output
from clusterrun.errors import BadInput

_NOT_PART_OF_A_JOB = shutil.ignore_patterns("__pycache__", "clusterrun-runs", ".*")


def ready_made_jobs() -> dict[str, Path]:
    """The job file of each folder of clusterrun.jobs that has one, by the folder's name. job.yaml is preferred."""
    root = Path(str(resources.files("clusterrun.jobs")))
    jobs: dict[str, Path] = {}
    for path in sorted([*root.glob("*/*.yaml"), *root.glob("*/*/job.yaml")], key=lambda path: path.name != "job.yaml"):
        if "clusterrun-runs" not in path.relative_to(root).parts:
            jobs.setdefault(path.parent.name, path)
    return dict(sorted(jobs.items()))


def listing() -> str:
    jobs = ready_made_jobs()
    room = max(map(len, jobs)) + 2
    return "\n".join(output.wrap(_summary(path), name.ljust(room)) for name, path in jobs.items())


def write_starter(path: Path) -> str:
    """Writes a first job file, and returns what to tell the user."""
    text = (resources.files("clusterrun.cli.commands") / "starter.yaml").read_text(encoding="utf-8")
    path = write_output(path, text, default_name="job.yaml")
    return (
        f"Wrote {path}. Put your own command in it, then:\n  {_submit_command(path)}\n"
        f"Or copy out a job that runs as it is, with `clusterrun init JOB`:\n  {', '.join(ready_made_jobs())}"
    )


def copy_job(name: str, target: Path | None) -> str:
    """Copies a ready-made job's folder, and returns what to tell the user. It overwrites nothing."""
    jobs = ready_made_jobs()
    if name not in jobs:
        remedy = f"To name the file, write --output {name}." if name.endswith((".yaml", ".yml")) else ""
        raise BadInput(f"There is no ready-made job {name!r}.\nChoose from: {', '.join(jobs)}. {remedy}".strip())
    source = jobs[name].parent
    target = target or Path(name)
    ignored = _NOT_PART_OF_A_JOB(source, [path.name for path in source.iterdir()])
    names = sorted(path.name for path in source.iterdir() if path.name not in ignored)
    if taken := [name for name in names if (target / name).exists()]:
        raise BadInput(f"{target / taken[0]} exists already.\nName another folder with --output.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        for each in names:
            _copy(source / each, target / each)
    except OSError as error:
        raise BadInput(f"Can't write to {target}: {error.strerror}.\nName another folder with --output.") from None
    lines = [output.wrap(f"Copied {', '.join(names)} to {target}/. Start it with:")]
    return "\n".join([*lines, f"  {_submit_command(target / jobs[name].name)}", *_missing_setup(source)])


def _copy(source: Path, target: Path) -> None:
    """Copies a file or a folder, but not its modes: in many a shared installation, they are read-only."""
    if source.is_file():
        shutil.copyfile(source, target)
    elif not _NOT_PART_OF_A_JOB(source.parent, [source.name]):
        target.mkdir()
        for child in source.iterdir():
            _copy(child, target / child.name)


def _summary(job_file: Path) -> str:
    """The first sentence of a job file's opening comment, or else the file's name."""
    first_line = job_file.read_text(encoding="utf-8").partition("\n")[0]
    if not first_line.startswith("#"):
        return job_file.name
    sentence = first_line.lstrip("# ").partition(". ")[0]
    return sentence.rstrip(".") + "."


def _submit_command(job_file: Path) -> str:
    options = "--wait" if shutil.which("sbatch") else "--local --wait"
    return f"clusterrun submit {shlex.quote(str(job_file))} {options}"


def _missing_setup(source: Path) -> list[str]:
    """What the user must install or put on PATH before the job in `source` can run."""
    from clusterrun.optional_dependencies import full_install_command, has_torch, install_command

    if not has_torch():
        return [
            "The job's program imports clusterrun and torch, and this install has no torch.\n"
            f"First activate an environment of your own, and install both there:\n  {full_install_command(source.name)}"
        ]
    code = "".join(path.read_text(encoding="utf-8") for path in source.glob("*.py"))
    needs = []
    if "clusterrun.jobs" in code and (command := install_command("audio")):
        needs.append(f"First install the `audio` extra:\n  {command}")
    our_bin = Path(sys.executable).parent
    python = shutil.which("python")
    if "clusterrun" in code and python and Path(python).parent != our_bin:
        needs.append(f"The job's `python` must have clusterrun too:\n  export PATH={shlex.quote(str(our_bin))}:$PATH")
    return needs
