"""Which file a read gets: the snapshot's copy, or the file as it is now.

A file that the run itself writes is its output, and is read as it is from then on. The writer leaves a mark in the run
directory, so that other ranks, nodes and later attempts know. A mark on Python code holds for one attempt only.
"""

from __future__ import annotations

import os
import sys

# The index's path, the folder for marks on written files, and the folder for this attempt's changed code.
INDEX_VARIABLE = "CLUSTERRUN_CODE_INDEX"
WRITTEN_VARIABLE = "CLUSTERRUN_CODE_WRITTEN"
CHANGED_VARIABLE = "CLUSTERRUN_CODE_CHANGED"
OVERWRITTEN_FOLDER = "overwritten"  # in the attempt's folder; each file lies there under its whole path
SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".libsonnet")

_FORMAT = "1"
_LARGE_PRIME = 10**30 + 57
_NOT_THE_USERS_CODE = ("/site-packages/", "/dist-packages/", "/.", "cache", "/torchinductor", "/triton")
# `files.py` replaces these.
_stat = os.stat
_listdir = os.listdir
_open = open


def encode(workdir: str, copies: dict[str, str]) -> bytes:
    """`copies` are paths from the index's folder, by absolute path. Not JSON, which every process would then import."""
    words = [_FORMAT, workdir, *(word for pair in copies.items() for word in pair)]
    return os.fsencode("\0".join(words))


def marks_in(folder: str) -> set[str]:
    """Lists the folder afresh, which is what makes NFS show another node's marks."""
    try:
        return set(_listdir(folder))
    except OSError:
        return set()


def is_marked(path: str, marks: set[str], scope: str = "") -> bool:
    """Whether the file has a mark, or a folder above it."""
    while marks and path:
        if _mark_name(scope + path) in marks:
            return True
        path = path.rpartition("/")[0]
    return False


def _mark_name(path: str) -> str:
    """A hash that takes no import."""
    return format(int.from_bytes(os.fsencode(path), "big") % _LARGE_PRIME, "x")


