"""The types of the job file's and the cluster file's keys, listed at the end of this module.

Each type converts the text that a file holds into a value. It also accepts its own result, so that a stored plan reads
back. It refuses a value with a ValueError whose text goes on from "KEY is VALUE, ", and ends with the remedy. Its JSON
Schema describes what people write, not the result.
"""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, WithJsonSchema, model_validator
from pydantic_core import CoreSchema, core_schema

from clusterrun.errors import Mistake
from clusterrun.probe.durations import parse_duration
from clusterrun.spec.reading.units import format_memory, format_time, parse_memory, parse_time

T = TypeVar("T")

SCALAR = {"type": ["string", "number", "boolean"]}
TRUE_WORDS = ("true", "yes", "on", "y", "1")
FALSE_WORDS = ("false", "no", "off", "n", "0")
_LARGEST = 10**12
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Section(BaseModel):
    """A group of keys. An empty or null key takes its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


def suggest(word: str, known: Iterable[str], likeness: float = 0.7) -> str | None:
    """The known word that is most like `word`, if any is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1, cutoff=likeness)
    return by_lower_case[close[0]] if close else None


def choices(word: str, known: Iterable[str]) -> str:
    """The remedy for a word that isn't one of the known ones."""
    known = list(known)
    close = suggest(word, known)
    return f"Did you mean {close}?" if close else f"Choose from: {', '.join(known)}."


def to_text(value: Any) -> str:
    """Any one value as text. A list, a mapping and unprintable characters are refused."""
    if isinstance(value, dict):
        raise ValueError("which YAML reads as a mapping.\nPut quotes around text that holds `: ` or starts with `{`.")
    if isinstance(value, list | tuple):
        raise ValueError("which is a list.\nGive one value, in quotes if it starts with `[`.")
    text = str(value)
    if found := CONTROL.search(text):
        raise ValueError(f"which holds the unprintable character {ord(found[0]):#04x}.\nRemove it.")
    if re.fullmatch("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]", text):
        raise ValueError("whose curly quotes YAML takes as part of the text.\nUse straight quotes.")
    return text


def to_line(value: Any) -> str:
    """Text of one line that is not empty, without the spaces around it."""
    text = to_text(value).strip()
    if "\n" in text:
        raise ValueError("which has several lines.\nWrite it on one.")
    if not text:
        raise ValueError("which is empty.\nGive a value, or remove the key.")
    return text


def _to_word(value: Any) -> str:
    text = to_line(value)
    if not re.fullmatch(r"[\w.,+@/-]+", text):
        raise ValueError("which is not a name.\nUse letters, digits, `.`, `_` and `-`, without spaces.")
    return text


def _to_words(value: Any) -> str:
    """One name or several, with commas between them as SLURM has it."""
    return ",".join(_to_word(name) for name in _to_names(value) or [""])


def whole_number(minimum: int) -> Callable[[Any], int]:
    """A converter for whole numbers from `minimum` up."""

    def convert(value: Any) -> int:
        text = to_line(value)
        # 4.0 and 16_000 are taken. 1.000 is not, as it may mean a thousand.
        if not re.fullmatch(r"[+-]?[0-9]{1,20}(_[0-9]{3})*(\.0{1,2})?", text):
            raise ValueError("which is not a whole number.\nWrite one in plain digits, like 4 or 16000.")
        number = int(text.partition(".")[0])
        if not minimum <= number <= _LARGEST:
            raise ValueError(f"which is out of range.\nWrite a number from {minimum} to 10^12.")
        return number

    return convert


def _to_flag(value: Any) -> bool:
    word = to_line(value).lower()
    if word not in TRUE_WORDS + FALSE_WORDS:
        raise ValueError("which is neither true nor false.\nWrite true or false.")
    return word in TRUE_WORDS


def to_seconds(value: Any) -> float:
    """A duration above zero, written like `90s`, `1h30m` or `2:00:00`. A bare number is seconds."""
    text = to_line(value)
    try:
        if isinstance(value, float):
            seconds = value
        elif re.fullmatch(r"([0-9]+-)?[0-9]+:[0-9]+:[0-9]+", text) and text.strip("0:-"):
            seconds = parse_time(text)
        else:
            seconds = parse_duration(text[:100])
    except ValueError:
        raise ValueError("which is not a duration.\nWrite one like 0.5s, 90s, 15m or 2h.") from None
    if not 0 < seconds <= _LARGEST:
        raise ValueError("which is out of range.\nWrite a duration above zero, like 90s, 15m or 2h.")
    return float(seconds)


