"""Has Python import modules, and run its main script, from the snapshot. They keep the paths of the originals."""

from __future__ import annotations

import _imp
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

from .index import Index

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any


def serve_modules(index: Index) -> None:
    """Every finder ends in SourceFileLoader, also that of an editable installation."""
    get_code = SourceFileLoader.get_code

    def get_code_of_copy(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        copy = index.copy_of(loader.path)
        if not copy:
            index.note_live_read(loader.path, is_import=True)
            return get_code(loader, fullname)
        # Its bytecode is cached beside the copy: the workdir's may have been compiled from other text.
        code = get_code(SourceFileLoader(fullname, copy), fullname)
        assert code
        _imp._fix_co_filename(code, loader.path)  # type: ignore[attr-defined]
        return code

    SourceFileLoader.get_code = get_code_of_copy  # type: ignore[method-assign, assignment]
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    if copy := index.copy_of(script):
        if _contents(copy) != _contents(script):
            sys.path_hooks.insert(0, _MainScript(script, copy).claim)
    elif os.path.isfile(script):
        index.note_live_read(script, is_import=True)


def _contents(path: str) -> bytes | None:
    """As the file is now, whatever the snapshot holds."""
    try:
        return SourceFileLoader("", path).get_data(path)
    except OSError:
        return None


class _MainScript:
    """Runs the copy of a script that has changed.

    The interpreter reads its script in C. But first it asks the path hooks whether that path is something to import
    `__main__` from, as a zip file is. This says yes, and its `__main__` runs the copy as if it were the script.
    """

    def __init__(self, script: str, copy: str) -> None:
        self._path = os.path.join(os.getcwd(), script)
        self._copy = copy

    def claim(self, path: str) -> _MainScript:
        if os.path.abspath(path) != os.path.abspath(self._path):
            raise ImportError
        sys.path_hooks.remove(self.claim)
        return self

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=self._path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<frozen clusterrun>", "exec", dont_inherit=True)

    def run(self, namespace: dict[str, Any]) -> None:
        sys.path_importer_cache.pop(sys.path.pop(0), None)
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))
        # Without a spec, multiprocessing and Lightning know that it is a script, and start their children on its path.
        namespace.update(__spec__=None, __package__=None, __loader__=SourceFileLoader("__main__", self._path))
        exec(compile(_contents(self._copy) or b"", self._path, "exec", dont_inherit=True), namespace)
