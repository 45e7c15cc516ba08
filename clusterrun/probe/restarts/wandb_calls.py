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

_LABELS = ("name", "group", "job_type", "tags")
_ELSEWHERE = ("WANDB_RUN_ID", "WANDB_RESUME_FROM", "WANDB_FORK_FROM", "WANDB_SWEEP_ID", "WANDB_LAUNCH")
_MOST_DEPTH = 8


@dataclass(frozen=True)
class WandbRun:
    """A W&B run, as one attempt saw it."""

    id: str
    attempt: int
    facts: frozenset[str]
    config_keys: tuple[str, ...] = ()  # those that it had right after `wandb.init`
    offline: bool = False
    complete: bool = False  # the program ended it with no error, and with no request to stop


def setting(arguments: Mapping[str, Any], name: str) -> Any:
    """What a call gives for one of W&B's settings, as an argument or inside `settings`."""
    if arguments.get(name) is not None:
        return arguments[name]
    settings = arguments.get("settings")
    return settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)


def user_has_chosen(arguments: Mapping[str, Any], env: Mapping[str, str]) -> bool:
    """Whether the call or the environment says which run this is. Lightning always passes `resume="allow"`."""
    if any(setting(arguments, name) for name in ("id", "run_id", "resume_from", "fork_from", "sweep_id")):
        return True
    if any(env.get(name) for name in _ELSEWHERE):
        return True
    if any(resume not in (None, "allow") for resume in (setting(arguments, "resume"), env.get("WANDB_RESUME") or None)):
        return True
    return (setting(arguments, "mode") or env.get("WANDB_MODE")) in ("disabled", "shared")


def facts_of(arguments: Mapping[str, Any], argv: Sequence[str]) -> frozenset[str]:
    """Digests of the call's labels and configuration and of the program's arguments, any of which may be a secret."""
    described = {name: arguments.get(name) for name in (*_LABELS, "config")}
    facts = list(_flattened("", described, _MOST_DEPTH))
    for place, word in enumerate(argv):
        option = argv[place - 1] if place and argv[place - 1].startswith("-") and not word.startswith("-") else ""
        facts.append(f"{option} {word}")
    return frozenset(map(digest, facts))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _flattened(key: str, value: Any, depth: int) -> Iterator[str]:
    """Objects other than plain values are left out: to read one may run the program's code."""
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)) or hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", None)
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if isinstance(value, dict) and depth:
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}", inner, depth - 1)
    elif isinstance(value, (str, int, float, os.PathLike)):
        yield f"{key}={value}"


def run_to_continue(facts: frozenset[str], earlier: Sequence[WandbRun]) -> WandbRun | None:
    """`earlier` holds each run once, as the last attempt that had it left it. None asks for a new run."""

    def remoteness(run: WandbRun) -> tuple[int, int]:
        return len(run.facts ^ facts), -run.attempt

    ranked = sorted(earlier, key=remoteness)
    if not ranked or (len(ranked) > 1 and remoteness(ranked[0]) == remoteness(ranked[1])):
        return None
    nearest = ranked[0]
    # After a complete run, a call that differs is the next fold or seed.
    return None if nearest.complete and nearest.facts != facts else nearest
