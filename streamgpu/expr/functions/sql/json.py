"""JSON in text. The decoder says whether a text is JSON at all, and the kernel then follows a path into it."""

import json
from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.functions.integers import constant
from streamgpu.expr.functions.sql.casts import trimmed
from streamgpu.expr.functions.strings import json_decode
from streamgpu.expr.host import json as host_json
from streamgpu.expr.rows import json_paths, text
from streamgpu.expr.terms import (
    Term,
    call,
    choose,
    compute,
    holds,
    literal,
    negation,
    null_if,
    on_host,
    present,
)
from streamgpu.expr.types import BOOL, INT64

_TEXT = pa.string()
_MOST_GROWTH = 6
"""A control character becomes an escape of this many bytes."""


def find(term: Term, steps: str) -> Term:
    """Return the JSON text of a value, which is null if it is missing. `steps` is a JSON list of keys and indices."""
    value = call(term.type, json_paths.next_value, term, constant(0), costly=True)
    is_null = call(BOOL, text.text_equals, trimmed(term), literal(b"null", _TEXT))
    is_json = compute(BOOL, "{0} | {1}", is_null, present(json_decode(term, _TEXT, strict=False)))
    for step in json.loads(steps):
        if isinstance(step, int):
            value = call(term.type, json_paths.item, value, literal(step, INT64), costly=True)
        else:
            value = call(term.type, json_paths.member, value, literal(step.encode(), _TEXT), costly=True)
    return null_if(value, compute(BOOL, "(not {0}) | ({1}[1] == 0)", is_json, value))


def unquote(value: Term) -> Term:
    """Return a JSON string's text, or any other value as written. Only one with an escape goes to the decoder."""
    quoted = compute(BOOL, f"{{0}} == {json_paths.QUOTE}", call(INT64, json_paths.first_byte, value))
    plain = compute(value.type, "({0}[0] + choose({1}, 1, 0), max({0}[1] - choose({1}, 2, 0), 0))", value, quoted)
    escaped = holds(call(BOOL, text.contains, value, literal(b"\\", _TEXT), costly=True))
    return choose(escaped, json_decode(null_if(value, negation(escaped)), _TEXT, strict=False), plain)


def compact(value: Term) -> Term:
    pattern = r'("(?:[^"\\]|\\.)*")|[ \t\r\n]+'
    return on_host(_TEXT, partial(pc.replace_substring_regex, pattern=pattern, replacement=r"\1"), value)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "json_find": find,
    "json_unquote": unquote,
    "json_compact": compact,
    "json_string": lambda term: on_host(_TEXT, host_json.encode, term, copies=_MOST_GROWTH, added_bytes=64),
    "json": lambda term: term,
}
