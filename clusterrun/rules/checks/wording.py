"""What the journal says about a start and about a shrink."""

from __future__ import annotations

import json
import re
from pathlib import PurePosixPath

from clusterrun.records.observations import ShrinkEffect, Start


def describe_start(attempt: int, start: Start, ignored: str, remedy: str) -> str:
    """`ignored` is the checkpoint that the program could have taken, if one is known."""
    if start.foreign:
        return f"Attempt {attempt} resumed from {start.resumed_from or 'a checkpoint'}, which this run did not write."
    if start.started_over and ignored:
        return f"Attempt {attempt} started over from nothing, and ignored the checkpoint {ignored}. {remedy}"
    if start.started_over:
        return f"Attempt {attempt} started over from nothing. No checkpoint had been seen before it."
    if start.resumed_from:
        return f"Attempt {attempt} resumed from {start.resumed_from}."
    return ""


def checkpoint_of(file: PurePosixPath, workdir: PurePosixPath, run_dir: PurePosixPath) -> PurePosixPath:
    """The checkpoint that a saved file belongs to: itself, or its folder if only that has a number in its name."""
    if workdir.is_relative_to(file.parent) or run_dir.is_relative_to(file.parent):
        return file  # these folders were there before the training, whatever their names
    in_a_numbered_folder = re.search(r"(?i)(ckpt|checkpoint|step|epoch|iter)[-_+=.]?\d", file.parent.name)
    return file.parent if in_a_numbered_folder and not re.search(r"\d", file.stem) else file


def resume_lines(checkpoint: PurePosixPath, workdir: PurePosixPath, run_dir: PurePosixPath) -> str:
    """The advice to add `resume:`, with a glob that matches this checkpoint and its successors."""
    folder = str(checkpoint.parent)
    if checkpoint.parent.is_relative_to(run_dir):
        folder = str("{run_dir}" / checkpoint.parent.relative_to(run_dir))
    elif checkpoint.parent.is_relative_to(workdir):
        folder = str(checkpoint.parent.relative_to(workdir))
    name = re.sub(r"\d+([-.+]\d+)*", "*", checkpoint.name)
    glob = json.dumps(str(PurePosixPath(folder, name)).replace("[", "[[]"), ensure_ascii=False)
    return (
        "Add this to the job file, with the program's own option for a checkpoint:\n"
        f'resume: {{glob: {glob}, args: "--resume {{checkpoint}}"}}'
    )


def describe_cut(effect: ShrinkEffect, parts: int, ineffective_option: str) -> str:
    """`ineffective_option` is the one that was tried first, if any."""
    if not effect.size_took:
        return f"The batches could not be cut, as {effect.seen}."
    lead = f"{ineffective_option} had no effect, so each" if ineffective_option else "Each"
    return f"{lead} batch is now cut into {parts} parts, and every step keeps its samples. Seen: {effect.seen}."


def describe_shrink(effect: ShrinkEffect, size_option: str, accumulation_option: str) -> str:
    """The options are those through which the command passes each value on."""
    if not effect.size_took:
        also = " The accumulation did, so the effective batch grew." if effect.effective_changed else ""
        return f"The smaller size never reached the program: {size_option} had no effect.{also} Seen: {effect.seen}."
    if effect.accumulation_ignored:
        return f"The effective batch changed: {accumulation_option} had no effect. Seen: {effect.seen}."
    if effect.effective_changed:
        return f"The smaller batch has reached the program, and the effective batch changed. Seen: {effect.seen}."
    return f"The shrink has taken effect, and the effective batch stays the same. Seen: {effect.seen}."
