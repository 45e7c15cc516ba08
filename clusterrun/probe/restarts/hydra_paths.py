"""Lets Hydra take a checkpoint's path as it is, in an override such as `ckpt_path=exp/epoch=3.ckpt`.

`=`, a comma and brackets belong to Hydra's grammar, so the path must be quoted. To any other program the quotes would
be part of the path, and a command doesn't show which kind it starts. So they are added inside Hydra's parser.
"""

from __future__ import annotations

import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def quoted(override: str, checkpoint: str) -> str:
    """The override with its value in quotes, if that is the checkpoint or a path in it."""
    key, _, value = override.partition("=")
    if not (value == checkpoint or value.startswith(checkpoint + "/")) or re.fullmatch(r"[\w/.+-]+", value, re.ASCII):
        return override
    # Backslashes count double before a quote, the closing one too. To OmegaConf, ${ begins an interpolation.
    value = re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", value)
    value = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), value)
    return f"{key}='{value}'"


def quote_in_parser(module_name: str, checkpoint: str) -> None:
    parser = getattr(sys.modules[module_name], "OverridesParser", None)
    parse_rule = getattr(parser, "parse_rule", None)
    if parser is None or parse_rule is None:
        return

    def parse_quoted(self: Any, s: str, rule_name: str) -> Any:
        return parse_rule(self, quoted(s, checkpoint) if rule_name == "override" else s, rule_name)

    parser.parse_rule = parse_quoted
