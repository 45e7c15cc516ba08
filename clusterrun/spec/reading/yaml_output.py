"""Writes YAML for people to edit, which `yaml_text` reads back as it was."""

import re
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)  # a list's items sit under its key

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)


def to_yaml(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9)


def comment(text: str) -> str:
    lines = ("".join(char if char.isprintable() else " " for char in line) for line in text.split("\n"))
    return "".join(re.sub(r"^(# )#+ ?", r"\1", f"# {line}").rstrip() + "\n" for line in lines)
