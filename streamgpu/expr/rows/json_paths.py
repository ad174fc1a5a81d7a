"""Steps into JSON that is known to be well-formed. A value is a view, and one that is missing is empty.

On any other bytes the result means nothing, but stays within the view.
"""

from streamgpu.expr.rows.intrinsics import choose
from streamgpu.expr.rows.sql_text import first_code_point
from streamgpu.expr.rows.text import View, skip_chars
from streamgpu.kernels.lang import below, bytes_at, inline, outline

QUOTE, OPEN_OBJECT, OPEN_ARRAY, NULL = b'"{[n'
"""The first bytes of kinds of value."""
_BACKSLASH, _COMMA, _COLON, _SPACE, _CLOSE_OBJECT, _CLOSE_ARRAY, _U, _NINE = b"\\,: }]u9"
_LETTERS, _CONTROLS = (int.from_bytes(text, "little") for text in (b"bfnrt", b"\b\f\n\r\t"))
_HIGH_SURROGATE, _LOW_SURROGATE, _SURROGATES = 0xD800, 0xDC00, 0x400


@inline
def first_byte(value: View) -> int:
    return bytes_at(value[0])[0] if value[1] > 0 else 0


@outline
def next_value(text: View, at: int) -> View:
    """The first value or key from byte `at` on. It is empty at the end of an object or an array."""
    data, depth, quoted = bytes_at(text[0]), 0, False
    while at < text[1] and (data[at] <= _SPACE) | (data[at] == _COMMA) | (data[at] == _COLON):
        at += 1
    start = at
    while at < text[1]:
        byte = data[at]
        if quoted:
            quoted = byte != QUOTE
            at += choose(byte == _BACKSLASH, 1, 0)
        else:
            closes = (byte == _CLOSE_OBJECT) | (byte == _CLOSE_ARRAY)
            if (depth == 0) & (closes | (byte <= _SPACE) | (byte == _COMMA) | (byte == _COLON)):
                break
            depth += choose((byte == OPEN_OBJECT) | (byte == OPEN_ARRAY), 1, choose(closes, -1, 0))
            quoted = byte == QUOTE
        at += 1
    return text[0] + start, max(min(at, text[1]) - start, 0)


@inline
def _after(container: View, value: View) -> View:
    return next_value(container, value[0] + value[1] - container[0])


def _unit(text: View, at: int) -> int:
    """The UTF-16 unit of the \\u escape at `at`."""
    data, unit = bytes_at(text[0]), 0
    for place in range(at + 2, min(at + 6, text[1])):
        unit = unit << 4 | (data[place] + choose(data[place] > _NINE, 9, 0)) & 0xF
    return unit


@outline
def _character(text: View, at: int) -> tuple[int, int]:
    """The code point that is spelt at `at`, and where the next one starts."""
    data = bytes_at(text[0])
    if data[at] != _BACKSLASH or at + 1 >= text[1]:
        return first_code_point((text[0] + at, text[1] - at)), skip_chars(text, at, 1)
    code = data[at + 1]
    if code != _U:
        for shift in range(0, 40, 8):
            code = choose(_LETTERS >> shift & 0xFF == data[at + 1], _CONTROLS >> shift & 0xFF, code)
        return code, at + 2
    code = _unit(text, at)
    if below(code - _HIGH_SURROGATE, _SURROGATES):
        return 0x10000 + (code - _HIGH_SURROGATE) * _SURROGATES + _unit(text, at + 6) - _LOW_SURROGATE, at + 12
    return code, at + 6


@outline
def _spells(key: View, name: View) -> bool:
    at, place = 1, 0
    while (at < key[1] - 1) & (place < name[1]):
        code, at = _character(key, at)
        if code != first_code_point((name[0] + place, name[1] - place)):
            return False
        place = skip_chars(name, place, 1)
    return (at == key[1] - 1) & (place == name[1])


@outline
def member(container: View, name: View) -> View:
    """The last value that has this key."""
    found = container[0], 0
    key = next_value(container, 1 if first_byte(container) == OPEN_OBJECT else container[1])
    while key[1] > 0:
        value = _after(container, key)
        if _spells(key, name):
            found = value
        key = _after(container, value)
    return found


@outline
def item(container: View, index: int) -> View:
    value = next_value(container, 1 if first_byte(container) == OPEN_ARRAY else container[1])
    while (index > 0) & (value[1] > 0):
        value, index = _after(container, value), index - 1
    return value
