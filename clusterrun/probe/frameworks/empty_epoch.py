"""The end of an epoch whose batches were all made in an earlier attempt, as after a fault in its validation.

A program's hooks may count on what it has gathered from those batches, which no checkpoint holds. They would then fail
at every resume, so there an error is told and passed over.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from ..failures.oom import describe, is_oom
from .patches import Patches
from .ranks import Ranks


def forgive(owner: Any, name: str, patches: Patches, ranks: Ranks) -> None:
    patches.wrap(owner, name, functools.partial(_call, f"{type(owner).__name__}.{name}", ranks))


def _call(name: str, ranks: Ranks, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    try:
        hook(*args, **kwargs)
    except Exception as error:
        if is_oom(error) or isinstance(error, OSError):
            raise
        ranks.tell(
            f"This attempt began after an epoch's last batch, and {name} failed there ({describe(error)}). "
            "The rest of it is left out for that epoch."
        )
