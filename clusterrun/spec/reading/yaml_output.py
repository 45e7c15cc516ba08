"""Writes YAML for people to edit, which `yaml_text` reads back as it was."""

import re
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)  # a list's items sit under its key

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Text of several lines is written as a `|` block."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _represent_text)


def to_yaml(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9)


def comment(text: str) -> str:
    """The text as lines of comment. A line that starts with `#` already gets no second one."""
    lines = []
    for line in text.split("\n"):
        printable = "".join(char if char.isprintable() else " " for char in line)
        content = re.sub(r"^#+ ?", "", printable)
        lines.append(f"# {content}".rstrip() + "\n")
    return "".join(lines)
