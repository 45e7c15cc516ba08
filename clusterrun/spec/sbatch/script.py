"""Renders a plan as job.sbatch: the script that asks for an allocation, runs `setup`, and becomes the supervisor.

The directives come from `allocation.py`, and the text from the Jinja templates in slurm_templates/, which a site's own
template may extend. The user's command is only a comment in the script: the workers start it, from the plan. A local
run gets the same script without directives. What is rendered here is what `--dry-run` prints and what is submitted.
"""

import re
import shlex
import traceback
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from clusterrun.errors import BadInput
from clusterrun.spec.plan import Plan
from clusterrun.spec.reading.text_files import read_text
from clusterrun.spec.sbatch.allocation import directives_for
from clusterrun.spec.sbatch.directives import directive_line

_ALWAYS_NEEDED = ("chdir", "output", "open-mode")


def render_sbatch(
    plan: Plan,
    *,
    run_id: str,
    run_dir: Path,
    supervisor: Sequence[str],
    gate: Sequence[str] = (),
    setup_usage: Sequence[str] = (),
    idle_setup: Sequence[str] = (),
) -> str:
    """The script for SLURM. Raises BadInput.

    `supervisor` is the command of its last line. `gate` is one that must succeed before `setup`. `setup_usage` is
    one that reports the time in `setup` to the site's `usage_dir`, and `idle_setup` one that ends an idle `setup`.
    """
    # SLURM reads the whole path of a job's log as a pattern. With one of these in it, the job fails without a word.
    if unfit := re.search(r"%[%\w]|[\\\x00-\x1f\ud800-\udfff]", f"{run_id} {run_dir}"):
        raise BadInput(
            f"The run directory {str(run_dir)!r} holds {unfit[0]!r}, which SLURM can't take in a log's path.\n"
            "Choose another with --run-dir."
        )
    directives = directives_for(plan, run_id=run_id, run_dir=run_dir)
    script = _render(plan, plan.site.template, directives, run_id, run_dir, supervisor, gate, setup_usage, idle_setup)

    # A site's template may have dropped what a run depends on. sbatch reads directives only up to the first command.
    header = re.split(r"^[ \t]*[^#\s]", script, maxsplit=1, flags=re.MULTILINE)[0]
    lost = [f"--{name}" for name in _ALWAYS_NEEDED if directive_line(name, directives[name]) not in header]
    has_commands = all(shlex.join(command) in script for command in (supervisor, gate))
    if lost or not has_commands or not script.startswith("#!"):
        raise BadInput(
            f"{plan.site.template}: the script lacks {', '.join(lost) or 'its first or its last line'}.\n"
            "Start the template with {% extends default_template %}, keep {{ super() }} in the blocks `directives` "
            "and `launch`, and put no command before a directive."
        )
    return script


def render_local(
    plan: Plan,
    *,
    run_dir: Path,
    supervisor: Sequence[str],
    run_id: str = "",
    gate: Sequence[str] = (),
    idle_setup: Sequence[str] = (),
) -> str:
    """The script for a run on this machine: no directives, and no site's template."""
    return _render(plan, None, {}, run_id or run_dir.name, run_dir, supervisor, gate, idle_setup=idle_setup)


def _render(
    plan: Plan,
    template: Path | None,
    directives: dict[str, str | bool],
    run_id: str,
    run_dir: Path,
    supervisor: Sequence[str],
    gate: Sequence[str],
    setup_usage: Sequence[str] = (),
    idle_setup: Sequence[str] = (),
) -> str:
    job = plan.job
    default = "multi_node.sbatch.j2" if job.resources.nodes > 1 else "single_node.sbatch.j2"
    setup = [*plan.site.setup, *job.setup]
    try:
        return (
            _environment(template)
            .get_template(str(template or default))
            .render(
                default_template=default,
                job=job.model_copy(update={"notify": ()}),  # notifiers may hold secrets
                site=plan.site,
                directives=directives,
                command=job.command if isinstance(job.command, str) else shlex.join(job.command),
                uses_modules=any(re.search(r"\b(module|ml)\s", line) for line in setup),
                run_id=run_id,
                run_dir=run_dir,
                supervisor=shlex.join(supervisor),
                gate=shlex.join(gate),
                setup_usage=shlex.join(setup_usage) if plan.site.usage_dir else "",
                idle_setup=shlex.join(idle_setup),
            )
        )
    except Exception as error:  # a site's template is code, and can fail in any way
        if template is None:
            raise
        raise _template_error(template, error) from None


def _template_error(template: Path, error: Exception) -> BadInput:
    """The message for a failure in a site's template, with its line where the traceback tells it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(template)]
    where = f"{template}:{frames[-1].lineno}" if frames else template
    problem = f"there is no template {error}" if isinstance(error, jinja2.TemplateNotFound) else str(error)
    # Jinja names a class, as in 'clusterrun.spec.job.BatchSection object'. The template's author knows it as `batch`.
    problem = re.sub(r"'clusterrun[\w.]*\.(\w+?)(?:Section)? object'", lambda found: found[1].lower(), problem)
    return BadInput(f"{where}: {problem}\nCorrect the template, which the cluster file names.")


def _environment(site_template: Path | None) -> jinja2.Environment:
    """Jinja, set up to find the built-in templates first, and then the files beside the site's."""

    def load(name: str) -> tuple[str, str, None] | None:
        ours = resources.files("clusterrun.slurm_templates") / name
        if not Path(name).is_absolute() and ours.is_file():
            return ours.read_text(encoding="utf-8"), str(ours), None
        path = site_template.parent / name if site_template else None
        return (read_text(path), str(path), None) if path and path.is_file() else None

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(load),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(quote=lambda value: shlex.quote(str(value)), comment=_comment, bash=_bash)
    environment.globals["directive"] = directive_line
    return environment


def _comment(text: object) -> str:
    return "\n".join(f"#   {line}".rstrip() for line in str(text).strip().split("\n"))


def _bash(lines: str) -> str:
    """Indents comments that look like directives. sbatch obeys #PBS and #BSUB even after the first command."""
    return re.sub(r"^(?=#(SBATCH|SLURM|PBS|BSUB))", " ", lines, flags=re.MULTILINE)
