"""Turns an array of objects, or objects that span lines, into one record a line. Serial, for the host.

It follows only strings and brackets. What else is wrong with a record is for the decoder to find.
"""

import json
import re

import numpy as np
import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, inline

# ruff: noqa: SIM109 (a kernel has no `in`)

PROBE_BYTES = 64 << 10

_TAB, _LINE_FEED, _RETURN, _SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON = b'\t\n\r "\\,:'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
# The state's words. _LAST is the last byte of the record so far, or 0 between records.
_DEPTH, _IN_STRING, _ESCAPED, _IN_ARRAY, _LAST, _LINES, _FIRST_LINE, _FAULT, _WRITTEN = range(9)
_STATE_WORDS = 9
_BROKEN_STRING, _OUT_OF_PLACE = 1, 2
_FAULTS = {_BROKEN_STRING: "a string is not closed", _OUT_OF_PLACE: "there is something outside any record"}


def spans_lines(start: bytes) -> bool:
    """Whether text that starts so is an array or is pretty-printed. A bad first line of JSON lines is neither."""
    text = start.decode(errors="replace").lstrip()
    if not re.match(r"\{|\[\s*[{\]]", text):
        return False
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except (ValueError, RecursionError):
        first, _, rest = text.partition("\n")
        if text[0] == "[":
            return first.strip() == "[" or not rest.startswith("{") or first.rstrip().endswith(",")
        return first.strip() == "{" and rest.lstrip().startswith('"')
    if len(start) >= PROBE_BYTES and "\n" not in text and text[end:].lstrip().startswith("{"):
        return True  # Objects with nothing between them, on a line that may be longer than a record can be.
    return "\n" in text[:end] or (text[0] == "[" and not text[end:].lstrip().startswith("{"))


@inline
def _put(out: Bytes, at: int, byte: int, state: Longs) -> int:
    if state[_LAST] == 0:
        state[_FIRST_LINE] = state[_LINES]
    out[at], state[_LAST] = byte, byte
    return at + 1


@inline
def _end_record(out: Bytes, at: int, state: Longs) -> int:
    if state[_LAST] == 0:
        return at
    out[at], state[_LAST] = _LINE_FEED, 0
    return at + 1


@kernel
def reframe(data: Bytes, size: int, state: Longs, out: Bytes) -> None:
    """`out` has room for twice `size`. An element of the array that is no object gets its line too."""
    at, index = 0, 0
    while index < size and state[_FAULT] == 0:
        byte = data[index]
        index += 1
        if state[_IN_STRING]:
            if byte == _LINE_FEED:
                state[_FAULT] = _BROKEN_STRING
            state[_IN_STRING] = state[_ESCAPED] != 0 or byte != _QUOTE
            state[_ESCAPED] = state[_ESCAPED] == 0 and byte == _BACKSLASH
            out[at] = byte
            at += 1
        elif byte == 0 and state[_DEPTH] == 0 and state[_IN_ARRAY] == 0:
            continue  # Left by a log that was truncated under its writer.
        elif byte == _SPACE or byte == _LINE_FEED or byte == _RETURN or byte == _TAB:
            state[_LINES] += byte == _LINE_FEED
            if state[_LAST] != 0 and state[_LAST] != _SPACE:
                at = _put(out, at, _SPACE, state)
        elif state[_DEPTH] > 0:
            at = _put(out, at, byte, state)
            state[_IN_STRING] = byte == _QUOTE
            state[_DEPTH] += byte == _OPEN_OBJECT or byte == _OPEN_ARRAY
            state[_DEPTH] -= byte == _CLOSE_OBJECT or byte == _CLOSE_ARRAY
            if state[_DEPTH] == 0:
                at = _end_record(out, at, state)
        elif byte == _COMMA:
            at = _end_record(out, at, state)
        elif byte == (_CLOSE_ARRAY if state[_IN_ARRAY] else _OPEN_ARRAY):
            at = _end_record(out, at, state)
            state[_IN_ARRAY] = 1 - state[_IN_ARRAY]
        elif byte == _OPEN_OBJECT or byte == _OPEN_ARRAY:
            at = _put(out, at, byte, state)
            state[_DEPTH] = 1
        elif state[_IN_ARRAY] and byte != _COLON and byte != _CLOSE_OBJECT and byte != 0:
            at = _put(out, at, byte, state)
            state[_IN_STRING] = byte == _QUOTE
        else:  # After a lost bracket, an inner object would be taken for a record.
            state[_FAULT] = _OUT_OF_PLACE
    state[_WRITTEN] = at


class Reframer:
    """A converter of JSON arrays and multi-line objects into one record a line, a piece at a time."""

    def __init__(self) -> None:
        self._state = np.zeros(_STATE_WORDS, np.int64)

    def convert(self, data: bytes | bytearray) -> bytes:
        """Take the next piece, or none at the end. Raise ValueError where records cannot be told apart."""
        state = self._state
        if not data:
            if state[_DEPTH] or state[_IN_STRING]:
                raise ValueError(f"the record that starts on line {state[_FIRST_LINE] + 1} is never closed")
            if state[_IN_ARRAY]:
                raise ValueError("its array is never closed")
            return b""
        out = HOST.allocate(2 * len(data))
        HOST.launch(reframe, 1, pa.py_buffer(data), len(data), pa.py_buffer(state), out)
        if state[_FAULT]:
            raise ValueError(f"on line {state[_LINES] + 1} {_FAULTS[int(state[_FAULT])]}")
        return bytes(HOST.download_array(out, np.uint8)[: state[_WRITTEN]])
