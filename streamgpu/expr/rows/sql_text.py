"""SQL's functions of text that give a number, a boolean or a view. Positions count characters from 1."""

from streamgpu.expr.rows.intrinsics import choose
from streamgpu.expr.rows.text import View, count_chars, find_from, skip_chars, starts_char
from streamgpu.kernels.lang import INT_MIN, below, bytes_at

_PERCENT, _UNDERSCORE, _PLUS, _MINUS, _DOT, _ZERO = b"%_+-.0"
_TENTH_OF_LEAST = -(-INT_MIN // 10)


def like(text: View, pattern: View, escape: int) -> bool:
    """`escape` is a byte, or -1. After a mismatch the last % takes one more character, so no earlier one is tried."""
    data, wanted = bytes_at(text[0]), bytes_at(pattern[0])
    at, place, retry_at, retry_place = 0, 0, 0, -1
    while at < text[1]:
        symbol = wanted[place] if place < pattern[1] else -2
        escaped = (symbol == escape) & (place + 1 < pattern[1])
        if escaped:
            symbol = wanted[place + 1]
        if (symbol == _PERCENT) & (not escaped):
            place += 1
            retry_at, retry_place = at, place
        elif (symbol == _UNDERSCORE) & (not escaped):
            at, place = skip_chars(text, at, 1), place + 1
        elif symbol == data[at]:
            at, place = at + 1, place + choose(escaped, 2, 1)
        elif retry_place < 0:
            return False
        else:
            retry_at = skip_chars(text, retry_at, 1)
            at, place = retry_at, retry_place
    while place < pattern[1] and (wanted[place] == _PERCENT) & (escape != _PERCENT):
        place += 1
    return place == pattern[1]


def substring(text: View, position: int, length: int) -> View:
    """As Flink has it: position 0 is the first too, and a negative one counts from the end."""
    offset = position + count_chars(text) if position < 0 else max(position - 1, 0)
    start = text[1] if offset < 0 else skip_chars(text, 0, offset)
    end = text[1] if length >= text[1] else skip_chars(text, start, length)
    return text[0] + start, end - start


def position_of(part: View, text: View, position: int) -> int:
    """Where `part` first starts, from `position` on, or 0."""
    if part[1] == 0:
        return 1
    at = find_from(text, part, skip_chars(text, 0, max(position, 1) - 1))
    return count_chars((text[0], at)) + 1 if at < text[1] else 0


def trim_start(text: View, characters: View) -> View:
    at = 0
    while at < text[1]:
        end = skip_chars(text, at, 1)
        if find_from(characters, (text[0] + at, end - at), 0) == characters[1]:
            break
        at = end
    return text[0] + at, text[1] - at


def trim_end(text: View, characters: View) -> View:
    data, end = bytes_at(text[0]), text[1]
    while end > 0:
        at = end - 1
        while at > 0 and not starts_char(data, at):
            at -= 1
        if find_from(characters, (text[0] + at, end - at), 0) == characters[1]:
            break
        end = at
    return text[0], end


def first_code_point(text: View) -> int:
    """0 for an empty text."""
    data, length = bytes_at(text[0]), min(skip_chars(text, 0, 1), 4)
    code = data[0] & choose(length == 1, 0x7F, 0x7F >> length) if length > 0 else 0
    for at in range(1, length):
        code = code << 6 | data[at] & 0x3F
    return code


def read_integer(text: View) -> tuple[int, int]:
    """Return the number, less any fraction, and 1; or 0 as the second word if the text is no number of 64 bits."""
    data = bytes_at(text[0])
    sign = data[0] if text[1] > 0 else 0
    negated, digits, good, whole = 0, 0, True, True  # Negated, since the least integer has no opposite.
    for at in range(choose((sign == _PLUS) | (sign == _MINUS), 1, 0), text[1]):
        digit = data[at] - _ZERO
        if whole & (data[at] == _DOT):
            whole = False
            continue
        good &= below(digit, 10)
        digits += 1
        if whole:
            good &= (negated >= _TENTH_OF_LEAST) & (negated * 10 >= INT_MIN + digit)
            negated = negated * 10 - digit
    good &= (digits > 0) & ((sign == _MINUS) | (negated != INT_MIN))
    return choose(sign == _MINUS, negated, -negated), choose(good, 1, 0)
