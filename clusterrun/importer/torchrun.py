"""Replaces torchrun with plain Python, where clusterrun's own ranks are certain to be the same as torchrun's.

Anywhere else torchrun stays in the command and makes the ranks, as it did in the script.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from clusterrun.importer import bash
from clusterrun.importer.constants import as_count, value_of
from clusterrun.spec.shell.statements import ShellWord

RANK_ARGUMENT = "--local-rank=$LOCAL_RANK"
_MODULE = re.compile(r"\S*python[0-9.]*\"?( -u)? -m torch\.distributed\.(run|launch)")
_FLAGS = ("standalone", "m", "module", "no-python", "use-env")
# These say how the ranks find each other, and what becomes of their output and their failures: clusterrun's own work.
_WITH_A_VALUE = (
    "nproc-per-node", "nnodes", "node-rank", "master-addr", "master-port", "local-addr", "rdzv-backend",
    "rdzv-endpoint", "rdzv-id", "rdzv-conf", "max-restarts", "monitor-interval", "role", "tee", "local-ranks-filter",
)  # fmt: skip


@dataclass(frozen=True)
class Ranks:
    program: str  # what takes the place of torchrun, its options and its script
    end: int  # of the script's name, in the command
    per_node: int


def torchrun_ranks(words: list[ShellWord], known: Mapping[str, str], nodes: int, gpus: int | None) -> Ranks | None:
    """None if the command is not torchrun's, or if torchrun must stay. `gpus` are those that it sees, if known."""
    launcher = _launcher(words)
    if launcher is None or any("local_rank}" in word.text for word in words):  # a macro that torchrun fills in
        return None
    python, length = launcher
    options, script = _options(words[length:])
    if script is None or not set(options) <= {*_FLAGS, *_WITH_A_VALUE}:
        return None
    if bash.is_only_a_variable(script) and not value_of(script.text, known):  # it may hold further options
        return None
    if (value_of(script.text, known) or "").startswith("-"):
        return None

    asked = value_of(options.get("nproc-per-node", "1"), known)
    per_node = gpus if asked in ("gpu", "auto") else as_count(asked)
    joined_nodes = 1 if "standalone" in options else as_count(value_of(options.get("nnodes", "1"), known))
    if not per_node or joined_nodes != nodes:
        return None

    if "no-python" in options:
        program = script.text
    elif "m" in options or "module" in options:
        program = f"{python} -m {script.text}"
    else:
        program = f"{python} {script.text}"
    # The older torch.distributed.launch passes the rank as an argument, unless it is told --use-env.
    if words[length - 1].text.endswith("launch") and "use-env" not in options:
        program += f" {RANK_ARGUMENT}"
    return Ranks(program, script.end, per_node)


def _launcher(words: list[ShellWord]) -> tuple[str, int] | None:
    """The Python that torchrun would start, and the number of words that name torchrun."""
    texts = [word.text for word in words]
    if bash.program_name(words[0]) == "torchrun":
        return "python".join(texts[0].rsplit("torchrun", 1)), 1
    for length in (3, 4):
        if _MODULE.fullmatch(" ".join(texts[:length])):
            return " ".join(texts[: length - 2]), length
    return None


def _options(words: list[ShellWord]) -> tuple[dict[str, str], ShellWord | None]:
    """The options at the start of torchrun's arguments, and the word after them, which names the script."""
    options = {}
    rest = list(words)
    while rest and rest[0].text.lstrip("\"'").startswith("-"):
        name, equals, value = rest.pop(0).text.lstrip("-").partition("=")
        name = name.replace("_", "-")
        if not equals and name not in _FLAGS and rest:
            value = rest.pop(0).text
        options["nproc-per-node" if name == "nproc" else name] = value
    return options, (rest[0] if rest else None)
