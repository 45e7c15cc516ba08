"""What a container's `image` and `mounts` name on a host. Workers import this module, so it loads no other library."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

SQUASHFS_SUFFIXES = (".sqsh", ".squashfs")
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|([A-Za-z_]\w*))")


@dataclass(frozen=True)
class Mount:
    source: str
    target: str = ""  # empty for the same path as on the host
    read_only: bool = False


class UnsetVariable(Exception):
    """Its text is the variable's name."""


def parse_mount(text: str) -> Mount:
    """Reads PATH or PATH:INSIDE, either of which may end in :ro or :rw. Raises ValueError."""
    source, *rest = text.split(":")
    access = rest.pop() if rest and rest[-1] in ("ro", "rw") else "rw"
    if not source or len(rest) > 1:
        raise ValueError("which is not a mount.\nWrite PATH or PATH:INSIDE, and add :ro to make it read-only.")
    if rest and not rest[0].startswith(("/", "~", "$")):
        raise ValueError("whose path inside the container is not absolute.\nWrite one like /scratch/corpus:/data.")
    return Mount(source, rest[0] if rest else "", read_only=access == "ro")


def host_path(text: str, workdir: str | Path, env: Mapping[str, str]) -> str:
    """The absolute path, with `~` and the variables of `env` expanded. Raises UnsetVariable."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not env.get(name):
            raise UnsetVariable(name)
        return env[name]

    expanded = os.path.expanduser(_VARIABLE.sub(value, text))  # noqa: PTH111 (Path's raises for an unknown user)
    return str(Path(workdir, expanded))


def has_variables(text: str) -> bool:
    return bool(_VARIABLE.search(text))


def is_enroot_name(image: str, runtime: str | None, workdir: str | Path) -> bool:
    """Whether the image is no file, but a container that `enroot create` has unpacked under that name."""
    is_a_word = bool(re.fullmatch(r"\w[\w.+-]*", image)) and not image.endswith(SQUASHFS_SUFFIXES)
    return runtime == "enroot" and is_a_word and not Path(workdir, image).is_file()


def commands_of(runtime: str) -> tuple[str, ...]:
    """The programs that may start an image, best first. Some sites have Apptainer only under its former name."""
    return ("apptainer", "singularity") if runtime == "apptainer" else (runtime,)
