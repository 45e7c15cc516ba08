"""What Apptainer and enroot are asked for: the image, the mounts and the GPUs, and no isolation beyond that."""

from __future__ import annotations

import csv
import io
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from clusterrun.spec.container_paths import Mount

Vendor = Literal["nvidia", "amd"]

# With process ids or a /dev/shm of its own, a container would hide the program from its worker.
_ISOLATES_APPTAINER = re.compile(r"(APPTAINER|SINGULARITY)_(PID|CONTAIN|CONTAINALL|COMPAT)")
_ENROOT_SETTINGS = {
    "ENROOT_UNSHARE_PID": "no",
    "ENROOT_UNSHARE_IPC": "no",
    "ENROOT_UNSHARE_NET": "no",  # the ranks must reach one another
    "ENROOT_LOGIN_SHELL": "no",  # it would read the user's profile, which sets the host's PATH
}
# enroot's hook adds NVIDIA's driver where these two variables ask for it. Without the second it leaves CUDA out.
_ENROOT_WITH_NVIDIA = """\
environ() {
    echo NVIDIA_VISIBLE_DEVICES=all
    grep -q ^NVIDIA_DRIVER_CAPABILITIES= "$ENROOT_ENVIRON" || echo NVIDIA_DRIVER_CAPABILITIES=compute,utility
}
"""
# NVIDIA's images ask for the driver by themselves, and the hook fails on a node that has none.
_ENROOT_WITHOUT_NVIDIA = "environ() { echo NVIDIA_VISIBLE_DEVICES=void; }\n"
_FSTAB_ESCAPES = str.maketrans({" ": r"\040", "\t": r"\011", "\n": r"\012", "\\": r"\134"})


def gpu_vendor(root: Path = Path("/")) -> Vendor | None:
    """Whose driver this node has. Which of its GPUs a program may use is for SLURM to say, as outside a container."""
    if (root / "dev/nvidiactl").exists() or (root / "proc/driver/nvidia/version").exists():
        return "nvidia"
    return "amd" if (root / "dev/kfd").exists() else None


def apptainer_arguments(image: str, mounts: Sequence[Mount], vendor: Vendor | None, entry: Path) -> list[str]:
    words = ["exec", "--cleanenv"]
    if vendor:
        words.append("--nv" if vendor == "nvidia" else "--rocm")
    for mount in mounts:
        words += ["--mount", _apptainer_mount(mount)]
    return [*words, image, "/bin/sh", str(entry)]


def apptainer_environment(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not _ISOLATES_APPTAINER.fullmatch(name)}


def enroot_arguments(image: str, configuration: Path, entry: Path) -> list[str]:
    """`--rc` takes the place of the image's entry point, which `apptainer exec` does not run either."""
    return ["start", "--conf", str(configuration), "--rc", str(entry), "--", image]


def enroot_configuration(mounts: Sequence[Mount], vendor: Vendor | None) -> str:
    """A script for `--conf`. AMD's GPUs need nothing in it: enroot mounts the host's /dev, and ROCm is in the image."""
    fstab = shlex.join(map(_fstab_line, mounts))
    gpus = _ENROOT_WITH_NVIDIA if vendor == "nvidia" else _ENROOT_WITHOUT_NVIDIA
    return f"mounts() {{ printf '%s\\n' {fstab}; }}\n{gpus}"


def enroot_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The home folder is mounted, as under Apptainer: the image is read-only, and libraries keep their caches there."""
    return {"ENROOT_MOUNT_HOME": "yes", **env, **_ENROOT_SETTINGS}


def _apptainer_mount(mount: Mount) -> str:
    """A row of CSV. Unlike `--bind`, it can hold a path with a comma or a colon."""
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
    if mount.read_only:
        fields.append("ro")
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()


def _fstab_line(mount: Mount) -> str:
    """Unlike `--mount`, it can hold a path with a colon."""
    options = "x-create=auto,rbind,ro" if mount.read_only else "x-create=auto,rbind"
    return f"{mount.source.translate(_FSTAB_ESCAPES)} {mount.target.translate(_FSTAB_ESCAPES)} none {options}"
