"""Thins a test's cases to those that `make test` runs. `make test-all` runs the rest too."""

import pytest


def cases(every, *, always=None, exhaustive=()):
    """For `parametrize`: `every` case. Name either those that `always` run, or those that are `exhaustive`."""
    every = list(every)
    assert all(case in every for case in [*(always or ()), *exhaustive]), (always, exhaustive)
    if always is not None:
        exhaustive = [case for case in every if case not in always]
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case], marks=pytest.mark.exhaustive if case in exhaustive else ()
        )
        for case in every
    ]
