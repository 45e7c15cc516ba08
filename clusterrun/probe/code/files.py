"""Puts the index between a program and the functions with which Python opens, lists and replaces files."""

from __future__ import annotations

import builtins
import io
import os
import posix
import sys

from .index import CHANGED_VARIABLE, INDEX_VARIABLE, WRITTEN_VARIABLE, Index

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)


def install() -> None:
    index = Index(os.environ[INDEX_VARIABLE], os.environ[WRITTEN_VARIABLE], os.environ[CHANGED_VARIABLE])
    if not index:
        return
    files = _Files(index)
    _replace(io.open, files.open)
    _replace(os.rename, files.rename)
    _replace(os.replace, files.rename)
    _replace(os.remove, files.remove)
    _replace(os.unlink, files.remove)
    _replace(os.rmdir, files.rmdir)
    _replace(os.open, files.open_descriptor)
    if index.is_snapshot:
        from .modules import serve_modules

        _replace(io.open_code, files.open_code)
        _replace(os.stat, files.stat)
        _replace(os.listdir, files.listdir)
        _replace(os.scandir, files.scandir)
        serve_modules(index)


class _Replacement:
    """Stands for a built-in function. Unlike a Python function, it doesn't become a method when a class holds it."""

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self.__name__ = self.__qualname__ = original.__name__
        self.__module__ = original.__module__.lstrip("_")  # where pickle finds it again
        self.__doc__ = original.__doc__
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__name__)


def _replace(original: Any, around: Callable[..., Any]) -> None:
    replacement = _Replacement(original, around)
    for capable in _CAPABILITIES:  # shutil asks these what it may pass
        if original in capable:
            capable.add(replacement)
    # The import system calls `posix`. The last two keep references of their own, if a .pth file has loaded them.
    old_pathlib = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    for holder in filter(None, (builtins, io, os, posix, old_pathlib, sys.modules.get("tokenize"))):
        for name, value in list(vars(holder).items()):
            if value is original:
                setattr(holder, name, replacement)


def _text(path: Any, folder_descriptor: int | None = None) -> str:
    """Empty for a descriptor, for a path from one, and for what is no path."""
    if folder_descriptor is None and isinstance(path, (str, bytes, os.PathLike)):
        return os.fsdecode(path)
    return ""


class _Files:
    """Each method gets the function that it stands for, and then the program's arguments."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def open(self, original: Any, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        copy = self._to_open(_text(file), writes=bool(str(mode).strip("rbtU")))
        if copy and len(args) < 6:
            # By way of an opener, so that the file object keeps the name that the program gave.
            kwargs["opener"] = lambda _, flags: os.open(copy, flags)
        return original(file, mode, *args, **kwargs)

    def open_code(self, original: Any, /, path: Any) -> Any:
        """runpy reads a script with this, as in a child of multiprocessing."""
        return original(self._index.copy_of(_text(path)) or path)

    def open_descriptor(self, original: Any, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        copy = self._to_open(_text(path, kwargs.get("dir_fd")), writes=bool(flags & _WRITES))
        return original(copy or path, flags, *args, **kwargs)

    def rename(self, original: Any, /, src: Any, dst: Any, **kwargs: Any) -> None:
        target = _text(dst, kwargs.get("dst_dir_fd"))
        self._index.keep_newer_version(target)
        original(src, dst, **kwargs)
        is_folder = os.path.isdir(target)
        for path in filter(None, (_text(src, kwargs.get("src_dir_fd")), target)):
            self._index.note_write(path, is_folder=is_folder)

    def remove(self, original: Any, /, path: Any, **kwargs: Any) -> None:
        self._index.note_write(_text(path, kwargs.get("dir_fd")))
        original(path, **kwargs)

    def rmdir(self, original: Any, /, path: Any, **kwargs: Any) -> None:
        """shutil.rmtree removes files by descriptor, and only the top folder by its path."""
        original(path, **kwargs)
        folder = _text(path, kwargs.get("dir_fd"))
        if folder and self._index.knows_folder(folder):
            self._index.note_write(folder, is_folder=True)

    def stat(self, original: Any, /, path: Any, **kwargs: Any) -> Any:
        text = _text(path, kwargs.get("dir_fd")) if kwargs.get("follow_symlinks", True) else ""
        try:
            return original(self._index.copy_of(text) or path, **kwargs)
        except FileNotFoundError:
            if text and self._index.names_in(text):
                return original(os.path.dirname(os.environ[INDEX_VARIABLE]))  # any folder can stand for a deleted one
            raise

    def listdir(self, original: Any, /, path: Any = None) -> Any:
        text = "" if isinstance(path, bytes) else _text("." if path is None else path)
        try:
            present = original(path)
        except FileNotFoundError:
            if text and (served := self._index.names_in(text)):
                return served
            raise
        return present + self._index.missing_in(text, present) if text else present

    def scandir(self, original: Any, /, path: Any = None) -> Any:
        """Its entries can't be made up, so a deleted file is reported."""
        if text := _text("." if path is None else path):
            for name in self._index.missing_in(text, []):
                if not os.access(file := os.path.abspath(os.path.join(text, name)), os.F_OK):
                    self._index.report(file)
        return original(path)

    def _to_open(self, path: str, *, writes: bool) -> str | None:
        """The copy to open in place of `path`, if any."""
        if not writes:
            copy = self._index.copy_of(path)
            if not copy:
                self._index.note_live_read(path)
            return copy
        folder = os.path.dirname(path)
        if self._index.is_snapshot and folder and not os.access(folder, os.F_OK) and self._index.names_in(folder):
            os.makedirs(folder, exist_ok=True)  # it has been deleted, and `stat` told the program that it is there
        self._index.keep_newer_version(path)
        self._index.note_write(path)
        return None
