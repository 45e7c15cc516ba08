"""Whether a folder is fit to be `usage_dir`. Its sticky bit keeps users from removing each other's files."""

import stat
from pathlib import Path


def folder_problem(usage_dir: Path) -> str | None:
    """Why the folder can't serve all users safely, if it can't."""
    try:
        mode = usage_dir.stat().st_mode
    except OSError as error:
        return f"{usage_dir}: {error.strerror}. Create it with `install -d -m 1777 {usage_dir}`."
    if not stat.S_ISDIR(mode):
        return f"{usage_dir} is not a folder. Name one."
    if not mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"only its owner can write to {usage_dir}. Run `chmod 1777 {usage_dir}`."
    if not mode & stat.S_ISVTX:
        return f"users can remove each other's summaries from {usage_dir}. Run `chmod +t {usage_dir}`."
    return None
