"""UTF-8 and the escapes of JSON strings, in kernels."""

from streamgpu.formats.json.tokens import (
    BACKSLASH,
    LAST_ASCII,
    LOWER_A,
    LOWER_CASE,
    LOWER_U,
    MINUS,
    ZERO,
)
from streamgpu.kernels.lang import Bytes, below, inline, outline

HIGH_SURROGATE, LOW_SURROGATE, SURROGATES = 0xD800, 0xDC00, 0x400
"""The first of each half of a pair, and how many there are of each."""
RAW_BYTE = 0xEF00
"""Added to a byte that is not UTF-8, it gives a private-use character. Most readers refuse a lone surrogate."""

# The escapes of two bytes: byte i of the first word is the letter for byte i of the second.
SHORT_LETTERS = int.from_bytes(b'"\\n/trbf', "little")
SHORT_VALUES = int.from_bytes(b'"\\\n/\t\r\b\f', "little")


@inline
def utf8_length(data: Bytes, at: int, end: int) -> int:
    """The length of the character at `at`, whose first byte is not ASCII; 0 if it is not well-formed."""
    lead = data[at]
    length = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    if not below(lead - 0xC2, 0xF5 - 0xC2) or at + length > end:
        return 0
    # The second byte's range shuts out overlong forms, surrogates and code points beyond U+10FFFF.
    low = 0x80 + 0x20 * (lead == 0xE0) + 0x10 * (lead == 0xF0)
    high = 0xBF - 0x20 * (lead == 0xED) - 0x30 * (lead == 0xF4)
    second, middle, last = data[at + 1], data[at + 1 + (length > 2)], data[at + length - 1]
    return length * ((second >= low) & (second <= high) & (middle >> 6 == 2) & (last >> 6 == 2))


@outline
def escape_at(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The length of the escape at `at`, which is 0 if it is malformed, and the UTF-16 unit that it stands for."""
    letter = data[at + 1]
    if letter != LOWER_U:
        shift = 0
        while shift < 64:
            if SHORT_LETTERS >> shift & 0xFF == letter:
                return 2 * (at + 2 <= end), SHORT_VALUES >> shift & 0xFF
            shift += 8
        return 0, 0
    unit, good, stop = 0, at + 6 <= end, at + 6
    at += 2
    while at < stop:
        digit, letter = data[at] - ZERO, (data[at] | LOWER_CASE) - LOWER_A
        good &= below(digit, 10) | below(letter, 6)
        unit = unit << 4 | (digit if digit < 10 else letter + 10)
        at += 1
    return 6 * good, unit


@outline
def unescape(data: Bytes, at: int, stop: int, out: Bytes, room: int, binary: bool) -> int:
    """Write the text of a well-formed string, less its quotes, and return its length, which is never more.

    Return -1 if it needs more than `room`, or has half a surrogate pair, which UTF-8 cannot hold. But in `binary`,
    \\uef80 to \\uefff are the bytes 0x80 to 0xFF, as the encoder writes them.
    """
    length = 0
    while at < stop:
        code, more = data[at], 0
        if code == BACKSLASH:
            step, code = escape_at(data, at, stop)
            at += step
            if below(code - HIGH_SURROGATE, SURROGATES) and data[at] == BACKSLASH:
                step, low = escape_at(data, at, stop)
                if below(low - LOW_SURROGATE, SURROGATES):
                    code = 0x10000 + (code - HIGH_SURROGATE) * SURROGATES + low - LOW_SURROGATE
                    at += step
            if below(code - HIGH_SURROGATE, 2 * SURROGATES):
                return -1
            if not (binary & below(code - RAW_BYTE - 0x80, 0x80)):
                more = (code > LAST_ASCII) + (code > 0x7FF) + (code > 0xFFFF)
        else:
            at += 1
        if length + more >= room:
            return -1
        # The first byte of a longer character starts with as many ones as it has bytes.
        out[length] = code >> 6 * more | (0xFF80 >> more) * (more > 0)
        length += 1
        while more > 0:
            more -= 1
            out[length] = 0x80 | code >> 6 * more & 0x3F
            length += 1
    return length


@inline
def read_uuid(text: Bytes, length: int) -> int:
    """Replace hexadecimal digits and hyphens with the bytes that they spell. Return how many, or -1 for other text."""
    digits, byte = 0, 0
    for at in range(length):
        digit, letter = text[at] - ZERO, (text[at] | LOWER_CASE) - LOWER_A
        if below(digit, 10) | below(letter, 6):
            byte = byte << 4 | (digit if digit < 10 else letter + 10)
            text[digits >> 1] = byte
            digits += 1
        elif text[at] != MINUS:
            return -1
    return digits >> 1 if digits & 1 == 0 else -1
