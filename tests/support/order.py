"""The order in which pytest's workers take the tests.

Some tests only compute, and others mostly wait for SLURM or for a timeout. If each file's tests are spread evenly over
the whole session, there are always some of both kinds running, and the cores are neither idle nor swamped.
"""

import collections

import pytest

# How far through the session the last of each kind is started, so that none is left running alone at the end.
LAST_LONG_TEST = 0.75
LAST_GROUP = 0.9


def spread(items):
    """Tests that start runs are handed out one by one. Each file's other tests stay together, with their fixtures."""
    long, runs, groups = (collections.defaultdict(list) for _ in range(3))
    for item in items:
        if mark := item.get_closest_marker("xdist_group"):
            groups[mark.args[0]].append(item)
        elif _is_long(item):
            long[item.path.parent].append(item)  # those in frameworks/ compute, and those in slurm/ wait
        elif {"user", "make_slurm"} & {*item.fixturenames}:
            runs[item.path].append(item)
        else:
            name = f"{item.path.parent.name}.{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(name))
            groups[name].append(item)

    places = _interleaved(long.values(), LAST_LONG_TEST) | _interleaved(runs.values(), 1)
    # Backwards, as training/ and watchdog/ have the groups that take longest.
    for number, group in enumerate(reversed(groups.values())):
        places |= dict.fromkeys(group, LAST_GROUP * number / len(groups))
    items.sort(key=places.get)


def _is_long(item):
    """`make test` drops the exhaustive ones only after this, and they would leave a gap."""
    return item.get_closest_marker("long") and not item.get_closest_marker("exhaustive")


def _interleaved(lists, end):
    """A place from 0 to `end` for each item. Each list is spread over that whole range, a little behind the last."""
    return {
        item: end * (number + turn / len(lists)) / len(items)
        for turn, items in enumerate(lists)
        for number, item in enumerate(items)
    }