class Index:
    def __init__(self, path: str, written: str, changed: str) -> None:
        with _open(path, "rb") as file:
            _, self._workdir, *words = os.fsdecode(file.read()).split("\0")
        self._path = path
        self._written = written
        self._changed = changed
        self._copies = dict(zip(words[::2], words[1::2]))
        self.is_snapshot = any(self._copies.values())
        self._file_names = {file.rpartition("/")[2] for file in self._copies}
        self._children: dict[str, set[str]] = {}
        for each in self._copies:
            while each:
                folder, _, name = each.rpartition("/")
                known = folder in self._children
                self._children.setdefault(folder, set()).add(name)
                each = "" if known else folder
        self._folder_names = {folder.rpartition("/")[2] for folder in self._children} | {".", ".."}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def copy_of(self, path: str) -> str | None:
        """What to read in place of `path`, if anything."""
        if not self.is_snapshot or path.rpartition("/")[2] not in self._file_names:
            return None
        known = self._known_as(path, self._copies)
        if known is None or self._is_written(known):
            return None
        # A JSON file that has gone is more likely a result that was cleared away than a setting.
        if known.endswith(".json") and not self._may_be_setting(known) and not os.access(known, os.F_OK):
            return None
        return os.path.join(os.path.dirname(self._path), self._copies[known])

    def knows_folder(self, folder: str) -> bool:
        return self._known_folder(folder) is not None

    def names_in(self, folder: str) -> list[str]:
        """The files that are served in a folder, and the folders that lead to such."""
        known = self._known_folder(folder)
        if known is None:
            return []
        return [name for name in self._children[known] if self._is_served(f"{known}/{name}")]

    def missing_in(self, folder: str, present: list[str]) -> list[str]:
        """Those of `names_in` that have been deleted. It is quick where there are none."""
        known = self._known_folder(folder)
        missing = self._children[known].difference(present) if known else ()
        return [name for name in sorted(missing) if self._is_served(f"{known}/{name}")]

    def keep_newer_version(self, path: str) -> None:
        """Before a write. The process may build on the copy that it read, and so undo a later change to the file."""
        copy = self.copy_of(path)
        if copy is None:
            return
        kept = os.path.join(os.path.dirname(self._changed), OVERWRITTEN_FOLDER) + os.path.realpath(path)
        try:
            with _open(path, "rb") as file, _open(copy, "rb") as old:
                newer = file.read()
                if newer == old.read():
                    return
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            with _open(kept, "xb") as file:
                file.write(newer)
        except OSError:
            pass  # it is gone, or another rank has kept it

    def note_write(self, path: str, *, is_folder: bool = False) -> None:
        """The process writes, replaces or removes this."""
        name = path.rpartition("/")[2]
        may_be_reported = self.is_snapshot and name.endswith((".py", *SETTINGS))
        if not (is_folder or may_be_reported or name in self._file_names):
            return
        real = os.path.realpath(path)
        known = self._known_as(path, self._children if is_folder else self._copies)
        if known is None and not (self.is_snapshot and real.startswith(self._workdir + "/")):
            return
        if known is None and not (is_folder or may_be_reported):
            return
        for each in {real, known or real}:
            _leave_mark(self._written, self._scope(each), each)

    def note_live_read(self, path: str, *, is_import: bool = False) -> None:
        """Have it reported if this is code or configuration that the snapshot lacks, and is newer than that."""
        if not self.is_snapshot or not (is_import or path.endswith(SETTINGS)):
            return
        try:
            changed_at = _stat(path).st_ctime
            if changed_at <= _stat(self._path).st_mtime:
                return
            real = os.path.realpath(path)
            is_in_workdir = real.startswith(self._workdir + "/")
            rest = real[len(self._workdir) :] if is_in_workdir else real
            if any(part in rest for part in _NOT_THE_USERS_CODE) or real.startswith(sys.base_prefix + "/lib/python"):
                return
            # Outside the workdir, what is newer than the attempt is taken to be generated.
            launch = os.path.join(os.path.dirname(self._changed), "launch.json")
            if not is_in_workdir and (not is_import or changed_at > _stat(launch).st_mtime):
                return
        except OSError:
            return
        is_in_run_directory = real.startswith(os.path.dirname(os.path.dirname(self._written)) + "/")
        if not is_in_run_directory and not self._is_written(real):
            self.report(real)

    def report(self, path: str) -> None:
        """Tell the supervisor that the attempt did not get this file as it was."""
        _leave_mark(self._changed, "", path)

    def _known_folder(self, folder: str) -> str | None:
        """The name is tested first, so that a walk through a corpus costs no further calls to the file system."""
        may_be_known = folder.rstrip("/").rpartition("/")[2] in self._folder_names
        return self._known_as(folder, self._children) if may_be_known else None

    def _is_served(self, path: str) -> bool:
        if path in self._children:
            return any(self._is_served(f"{path}/{name}") for name in self._children[path])
        return self.copy_of(path) is not None

    def _is_written(self, path: str) -> bool:
        marks = marks_in(self._written)
        return is_marked(path, marks, self._scope(path)) or is_marked(os.path.realpath(path) if marks else "", marks)

    def _scope(self, path: str) -> str:
        return self._changed if path.endswith(".py") else ""

    def _may_be_setting(self, path: str) -> bool:
        return any(word in self._copies[path].lower() for word in ("conf", "cfg", "param", "setting"))

    @staticmethod
    def _known_as(path: str, known: dict[str, str] | dict[str, set[str]]) -> str | None:
        """As it is written, before its links are followed: one of them may lead elsewhere by now."""
        try:
            if ".." in path.split("/"):
                folder, name = os.path.split(path)
                path = os.path.join(os.path.realpath(folder), name)
            if os.path.abspath(path) in known:
                return os.path.abspath(path)
            real = os.path.realpath(path)
        except (OSError, ValueError):  # no working directory, or a null byte
            return None
        return real if real in known else None


def _leave_mark(folder: str, scope: str, path: str) -> None:
    mark = os.path.join(folder, _mark_name(scope + path))
    if os.access(mark, os.F_OK):
        return
    try:
        os.makedirs(folder, exist_ok=True)
        with _open(mark, "wb") as file:
            file.write(os.fsencode(path))
    except OSError as error:
        sys.stderr.write(f"clusterrun: can't note that {path} has changed: {error}\n")
