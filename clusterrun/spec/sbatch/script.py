"""Renders a plan as the script that sets up an allocation and becomes its supervisor."""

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


def render_sbatch(plan: Plan, *, run_id: str, run_dir: Path, supervisor: Sequence[str]) -> str:
    # SLURM reads the whole path of a job's log as a pattern, and the job then fails without a word.
    if unfit := re.search(r"%[%\w]|[\\\x00-\x1f\ud800-\udfff]", f"{run_id} {run_dir}"):
        raise BadInput(
            f"The run directory {str(run_dir)!r} holds {unfit[0]!r}, which SLURM can't take in a log's path.\n"
            "Choose another with --run-dir."
        )
    directives = directives_for(plan, run_id=run_id, run_dir=run_dir)
    script = _render(plan, plan.site.template, directives, run_id=run_id, run_dir=run_dir, supervisor=supervisor)

    header = re.split(r"^[ \t]*[^#\s]", script, maxsplit=1, flags=re.MULTILINE)[0]  # sbatch reads no further
    lost = [f"--{name}" for name in _ALWAYS_NEEDED if directive_line(name, directives[name]) not in header]
    if lost or shlex.join(supervisor) not in script or not script.startswith("#!"):
        raise BadInput(
            f"{plan.site.template}: the script lacks {', '.join(lost) or 'its first or its last line'}.\n"
            "Start the template with {% extends default_template %}, keep {{ super() }} in the blocks `directives` "
            "and `launch`, and put no command before a directive."
        )
    return script


def render_local(plan: Plan, *, run_dir: Path, supervisor: Sequence[str]) -> str:
    return _render(plan, None, {}, run_id=run_dir.name, run_dir=run_dir, supervisor=supervisor)


def _render(
    plan: Plan,
    template: Path | None,
    directives: dict[str, str | bool],
    *,
    run_id: str,
    run_dir: Path,
    supervisor: Sequence[str],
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
                job=job.model_copy(update={"notify": ()}),
                site=plan.site,
                directives=directives,
                command=job.command if isinstance(job.command, str) else shlex.join(job.command),
                uses_modules=any(re.search(r"\b(module|ml)\s", line) for line in setup),
                run_id=run_id,
                run_dir=run_dir,
                supervisor=shlex.join(supervisor),
            )
        )
    except Exception as error:  # a site's template is code, and can fail in any way
        if template is None:
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(template)]
        where = f"{template}:{frames[-1].lineno}" if frames else template
        problem = f"there is no template {error}" if isinstance(error, jinja2.TemplateNotFound) else error
        problem = re.sub(r"'clusterrun[\w.]*\.(\w+) object'", lambda found: found[1].lower(), str(problem))
        raise BadInput(f"{where}: {problem}\nCorrect the template, which the cluster file names.") from None


def _environment(site_template: Path | None) -> jinja2.Environment:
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
    # sbatch obeys #PBS and #BSUB lines even after the first command, unless they are indented.
    return re.sub(r"^(?=#(SBATCH|SLURM|PBS|BSUB))", " ", lines, flags=re.MULTILINE)
