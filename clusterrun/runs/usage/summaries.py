"""From what a run knows of an attempt to what it tells the site. Pure."""

from __future__ import annotations

from clusterrun.records.attempt import Attempt
from clusterrun.records.causes import Remedy
from clusterrun.records.idling import Reason
from clusterrun.runs.live.progress import Progress
from clusterrun.runs.usage.evidence import of_diagnosis
from clusterrun.runs.usage.formats import OpenAttempt, Summary, Use


def summarise(run_id: str, partition: str | None, attempt: Attempt, progress: Progress | None) -> Summary:
    """For an attempt that has ended. `progress` is its last."""
    diagnosis = attempt.diagnosis
    blamed = _blamed_nodes(attempt)
    return Summary(
        run_id,
        partition,
        nodes=tuple(attempt.nodes),
        blamed_nodes=blamed,
        gpus=attempt.gpus,
        seconds=attempt.outcome.seconds,
        lost_seconds=attempt.outcome.lost_seconds,
        hung=bool(diagnosis and diagnosis.hung),
        cause=attempt.cause.value if attempt.cause else None,
        action=attempt.action.value if attempt.action else None,
        attempt=attempt.number,
        job_id=attempt.slurm_job_id,
        use=_final_use(attempt, progress) if progress else Use(),
        confirmed=diagnosis.confirmed if diagnosis else None,
        evidence=of_diagnosis(diagnosis) if diagnosis and blamed else (),
        cleared_nodes=tuple(attempt.decision.readmit) if attempt.decision else (),
    )


def so_far(number: int, progress: Progress | None, age_seconds: float) -> OpenAttempt:
    """For an attempt that is open. `progress` was written `age_seconds` ago."""
    if progress is None:
        return OpenAttempt(number)
    since_step = progress.seconds_since_step
    return OpenAttempt(
        number,
        seconds=progress.seconds,
        seconds_since_step=None if since_step is None else round(since_step + age_seconds, 1),
        utilisation_now=progress.gpu_percent,
        use=_use(progress, progress.idle_seconds),
    )


def _blamed_nodes(attempt: Attempt) -> tuple[str, ...]:
    """Also where the run stops, and so excludes none. But not where it has found that the fault follows the job."""
    if attempt.decision and (attempt.decision.exclude or attempt.decision.readmit):
        return tuple(attempt.decision.exclude)
    if attempt.diagnosis and attempt.diagnosis.cause.traits.remedy is Remedy.EXCLUDE_NODE:
        return tuple(attempt.diagnosis.culprit_nodes)
    return ()


def _final_use(attempt: Attempt, progress: Progress) -> Use:
    waste = dict(progress.idle_seconds)
    cause = attempt.cause
    if cause is None and not progress.steps:
        waste.pop(Reason.STARTUP, None)  # it has done its work, which was no training
    ending_seconds = round(attempt.outcome.seconds - progress.seconds, 1)
    if cause and ending_seconds > 0:
        waste[Reason.RECOVERY] = ending_seconds
    return _use(progress, waste)


def _use(progress: Progress, waste: dict[str, float]) -> Use:
    return Use(waste, progress.gpu_measured_seconds, progress.gpu_mean_percent or 0.0)
