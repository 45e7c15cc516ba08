"""Keeps one W&B run across attempts, by wrapping `wandb.init`.

The first attempt's calls pass unchanged, and the ids that W&B chose are recorded. A later attempt's call gets such an
id and `resume="allow"`; `wandb_calls.py` decides which. Setting WANDB_RUN_ID would be simpler, but would pour every
rank, fold and script of a job into one run.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import sys
from dataclasses import replace
from typing import Any, Callable, Iterator, Mapping

from ..agent import shared_agent
from ..slot import channel_of
from .wandb_calls import WandbRun, facts_of, run_to_continue, setting, user_has_chosen
from .wandb_records import WandbRecords

_MODULES_WITH_INIT = ("wandb", "wandb.sdk", "wandb.sdk.wandb_init")  # pickle looks for the function in the last


def install() -> None:
    original = getattr(sys.modules["wandb"], "init", None)
    # A folder of W&B's logs imports as an empty `wandb` where the library is not installed.
    if original is None or not channel_of(os.environ) or "CLUSTERRUN_RUN_DIR" not in os.environ:
        return
    keeper = _Keeper(os.environ["CLUSTERRUN_RUN_DIR"], int(os.environ["CLUSTERRUN_ATTEMPT"]))

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        return keeper.init(original, args, kwargs)

    for name in _MODULES_WITH_INIT:
        if getattr(sys.modules.get(name), "init", None) is original:
            vars(sys.modules[name])["init"] = init
    atexit.register(keeper.at_exit)


class _Keeper:
    def __init__(self, run_dir: str, attempt: int) -> None:
        self._run_dir = run_dir
        self._attempt = attempt
        self._open: dict[str, tuple[WandbRecords, WandbRun, int]] = {}  # by id; the number is the owner's process id
        self._watches_finish = False

    def init(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = inspect.signature(original).bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)  # which says what is wrong in its own words
        arguments = dict(call.arguments)
        if user_has_chosen(arguments, os.environ):
            return original(*args, **kwargs)

        records = WandbRecords(self._run_dir, _caller(arguments))
        facts: frozenset[str] = frozenset()
        earlier: list[WandbRun] = []
        continued = None
        with _never_fatal():
            facts = facts_of(arguments, sys.argv[1:])
            earlier = records.before(self._attempt)
            continued = self._claim(records, run_to_continue(facts, earlier), arguments)
        if continued:
            call.arguments.update(id=continued.id, resume="allow")

        active = getattr(sys.modules["wandb"], "run", None)
        run = None
        try:
            run = original(*call.args, **call.kwargs)
        finally:
            # The call may have failed, or have returned the run that was already active.
            if continued and getattr(run, "id", None) != continued.id:
                with _never_fatal():
                    records.release(continued.id, self._attempt)
                continued = None
        with _never_fatal():
            if run is not active and run.id not in self._open and _is_ours_to_keep(run):
                if continued:
                    _forget_old_config(run, continued, arguments.get("config"))
                self._report(run.id, continued, earlier, records)
                self._record(run, facts, records)
        return run

    def _claim(self, records: WandbRecords, run: WandbRun | None, arguments: Mapping[str, Any]) -> WandbRun | None:
        if run is None:
            return None
        mode = setting(arguments, "mode") or os.environ.get("WANDB_MODE")
        if (run.offline or mode in ("offline", "dryrun")) and not _resumes_offline():
            return None  # `wandb sync` would write one attempt's history over the other's
        return run if records.claim(run.id, self._attempt) else None

    def _report(self, run_id: str, continued: WandbRun | None, earlier: list[WandbRun], records: WandbRecords) -> None:
        if continued:
            _tell(f"W&B: this attempt goes on with the run {run_id}.")
            return
        last_attempt = max((run.attempt for run in earlier), default=0)
        left = [run for run in earlier if run.attempt == last_attempt and not records.is_claimed(run.id, self._attempt)]
        if not left:
            return
        if any(run.offline for run in left) and not _resumes_offline():
            why = "this release of wandb can't resume a run offline"
        else:
            why = "the call of wandb.init was not clearly that of an earlier run. Give it an id to choose"
        _tell(f"W&B: {run_id} is a new run, as {why}.")

    def _record(self, run: Any, facts: frozenset[str], records: WandbRecords) -> None:
        seen = WandbRun(run.id, self._attempt, facts, tuple(run.config.keys()), offline=bool(run.offline))
        self._open[run.id] = (records, seen, os.getpid())
        records.write(seen)
        if not self._watches_finish:
            self._watches_finish = True
            self._watch_finish(type(run))

    def _watch_finish(self, run_class: Any) -> None:
        original = run_class.finish

        @functools.wraps(original)
        def finish(run: Any, *args: Any, **kwargs: Any) -> Any:
            has_failed = bool(args[0] if args else kwargs.get("exit_code")) or sys.exc_info()[1] is not None
            with _never_fatal():
                self._close(run.id, has_failed=has_failed)
            return original(run, *args, **kwargs)

        run_class.finish = finish

    def at_exit(self) -> None:
        has_failed = hasattr(sys, "last_traceback") or bool(shared_agent().slot.exited_in_this_step)
        with _never_fatal():
            for run_id in list(self._open):
                self._close(run_id, has_failed=has_failed)

    def _close(self, run_id: str, *, has_failed: bool) -> None:
        if run_id not in self._open:
            return
        records, seen, owner = self._open.pop(run_id)
        slot = shared_agent().slot
        was_interrupted = has_failed or slot.stop_requested or slot.sigterms or slot.oom_progress == slot.progress
        if owner == os.getpid() and not was_interrupted:
            records.write(replace(seen, complete=True))


def _caller(arguments: Mapping[str, Any]) -> str:
    """What is the same in every attempt for one caller of `wandb.init`, and differs between callers."""
    env = os.environ
    place = [env.get(name) for name in ("RANK", "NODE_RANK", "LOCAL_RANK")]
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing and multiprocessing.parent_process()  # the ranks of `mp.spawn` have no RANK
    process = multiprocessing.current_process().name if multiprocessing and is_child else None
    project = [setting(arguments, name) or env.get(f"WANDB_{name.upper()}") for name in ("entity", "project")]
    return repr([*place, process, [os.path.basename(script) for script in sys.argv[:1]], *map(str, project)])


def _is_ours_to_keep(run: Any) -> bool:
    """False where a choice has reached W&B by a way that `user_has_chosen` can't see, such as a settings file."""
    return not (run.disabled or run.sweep_id or run.settings.resume not in (None, "allow"))


def _resumes_offline() -> bool:
    """Whether an offline run's log tells `wandb sync` to append it."""
    messages = sys.modules.get("wandb.proto.wandb_internal_pb2")
    return messages is not None and "resume" in messages.RunRecord.DESCRIPTOR.fields_by_name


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
