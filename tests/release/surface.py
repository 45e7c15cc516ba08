"""Describe a release's public names as data, and list where today's differ from such a description.

A description is JSON. In it, a key ".name" stands for an attribute, "()" for the parameters of a call, and any other
key for an item. Today's object may have more attributes, items and optional parameters than were described.

Run as a script, this prints the description of the clusterrun that its interpreter has: of the modules, or of the
RunStatus of the run directory given as an argument.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import os
import re
import sys
from importlib import resources
from pathlib import Path

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
MADE_BY_CLUSTERRUN_ALONE = ("RunStatus", "State", "Step")  # no user calls these constructors


def differences(released, today, where=""):
    """A sentence for each part of the description `released` that the object `today` lacks or has changed."""
    if isinstance(released, dict):
        return [text for key, part in released.items() for text in _differences_under(key, part, today, where)]
    if isinstance(released, list):
        if not isinstance(today, list | tuple) or len(today) != len(released):
            return [f"{where} was {released!r}, and is {today!r}"]
        pairs = enumerate(zip(released, today, strict=True))
        return [text for index, pair in pairs for text in differences(*pair, f"{where}[{index}]")]
    if isinstance(today, os.PathLike):
        today = os.fspath(today)
    same = today == released and isinstance(today, bool) == isinstance(released, bool)
    return [] if same else [f"{where} was {released!r}, and is {today!r}"]


def _differences_under(key, released, owner, where):
    if key == "()":
        return broken_calls(released, parameters(owner), where)
    is_attribute = key.startswith(".")
    where += key if is_attribute else f"[{key!r}]"
    try:
        today = getattr(owner, key[1:]) if is_attribute else owner[key]
    except (AttributeError, LookupError, TypeError):
        return [f"{where} is gone"]
    return differences(released, today, where)


def parameters(function):
    """Each parameter as [name, kind, default]. The default is a repr, or None for a required parameter."""
    return [
        [name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    ]


def broken_calls(released, today, where):
    """A sentence for each change of parameters that would break a call which the release took."""
    problems = []
    positional = [each for each in released if each[1] in POSITIONAL]
    names_today = [name for name, _, _ in today]
    for index, (name, kind, default) in enumerate(released):
        if name not in names_today:
            problems.append(f"{where} has lost its parameter {name}")
            continue
        _, kind_today, default_today = today[names_today.index(name)]
        if index < len(positional) and (names_today.index(name) != index or kind_today != kind):
            problems.append(f"{where} has moved its parameter {name}")
        if default is not None and default_today != default:
            problems.append(f"{where} has changed the default of {name} from {default} to {default_today}")
    released_names = [name for name, _, _ in released]
    for name, kind, default in today:
        if name not in released_names and default is None and not kind.startswith("VAR_"):
            problems.append(f"{where} now requires {name}")
    return problems


def describe_value(value):
    """A value, with everything that can be reached from it through public attributes."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [describe_value(item) for item in value]
    if isinstance(value, dict):
        return {key: describe_value(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    if inspect.isroutine(value):
        return {"()": parameters(value)}
    return {f".{name}": describe_value(getattr(value, name)) for name in _public(dir(value))}


def describe_export(export):
    """A function's parameters; a class's constructor, methods and properties; a constant's value."""
    if inspect.isroutine(export):
        return {"()": parameters(export)}
    if not inspect.isclass(export):
        return describe_value(export)
    if issubclass(export, enum.Enum):
        return {f".{each.name}": {".value": each.value, ".final": each.final} for each in export}
    if issubclass(export, BaseException):
        return {".__name__": export.__name__}
    described = {} if export.__name__ in MADE_BY_CLUSTERRUN_ALONE else {"()": parameters(export)}
    fields = {field.name for field in dataclasses.fields(export)} if dataclasses.is_dataclass(export) else set()
    for name in _public(vars(export)):
        if name not in fields:  # fields are described on the instances
            member = getattr(export, name)
            described[f".{name}"] = {"()": parameters(member)} if inspect.isfunction(member) else {}
    return described


def describe_modules():
    """The exports of clusterrun and clusterrun.training, and what the ready-made jobs and the docs import."""
    import clusterrun
    import clusterrun.training

    names = {
        "clusterrun": [name for name in _public(dir(clusterrun)) if _is_our_own(getattr(clusterrun, name))],
        "clusterrun.training": clusterrun.training.__all__,
        "clusterrun.jobs.manifests": importlib.import_module("clusterrun.jobs.manifests").__all__,
    }
    for script in Path(str(resources.files("clusterrun.jobs"))).glob("*/*.py"):
        for node in ast.walk(ast.parse(script.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("clusterrun.jobs"):
                names[node.module] = [*names.get(node.module, ()), *(alias.name for alias in node.names)]
    return {
        module: {f".{name}": describe_export(getattr(importlib.import_module(module), name)) for name in sorted(found)}
        for module, found in sorted(names.items())
    }


def _is_our_own(value):
    return getattr(value, "__module__", "").startswith("clusterrun.")


def _public(names):
    return [name for name in names if not name.startswith("_")]


def command_lines(help_of, command=()):
    """Every command, flag and choice, as in "cluster usage --by node". `help_of(*words)` returns a command's help."""
    text = help_of(*command)
    options, _, subcommands = text.partition("\nOptions:\n")[2].partition("\nCommands:\n")
    found = [" ".join(command)] if command else []
    for spellings, choices in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)(?: [\[<]([\w|-]+\|[\w-]+)[\]>])?", options, re.M):
        for flag in spellings.split(", "):
            found.append(" ".join([*command, flag]))
            found += [" ".join([*command, flag, choice]) for choice in choices.split("|") if choice]
    for name in re.findall(r"^  (\w+)", subcommands.partition("\n\n")[0], re.M):
        found += command_lines(help_of, (*command, name))
    return found


def schema_keys(schema):
    """Every key of a JSON Schema, and every word that a key takes, as in "recovery.via" and "recovery.via=auto"."""

    def walk(node, path):
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for name, child in node.get("properties", {}).items():
            yield ".".join([*path, name])
            yield from walk(child, [*path, name])
        for word in node.get("enum", ()):
            yield f"{'.'.join(path)}={word}"
        for child in [*node.get("anyOf", ()), *node.get("allOf", ()), node.get("items")]:
            if child:
                yield from walk(child, path)
        if isinstance(node.get("additionalProperties"), dict):
            yield from walk(node["additionalProperties"], [*path, "*"])

    return sorted(set(walk(schema, [])))


def json_keys(value, path=""):
    """The path of every key in a JSON value, whatever it holds."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, f"{path}[]")}
    if isinstance(value, dict):
        own = {f"{path}.{name}" for name in value}
        return own.union(*(json_keys(item, f"{path}.{name}") for name, item in value.items()))
    return set()


def all_ranks_step(status):
    """Whether a live run's JSON has reached the state in which it has all its keys."""
    return bool(status["progress"] and status["ranks"] and all(rank["steps"] for rank in status["ranks"]))


if __name__ == "__main__":
    from clusterrun import status

    print(json.dumps(describe_value(status(sys.argv[1])) if sys.argv[1:] else describe_modules()))
