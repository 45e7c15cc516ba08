"""Parses YAML, and leaves every value as text for the schema to type. YAML 1.1 would make 260100 of `72:15:00`.

No message here quotes the file's lines, since one of them may hold a notifier's secret.
"""

import re
from typing import Any

import yaml

from clusterrun.errors import BadInput

MAX_DEPTH = 20
# These two limits count what an alias stands for, each time that it is used.
MAX_VALUES = 5000
MAX_CHARACTERS = 1024 * 1024

Key = tuple[str, ...]
LITERAL_SECTIONS = ("env", "vars")  # `null` is a word like any other there
NULLS = ("", "~", "null", "Null", "NULL")

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool", "null")}
_REST_IS_BLANK = re.compile(r"[ \t]*[#\n\0]")
_QUOTE_IT = (
    "Check the indentation. Put quotes around a value that starts with `{` or holds `: `, "
    "and, within brackets or braces, around one that holds a bracket, a brace or a comma."
)


def parse_yaml(text: str, origin: str) -> tuple[Any, dict[Key, int]]:
    """The data, made of dicts, lists, strings and None, and the line of each key. `origin` begins any message."""
    converter = _NodeConverter(text, origin)
    try:
        documents = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, origin) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput(f"{origin}:{line}: holds the control character {error.character:#04x}.\nRemove it.") from None
    except (ValueError, OverflowError):
        raise BadInput(f"{origin}: a `\\U` escape names no character.\nUse single quotes around that value.") from None
    if len(documents) > 1:
        raise converter.refuse(documents[1], "a second YAML document starts here.\nRemove the `---` line above it.")
    data = converter.convert(documents[0], ()) if documents else None
    return data, converter.lines


class _Loader(yaml.BaseLoader):
    """Stops at the limits while it parses, before a huge file has cost any time."""

    depth = 0
    values = 0

    def scan_to_next_token(self) -> None:
        """Also skips tabs between tokens, which YAML allows and PyYAML doesn't."""
        super().scan_to_next_token()
        while self._skip_tab():
            super().scan_to_next_token()

    def _skip_tab(self) -> bool:
        """Moves past a tab, unless it indents a line. Returns whether it moved."""
        if self.peek() != "\t":
            return False
        begins_line = not self.buffer[self.pointer - self.column : self.pointer].strip()
        if begins_line and not self.flow_level and not _REST_IS_BLANK.match(self.buffer, self.pointer):
            return False
        self.forward()
        return True

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += 1
        if self.depth > MAX_DEPTH:
            raise _OverLimit(problem=f"is nested deeper than the limit of {MAX_DEPTH}", problem_mark=self.get_mark())
        if self.values > MAX_VALUES:
            raise _OverLimit(problem=f"passes the limit of {MAX_VALUES} values", problem_mark=self.get_mark())
        try:
            return super().compose_node(parent, index)
        finally:
            self.depth -= 1


class _OverLimit(yaml.MarkedYAMLError):
    pass


def _syntax_error(error: yaml.MarkedYAMLError, text: str, origin: str) -> BadInput:
    """PyYAML's complaint, with the line and the likeliest remedy."""
    mark = error.problem_mark or error.context_mark
    number = mark.line + 1 if mark else 1
    if isinstance(error, _OverLimit):
        return BadInput(f"{origin}:{number}: the file {error.problem}.\nIs it the right file?")
    # A non-breaking space may be on this line or the one before, not counting blank lines and comments.
    so_far = enumerate(text.split("\n")[:number], 1)
    with_content = [(n, line) for n, line in so_far if line.partition("#")[0].strip(" \r")]
    with_hard_spaces = [n for n, line in with_content[-2:] if "\xa0" in line]
    if re.search(r"^#SBATCH", text, re.MULTILINE):
        remedy = f"It looks like an sbatch script: convert it with `clusterrun import {origin}`."
    elif "'\\t'" in str(error.problem):
        remedy = "Replace the tab with spaces."
    elif with_hard_spaces:
        remedy = f"Replace the non-breaking spaces on line {with_hard_spaces[0]} with plain ones."
    elif re.search(r"^```", text, re.MULTILINE):
        remedy = "Remove the ``` lines, which are Markdown."
    elif "alias" in f"{error.problem}{error.context}":
        remedy = "Put quotes around a value that starts with `*`."
    elif "escape" in str(error.problem):
        remedy = "Use single quotes around a value that holds a backslash."
    else:
        remedy = _QUOTE_IT
    begun = error.context_mark.line + 1 if error.context_mark else number
    context = f" ({error.context}, from line {begun})" if begun != number else ""
    return BadInput(f"{origin}:{number}: not valid YAML: {error.problem}{context}.\n{remedy}")


