"""Decides which W&B run of an earlier attempt a call of `wandb.init` goes on with.

A program may begin several runs, one for each fold or seed, and a restart may repeat or skip those that were done. So
calls can't be matched by their order. Nor need they be equal: a restart changes the batch size, the checkpoint's path,
or the time in a name. Each call is therefore described by a set of facts, and goes on with the run whose facts are
nearest. In any doubt it gets a new run, since two halves of a curve can be joined later, and a mixture can't be parted.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import types
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

_DESCRIBING_ARGUMENTS = ("name", "group", "job_type", "tags", "config")
_SETTINGS_THAT_NAME_A_RUN = ("id", "run_id", "resume_from", "fork_from", "sweep_id")
_VARIABLES_THAT_NAME_A_RUN = ("WANDB_RUN_ID", "WANDB_RESUME_FROM", "WANDB_FORK_FROM", "WANDB_SWEEP_ID", "WANDB_LAUNCH")
_MOST_DEPTH = 8  # a configuration may hold itself


@dataclass(frozen=True)
class Call:
    """What a call says of its experiment. It is kept as digests, since any value may be a secret."""

    facts: frozenset[str]  # its labels, its configuration and the program's arguments
    tuning: str  # the configuration's fractions, such as the learning rate: a search changes them, a restart does not


@dataclass(frozen=True)
class WandbRun:
    """A W&B run, as one attempt saw it."""

    id: str
    attempt: int
    call: Call
    config_keys: tuple[str, ...] = ()  # those that it had right after `wandb.init`
    offline: bool = False
    complete: bool = False  # the program ended it with no error, and with no request to stop


def setting(arguments: Mapping[str, Any], name: str) -> Any:
    """What a call gives for one of W&B's settings, as an argument or inside `settings`."""
    if arguments.get(name) is not None:
        return arguments[name]
    settings = arguments.get("settings")
    return settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)


def mode_of(arguments: Mapping[str, Any], env: Mapping[str, str]) -> str:
    return str(setting(arguments, "mode") or env.get("WANDB_MODE") or "online")


def user_has_chosen(arguments: Mapping[str, Any], env: Mapping[str, str]) -> bool:
    """Whether the call or the environment says which run this is, or how to resume it."""
    if any(setting(arguments, name) for name in _SETTINGS_THAT_NAME_A_RUN):
        return True
    if any(env.get(name) for name in _VARIABLES_THAT_NAME_A_RUN):
        return True
    # "allow" with no id is no choice: it resumes nothing, and Lightning always passes it.
    if setting(arguments, "resume") not in (None, "allow") or env.get("WANDB_RESUME", "") not in ("", "allow"):
        return True
    return mode_of(arguments, env) in ("disabled", "shared")


def describe(arguments: Mapping[str, Any], argv: Sequence[str]) -> Call:
    """`arguments` are those of `wandb.init`, and `argv` the program's."""
    values = dict(_plain_values("", {name: arguments.get(name) for name in _DESCRIBING_ARGUMENTS}, _MOST_DEPTH))
    facts = [f"{key}={value}" for key, value in values.items()]
    # Each word is kept with the option before it, so that `--fold 1 --seed 2` differs from `--fold 2 --seed 1`.
    option = ""
    for word in argv:
        is_an_option = word.startswith("-")
        facts.append(word if is_an_option else f"{option} {word}")
        option = word if is_an_option else ""
    fractions = [f"{key}={value}" for key, value in values.items() if isinstance(value, float) and 0 < abs(value) < 1]
    return Call(frozenset(map(digest, facts)), tuning=digest(repr(sorted(fractions))))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _plain_values(key: str, value: Any, depth: int) -> Iterator[tuple[str, object]]:
    """The numbers, texts and paths in a nested value. Other objects are left out: to read one may run its code."""
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)) or hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", None)
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if isinstance(value, dict) and depth:
        for name, inner in value.items():
            yield from _plain_values(f"{key}.{name}", inner, depth - 1)
    elif isinstance(value, (str, int, float, os.PathLike)):
        yield key, value


def run_to_continue(call: Call, earlier: Sequence[WandbRun], resumed_after: int = 0) -> WandbRun | None:
    """The run to go on with, or None for a new one.

    `earlier` holds each run once, as the last attempt that had it left it. `resumed_after` is the last attempt before
    someone resumed the job, and perhaps changed its settings.
    """

    def remoteness(run: WandbRun) -> tuple[int, int]:
        """How many facts differ. Of two runs that are equally near, the later attempt's wins."""
        return len(run.call.facts ^ call.facts), -run.attempt

    if not earlier:
        return None
    nearest, *others = sorted(earlier, key=remoteness)
    if others and remoteness(others[0]) == remoteness(nearest):
        return None
    if nearest.call == call:
        return nearest
    if nearest.complete:
        return None  # this is the next fold or seed
    is_another_trial = nearest.call.tuning != call.tuning and nearest.attempt > resumed_after
    return None if is_another_trial else nearest
