"""Says in words why the JSON decoder rejected a record."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.host.spellings import unit_problem
from streamgpu.expr.rows import spellings
from streamgpu.formats.base import MAX_NESTING, Rows
from streamgpu.formats.json import tokens
from streamgpu.formats.json.table import FieldNode, JsonTable
from streamgpu.formats.json.tokens import CAUSE_BITS, CAUSE_MASK, SPELLING

_OF_VALUES = {
    tokens.INTEGER: "the value is a number",
    tokens.NUMBER: "the value is a number",
    tokens.STRING: "the value is a string",
    tokens.ESCAPED: "the value is a string",
    tokens.BOOLEAN: "the value is a boolean",
    tokens.ARRAY: "the value is an array",
    tokens.OBJECT: "the value is an object",
    tokens.OUT_OF_RANGE: "the value is out of range",
    tokens.ROUNDED_INTEGER: "the value is an integer that a float would round",
    tokens.ROUNDED_FRACTION: "the value has more digits than a float keeps",
    tokens.LONE_SURROGATE: "the string has half of a surrogate pair",
    tokens.WRONG_SIZE: "the string does not spell so many bytes",
    tokens.MISSING: "the value is null or missing",
    SPELLING + spellings.BEYOND_RANGE: "the value is out of range",
}
_OF_TEXT = {
    tokens.TRUNCATED: "the record ends too soon",
    tokens.TRAILING: "there is more after the record's end",
    tokens.BAD_VALUE: "expected a value",
    tokens.BAD_NUMBER: "invalid number",
    tokens.BAD_ESCAPE: "invalid escape",
    tokens.BAD_UTF8: "invalid UTF-8",
    tokens.CONTROL_CHARACTER: "unescaped control character in a string",
    tokens.NO_KEY: "expected a key in double quotes",
    tokens.NO_COLON: "expected a colon",
    tokens.NO_COMMA: "expected a comma or a closing bracket",
}
NO_TIME = "the value is not one in ISO 8601 or another known spelling"


def describe(faults: Rows, table: JsonTable, max_record_bytes: int) -> pa.Array:
    """Return a string for each fault. Python words each kind once, and Arrow adds the places."""
    causes = faults & CAUSE_MASK
    placed = causes >= tokens.TOO_DEEP
    kinds, indices = np.unique(np.where(placed, causes, faults), return_inverse=True)
    texts = pa.array([_words(kind, table, max_record_bytes) for kind in kinds.tolist()], pa.string()).take(indices)
    places = pa.array((faults >> CAUSE_BITS) + 1, mask=~placed).cast(pa.string())
    return pc.coalesce(pc.binary_join_element_wise(texts, places, ", at byte "), texts)


def _words(fault: int, table: JsonTable, max_record_bytes: int) -> str:
    index, cause = divmod(fault, 1 << CAUSE_BITS)
    if cause < tokens.TOO_LARGE:
        node = table.nodes[index]
        return f'column "{node.path}" is {_name(node)}, but {_OF_VALUES.get(cause) or _misspelt(cause, node.plain)}'
    if cause == tokens.TOO_LARGE:
        return f"the record is larger than the limit of {max_record_bytes} bytes"
    if cause == tokens.TOO_DEEP:
        return f"the record is nested more than {MAX_NESTING} deep"
    return "the record is not a JSON object" if cause == tokens.NOT_OBJECT else f"malformed JSON: {_OF_TEXT[cause]}"


def _name(node: FieldNode) -> str:
    if node.elements is not None:
        return "a map" if pa.types.is_map(node.plain) else "a list"
    return "a struct" if pa.types.is_struct(node.plain) else str(node.type)


def _misspelt(cause: int, type: pa.DataType) -> str:
    outcome = cause - SPELLING
    if pa.types.is_boolean(type):
        return "the value is neither true nor false"
    if pa.types.is_temporal(type) and not pa.types.is_duration(type):
        finer = "the time has a finer fraction of a second than that unit holds"
        return unit_problem(outcome, type) or (finer if outcome == spellings.INEXACT else NO_TIME)
    if outcome == spellings.UNREADABLE:
        return "the string is not a number"
    if pa.types.is_decimal(type):
        return f"the number has more than {type.scale} decimal places"
    return "the number is not whole"
