"""Validates a document against a model, and words what is wrong for the person who wrote it."""

import re
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from clusterrun.errors import BadInput, Mistake
from clusterrun.spec.reading.documents import Document
from clusterrun.spec.reading.values import choices, suggest
from clusterrun.spec.reading.yaml_text import Key
from clusterrun.spec.sbatch.options import OPTIONS

M = TypeVar("M", bound=BaseModel)

_MOST_PROBLEMS = 5
_SYNONYMS = {  # what SLURM and other tools call our keys
    "mem": "memory",
    "gpus": "gpus_per_node",
    "gpu": "gpus_per_node",
    "gres": "gpus_per_node",
    "cpus": "cpus_per_task",
    "ntasks": "tasks_per_node",
    "ntasks_per_node": "tasks_per_node",
    "walltime": "time",
    "queue": "partition",
    "job_name": "name",
    "cmd": "command",
    "script": "command",
    "run": "command",
    "modules": "setup",
    "environment": "env",
    "chdir": "workdir",
    "cwd": "workdir",
    "batch_size": "size",
}


def validate(model: type[M], document: Document, data: dict[str, Any] | None = None) -> M:
    """The document as an instance of `model`. Raises BadInput with its first few problems, in the file's order.

    A caller that has filled in some values passes the result as `data`.
    """
    try:
        return model.model_validate(document.data if data is None else data)
    except ValidationError as failure:
        errors = failure.errors()
    # A misspelt key is reported as unknown. That the right one is missing from its section would add nothing.
    misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    errors = [error for error in errors if error["type"] != "missing" or error["loc"][:-1] not in misspelt]
    errors.sort(key=lambda error: document.line(_as_written(document, error["loc"])) or 0)
    problems = [_describe(model, document, error) for error in errors[:_MOST_PROBLEMS]]
    if len(errors) > _MOST_PROBLEMS:
        problems.append(f"There are {len(errors) - _MOST_PROBLEMS} more problems.")
    raise BadInput("\n".join(problems))


def keys_of(model: type[BaseModel]) -> Iterator[Key]:
    """Every key of a model. `*` stands for a name that the user chooses."""
    for name, field in model.model_fields.items():
        yield (name,)
        if inner := _model_in(field.annotation):
            named = ("*",) if typing.get_origin(field.annotation) is dict else ()
            yield from ((name, *named, *key) for key in keys_of(inner))


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """The model that a field holds, also inside a list, a mapping or an optional type."""
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


def _describe(model: type[BaseModel], document: Document, error: ErrorDetails) -> str:
    """One of pydantic's errors in our words: the file, the key, the value and the remedy."""
    key = _as_written(document, error["loc"])
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, Mistake):
        return document.describe((*key, *cause.key), str(cause))
    if cause is not None:
        return document.describe(key, str(cause))
    if error["type"] == "extra_forbidden":
        return _unknown_key(model, document, key)
    if error["type"] == "missing":
        return document.describe(key, f"but it is required.\nAdd `{key[-1]}: ...`.")
    if inner := _keys_under(model, key):
        example = f"`{key[-1]}: {{{inner[0]}: ...}}`"
        return document.describe(key, f"which is not a mapping.\nWrite {example}; its keys are {', '.join(inner)}.")
    return document.describe(key, "which is not a mapping.\nWrite one like {name: value}.")


def _as_written(document: Document, location: tuple[int | str, ...]) -> Key:
    """pydantic's location as a key of the file. Where one value stood for a list, its index is left out."""
    key: Key = ()
    for part in location:
        if isinstance(part, str) or isinstance(document.get(key), list):
            key = (*key, str(part))
    return key


def _keys_under(model: type[BaseModel], section: Key) -> list[str]:
    """The keys that a section may hold."""

    def matches(pattern: Key, key: Key) -> bool:
        return len(pattern) == len(key) and all(want in ("*", part) for want, part in zip(pattern, key, strict=True))

    without_indexes = tuple(part for part in section if not part.isdigit())
    return [key[-1] for key in keys_of(model) if matches(key[:-1], section) or matches(key[:-1], without_indexes)]


def _unknown_key(model: type[BaseModel], document: Document, key: Key) -> str:
    """The message for a key that the model lacks, with a guess at what was meant."""
    name = key[-1]
    siblings = _keys_under(model, key[:-1])
    # Under `notify`, what YAML took for a key may be part of a secret URL, so only a plain word is quoted.
    if key[0] == "notify" and not re.fullmatch(r"[a-z_]{1,12}", name):
        return f"{document.origin(key)}: notify has an unknown key.\nChoose from: {', '.join(siblings)}."
    meant = name.lower().replace("-", "_")
    meant = _SYNONYMS.get(meant, meant)
    elsewhere = [other for other in keys_of(model) if other[-1] == meant]
    if "\xa0" in name:
        remedy = "Replace the line's non-breaking spaces with plain ones."
    elif name.partition(".")[0] in siblings:
        section, _, inner = name.partition(".")
        remedy = f"Dots are for the command line. In a file, write `{section}: {{{inner}: ...}}`."
    elif meant in siblings:
        remedy = f"Did you mean {meant}?"
    elif elsewhere:
        remedy = f"Did you mean {'.'.join(elsewhere[0])}?"
    elif name.replace("_", "-") in OPTIONS and not suggest(meant, siblings):
        remedy = f"It is an sbatch directive: write `sbatch: {{{name}: ...}}`."
    else:
        remedy = choices(name, siblings)
    dotted = ".".join(key)
    return f"{document.origin(key)}: {dotted if dotted.isprintable() else repr(dotted)} is not a known key.\n{remedy}"
