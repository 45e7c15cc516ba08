"""Wraps a framework's methods, and takes the wrappers off again."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

_ABSENT = object()
_INSTALLED = "_clusterrun_installed"


class UnknownHooks(Exception):
    """This release of the framework lacks something that the integration relies on."""


def require(owner: Any, *paths: str) -> None:
    """Each path is an attribute's name, or several with dots between."""
    for path in paths:
        try:
            functools.reduce(getattr, path.split("."), owner)
        except AttributeError:
            raise UnknownHooks(f"this release has no {type(owner).__name__}.{path}") from None


def wrap_for_good(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method of a class, unless another copy of the probe has. `wrapper` gets the original first."""
    if not hasattr(getattr(cls, name), _INSTALLED):
        Patches().wrap(cls, name, wrapper)
        setattr(getattr(cls, name), _INSTALLED, True)


class _WrappedMethod(functools.partial):  # type: ignore[type-arg]
    """A pickle or a copy of its owner gets the original: a spawned loader worker may be sent the whole Trainer."""

    pickled: Any  # an owner that is being unpickled has no attributes of its own yet, so `getattr` finds its class's

    def __reduce__(self) -> Any:
        return self.pickled


class Patches:
    """Changes to objects, classes and modules, which last until `undo` or the end of a `with` block."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), value))
        _put(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of `owner.name` go to `wrapper`, with the original before their arguments."""
        original = getattr(owner, name)
        if not (inspect.isclass(owner) or inspect.ismodule(owner)):
            method = _WrappedMethod(wrapper, original)
            functools.update_wrapper(method, original)
            method.pickled = (functools.partial, (original,)) if name in vars(owner) else (getattr, (owner, name))
            self.set(owner, name, method)
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, wrapped)

    def undo(self) -> None:
        while self._made:
            owner, name, before, ours = self._made.pop()
            if vars(owner).get(name) is ours:  # or the program has put something of its own there since
                _put(owner, name, before)


def _put(owner: Any, name: str, value: Any) -> None:
    """Past an object's own `__setattr__`: a DataLoader's refuses a new sampler."""
    if value is _ABSENT:
        delattr(owner, name)
    elif inspect.isclass(owner):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value
