"""What a user can say about text files, to settle what they do not show for themselves."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from streamgpu.core.location import Location, mistake
from streamgpu.expr.arguments import check_choice
from streamgpu.formats.spellings import DATE_ORDERS

DecimalMark = Literal[",", "."]
DateOrder = Literal["dmy", "mdy", "ymd"]
JsonStyle = Literal["default", "flink-sql", "flink-iso"]
"""How JSON is written. Flink's two styles write a map as an object, and "flink-sql" puts a space before a time."""

ENCODING_ADVICE = 'if the file has another encoding, give that, such as encoding="cp1252"'
_TAKEN_BY = {
    "csv": {"encoding", "date_order", "delimiter", "header", "decimal", "null_values", "skip_empty_rows", "quoting"},
    "json": {"encoding", "date_order", "quoted_numbers"},
    "text": {"encoding"},
    "debezium": {"encoding"},
}


@dataclass(frozen=True)
class TextOptions:
    """The user's options for reading text files. An option that is None is worked out from the file."""

    encoding: str | None = None
    delimiter: str | None = None
    header: int | None = None
    """The header's line, from 1, or 0 if there is none."""
    decimal: str | None = None
    date_order: str | None = None
    null_values: Sequence[str] | None = None
    skip_empty_rows: bool | None = None
    quoted_numbers: bool | None = None
    quoting: bool | None = None

    @staticmethod
    def checked(**given: Any) -> "TextOptions":
        rules = {
            "delimiter": (_is_delimiter, 'one ASCII character such as ";" or "\\t", and no quote or line end'),
            "header": (lambda line: isinstance(line, int) and line >= 0, "the header's line, from 1, or False"),
            "decimal": (lambda mark: mark in (",", "."), '"," or "."'),
            "date_order": (lambda order: order in DATE_ORDERS, '"dmy", "mdy" or "ymd"'),
            "null_values": (_is_texts, 'a list of strings, such as ["NA", "NULL"]'),
            "skip_empty_rows": (lambda flag: isinstance(flag, bool), "True or False"),
            "quoted_numbers": (lambda flag: isinstance(flag, bool), "True or False"),
            "quoting": (lambda flag: isinstance(flag, bool), "True or False"),
            "encoding": (_is_encoding, 'the name of a text encoding, such as "cp1252" or "utf-16-le"'),
        }
        for name, value in given.items():
            if value is not None and not rules[name][0](value):
                raise mistake(f"{name}={value!r} must be {rules[name][1]}.")
        encoding = codecs.lookup(given["encoding"]).name if given.get("encoding") else "utf-8"
        given["encoding"] = None if encoding in ("utf-8", "utf-8-sig") else encoding
        return TextOptions(**given)

    def check_format(self, format: str, where: Location) -> None:
        for field in fields(self):
            if getattr(self, field.name) is not None and field.name not in _TAKEN_BY.get(format, ()):
                raise mistake(f"{field.name}= does not apply to {format} files.", where)

    @property
    def nulls(self) -> list[str]:
        return ["", *(["NA"] if self.null_values is None else self.null_values)]


def _is_delimiter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\r\n\0'


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


def _is_encoding(value: Any) -> bool:
    try:
        "a".encode(value)
    except (LookupError, TypeError, ValueError):
        return False
    return True


def check_json_style(style: Any, is_plain_json: bool) -> None:
    if check_choice("json_style", style, get_args(JsonStyle)) != "default" and not is_plain_json:
        raise mistake('json_style= is only for format="json", with no registry.')
