"""What every user of the cluster may read of the evidence against a node. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable

from clusterrun.records.attempt import Diagnosis
from clusterrun.runs.usage.formats import LONGEST_TEXT, MOST_EVIDENCE_LINES

# A diagnosis quotes the program's log, which is private. Only these phrases are taken from it. They come from drivers,
# SLURM and clusterrun, and none has room for other text than a number.
_PUBLIC_PHRASES = re.compile(
    r"GPU \d+ (has fallen off the bus|needs a reset|no longer answers|has new uncorrectable ECC errors)"
    r"|the GPU driver no longer answers|held [\d.]+ GiB of GPU \d+ at the start"
    r"|ran out of memory on a GPU that others hold|no heartbeat comes|SLURM could not start the workers"
    r"|Xid \(PCI:[\da-f:.]{1,16}\): \d{1,3}\b|uncorrectable (ECC|NVLink)( error)?|ECCUncorrectable"
    r"|fallen off the bus|GPU is lost|CUDA error: unknown error|CUDA unknown error"
    r"|Unable to determine the device handle|CUDA-capable device\(s\) is/are busy or unavailable"
    r"|peer GPU memory over nvlink or a hardware error|system not yet initialized"
    r"|HW Exception by GPU node-\d+|GPU Hang|No (CUDA|HIP) GPUs are available|Found no NVIDIA driver"
    r"|no (CUDA|ROCm)-capable device is detected|no GPUs found|DUE TO NODE FAILURE|Node failure",
    re.IGNORECASE,
)
_TAKEN_FOR_DOWN = re.compile(r"SLURM took .* for down")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# A quoted text with a slash in it, or else a word with one. Devices, and ratios such as 3/4 or GB/s, are no secret.
_PATH = re.compile(r"""(?<!\w)(['"`‘])[^'"`’]*/[^'"`’]*['"`’]|\S*/\S*""")  # noqa: RUF001 (as GNU tools quote)
_NO_SECRET = re.compile(
    r"\W*(/dev/(nvidia[\w-]*|kfd|dri/\w+|infiniband/\w+)|[\d.]+/[\d.]+|[\d.]*[KMGT]i?[Bb]/s|N/A)\W*"
)


def of_diagnosis(diagnosis: Diagnosis) -> tuple[str, ...]:
    texts = (diagnosis.summary, *diagnosis.evidence)
    phrases = [found[0] for text in texts for found in _PUBLIC_PHRASES.finditer(text)]
    if _TAKEN_FOR_DOWN.fullmatch(diagnosis.summary):
        phrases.append("SLURM took the node for down")
    return _bounded(dict.fromkeys(phrases)) or ("what showed it is in the run's own logs",)


def of_check(lines: Iterable[str], private: Iterable[str] = ()) -> tuple[str, ...]:
    """The last lines of a check's output. The check is the site's own, but it runs among the user's paths.

    The `private` texts are hidden like paths, even where they have a space in them, or no slash.
    """
    printed = _COLOUR.sub("", "\n".join(lines))
    for text in filter(None, private):
        printed = printed.replace(text, "/hidden")
    last = [line for line in printed.splitlines() if line.strip()][-MOST_EVIDENCE_LINES:]
    return _bounded(_PATH.sub(_hidden, line[: 4 * LONGEST_TEXT]) for line in last)


def _hidden(path: re.Match[str]) -> str:
    return path[0] if _NO_SECRET.fullmatch(path[0]) else "<path>"


def _bounded(lines: Iterable[str]) -> tuple[str, ...]:
    printable = ("".join(each if each.isprintable() else " " for each in line) for line in lines)
    return tuple(" ".join(line.split())[:LONGEST_TEXT] for line in printable)[:MOST_EVIDENCE_LINES]
