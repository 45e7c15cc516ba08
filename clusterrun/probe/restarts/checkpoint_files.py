"""Notes which files the program reads at its start, and where it saves its weights.

The supervisor compares these between attempts, to tell a resume from a start from scratch. A file is known by a
fingerprint of its contents, so it makes no difference whether it was renamed, copied or written over in between.
Nothing here may disturb a save or a load: an error of the probe's only leaves the file unseen.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import zlib
from collections.abc import Mapping
from typing import Any, Callable, Iterator

from ..imports import after_import
from ..measurements import START_STEPS
from ..state import ProbeState
from .held_saves import HeldSaves

WEIGHTS = "weights"
OTHER = "other"

_SAMPLE_BYTES = 4096
_BYTES_OF_A_TENSOR = 64
_MOST_SAMPLED_TENSORS = 2000
_MOST_OTHER_FILES = 4  # a data set may load one for each sample
_LIST_BYTES = 4000


def install(state: ProbeState, torch: Any) -> list[Callable[..., Any]]:
    """Wrap torch's own functions now, and the other formats' once they are imported. Returns torch's wrappers."""
    files = _Files(state, torch)
    after_import("safetensors", lambda: _wrap_safetensors(files))
    after_import("torch.distributed.checkpoint.filesystem", lambda: _wrap_distributed_checkpoint(files))
    return [_wrap_save(files, torch), _wrap_load(files, torch)]


class _Files:
    def __init__(self, state: ProbeState, torch: Any) -> None:
        self._state = state
        self._module_type = torch.nn.Module
        self._other_files = 0
        self.guard = state.weight_guard
        self.held = HeldSaves(state)

    @contextlib.contextmanager
    def saving(self, target: Any, contents: Any = None) -> Iterator[None]:
        """Around the writing of a file. Without `contents` it is taken to hold weights."""
        slot = self._state.slot
        self.held.before_writing(_path_of(target))
        holds_weights = True
        with contextlib.suppress(Exception):
            holds_weights = contents is None or self._holds_weights(contents)
        with self.guard.saving(target, contents, holds_weights=holds_weights):
            slot.saving += 1  # a planned stop waits for it
            try:
                yield
            finally:
                slot.saving -= 1
        slot.saves += 1
        with contextlib.suppress(Exception):
            self._note_save(target, contents)

    def loaded(self, source: Any, contents: Any = None) -> None:
        """After the reading of a file. Without `contents` it is taken to hold weights."""
        slot = self._state.slot
        slot.loads += 1
        if slot.steps >= START_STEPS or slot.checkpoints_saved or self._state.in_loader:
            return
        with contextlib.suppress(Exception):
            path = _path_of(source)
            if path:
                self.held.loaded(path)
            if slot.rank > 0:
                return
            kind = WEIGHTS if contents is None or self._holds_weights(contents) else OTHER
            self._state.loads_of_weights += kind == WEIGHTS
            self._other_files += kind == OTHER
            if path and kind == WEIGHTS:
                self.guard.checkpoints.add_loaded(path)
            if path and (kind == WEIGHTS or self._other_files <= _MOST_OTHER_FILES):
                self._add_line("files_read", f"{fingerprint(path)} {kind} {path}")

    def _note_save(self, target: Any, contents: Any) -> None:
        slot = self._state.slot
        path = _path_of(target)
        if not slot.progress:  # a cache, or the initial weights: reading it later is no resume
            if path and slot.rank <= 0:
                if hasattr(target, "flush"):
                    target.flush()
                self._add_line("files_made", fingerprint(path))
        elif contents is None or self._holds_weights(contents):
            slot.checkpoints_saved += 1
            if path:
                slot.write("last_checkpoint", f"{os.stat(path).st_ino} {path}")

    def _holds_weights(self, value: Any, depth: int = 3) -> bool:
        """Whether there is a module, or a module's or an optimizer's state, in it."""
        if isinstance(value, self._module_type):
            return True
        if isinstance(value, Mapping):
            if hasattr(value, "_metadata") or "param_groups" in value:
                return True
            if any(isinstance(key, str) and key.endswith("weight") for key in value):
                return True
            value = list(value.values())
        is_a_few = isinstance(value, (list, tuple)) and len(value) <= 100
        return bool(depth) and is_a_few and any(self._holds_weights(item, depth - 1) for item in value)

    def _add_line(self, field: str, line: str) -> None:
        """Where there is no room, the oldest lines go: a checkpoint is loaded after the pretrained weights."""
        slot = self._state.slot
        lines = [old for old in slot.read(field).splitlines(keepends=True) if old != line + "\n"]
        lines.append(line.replace("\n", " ") + "\n")
        while len("".join(lines).encode(errors="replace")) > _LIST_BYTES:
            del lines[0]
        slot.write(field, "".join(lines))


