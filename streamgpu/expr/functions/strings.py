"""The functions under `.str`. Those that only look at bytes, or narrow a view, run in the kernel."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.sizes import least_values
from streamgpu.columns.types import plain_schema
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions import patterns
from streamgpu.expr.functions.casts import KNOWN_TIME, OUT_OF_YEARS, cast, expect
from streamgpu.expr.host import json as host_json
from streamgpu.expr.host import spellings
from streamgpu.expr.host import strings as host_strings
from streamgpu.expr.host import times as host_times
from streamgpu.expr.host.zones import find_zone
from streamgpu.expr.rows import text
from streamgpu.expr.terms import Term, call, compute, literal, on_host, present, require, require_result
from streamgpu.expr.types import BOOL, INT64, Family

_DAY_BEFORE_MONTH = re.compile("%Y.*%[de].*%m")
_REGEX_SYMBOLS = frozenset(r"\.+*?()|[]{}^$")


def _text(term: Term) -> Term:
    return expect(term, [Family.TEXT], pa.string())


def _bytes(term: Term) -> Term:
    return expect(term, [Family.TEXT, Family.BINARY], pa.string())


def _rewrite(function: Callable[[pa.Array], pa.Array], term: Term, copies: int = 1, added_bytes: int = 0) -> Term:
    type = term.type if term.type == pa.large_string() else pa.string()
    return on_host(type, function, _text(term), copies=copies, added_bytes=added_bytes)


def contains(term: Term, pattern: str, literal: bool) -> Term:
    if literal or not _REGEX_SYMBOLS & set(pattern):
        return call(BOOL, text.contains, _bytes(term), _constant_text(pattern), costly=True)
    return on_host(BOOL, partial(pc.match_substring_regex, pattern=host_strings.checked(pattern)), _text(term))


def _constant_text(value: str) -> Term:
    return literal(value.encode(), pa.string())


def slice_chars(term: Term, *limits: Term) -> Term:
    """`limits` are the offset, and perhaps the length."""
    term, numbers = _text(term), [cast(expect(limit, [Family.INTEGER], INT64), INT64) for limit in limits]
    return call(term.type, text.chars_from if len(limits) == 1 else text.slice_chars, term, *numbers, costly=True)


def strip_chars(term: Term, characters: str | None = None) -> Term:
    return _rewrite(
        pc.utf8_trim_whitespace if characters is None else partial(pc.utf8_trim, characters=characters), term
    )


def replace(every: bool, term: Term, pattern: str, value: str, literal: bool) -> Term:
    """A regular expression can match before every byte, and each reference to a group can copy the whole text."""
    value_bytes, copies = len(value.encode()), 1 if literal else 1 + value.count("$")
    if every and pattern and (literal or not _REGEX_SYMBOLS & set(pattern)):
        copies *= max(-(-value_bytes // len(pattern.encode())), 1)
    elif every:
        copies += value_bytes
    return _rewrite(host_strings.replacer(pattern, value, literal, every), term, copies, value_bytes)


@dataclass(frozen=True)
class Splitter:
    """The host function that splits text. It is a class so that `.list.get` can recognise it and skip the list."""

    by: str

    def __call__(self, array: pa.Array) -> pa.Array:
        return pc.split_pattern(array, self.by)


def split(term: Term, by: str) -> Term:
    return on_host(pa.list_(pa.string()), Splitter(by), _text(term))


def piece(term: Term, by: str, index: int) -> tuple[Term, Term]:
    """Return one piece of the split text with no list made, and whether there is no such piece."""
    separator = _constant_text(by)
    start = call(INT64, text.piece_start, term, separator, literal(index, INT64), costly=True)
    found = call(pa.string(), text.piece_at, term, separator, start, costly=True)
    return found, compute(BOOL, "{0} > {1}[1]", start, term)


def to_datetime(term: Term, format: str | None, time_unit: str, time_zone: str | None, strict: bool) -> Term:
    target = pa.timestamp(time_unit, time_zone or ("UTC" if host_times.has_offset(format) else None))
    if target.tz:
        find_zone(target.tz)
    if term.family is Family.TIMESTAMP:  # A spout that infers its schema has read the text already.
        if _DAY_BEFORE_MONTH.search(format or ""):
            raise ExpressionError(
                "the column has been read as timestamps already, with the month before the day. Make it a string in "
                "the spout's schema="
            )
        if target.tz and not term.type.tz:
            place = partial(host_times.from_wall_clock, zone=target.tz)
            term = require_result(on_host(pa.timestamp(term.type.unit, target.tz), place, term), OUT_OF_YEARS, strict)
        return cast(term, target, strict)
    term = _text(term)
    if format is None:
        parsed = on_host(target, partial(spellings.parse, type=target), term)
    else:
        parsed = patterns.time_in_format(term, format, target)
    wanted = KNOWN_TIME if format is None else "a time in that format"
    failed = compute(BOOL, "{0} & (not {1})", present(term), present(parsed))
    return require(parsed, failed, f"has text that is not {wanted} (strict=False gives null instead)", strict)


def json_decode(term: Term, dtype: pa.DataType, strict: bool) -> Term:
    term, dtype = _text(term), plain_schema(pa.schema({"": dtype})).field(0).type
    decoded = on_host(dtype, partial(host_json.decode, type=dtype), term, added_bytes=8 * least_values(dtype))
    says_null = on_host(BOOL, partial(pc.match_substring_regex, pattern=r"^[ \t\r\n]*null[ \t\r\n]*$"), term)
    failed = compute(BOOL, "(not {0}) & (not {1})", says_null, present(decoded))
    reason = f"has text that is not JSON of {dtype} (strict=False gives null instead)"
    return require(decoded, failed, reason) if strict else decoded


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "str.len_bytes": lambda term: compute(INT64, "{0}[1]", _bytes(term)),
    "str.len_chars": lambda term: call(INT64, text.count_chars, _text(term), costly=True),
    "str.starts_with": lambda term, prefix: call(BOOL, text.starts_with, _bytes(term), _bytes(prefix)),
    "str.ends_with": lambda term, suffix: call(BOOL, text.ends_with, _bytes(term), _bytes(suffix)),
    "str.contains": contains,
    "str.slice": slice_chars,
    "str.to_lowercase": partial(_rewrite, pc.utf8_lower),
    "str.to_uppercase": partial(_rewrite, pc.utf8_upper),
    "str.strip_chars": strip_chars,
    "str.replace": partial(replace, False),
    "str.replace_all": partial(replace, True),
    "str.extract": lambda term, pattern, group_index: patterns.extract(_text(term), pattern, group_index),
    "str.extract_groups": lambda term, pattern: patterns.extract_groups(_text(term), pattern),
    "str.json_decode": json_decode,
    "str.split": split,
    "str.to_datetime": to_datetime,
}
