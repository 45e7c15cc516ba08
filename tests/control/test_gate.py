"""The gate of `submit --after`, where the run that it waits for can't be read."""

import time

from clusterrun.control import gate
from clusterrun.records.state import State


def test_a_passing_fault_of_storage_is_not_taken_for_the_end_of_the_earlier_run(user, monkeypatch):
    earlier = user.submit(local=True, command="true")
    earlier.finish("completed")
    whole = earlier.dir.journal.read_bytes()
    earlier.dir.journal.write_text('{"version": 99}\n')

    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert gate._once_ended_or_queued(earlier.dir).state is State.UNKNOWN
    monkeypatch.setattr(time, "sleep", lambda _: earlier.dir.journal.write_bytes(whole))
    assert gate._once_ended_or_queued(earlier.dir).state is State.COMPLETED