def _path_of(file: Any) -> str:
    """Empty for a buffer in memory."""
    name = file if isinstance(file, (str, bytes, os.PathLike)) else getattr(file, "name", None)
    if not isinstance(name, (str, bytes, os.PathLike)) or not os.path.exists(name):
        return ""
    return os.path.abspath(os.fsdecode(name))


def fingerprint(path: str) -> str:
    """The size, and a checksum of some samples. The end of torch's format holds checksums of all the rest."""
    if os.path.isdir(path):
        path = os.path.join(path, ".metadata")  # torch.distributed.checkpoint's index, with an id for each save
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        last = max(0, size - _SAMPLE_BYTES)
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, last * quarter // 4) for quarter in range(5))
        if samples[8:9] == b"{":
            samples += _end_of_each_tensor(file)
    return f"{size:x}-{zlib.crc32(samples):08x}"


def _end_of_each_tensor(file: Any) -> bytes:
    """Of a safetensors file, which has no checksums. Fine-tuning may change only one small tensor of many."""
    header_bytes = int.from_bytes(file.read(8), "little")
    tensors = json.loads(file.read(header_bytes))
    ends = sorted(8 + header_bytes + each["data_offsets"][1] for each in tensors.values() if "data_offsets" in each)
    sampled = ends[:: 1 + len(ends) // _MOST_SAMPLED_TENSORS]
    return b"".join(os.pread(file.fileno(), _BYTES_OF_A_TENSOR, max(0, end - _BYTES_OF_A_TENSOR)) for end in sampled)


def _wrap_save(files: _Files, torch: Any) -> Callable[..., Any]:
    original = torch.save

    @functools.wraps(original)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_a_file_of_its_own():
            return original(obj, f, *args, **kwargs)
        with files.saving(f, () if obj is None else obj):
            return original(obj, f, *args, **kwargs)

    # Under both names, or pickle would refuse the function as "not the same object".
    torch.save = torch.serialization.save = save
    return save


def _wrap_load(files: _Files, torch: Any) -> Callable[..., Any]:
    original = torch.load

    @functools.wraps(original)
    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        contents = original(f, *args, **kwargs)
        if _is_a_file_of_its_own():
            files.loaded(f, () if contents is None else contents)
        return contents

    torch.load = torch.serialization.load = load
    return load


def _is_a_file_of_its_own() -> bool:
    """False where torch itself is the caller: to pickle a tensor, or for one piece of a distributed checkpoint."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return caller != "torch.storage" and not caller.startswith("torch.distributed.checkpoint")


def _wrap_safetensors(files: _Files) -> None:
    """Its functions for each framework are built on these two, which they import only after this has run."""
    package: Any = sys.modules["safetensors"]
    write: Any = getattr(package, "serialize_file", None)
    read: Any = getattr(package, "safe_open", None)
    if write is None or read is None:
        return

    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        with files.saving(filename):
            return write(tensor_dict, filename, *args, **kwargs)

    class StandsFor(type):
        """`safe_open` is a class that can't be subclassed, and programs use it in annotations and `isinstance`."""

        def __call__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
            opened = read(filename, *args, **kwargs)
            files.loaded(filename)
            return opened

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, read)

    package.serialize_file = serialize_file
    package.safe_open = StandsFor("safe_open", (), {"__doc__": read.__doc__, "__module__": "safetensors"})


def _wrap_distributed_checkpoint(files: _Files) -> None:
    module = sys.modules["torch.distributed.checkpoint.filesystem"]
    writer: Any = getattr(module, "_FileSystemWriter", None) or getattr(module, "FileSystemWriter", None)
    reader: Any = getattr(module, "FileSystemReader", None)
    try:
        prepare, finish, read_metadata = writer.prepare_local_plan, writer.finish, reader.read_metadata
    except AttributeError:
        return

    @functools.wraps(prepare)
    def prepare_when_allowed(self: Any, *args: Any, **kwargs: Any) -> Any:
        files.held.before_writing(_path_of(getattr(self, "path", None)))
        files.guard.before_save()
        return prepare(self, *args, **kwargs)

    @functools.wraps(finish)
    def finish_and_note(self: Any, *args: Any, **kwargs: Any) -> Any:
        with files.saving(getattr(self, "path", None)):
            return finish(self, *args, **kwargs)

    @functools.wraps(read_metadata)
    def read_and_note(self: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = read_metadata(self, *args, **kwargs)
        files.loaded(getattr(self, "path", None))
        return metadata

    writer.prepare_local_plan = prepare_when_allowed
    writer.finish = finish_and_note
    reader.read_metadata = read_and_note
