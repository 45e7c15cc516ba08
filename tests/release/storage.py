"""Unpack what a release wrote into a test's folder.

`pinned/RELEASE/CASE/` is a user's folder as the release left it, beside `expected.json`: what the release printed or
did next. In text files, placeholders stand for the folder, the interpreter and the host.
"""

import json
import shutil
import socket
import sys
from pathlib import Path

PINNED = Path(__file__).with_name("pinned")
PROJECT = Path(__file__).with_name("project")
RELEASES = sorted(path.name for path in PINNED.glob("*"))

FOLDER = "@FOLDER@"
PYTHON = "@PYTHON@"
HOST = "@HOST@"


def copy_project(folder):
    """The programs and the job files, from which every case starts."""
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(Path(__file__).with_name("surface.py"), folder)


def unpack(release, case, folder):
    """Make `folder` what it was when the release had written `case`, and return what is expected of it."""
    copy_project(folder)
    stored = PINNED / release / case
    for source in sorted(path for path in stored.rglob("*") if path.is_file()):
        content = source.read_bytes()
        for placeholder, value in {FOLDER: str(folder), PYTHON: sys.executable, HOST: socket.gethostname()}.items():
            content = content.replace(placeholder.encode(), value.encode())
        target = folder / source.relative_to(stored)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        target.chmod(0o644)  # a usage summary that a group may write is not trusted
    return json.loads((folder / "expected.json").read_text())
