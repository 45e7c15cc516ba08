"""Knows where the program's finite checkpoints lie, and gives notice before it destroys one.

Many programs open their checkpoint for writing, or delete the old ones, before they call torch.save. So from the first
checkpoint on, the functions by which Python does that are wrapped. An audit hook would see more, but it would run
Python code inside the readings of `stacks/snapshots.py`.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
from typing import Any, Callable

_MOST_PATHS = 64


class KeptCheckpoints:
    def __init__(self, before_loss: Callable[[], None]) -> None:
        self._before_loss = before_loss
        self._sizes: dict[str, int | None] = {}  # by path, oldest first; a size is one that the file must have
        self._buffered_bytes: int | None = None
        self._loaded: set[str] = set()  # and not written since
        self._wrapped = False

    def add(self, path: str, size: int | None = None) -> None:
        path = os.path.realpath(path)
        self._loaded.discard(path)
        self._sizes.pop(path, None)
        self._sizes[path] = size
        if len(self._sizes) > _MOST_PATHS:
            del self._sizes[next(iter(self._sizes))]
        self._wrap()

    def add_loaded(self, path: str) -> None:
        """Weights that the program starts from: its checkpoint, or pretrained ones."""
        self.add(path)
        self._loaded.add(os.path.realpath(path))

    def was_loaded(self, path: str) -> bool:
        return path in self._loaded

    def expect_copy(self, size: int) -> None:
        """A checkpoint was saved to memory, as Lightning does. The next binary file is it, if it gets this size."""
        self._buffered_bytes = size
        self._wrap()

    def newest(self) -> str:
        """Empty if there is none left."""
        for path, size in reversed(list(self._sizes.items())):
            with contextlib.suppress(OSError):
                found = os.path.getsize(path)
                if found and size in (None, found):
                    return path
        return ""

    def _within(self, target: Any) -> list[str]:
        """The checkpoints that `target` is, holds, or is a part of."""
        if not isinstance(target, (str, bytes, os.PathLike)):
            return []
        path = os.path.realpath(os.fsdecode(target))
        inside = path + os.sep
        return [kept for kept in list(self._sizes) if kept in (path, os.path.dirname(path)) or kept.startswith(inside)]

    def _before_open(self, file: Any = None, mode: str = "r", *_: Any, **__: Any) -> None:
        if "w" not in mode:
            return
        self._before_removal(file)
        if self._buffered_bytes and "b" in mode and not isinstance(file, int):
            self.add(os.fsdecode(file), self._buffered_bytes)
            self._buffered_bytes = None

    def _before_removal(self, path: Any = None, *_: Any, **options: Any) -> None:
        if options.get("dir_fd") is None and self._within(path) and os.path.exists(path):
            self._before_loss()

    def _before_rename(self, src: Any = None, dst: Any = None, **_: Any) -> None:
        source = os.path.realpath(os.fsdecode(src))
        moved = [kept for kept in self._within(src) if kept.startswith(source)]
        if not moved:  # one finite checkpoint may well replace another
            self._before_removal(dst)
        for kept in moved:  # the old name stays too, in case the renaming fails
            self.add(os.fsdecode(dst) + kept[len(source) :], self._sizes.get(kept))

    def _wrap(self) -> None:
        if self._wrapped:
            return
        self._wrapped = True
        same_open = io.open is builtins.open
        _announce(builtins, "open", self._before_open)
        if same_open:
            io.open = builtins.open  # pathlib's way
        for module, name in (os, "remove"), (os, "unlink"), (shutil, "rmtree"):
            _announce(module, name, self._before_removal)
        for name in "rename", "replace":
            _announce(os, name, self._before_rename)


def _announce(module: Any, name: str, before: Callable[..., None]) -> None:
    original = getattr(module, name)
    wrapper = _Announced(module, name, before)
    setattr(module, name, wrapper)
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)  # its own references, up to Python 3.10
    if getattr(accessor, name, None) is original:
        setattr(accessor, name, wrapper)
    if original in os.supports_dir_fd:
        os.supports_dir_fd.add(wrapper)


class _Announced:
    """Calls `before` and then the function, with the same arguments. Like a built-in, it pickles, and is no method."""

    def __init__(self, module: Any, name: str, before: Callable[..., None]) -> None:
        function = getattr(module, name)
        functools.update_wrapper(self, function)
        self.__module__ = module.__name__
        self._function = function
        self._name = name
        self._before = before

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:  # noqa: SIM105 - this also runs while the interpreter tears its modules down
            self._before(*args, **kwargs)
        except Exception:
            pass  # wrong arguments are for the function itself to refuse
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name
