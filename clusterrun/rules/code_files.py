"""Tells a job's code and configuration from its data and results, by the names of files and folders.

Paths are written with slashes, from the folder in which the search began.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from clusterrun.probe.code.index import SETTINGS

SHELL = (".sh", ".bash")
CODE = (".py", *SHELL)
JSON = ".json"  # configuration or data: its size and its place decide

_MOST_JSON_FILES = 50  # in one folder; more are a corpus's annotations
_DEEPEST_LONE_JSON = 2
_CONFIG_FOLDER = re.compile(r"(?i)conf(ig(uration)?)?s?\b|conf(ig)?s?_|cfgs?\b|h?params\b|settings\b|.*[_-]configs?\Z")
_DATA_FOLDER = re.compile(r"(?i)(data(sets?)?|corpus|corpora|manifests?|dump)([_-].*)?")
_RESULTS_FOLDER = re.compile(
    r"exp|out|outputs?|results?|logs?|runs|checkpoints|ckpts?|multirun|wandb|mlruns|lightning_logs|clusterrun-runs"
)
_RESULTS_NAME = re.compile(r"(?i)(^|[_.-])(results?|metrics|scores?|history|logs?|leaderboard|summary)([_.-]|$)")
_NEVER_CODE = ("__pycache__", "node_modules", "site-packages", "dist-packages")
# What an environment, a cache or a run directory holds at its top.
_MARKS_OF_OTHER_TREES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "job.sbatch")
_RESULT_FILE = re.compile(r"\.(ckpt|pt|pth|safetensors|log)\Z|\Aevents\.out\.tfevents|\Alog\.txt\Z")


def is_code(path: str) -> bool:
    return path.endswith(CODE)


def is_config_folder(folder: str) -> bool:
    """Whether the folder, or one above it, is named as those that hold configuration are."""
    return any(_CONFIG_FOLDER.match(part) for part in folder.split("/"))


def may_hold_code(folder: str, *, is_package: bool) -> bool:
    """Whether a folder is worth opening. conf/exp holds configuration, and a package may be called `runs`."""
    name = folder.rpartition("/")[2]
    if name.startswith(".") or name in _NEVER_CODE:
        return False
    return is_package or is_config_folder(folder) or not _RESULTS_FOLDER.fullmatch(name)


def is_other_tree(names: Collection[str]) -> bool:
    """Whether a folder with these entries is an environment, a cache or a run's directory."""
    if "job.sbatch" in names and "plan.json" not in names:
        return False  # a script of the user's own
    return any(mark in names for mark in _MARKS_OF_OTHER_TREES)


def code_and_configuration(folder: str, files: Sequence[str]) -> list[str]:
    """Those of a folder's files that are code or configuration."""
    code = [name for name in files if is_code(name)]
    is_source = bool(code) or not folder or is_config_folder(folder)
    if not is_source and any(_RESULT_FILE.search(name) for name in files):
        return []  # settings beside a checkpoint or a log are a program's record of its own run
    settings = [name for name in files if name.endswith(SETTINGS)]
    json_files = [name for name in files if name.endswith(JSON)]
    if not is_config_folder(folder):
        is_near_the_top = len(folder.split("/")) <= _DEEPEST_LONE_JSON
        if is_data(folder) or len(json_files) > _MOST_JSON_FILES or not (code or settings or is_near_the_top):
            json_files = []
    return [*code, *settings, *json_files]


def is_data(folder: str) -> bool:
    return not is_config_folder(folder) and any(_DATA_FOLDER.fullmatch(part) for part in folder.split("/"))


def holds_results(path: str) -> bool:
    """Whether a JSON file is named as those are to which one run after another adds its results."""
    folder, _, name = path.rpartition("/")
    return not is_config_folder(folder) and bool(_RESULTS_NAME.search(name)) and not re.search("conf|cfg", name)


def is_ignored(path: str, patterns: Sequence[str]) -> bool:
    """Whether a line of .clusterrunignore matches: one with a slash from the top, any other at any depth."""
    parts = path.split("/")
    from_the_top = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    for pattern in patterns:
        candidates = from_the_top if "/" in pattern.rstrip("/") else parts
        if any(fnmatchcase(candidate, pattern.strip("/")) for candidate in candidates):
            return True
    return False
