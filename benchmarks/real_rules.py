"""What clusterrun's rules make of a failure, for the simulations.

Two ranks stand for all: the culprit, and one that waits for it.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from clusterrun.probe.stacks.activity import GRADIENT_SYNC, Activity
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.crashes import diagnose_crash
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.hangs import diagnose_hang
from clusterrun.rules.diagnosis.log_text import examine
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.rules.stalls.deadlines import Deadlines, Timeouts
from clusterrun.spec.job import WatchdogSection

STEP_SECONDS = 5
PASS_SECONDS = 3  # between two readings of the heartbeats

_LAST_WORDS = {"hardware": "CUDA error: uncorrectable ECC error encountered", "network": "ncclSystemError"}
_CULPRIT = Heartbeat(0, 0, "node-0", activity=Activity.FORWARD, started=True)
_VICTIM = Heartbeat(1, 1, "node-1", activity=Activity.BACKWARD, call=GRADIENT_SYNC, started=True)
_STALLED_CULPRITS = {
    "hang": _CULPRIT,
    "silent OOM": replace(_CULPRIT, ooms=1, oom="CUDA out of memory", oom_fresh=True, oom_unanswered=True),
}
_STALLS_AT_SECONDS = 100 * STEP_SECONDS


@functools.cache
def notice(kind: str) -> tuple[float, Diagnosis]:
    """How long the rules take, at their default settings, and what they find."""
    return _notice_stall(_STALLED_CULPRITS[kind]) if kind in _STALLED_CULPRITS else _notice_crash(_LAST_WORDS[kind])


def _notice_crash(last_words: str) -> tuple[float, Diagnosis]:
    dead = replace(_CULPRIT, activity=Activity.EXITED, exit_code=1)
    diagnosis = diagnose_crash(Evidence([dead, _VICTIM], {0: examine([last_words], Signatures())}))
    assert diagnosis
    return 2 * PASS_SECONDS, diagnosis  # one to see it, and one for the roll call


def _notice_stall(stalled_culprit: Heartbeat) -> tuple[float, Diagnosis]:
    defaults = WatchdogSection()
    timeouts = Timeouts(defaults.step_timeout, defaults.pause_timeout, defaults.startup_timeout, defaults.busy_timeout)
    deadlines = Deadlines(timeouts, tasks=2, now=0)
    roll_call = 0
    for tick in itertools.count(1):
        now = tick * PASS_SECONDS
        steps = min(now, _STALLS_AT_SECONDS) // STEP_SECONDS
        culprit = stalled_culprit if now > _STALLS_AT_SECONDS else _CULPRIT
        ranks = [replace(r, tick=tick, steps=steps, progress=steps, roll_call=roll_call) for r in (culprit, _VICTIM)]
        verdict = deadlines.observe(now, ranks)
        if verdict.hung:
            return now - _STALLS_AT_SECONDS, diagnose_hang(Evidence(ranks), verdict.limit.name)
        roll_call = verdict.roll_call
    raise AssertionError