def _shown(key: Key) -> str:
    """A key's name for a message. One under `notify` is withheld, as it may be part of a secret."""
    if len(key) > 1 and key[0] == "notify":
        return "a key of notify"
    return ".".join(key) or "the file"


class _NodeConverter:
    """Turns PyYAML's nodes into plain data, and records the line of each key on the way."""

    def __init__(self, text: str, origin: str) -> None:
        self.lines: dict[Key, int] = {}
        self._text = text
        self._origin = origin
        self._values = 0
        self._characters = 0

    def refuse(self, node: yaml.Node, problem: str) -> BadInput:
        return BadInput(f"{self._origin}:{node.start_mark.line + 1}: {problem}")

    def convert(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self._values += 1
        self._characters += len(node.value)
        if depth > MAX_DEPTH or self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_DEPTH} levels, {MAX_VALUES} values or {MAX_CHARACTERS // 1024} KiB"
            raise self.refuse(node, f"aliases expand past the limit of {limits}.\nUse fewer of them.")
        if node.tag not in _CORE_TAGS:
            raise self.refuse(node, "YAML tags are not supported.\nPut quotes around a value that starts with `!`.")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*key, str(index)), depth + 1) for index, item in enumerate(node.value)]
        if len(node.value) == 1 and re.fullmatch(r"\{\w+\}", self._source(node)):
            return self._source(node)  # a placeholder that stands alone, as in [--size, {batch_size}]
        return self._mapping(node, key, depth)

    def _source(self, node: yaml.Node) -> str:
        return self._text[node.start_mark.index : node.end_mark.index]

    def _scalar(self, node: yaml.ScalarNode) -> str:
        value: str = node.value
        if node.style in (None, ">"):
            # YAML folds a line that ends in a backslash into `\ `, which bash would read as an escaped space.
            for line in {line.strip() for line in self._source(node).split("\n")[:-1]}:
                if line.endswith("\\"):
                    value = value.replace(f"{line} ", f"{line}\n")
        return value

    def _mapping(self, node: yaml.Node, key: Key, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self.refuse(name_node, f"a key must be a plain name.\n{_QUOTE_IT}")
            name = name_node.value
            inner = (*key, name)
            if name == "<<":
                inherited = self._merged(value_node, key, depth) | inherited
                continue
            if name in own:
                repeated = f"{_shown(inner)} is repeated: it is also on line {self.lines[inner]}"
                raise self.refuse(name_node, f"{repeated}.\nKeep one of the two.")
            if self._lacks_colon(name_node, value_node):
                raise self.refuse(
                    name_node,
                    f"an entry of {_shown(key)} is not `key: value`.\n"
                    "Put a space after each colon, and quotes around a value that holds a comma.",
                )
            self.lines[inner] = name_node.start_mark.line + 1
            own[name] = self.convert(value_node, inner, depth + 1)
            is_plain = isinstance(value_node, yaml.ScalarNode) and value_node.style is None
            is_in_literal_section = bool(key) and key[-1] in LITERAL_SECTIONS
            if is_plain and own[name] in NULLS and not is_in_literal_section:
                own[name] = None
        return inherited | own

    def _lacks_colon(self, name: yaml.Node, value: yaml.Node) -> bool:
        """Whether this is the `FAIL` of `{mail-type: END,FAIL}`, which YAML takes for a key without a value."""
        follows = self._text[name.end_mark.index : value.start_mark.index]
        return value.value == "" and value.start_mark.index >= name.end_mark.index and ":" not in follows

    def _merged(self, node: yaml.Node, key: Key, depth: int) -> dict[str, Any]:
        """What a `<<` key brings in. Of several mappings, the first wins."""
        merged: dict[str, Any] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            value = self.convert(source, key, depth + 1)
            if not isinstance(value, dict):
                raise self.refuse(node, "`<<` merges mappings only.\nGive it the alias of one, as in `<<: *common`.")
            merged = value | merged
        return merged
