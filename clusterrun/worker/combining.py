"""Makes one value for a rank out of those of its processes, as `probe/measurements.py` says for each."""

from __future__ import annotations

from typing import Any

from clusterrun.probe.measurements import REPORTED, Combine, Measurement, When
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.worker.probed import Probed


def copy_measurements(heartbeat: Heartbeat, members: list[Probed], when: When) -> None:
    for measurement in REPORTED:
        if measurement.when is when:
            kind = type(getattr(heartbeat, measurement.name))  # the slot stores flags as integers
            setattr(heartbeat, measurement.name, kind(_combined(measurement, members)))


def _combined(measurement: Measurement, members: list[Probed]) -> Any:
    def value_in(member: Probed) -> Any:
        return member.slot.read(measurement.name) if measurement.text_bytes else getattr(member.slot, measurement.name)

    match measurement.combine:
        case Combine.SUM:
            return sum(map(value_in, members))
        case Combine.HIGHEST:
            return max(map(value_in, members))
        case Combine.TRAINER:
            return value_in(next((member for member in members if member.slot.progress), members[0]))
        case Combine.LINES:
            # What follows the last newline is still being written.
            return dict.fromkeys(line for member in members for line in value_in(member).split("\n")[:-1])
        case _:
            return value_in(members[0])
