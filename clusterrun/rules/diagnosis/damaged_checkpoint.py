"""Whether an error before the first step is the fault of the checkpoint that the program was told to resume from.

A wrong yes costs work, since the checkpoint is passed over from then on. So the error must be one of reading, and
either name the checkpoint or come with a checkpoint that is visibly unfinished.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause

_MISSING = re.compile(r"(?i)no such file|not ?found|does ?n.t exist|does not exist|(can.?t|cannot|could not) find")
_UNREADABLE = re.compile(
    r"(?i)EOFError|DecodeError|UnpicklingError|BadZipFile|corrupt|truncated|incomplete|\bempty\b|no file named"
    r"|(can.?t|cannot|could not|unable to|failed to|error) (load|read|open|pars|restor)|(not a|in)valid checkpoint"
)
_WHILE_LOADING = re.compile(r"(?i)checkpoint|ckpt|resum|restor|(?<![a-z])load(?!er)|\bread(_text|_bytes)?\(")
_NEVER_THE_CHECKPOINT = re.compile(
    r"\b(ModuleNotFound|Import|Syntax|Indentation|Name|Attribute|Type|Permission|FileExists|IsADirectory)Error\b"
    r"|unrecognized arguments|size mismatch|[Oo]verride"
)
_PATH = re.compile(r"""['"]([^'"]*[/.][^'"]*)['"]""")


@dataclass(frozen=True)
class GivenCheckpoint:
    name: str  # the last part of its path
    sizes: Mapping[str, int]  # of its files, by their paths in it; a checkpoint that is one file has only ""
    cut_short: Collection[str] = ()  # those of them that are JSON, and don't parse
    older_sizes: Mapping[str, int] | None = None  # likewise, the largest in the few checkpoints before it


def blame_checkpoint(diagnosis: Diagnosis, given: GivenCheckpoint) -> Diagnosis:
    """The diagnosis of an attempt that made no step, as `bad_checkpoint` if that is what its error comes to."""
    if diagnosis.cause is not Cause.ERROR:
        return diagnosis
    # A program that exits with a message has it as the last line of its log.
    error = "\n".join([*diagnosis.evidence, *diagnosis.traceback.splitlines()[-1:]])
    if _NEVER_THE_CHECKPOINT.search(error):
        return diagnosis
    flaw = _flaw(given)
    named = re.search(rf"(?<![\w.-]){re.escape(given.name)}(?![\w-])(?:/([^\s'\":,]+))?", error)
    if named:
        inner = (named[1] or "").rstrip(".")
        never_had_it = given.older_sizes is not None and not any(path.startswith(inner) for path in given.older_sizes)
        if inner and _MISSING.search(error) and never_had_it and not flaw:
            return diagnosis  # the program asks for a file that none of its checkpoints has
        if not (inner or flaw or _UNREADABLE.search(error) or (_MISSING.search(error) and "" not in given.sizes)):
            return diagnosis
    else:
        is_about_another_file = _MISSING.search(error) and _PATH.search(error)
        was_loading = _UNREADABLE.search(error) or _WHILE_LOADING.search(diagnosis.traceback) or ": ''" in error
        if not flaw or is_about_another_file or not was_loading:
            return diagnosis
    return replace(
        diagnosis,
        cause=Cause.BAD_CHECKPOINT,
        summary=f"the program could not load the checkpoint {given.name}",
        confirmed=bool(named),
        evidence=(*diagnosis.evidence, *([f"{given.name} {flaw}"] if flaw else [])),
    )


def _flaw(given: GivenCheckpoint) -> str:
    """What shows that the checkpoint was not written to its end, if anything."""
    if not any(given.sizes.values()):
        return "is empty"
    for path in given.cut_short:
        return f"holds {path}, which is cut short" if path else "is cut short"
    for path, older_size in sorted((given.older_sizes or {}).items()):
        # Files that are named after their step differ from one checkpoint to the next.
        alike = [size for own, size in given.sizes.items() if _without_digits(own) == _without_digits(path)]
        if path and not alike:
            return f"lacks {path}, which the checkpoint before it has"
        if older_size and not all(alike):
            return f"holds an empty {path}"
    return ""


def _without_digits(path: str) -> str:
    return re.sub(r"[0-9]+", "", path)
