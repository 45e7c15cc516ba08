"""The file that a command's `--output` names."""

from pathlib import Path

from clusterrun.errors import BadInput


def write_output(path: Path, text: str, *, default_name: str, overwrite: bool = False) -> Path:
    """Returns the file written, which is `default_name` inside `path` where that is a folder."""
    try:
        path = path / default_name if path.is_dir() else path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if overwrite else "x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"Can't write {path}: {error.strerror}.\nName another file with --output.") from None
    return path