def _to_time(value: Any) -> str:
    text = to_line(value)
    try:
        return format_time(parse_time(text[:100]))
    except ValueError:
        raise ValueError("which is not a time limit.\nWrite one like 72:15:00, 3-00:15, 90m, 12h or 3d.") from None


def _to_memory(value: Any) -> str:
    text = to_line(value)
    try:
        return format_memory(parse_memory(text))
    except ValueError:
        raise ValueError("which is not an amount of memory.\nWrite one like 32G, 1.5G or 32000M.") from None


def to_list(value: Any) -> list[Any]:
    """A list as it is, and any other value as a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _to_names(value: Any) -> list[Any]:
    """A list, or text with commas between its items."""
    return re.split(r"\s*,\s*", value.strip()) if isinstance(value, str) else to_list(value)


def _to_variables(value: Any) -> dict[str, Any]:
    """A mapping of variables, or a list of `NAME=value` as Docker Compose has it."""
    if isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value):
        pairs = [item.split("=", 1) for item in value]
        if len(dict(pairs)) < len(pairs):
            raise ValueError("which repeats a name.\nKeep one of the two.")
        value = dict(pairs)
    if not isinstance(value, dict):
        raise ValueError("which is not a mapping.\nWrite one like {NAME: value}.")
    for name in value:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise Mistake((name,), "but its name is not valid.\nUse letters, digits and `_`, and no digit first.")
    return value


class _AnySpelling:
    """Reads one of a Literal's words in any case, with `-` or `_`."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        words = {word.replace("_", "-"): word for word in get_args(source)}

        def convert(value: Any) -> str:
            written = to_line(value).lower()
            if (word := words.get(written.replace("_", "-"))) is None:
                raise ValueError(f"which is not a known choice.\n{choices(written, words.values())}")
            return str(word)

        return core_schema.no_info_before_validator_function(convert, handler(source))


def one_or_many(item: dict[str, Any]) -> WithJsonSchema:
    """The JSON Schema of a key that takes a list of `item`, or one of them alone."""
    return WithJsonSchema({"anyOf": [item, {"type": "array", "items": item}]})


def _number_schema(minimum: int) -> WithJsonSchema:
    return WithJsonSchema({"type": ["integer", "string"], "minimum": minimum, "pattern": "^[0-9][0-9_]*$"})


AMOUNT = WithJsonSchema({"type": ["string", "number"]})

Text = Annotated[str, BeforeValidator(to_text), WithJsonSchema(SCALAR)]
Line = Annotated[str, BeforeValidator(to_line), WithJsonSchema(SCALAR)]
Word = Annotated[str, BeforeValidator(_to_word), WithJsonSchema(SCALAR)]
Words = Annotated[str, BeforeValidator(_to_words), one_or_many(SCALAR)]
Count = Annotated[int, BeforeValidator(whole_number(0)), _number_schema(0)]
Positive = Annotated[int, BeforeValidator(whole_number(1)), _number_schema(1)]
Flag = Annotated[
    bool,
    BeforeValidator(_to_flag),
    WithJsonSchema({"anyOf": [{"type": "boolean"}, {"enum": [*TRUE_WORDS, *FALSE_WORDS, 0, 1]}]}),
]
Seconds = Annotated[float, BeforeValidator(to_seconds), AMOUNT]
TimeLimit = Annotated[str, BeforeValidator(_to_time), AMOUNT]
Memory = Annotated[str, BeforeValidator(_to_memory), AMOUNT]
BashLines = Annotated[tuple[Text, ...], BeforeValidator(to_list), one_or_many(SCALAR)]
Choice = Annotated[T, _AnySpelling()]
Names = Annotated[tuple[T, ...], BeforeValidator(_to_names)]
Variables = Annotated[
    dict[str, Text],
    BeforeValidator(_to_variables),
    WithJsonSchema(
        {
            "type": ["object", "array"],
            "additionalProperties": {"type": ["string", "number", "boolean", "null"]},
            "items": {"type": "string", "pattern": "="},
        }
    ),
]
