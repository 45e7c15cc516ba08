"""What the journal says of a rescue."""

import pytest

from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.saving import describe_rescue


@pytest.mark.parametrize(
    ("activity", "why"),
    [(Activity.OPTIMIZER, "while its optimizer changes the weights"), (Activity.EXITED, "no rank was left")],
)
def test_the_reason_for_no_checkpoint_fits_what_is_left_of_the_job(activity, why):
    rank = Heartbeat(0, 0, activity=activity, position=15, saved_position=12)
    text = describe_rescue([rank], 12, "")
    assert why in text and text.endswith("costs 3 steps.")
