"""Thins a test's cases to those that `make test` runs. `make test-all` runs the rest too."""

import pytest


def cases(every, *, always):
    """For `parametrize`: `every` case, with those that are not among `always` marked as exhaustive."""
    every = list(every)
    assert all(case in every for case in always), always
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case], marks=() if case in always else pytest.mark.exhaustive
        )
        for case in every
    ]
