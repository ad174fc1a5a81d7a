"""SQL's functions that make new text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.host.strings import join

_PLAIN_FLOATS = 1e-3, 1e7
"""Java writes a float outside this range with an exponent."""
_FLOAT = r"^(?P<sign>-?)(?P<whole>\d+)\.?(?P<fraction>\d*)e?\+?(?P<exponent>-?\d*)$"
_LATIN_1 = pa.array([*map(chr, range(256)), ""], pa.large_string())


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())


def concatenate(*parts: pa.Array) -> pa.Array:
    return join(list(parts))


def concatenate_with(separator: pa.Array, *parts: pa.Array) -> pa.Array:
    """Leaves out nulls. Arrow's own `null_handling="skip"` drops a row whose parts are all null."""
    nothing = _text("")
    pieces, begun = list[pa.Array](), pa.repeat(False, len(separator))
    for part in parts:
        pieces += pc.if_else(pc.and_(begun, part.is_valid()), separator, nothing), part.fill_null(nothing)
        begun = pc.or_(begun, part.is_valid())
    return pc.if_else(separator.is_valid(), join(pieces), None)


def repeat(texts: pa.Array, count: int) -> pa.Array:
    return pc.binary_repeat(texts, count)


def capitalize_words(texts: pa.Array) -> pa.Array:
    """A word is a run of ASCII letters and digits."""
    lower = pc.ascii_lower(texts).fill_null(_text(""))
    _, offsets, data = lower.buffers()
    starts = np.frombuffer(offsets, np.int64, len(lower) + 1, lower.offset * 8)
    codes = np.frombuffer(data, np.uint8, starts[-1]).copy() if starts[-1] else np.empty(0, np.uint8)
    letters = (codes >= ord("a")) & (codes <= ord("z"))
    follows = np.concatenate([[False], letters | ((codes >= ord("0")) & (codes <= ord("9")))])
    follows[starts] = False
    codes[letters & ~follows[:-1]] -= ord("a") - ord("A")
    capitalized = pa.Array.from_buffers(lower.type, len(lower), [None, pa.py_buffer(starts), pa.py_buffer(codes)])
    return pc.if_else(texts.is_valid(), capitalized, None)


def character(codes: pa.Array) -> pa.Array:
    """The character of each number's lowest byte, or nothing for a negative number."""
    return _LATIN_1.take(pc.if_else(pc.less(codes, 0), len(_LATIN_1) - 1, pc.bit_wise_and(codes, 0xFF)))


def of_float(values: pa.Array) -> pa.Array:
    """As Java writes them: `1.0`, `1.5E10`, `Infinity`."""
    shortest, size = values.cast(pa.large_string()), pc.abs(values)
    parts = pc.extract_regex(shortest, _FLOAT)
    sign, whole, fraction, exponent = (pc.struct_field(parts, at).cast(pa.large_string()) for at in range(4))
    digits = pc.ascii_ltrim(join([whole, fraction]), "0")
    power = pc.if_else(pc.equal(pc.binary_length(exponent), 0), _text("0"), exponent).cast(pa.int64())
    power = pc.add(power, pc.subtract(pc.binary_length(digits), pc.add(pc.binary_length(fraction), 1)))
    rest = pc.ascii_rpad(pc.ascii_rtrim(pc.utf8_slice_codeunits(digits, 1), "0"), 1, "0")
    lead = pc.utf8_slice_codeunits(digits, 0, 1)
    scientific = join([sign, lead, _text("."), rest, _text("E"), power.cast(pa.large_string())])
    plain = pc.replace_substring_regex(shortest, r"^(-?\d+)$", r"\1.0")
    plain = pc.replace_substring(pc.replace_substring(plain, "inf", "Infinity"), "nan", "NaN")
    low, high = (pa.scalar(limit, values.type) for limit in _PLAIN_FLOATS)
    is_far = pc.or_(pc.and_(pc.greater(size, 0), pc.less(size, low)), pc.greater_equal(size, high))
    return pc.if_else(pc.and_(is_far, pc.is_finite(values)), scientific, plain)


def of_decimal(values: pa.Array) -> pa.Array:
    """With all its places, where Arrow gives a small value an exponent."""
    scale = values.type.scale
    wide = values.cast(pa.decimal256(76, scale))
    digits = pc.ascii_lpad(pc.abs(wide).view(pa.decimal256(76, 0)).cast(pa.large_string()), scale + 1, "0")
    sign = pc.if_else(pc.less(wide, pa.scalar(0, wide.type)), _text("-"), _text(""))
    return join([sign, pc.utf8_replace_slice(digits, -scale, -scale, ".") if scale else digits])
