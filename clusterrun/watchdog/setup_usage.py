"""`python -m clusterrun.watchdog.setup_usage RUN_DIR live|ended`: reports to `usage_dir` while no supervisor exists.

A script with `setup` starts it with `live` in the background, and kills it before the supervisor starts. A script that
ends within `setup` calls it with `ended` on its way out.
"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from clusterrun.backends.slurm.clusters import directed_to
from clusterrun.backends.slurm.commands import run_slurm
from clusterrun.runs.files import read_json
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.usage.writing import within_limit
from clusterrun.watchdog.usage_report import UsageReport

_LOOK_SECONDS = 1.0


def report_while_the_script_lives(run: RunDir) -> None:
    script = os.getppid()
    report = _open_report(run)
    while os.getppid() == script:
        if not report.seconds_until_due():
            report.publish_live()
        time.sleep(_LOOK_SECONDS)


def _open_report(run: RunDir) -> UsageReport:
    site = read_json(run.plan)["plan"]["site"]  # a whole Plan would take several times as long to load
    nodes = run_slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"], env=directed_to(None)).split()
    return UsageReport(Path(site["usage_dir"]), Journal(run).status(), site["partition_name"], nodes)


if __name__ == "__main__":
    run_dir = RunDir(Path(sys.argv[1]))
    if sys.argv[2] == "live":
        report_while_the_script_lives(run_dir)
    else:
        within_limit(lambda: _open_report(run_dir).publish_end())
