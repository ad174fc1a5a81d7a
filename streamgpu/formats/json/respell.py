"""Rewrites JSON text with numbers in quotes, or with dates such as 13/02/2024, so that the decoder takes it.

Values are found by their key, at any depth. A quote inside a string is escaped, so no string's content can match.
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.formats.json.infer import parse_number
from streamgpu.formats.json.reasons import NO_TIME
from streamgpu.formats.options import ENCODING_ADVICE, TextOptions
from streamgpu.formats.spellings import (
    DATE_ADVICE,
    DAY_OR_MONTH,
    counts_as_times,
    counts_from_zero,
    iso_times,
    needs_order,
    shown_order,
)

_types = pa.types
_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?"
_STRING_VALUE = r'(")([ !#-\[\]-~]*)(")'
_NUMBER_VALUE = rf"()({_NUMBER})()"
_ADVICE = {
    r'^column ".*" is (?:u?int\d+|double|float|halffloat), but the value is a string$': (
        "if numbers are written in quotes, give quoted_numbers=True"
    ),
    rf'^column ".*" is (?:timestamp|date).*, but {NO_TIME}$': (f"for a date such as 01/02/2024, {DATE_ADVICE}"),
    r"^malformed JSON: invalid UTF-8": ENCODING_ADVICE,
}
_log = logging.getLogger("streamgpu")


class Respelling:
    """The rewrites that one file needs before it is decoded: quoted numbers, and times that only it can explain."""

    def __init__(
        self, schema: pa.Schema, options: TextOptions, sample: bytes, note: Callable[[str, str, str], None]
    ) -> None:
        """Unless the options say so, a key's numbers are unquoted only if all that it has in `sample` are quoted.

        `note` is told a key, the order that the sample shows for its dates, and a date that has another reading.
        """
        self._note = note
        text, kinds = _as_array(sample), _kinds(schema)
        self._given_order = options.date_order
        self._numbers: list[str] = []
        self._orders: dict[str, str] = {}
        for name in (name for name, kind in kinds.items() if kind == "number"):
            quoted = options.quoted_numbers
            if quoted is None:
                quoted = _has(text, f'{_key(name)}"{_NUMBER}"') and not _has(text, rf"{_key(name)}[-\d]")
            self._numbers += [name] * quoted
        for name in (name for name, kind in kinds.items() if kind == "time"):
            if order := options.date_order or (
                _has(text, rf'{_key(name)}"\d\d?[-/.]') and shown_order(_cut(text, name)[1])
            ):
                self._orders[name] = order
        self._counts: dict[str, pa.DataType] = {}
        fields = list(_fields(list(schema)))
        for field in (field for field in fields if _types.is_timestamp(field.type)):
            is_one_type = all(other.type == field.type for other in fields if other.name == field.name)
            has_text = _has(text, f'{_key(field.name)}"')
            if is_one_type and not has_text and counts_from_zero(_cut(text, field.name, _NUMBER_VALUE)[1], field.type):
                self._counts[field.name] = field.type

    def __bool__(self) -> bool:
        return bool(self._numbers or self._orders or self._counts)

    def apply(self, data: bytes) -> pa.Buffer:
        text = _as_array(data)
        if self._numbers:
            keys = "|".join(map(_key, self._numbers))
            text = pc.replace_substring_regex(text, f'({keys})"({_NUMBER})"', r"\1 \2 ")
        for name, order in self._orders.items():
            pieces, values = _cut(text, name)
            if not self._given_order and len(doubtful := values.filter(pc.match_substring_regex(values, DAY_OR_MONTH))):
                self._note(name, order, doubtful[0].as_py())
            text = _joined(pieces, iso_times(values, order, short_years=self._given_order is not None))
        for name, type in self._counts.items():
            pieces, values = _cut(text, name, _NUMBER_VALUE)
            text = _joined(pieces, counts_as_times(values, type, quote='"'))
        return text[0].as_buffer()


def as_meant(values: list[Any], path: str, options: TextOptions) -> list[Any]:
    """For inference: a column's sampled values, as they will be once they are rewritten."""
    texts = [value for value in values if isinstance(value, str)]
    if not texts or path.endswith("[]") or not all(text[:1].isalnum() or text[:1] == "-" for text in texts):
        return values
    if options.quoted_numbers and all(len(text) < 100 and re.fullmatch(_NUMBER, text, re.ASCII) for text in texts):
        return [parse_number(value) if isinstance(value, str) else value for value in values]
    if len(texts) < len(values) or not all(":" in text and text.isascii() for text in texts):
        return values
    cells = pa.array(texts)
    order = options.date_order or shown_order(cells)
    if order is None and needs_order(cells).false_count == 0:
        _log.warning('Column "%s" is read as text. To read "%s" as a time, %s.', path, texts[0], DATE_ADVICE)
    return list(iso_times(cells, order, short_years=options.date_order is not None).to_pylist()) if order else values


def has_only_quoted_numbers(data: bytes) -> bool:
    text, key = _as_array(data), r'"[ \t]*:[ \t]*'
    return not _has(text, rf"{key}[-\d]") and _has(text, f'{key}"{_NUMBER}"')


def advised(reasons: pa.Array) -> pa.Array:
    """Add the option that may settle each."""
    kinds = pc.dictionary_encode(reasons)
    texts = kinds.dictionary
    for pattern, advice in _ADVICE.items():
        texts = pc.if_else(
            pc.match_substring_regex(texts, pattern), pc.binary_join_element_wise(texts, advice, "; "), texts
        )
    return texts.take(kinds.indices)


def _kinds(schema: pa.Schema) -> dict[str, str | None]:
    """A key that is used for two kinds of value has none."""
    kinds: dict[str, str | None] = {}
    for field in _fields(list(schema)):
        type = field.type
        is_number = _types.is_integer(type) or _types.is_floating(type)
        kind = "number" if is_number else "time" if _types.is_timestamp(type) or _types.is_date(type) else None
        kinds[field.name] = kind if kinds.get(field.name, kind) == kind else None
    return kinds


def _fields(fields: Sequence[pa.Field]) -> Iterator[pa.Field]:
    for field in fields:
        yield field
        type = field.type
        while type.num_fields and not _types.is_struct(type):
            type = type.field(0).type
        yield from _fields([type.field(index) for index in range(type.num_fields)])


def _key(name: str) -> str:
    forms = sorted({json.dumps(name, ensure_ascii=escaped).encode() for escaped in (False, True)})
    keys = "|".join("".join(f"\\x{byte:02x}" for byte in form) for form in forms)
    return rf"[{{,][ \t]*(?:{keys})[ \t]*:[ \t]*"


def _cut(text: pa.Array, name: str, value: str = _STRING_VALUE) -> tuple[pa.Array, pa.Array]:
    """Return the text in pieces, of which every second is a value of the key, and those values."""
    cut = f"<{secrets.token_hex(8)}>"
    marked = pc.replace_substring_regex(text, f"({_key(name)}){value}", rf"\1\2{cut}\3{cut}\4")
    pieces = pc.split_pattern(marked, cut).flatten()
    return pieces, pieces.take(np.arange(1, len(pieces), 2)).cast(pa.string())


def _joined(pieces: pa.Array, values: pa.Array) -> pa.Array:
    """Undo `_cut`, with other values."""
    pieces = pc.replace_with_mask(pieces, np.arange(len(pieces)) % 2 == 1, values.cast(pieces.type))
    return _as_array(pieces.buffers()[2][: pieces.total_values_length])


def _has(text: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(text, pattern)[0].as_py())


def _as_array(data: Any) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])
