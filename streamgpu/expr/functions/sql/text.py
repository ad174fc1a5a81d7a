"""SQL's functions of text."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.functions.casts import cast
from streamgpu.expr.host import hashes
from streamgpu.expr.host import sql_text as host_text
from streamgpu.expr.host.strings import checked
from streamgpu.expr.rows import sql_text, text
from streamgpu.expr.terms import Term, call, compute, literal, null_if, on_host
from streamgpu.expr.types import BOOL, INT64

_TEXT = pa.string()


def like(term: Term, pattern: Term, escape: str) -> Term:
    return call(BOOL, sql_text.like, term, pattern, literal(ord(escape) if escape else -1, INT64), costly=True)


def substring(term: Term, position: Term, length: Term) -> Term:
    position, length = cast(position, INT64), cast(length, INT64)
    part = call(term.type, sql_text.substring, term, position, length, costly=True)
    return null_if(part, compute(BOOL, "{0} < 0", length))


def split_index(term: Term, index: Term, separator: str) -> Term:
    """An empty text has no pieces."""
    by, index = literal(separator.encode(), _TEXT), cast(index, INT64)
    start = call(INT64, text.piece_start, term, by, index, costly=True)
    piece = call(term.type, text.piece_at, term, by, start, costly=True)
    return null_if(piece, compute(BOOL, "({0} > {1}[1]) | ({1}[1] == 0) | ({2} < 0)", start, term, index))


def concat_ws(separator: Term, *parts: Term) -> Term:
    return on_host(_TEXT, host_text.concatenate_with, separator, *parts, copies=len(parts))


def _hash(name: str, term: Term) -> Term:
    return on_host(_TEXT, partial(hashes.digests, name=name), term, added_bytes=hashes.DIGITS[name])


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "like": like,
    "substring": substring,
    "locate": lambda part, term, at: call(INT64, sql_text.position_of, part, term, cast(at, INT64), costly=True),
    "ltrim": lambda term, characters: call(term.type, sql_text.trim_start, term, characters, costly=True),
    "rtrim": lambda term, characters: call(term.type, sql_text.trim_end, term, characters, costly=True),
    "ascii": lambda term: call(INT64, sql_text.first_code_point, term),
    "split_index": split_index,
    "concat": lambda *parts: on_host(_TEXT, host_text.concatenate, *parts),
    "concat_ws": concat_ws,
    "repeat": lambda term, count: on_host(_TEXT, partial(host_text.repeat, count=count), term, copies=count),
    **{name: partial(_hash, name) for name in hashes.DIGITS},
    "reverse": lambda term: on_host(_TEXT, pc.utf8_reverse, term),
    "initcap": lambda term: on_host(_TEXT, host_text.capitalize_words, term),
    "chr": lambda term: on_host(_TEXT, host_text.character, cast(term, INT64), added_bytes=2),
    "regexp_count": lambda term, pattern: on_host(
        INT64, partial(pc.count_substring_regex, pattern=checked(pattern)), term
    ),
}
