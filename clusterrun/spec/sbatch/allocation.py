"""The directives that ask SLURM for a plan's allocation."""

from pathlib import Path

from clusterrun.spec.plan import Plan
from clusterrun.spec.sbatch.directives import Directive
from clusterrun.spec.sbatch.request import requested


def directives_for(plan: Plan, *, run_id: str, run_dir: Path) -> dict[str, str | bool]:
    """The script's directives: those that follow from the plan, overridden by the site's, and then by the job's."""
    of_the_run: dict[str, Directive] = {
        "chdir": str(run_dir),
        "output": "slurm-%j.log",
        "open-mode": "append",
        "requeue": plan.job.recovery.via != "none",
    }
    directives = {"job-name": run_id, **requested(plan.job, plan.site, of_the_run)}
    if "requeue" not in plan.site.routes:
        directives["requeue"] = False
    return {name: value for name, value in directives.items() if value is not None}
