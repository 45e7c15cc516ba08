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
    long, runs, groups = [], collections.defaultdict(list), collections.defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("xdist_group"):
            groups[mark.args[0]].append(item)
        elif item.get_closest_marker("long") and not item.get_closest_marker("exhaustive"):  # those would leave a gap
            long.append(item)
        elif {"user", "make_slurm"} & {*item.fixturenames}:
            runs[item.path].append(item)
        else:
            name = f"{item.path.parent.name}.{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(name))
            groups[name].append(item)

    places = _evenly(long, LAST_LONG_TEST)
    for number, of_a_file in enumerate(runs.values()):
        places |= _evenly(of_a_file, 1, offset=number / len(runs))
    # Backwards, as training/ and watchdog/ have the groups that take longest.
    for name, place in _evenly([*reversed(groups)], LAST_GROUP).items():
        places |= dict.fromkeys(groups[name], place)
    items.sort(key=places.get)


def _evenly(things, end, offset=0):
    return {thing: end * (number + offset) / len(things) for number, thing in enumerate(things)}
