"""Keeps one W&B run across attempts, by wrapping `wandb.init`.

The first attempt's calls pass unchanged, and the ids that W&B chose are recorded. A later attempt's call gets such an
id and `resume="allow"`; `wandb_calls.py` decides which. Setting WANDB_RUN_ID would be simpler, but would pour every
rank, fold and script of a job into one run.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from typing import Any, Callable, Iterator, Mapping

from ..agent import shared_agent
from ..slot import channel_of
from .wandb_calls import WandbRun, describe, mode_of, run_to_continue, setting, user_has_chosen
from .wandb_endings import WandbEndings
from .wandb_records import WandbRecords

_MODULES_WITH_INIT = ("wandb", "wandb.sdk", "wandb.sdk.wandb_init")  # pickle looks for the function in the last


def install() -> None:
    """Called once `wandb` has been imported."""
    original = getattr(sys.modules["wandb"], "init", None)
    if original is None:
        return  # where the library is not installed, a folder of its logs imports as an empty `wandb`
    if not (channel_of(os.environ) and "CLUSTERRUN_ATTEMPT" in os.environ):
        return
    keeper = _Keeper(original, os.environ)

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        return keeper.init(*args, **kwargs)

    for name in _MODULES_WITH_INIT:
        if getattr(sys.modules.get(name), "init", None) is original:
            vars(sys.modules[name])["init"] = init


class _Keeper:
    def __init__(self, original: Callable[..., Any], env: Mapping[str, str]) -> None:
        self._original = original
        self._run_dir = env["CLUSTERRUN_RUN_DIR"]
        self._attempt = int(env["CLUSTERRUN_ATTEMPT"])
        self._resumed_after = int(env.get("CLUSTERRUN_RESUMED_AFTER", 0))
        self._endings = WandbEndings(sys.modules["wandb.sdk.wandb_run"].Run)

    def init(self, *args: Any, **kwargs: Any) -> Any:
        bound = _bind(self._original, args, kwargs)
        if bound is None or user_has_chosen(bound.arguments, os.environ):
            return self._original(*args, **kwargs)
        arguments = dict(bound.arguments)

        call = None
        continued = None
        why_new = ""
        with _never_fatal():
            records = WandbRecords(self._run_dir, _caller(arguments), self._attempt)
            call = describe(arguments, sys.argv[1:])
            earlier = records.earlier()
            chosen = run_to_continue(call, earlier, self._resumed_after)
            if chosen and _would_be_overwritten(chosen, mode_of(arguments, os.environ)):
                why_new = "this release of wandb can't resume a run offline"
            elif chosen and records.claim(chosen.id):
                continued = chosen
            elif records.has_left_one_behind(earlier):
                why_new = "its call of wandb.init was not clearly that of an earlier run. Pass an id to choose"
        if call is None:
            return self._original(*args, **kwargs)
        if continued:
            bound.arguments.update(id=continued.id, resume="allow")

        active = sys.modules["wandb"].run
        run = None
        try:
            run = self._original(*bound.args, **bound.kwargs)
        finally:
            # The call may have failed, or have returned the run that was active already.
            if continued and getattr(run, "id", None) != continued.id:
                with _never_fatal():
                    records.release(continued.id)
                continued = None

        with _never_fatal():
            is_new_to_us = run is not active and not self._endings.is_open(run.id)
            if is_new_to_us and _is_ours_to_keep(run):
                if continued:
                    _forget_old_config(run, continued, arguments.get("config"))
                    _tell(f"W&B: this attempt goes on with the run {run.id}.")
                elif why_new:
                    _tell(f"W&B: {run.id} is a new run, as {why_new}.")
                seen = WandbRun(run.id, self._attempt, call, tuple(run.config.keys()), offline=bool(run.offline))
                records.write(seen)
                self._endings.watch(seen, records)
        return run


def _bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments | None:
    """None for arguments that the function will refuse, in its own words."""
    try:
        return inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return None


def _caller(arguments: Mapping[str, Any]) -> str:
    """What is the same in every attempt for one caller of `wandb.init`, and differs between callers."""
    env = os.environ
    # A lone process is the same caller under `launch: ranks`, which sets these, and under `launch: self`.
    place = [env.get(name, "0") for name in ("RANK", "NODE_RANK", "LOCAL_RANK")]
    script = [os.path.basename(path) for path in sys.argv[:1]]
    project = [str(setting(arguments, name) or env.get(f"WANDB_{name.upper()}")) for name in ("entity", "project")]
    return repr([*place, _name_as_a_child(), *script, *project])


def _name_as_a_child() -> str:
    """The ranks that `mp.spawn` makes have no RANK, but multiprocessing numbers them in its names."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return ""
    return str(multiprocessing.current_process().name)


def _is_ours_to_keep(run: Any) -> bool:
    """False where a choice has reached W&B by a way that `user_has_chosen` can't see, such as `wandb.setup`."""
    return not (run.disabled or run.sweep_id or run.settings.resume not in (None, "allow"))


def _would_be_overwritten(run: WandbRun, mode: str) -> bool:
    """Older releases ignore `resume` offline, and `wandb sync` then puts one attempt's history in the other's place."""
    if not (run.offline or mode in ("offline", "dryrun")):
        return False
    messages = sys.modules["wandb.proto.wandb_internal_pb2"]
    return "resume" not in messages.RunRecord.DESCRIPTOR.fields_by_name


def _forget_old_config(run: Any, continued: WandbRun, given: Any) -> None:
    """Leave the program the configuration that a new run would have. The server keeps the rest.

    A resumed run comes with all that the last attempt added after `wandb.init`. The program would read the old batch
    size from it, and `wandb.config.update(args)` would raise an error over the new one.
    """
    own_keys = {*continued.config_keys, *sys.modules["wandb"].helper.parse_config(given or {})}
    for key in set(run.config.keys()) - own_keys:
        run.config._items.pop(key)


@contextlib.contextmanager
def _never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _tell(f"W&B: runs can't be kept across attempts ({type(error).__name__}: {error}).")


def _tell(text: str) -> None:
    """Unlike `notes.tell`, this leaves the probe closed in a program that has not imported torch."""
    shared_agent().note(text)
    with contextlib.suppress(OSError):
        print(f"clusterrun: {text}", file=sys.stderr, flush=True)
