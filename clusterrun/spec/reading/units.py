"""SLURM's time limits and amounts of memory."""

import math
import re

from clusterrun.probe.durations import parse_duration

UNLIMITED = "UNLIMITED"
_LONGEST_SECONDS = 3650 * 86400
_MEBIBYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


def parse_time(text: str) -> float:
    """Seconds in one of SLURM's spellings, where a bare number is minutes and 0 is no limit, or in "12h"."""
    text = text.strip()
    if text.lower() in ("unlimited", "infinite"):
        return math.inf
    if match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text):
        days, clock = match.groups()
        parts = [int(part) for part in clock.split(":")]
        # After days, and of three parts, the first is hours. Otherwise it is minutes.
        scales = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds: float = int(days or 0) * 86400
        seconds += sum(part * scale for part, scale in zip(parts, scales, strict=False))
        if seconds == 0:
            return math.inf
    elif text[-1:].isalpha():
        seconds = parse_duration(text)
    else:
        raise ValueError(text)
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise ValueError(text)
    return seconds


def format_time(seconds: float) -> str:
    if math.isinf(seconds):
        return UNLIMITED
    minutes, second = divmod(math.ceil(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    clock = f"{hour:02}:{minute:02}:{second:02}"
    return f"{days}-{clock}" if days else clock


def parse_memory(text: str) -> int:
    """Mebibytes in "32G", "32 GB", "1.5GiB" or, as for SLURM, a bare number. Every unit is a power of 1024."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)\s*([KMGT])(?:I?B|I)?|([0-9]{1,12})", text.strip().upper())
    if not match:
        raise ValueError(text)
    amount, unit, bare_number = match.groups()
    if bare_number:
        return int(bare_number)
    return math.ceil(float(amount) * _MEBIBYTES[unit])


def format_memory(mebibytes: int) -> str:
    if mebibytes == 0:
        return "0"
    return f"{mebibytes // 1024}G" if mebibytes % 1024 == 0 else f"{mebibytes}M"
