"""The `sbatch:` section of both files: which directives it may hold, and how one is written in a script."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from clusterrun.errors import Mistake
from clusterrun.spec.reading.values import FALSE_WORDS, TRUE_WORDS, to_line, to_list
from clusterrun.spec.sbatch.options import (
    FLAGS,
    NEEDS_VALUE,
    OPTIONAL_VALUE,
    STANDS_ALONE,
    full_name,
    names_several_clusters,
)

Directive = str | bool | None  # True is a bare flag; None removes the directive; only `requeue` is ever False

_LOGS = "logs go to the run directory, where `clusterrun logs` reads them"
_NO_JOB = "sbatch would not answer with a job id at once"
# Directives that no file may give, each with the reason.
RESERVED = {
    "chdir": "a run's jobs are known by their directory; set `workdir` for the program",
    "output": _LOGS,
    "error": _LOGS,
    "open-mode": _LOGS,
    "input": "the supervisor reads no input",
    "array": "a run is one job; use `clusterrun submit --sweep`",
    "wrap": "the program goes in `command`",
    "signal": "the supervisor times the limit itself",
    "external": "such a job runs no script",
    "uid": "a run belongs to the user who submits it",
    **dict.fromkeys(("wait", "test-only", "parsable", "quiet", "help", "usage", "version"), _NO_JOB),
}
# Directives that follow from `resources`, each with the key to set instead.
FROM_RESOURCES = {
    "partition": "partition",
    "nodes": "nodes",
    "ntasks": "tasks_per_node",
    "ntasks-per-node": "tasks_per_node",
    "ntasks-per-gpu": "tasks_per_node",
    "cpus-per-task": "cpus_per_task",
    "mem": "memory",
    "time": "time",
    "gpus": "gpus_per_node",
    "gpus-per-node": "gpus_per_node",
    "gpus-per-task": "gpus_per_node",
    "gpus-per-socket": "gpus_per_node",
}
MEMORY_DIRECTIVES = ("mem", "mem-per-cpu", "mem-per-gpu")
_NEVER_REMOVED = ("nodes", "ntasks-per-node")


def directive_line(name: str, value: str | bool) -> str:
    """One `#SBATCH` line, with its value quoted where needed.

    The quoting is sbatch's, not bash's: it knows quotes, backslashes and `#`, and expands nothing.
    """
    if isinstance(value, bool):
        return f"#SBATCH --{name}" if value else f"#SBATCH --no-{name}"
    if not re.fullmatch(r"[A-Za-z0-9_%+,./:=@-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def _to_directives(section: Any) -> dict[str, Directive]:
    if not isinstance(section, dict):
        raise ValueError("which is not a mapping.\nWrite one like {account: speech, exclusive: true}.")
    directives: dict[str, Directive] = {}
    for spelling, written in section.items():
        try:
            name, value = to_directive(spelling, written)
            if name in directives:
                raise ValueError(f"but --{name} is already given under another spelling.\nKeep one of the two.")
        except ValueError as error:
            raise Mistake((spelling,), str(error)) from None
        directives[name] = value
    if len(given := [name for name in MEMORY_DIRECTIVES if directives.get(name)]) > 1:
        raise ValueError(f"but SLURM takes only one of {' and '.join(given)}.\nKeep one of the two.")
    return directives


def to_directive(spelling: str, written: Any) -> tuple[str, Directive]:
    """An entry of `sbatch:` as its full name and its value. Raises ValueError if a job may not give it."""
    if not re.fullmatch(r"-{0,2}[A-Za-z][A-Za-z0-9_-]*", spelling):
        raise ValueError("but that is not the name of an sbatch option.\nWrite entries like `account: speech`.")
    name = full_name(spelling)
    value = _to_value(name, written)
    if name in RESERVED:
        raise ValueError(f"but --{name} is reserved: {RESERVED[name]}.\nRemove it.")
    if name in FROM_RESOURCES and (value is not None or name in _NEVER_REMOVED):
        raise ValueError(f"but --{name} follows from `resources`.\nSet resources.{FROM_RESOURCES[name]} instead.")
    if name == "gres" and re.search(r"(^|,)(gres[:/])?gpu(:|,|$)", str(value)):
        raise ValueError("but GPUs follow from `resources`.\nSet resources.gpus_per_node and resources.gpu_type.")
    if name == "clusters" and names_several_clusters(str(value)):
        raise ValueError("but a run stays on one cluster.\nName one.")
    if name == "no-requeue":
        return "requeue", (None if value is None else not value)
    if value is False and name != "requeue":  # only `requeue` has a --no- form; any other flag is left out
        return name, None
    return name, value


def _to_value(name: str, written: Any) -> Directive:
    """A directive's value: a boolean where the option stands alone, else text. A list is joined by commas."""
    if written is None or (isinstance(written, bool) and name not in NEEDS_VALUE):
        return written
    if written == "" and name in STANDS_ALONE:
        return True
    text = ",".join(to_line(item) for item in to_list(written) or [""])
    word = text.lower()
    if name in FLAGS:
        if word not in TRUE_WORDS + FALSE_WORDS:
            raise ValueError(f"but --{name} takes no value.\nWrite true or false.")
        return word in TRUE_WORDS
    if name in OPTIONAL_VALUE and word in ("yes", "no"):
        return word == "yes"
    if name not in NEEDS_VALUE and word in ("true", "false"):
        return word == "true"
    return text


Directives = Annotated[
    dict[str, Directive],
    BeforeValidator(_to_directives),
    WithJsonSchema(
        {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean", "null", "array"]}}
    ),
]
