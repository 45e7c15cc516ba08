"""Holds a job within the cluster file's policy."""

from clusterrun.errors import Mistake
from clusterrun.probe.durations import format_duration
from clusterrun.spec.cluster import Policy
from clusterrun.spec.job import Job, WatchdogSection


def apply_policy(job: Job, policy: Policy) -> tuple[Job, list[Mistake]]:
    """The job with its values capped by the policy, and a remark on each that its file had set higher.

    Raises Mistake for a `recovery.via` that the policy forbids.
    """
    via = job.recovery.via
    if via in ("requeue", "resubmit") and via not in policy.routes:
        allowed = ", ".join(policy.routes) or "no recovery"
        raise Mistake("recovery.via", f"but the cluster's policy allows only {allowed}.\nPass recovery.via=auto.")
    if via == "none" and policy.max_idle is not None:
        rule = f"the cluster's policy ends a job that is idle for {format_duration(policy.max_idle)}"
        raise Mistake("recovery.via", f"which never stops a program, but {rule}.\nPass recovery.via=auto.")

    remarks = []
    caps_by_section = {
        "recovery": {"max_attempts": policy.max_attempts, "max_retries": policy.max_retries},
        "watchdog": dict.fromkeys(WatchdogSection.model_fields, policy.max_idle),
    }
    for name, caps in caps_by_section.items():
        section = getattr(job, name)
        lowered = {key: cap for key, cap in caps.items() if cap is not None and (getattr(section, key) or 0) > cap}
        for key, cap in lowered.items():
            if key in section.model_fields_set:
                shown = format_duration(cap) if name == "watchdog" else cap
                remarks.append(Mistake((name, key), f"but the cluster's policy caps it at {shown}."))
        job = job.model_copy(update={name: section.model_copy(update=lowered)})
    return job, remarks
