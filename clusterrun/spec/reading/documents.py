"""A file's untyped values with their origins, and `key.path=value` overrides on top of them."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterrun.errors import BadInput, Mistake
from clusterrun.spec.reading.text_files import read_text
from clusterrun.spec.reading.yaml_text import LITERAL_SECTIONS, NULLS, Key, parse_yaml
from clusterrun.spec.sbatch.options import full_name

# Nothing nests in these sections. In an override, a further dot belongs to the key, and brackets to the value.
_FLAT_SECTIONS = (*LITERAL_SECTIONS, "sbatch")
_LONGEST_QUOTE = 100
# YAML's `[a, b]`, `{a: b}` and `{}`, but neither bash's `[ -f x ]` nor a `{placeholder}`.
_LIST_OR_MAPPING = re.compile(r"\[(?!\[? ).*\]|\{\s*[\w\"'-]+:\s.*\}|\{\}", re.DOTALL)


@dataclass(frozen=True)
class Document:
    """What a file says, before any value has a type. It knows each key's line, and so words the messages."""

    path: Path
    data: dict[str, Any]
    lines: dict[Key, int] = field(default_factory=dict)
    overridden: tuple[Key, ...] = ()

    def get(self, key: Key) -> Any:
        """The value at `key`, or None. In a list, a part of the key is an index."""
        value: Any = self.data
        for part in key:
            if isinstance(value, dict):
                value = value.get(part)
            elif isinstance(value, list) and part.isdigit() and int(part) < len(value):
                value = value[int(part)]
            else:
                return None
        return value

    def as_spelt(self, key: Key) -> Key:
        """The key as the file has it. A directive may be abbreviated there, as `q` is for `qos`."""
        section = self.get(key[:-1])
        if key[-2:-1] != ("sbatch",) or not isinstance(section, dict) or key[-1] in section:
            return key
        return (*key[:-1], next((name for name in section if _same_directive(name, key[-1])), key[-1]))

    def origin(self, key: Key) -> str:
        """Where a key was set, to begin a message: the file with the key's line, or with "(command line)"."""
        # An override counts if it set this key, a section around it, or a key inside it.
        is_overridden = any(key[: len(other)] == other[: len(key)] for other in self.overridden)
        if is_overridden and self.get(key) is not None:
            return f"{self.path} (command line)"
        line = self.line(key)
        return f"{self.path}:{line}" if line else str(self.path)

    def line(self, key: Key) -> int | None:
        """The line of a key. For one that the file lacks, the line of the nearest section around it."""
        for length in range(len(key), 0, -1):
            if key[:length] in self.lines:
                return self.lines[key[:length]]
        return None

    def describe(self, key: Key, problem: str, fallback: object = None) -> str:
        """The message "FILE:LINE: KEY is VALUE, PROBLEM". `fallback` is the default of a key that is not set."""
        key = self.as_spelt(key)
        value = self.get(key)
        if "notify" in key:
            stated = "has a value (not shown, as it may be secret)"
        elif value is not None:
            stated = f"is {_quote(value)}"
        elif key[-2:-1] == ("sbatch",) and key[-1] in (self.get(key[:-1]) or ()):
            stated = "is null"
        else:
            stated = "is not set" if fallback is None else f"is {fallback} by default"
        return f"{self.origin(key)}: {'.'.join(key)} {stated}, {problem}"

    def explain(self, mistake: Mistake, fallback: object = None) -> BadInput:
        return BadInput(self.describe(mistake.key, str(mistake), fallback))


def read_document(path: Path, *, example: str) -> Document:
    """Reads a YAML file of keys. `example` is a valid line, for the message about a file that has none."""
    text = read_text(path)
    if re.match(r"#!.*sh\b", text) and re.search(r"^#SBATCH", text, re.MULTILINE):
        raise BadInput(f"{path}: is an sbatch script, not YAML.\nConvert it with `clusterrun import {path}`.")
    data, lines = parse_yaml(text, str(path))
    if not isinstance(data, dict | None):
        remedy = "Put a plain space after each colon" if ":" in text else "Write keys and values"
        raise BadInput(f"{path}: holds no `key: value` lines.\n{remedy}, as in `{example}`.")
    return Document(path, data or {}, lines)


def apply_overrides(document: Document, overrides: Sequence[str]) -> Document:
    """A copy of the document, with each `key.path=value` set in it."""
    data = copy.deepcopy(document.data)
    keys = []
    for override in overrides:
        key, value = _parse_override(override)
        section = data
        for depth, part in enumerate(key[:-1], start=1):
            if section.get(part) is None:
                section[part] = {}
            section = section[part]
            if not isinstance(section, dict):
                whole = ".".join(key[:depth])
                raise BadInput(
                    f"{document.path} (command line): {'.'.join(key)} can't be set, as {whole} has no keys.\n"
                    f"Set all of it: {whole}=VALUE."
                )
        if key[0] == "sbatch":  # the file may have the same directive under another spelling
            for spelling in [name for name in section if _same_directive(name, key[-1])]:
                del section[spelling]
        section[key[-1]] = value
        keys.append(key)
    return Document(document.path, data, document.lines, (*document.overridden, *keys))


def _same_directive(first: str, second: str) -> bool:
    requeue = {"requeue", "no-requeue"}
    return full_name(first) == full_name(second) or {full_name(first), full_name(second)} == requeue


def _parse_override(override: str) -> tuple[Key, Any]:
    match = re.fullmatch(r"(\w[\w-]*(?:\.[\w-]+)*)=(.*)", override, re.DOTALL)
    if not match:
        shown = "one for notify" if "notify" in override or "://" in override else _quote(override)
        raise BadInput(f"An override, {shown}, is not KEY=VALUE.\nWrite one like resources.nodes=2, without spaces.")
    name, text = match.groups()
    section, _, rest = name.partition(".")
    if rest and section in _FLAT_SECTIONS:
        is_null = text in NULLS and section not in LITERAL_SECTIONS
        return (section, rest), (None if is_null else text)
    key = tuple(name.split("."))
    if _LIST_OR_MAPPING.fullmatch(text):
        parsed, _ = parse_yaml(f"{key[-1]}: {text}", f"the override of {name}")
        return key, parsed[key[-1]]
    return key, (None if text in NULLS else text)


def _quote(value: object) -> str:
    text = value if isinstance(value, str) and re.fullmatch(r"[0-9]+", value) else repr(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
