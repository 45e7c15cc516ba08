"""`cluster top`: the runs that hold GPUs now, and why those are idle."""

import json
from collections.abc import Sequence

from clusterrun.admin.live_runs import LiveRun, live_runs
from clusterrun.cli import formatting, output
from clusterrun.cli.views import prometheus, usage_folder
from clusterrun.runs.usage.formats import LIVE
from clusterrun.runs.usage.reading import read_folder, time_at
from clusterrun.spec.cluster import Cluster


def print_top(cluster: Cluster, *, form: str) -> None:
    with usage_folder.opened(cluster) as folder:
        contents = read_folder(folder, kinds=[LIVE])
    runs = live_runs(contents.live, time_at(folder))
    if form == "json":
        print(json.dumps({"version": 1, "runs": list(map(vars, runs)), "skipped_files": contents.skipped}))
    elif form == "prometheus":
        output.print_file(_metrics(runs, contents.skipped))
    else:
        print(_table(runs) if runs else f"No run is reporting to {folder}.")
        usage_folder.mention_skipped(contents.skipped)


def _table(runs: Sequence[LiveRun]) -> str:
    heading = "USER", "JOB", "PARTITION", "GPUS", "HELD", "UTILISATION", "SINCE STEP", "WHY IDLE", "REPORTED"
    live = [run for run in runs if not run.silent]
    footer = f"{formatting.count(len(live), 'run')} with {formatting.count(sum(run.gpus for run in live), 'GPU')}."
    if silent := len(runs) - len(live):
        footer += f" {silent} more stopped reporting: `squeue` shows whether the job is still there."
    return "\n".join([*output.columns([heading, *map(_row, runs)]), "", footer])


def _row(run: LiveRun) -> tuple[object, ...]:
    return (
        run.user,
        output.cut(run.job_id, usage_folder.WIDEST_CELL),
        output.cut(run.partition, usage_folder.WIDEST_CELL),
        run.gpus,
        formatting.rough(run.seconds_held),
        usage_folder.percent(run.utilisation),
        "-" if run.seconds_since_step is None else formatting.rough(run.seconds_since_step),
        "(silent)" if run.silent else usage_folder.reason_in_words(run.reason),
        f"{formatting.rough(run.report_age_seconds)} ago",
    )


def _metrics(runs: Sequence[LiveRun], skipped: int) -> str:
    # Prometheus keeps the label `job` for itself.
    live = [
        ({"user": run.user, "slurm_job": run.job_id, "partition": run.partition}, run) for run in runs if not run.silent
    ]
    metrics = [
        prometheus.gauge("run_gpus", "GPUs that the run holds.", ((labels, run.gpus) for labels, run in live)),
        prometheus.gauge(
            "run_gpu_utilisation_ratio",
            "Their mean utilisation in the half minute before the run's report.",
            ((labels, prometheus.ratio(run.utilisation)) for labels, run in live),
        ),
        prometheus.gauge(
            "run_since_step_seconds",
            "Time from the run's last step to its report.",
            ((labels, run.seconds_since_step) for labels, run in live),
        ),
        prometheus.gauge(
            "run_idle_reason",
            "1 for the reason why the run's GPUs are idle, which is none if it trains well.",
            ((labels | {"reason": run.reason.value}, 1) for labels, run in live),
        ),
        prometheus.gauge(
            "run_report_age_seconds",
            "Time since the run's report.",
            ((labels, run.report_age_seconds) for labels, run in live),
        ),
        prometheus.gauge("silent_runs", "Runs that stopped reporting in the last hour.", [({}, len(runs) - len(live))]),
        prometheus.gauge("top_skipped_files", "Live files that could not be trusted or read.", [({}, skipped)]),
    ]
    return "".join(metrics)
