"""Between an event and the JSON object that is its line in the journal."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from clusterrun.records import events
from clusterrun.records.decisions import Complete, Decision, ExcludeNodes, Restart, Shrink, Stop
from clusterrun.records.events import Event

_DECISIONS = {kind.action: kind for kind in (Complete, Stop, Restart, Shrink, ExcludeNodes)}
_DECISION_FIELDS = ("action", "reason", "batch", "routes", "exclude", "skip_checkpoint", "readmit", "advice")


def encode(event: Event) -> dict[str, Any]:
    fields = {"time": event.time, "event": event.kind, **dataclasses.asdict(event)}
    if isinstance(event, events.AttemptEnded):
        fields["decision"] = {name: getattr(event.decision, name) for name in _DECISION_FIELDS}
    if isinstance(event, events.Note) and event.readmitted is None:
        del fields["readmitted"]
    line: dict[str, Any] = msgspec.to_builtins(fields)
    return line


def decode(line: Mapping[str, Any]) -> Event:
    """Passes over fields and events that a later release added. Raises ValueError for a value that it doesn't know."""
    try:
        return msgspec.convert(line, events.BY_NAME.get(line.get("event", ""), Event), dec_hook=_decode_decision)
    except msgspec.ValidationError as error:
        raise ValueError(f"in the event {line.get('event')!r}: {error}") from None


def _decode_decision(_: type, fields: dict[str, Any]) -> Decision:
    if fields["action"] not in _DECISIONS:
        raise ValueError(f"Invalid action {fields['action']!r}")
    return msgspec.convert(fields, _DECISIONS[fields["action"]])
