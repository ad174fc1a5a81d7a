"""A schema as a table of words, which is how the decoder's kernels are specialised to it.

The nodes are the root and the fields within it, depth first. A list or a map is a leaf: its elements have a table of
their own. The table holds a header; then `NODE_WORDS` for each node, and for each key that is known but not wanted;
then a hash table from a parent and a name to a node, with 0 for a free slot; then the names, each padded with zeros to
whole words.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import WIDE_DIGITS, WORD_BYTES, WORD_DIGITS, Kind, kind_of
from streamgpu.columns.types import element_type, underlying
from streamgpu.core.location import mistake
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.host.spellings import settings_of
from streamgpu.expr.rows import spellings
from streamgpu.formats.base import MAX_NESTING
from streamgpu.formats.json import tokens
from streamgpu.kernels.lang import SCRATCH_BYTES, inline, signed

NODE_COUNT, FIRST_COLUMN, ROOM, IS_MAP, SLOTS_AT, SLOT_MASK, HEADER_WORDS = range(7)
"""FIRST_COLUMN is 1 for records, whose root must be an object and is no column, and 0 for other values. ROOM is how
deep a value may be nested. With IS_MAP, a value is an entry of a map: a member, or an object of a key and a value."""

ACTIONS = 0
"""Four bits for each tag: what to do with such a value."""
PASSES = 1
"""A bit for each action that the node may leave to a later pass."""
PLACE, IS_WIDE = 2, 3
"""How many words of each row belong to earlier nodes, and whether this one has two."""
MOST, MOST_NEGATIVE, MOST_HIGH = 4, 5, 6
"""The largest magnitude of each sign, unsigned, with a decimal's high word. Beyond it, a time needs a closer look.
For a float, MOST is the power of two that it stays below. For a binary of fixed size, it is that size."""
UNIT = 7
"""For a time, its ticks in a second (in a day, for a date). For a float, its bits of precision. A decimal's scale."""
FORM = 8
"""For a time or a boolean, as `spellings` has it. For a string, TEXT or one after it. For a list, TRUSTED or 0."""
RULES = 9
"""As `spellings` has them."""
PARENT, AFTER, OTHERS = 10, 11, 12
"""AFTER is the first node that is not within this one. OTHERS is the node for a struct's unknown keys, or 0."""
NAME_AT, NAME_LENGTH, NAME_HEAD, NAME_TAIL = 13, 14, 15, 16
"""The head and the tail are its first and last 8 bytes, or all that it has."""
NODE_WORDS = 17

# Actions. The first six are also what a value's byte of validity becomes: a later pass finds its work by that byte.
SET_NULL, SET_VALID, READ_FLOAT, READ_SPELLING, READ_EXACT, READ_ESCAPED = range(6)
SET_INTEGER, SET_DECIMAL, SET_VIEW, SET_SOURCE, SET_BOOLEAN, REFUSE = range(6, 12)

TEXT, BINARY, FIXED_BINARY, UUID = range(4)
TRUSTED = -1
"""The CPU's short cuts only find where such a list ends. Its text is checked when its elements are decoded."""
NO_NODE = -1
MAX_NAME_BYTES = SCRATCH_BYTES - WORD_BYTES
OTHER_KEYS = "*"
"""The name under which the unknown keys that have no probe are counted together."""

TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_MIX = signed(0x9E3779B97F4A7C15)
_FLOATS = {16: (11, 16), 32: (24, 128), 64: (53, 1024)}
_NUMBERS, _STRINGS = (tokens.INTEGER, tokens.NUMBER), (tokens.STRING, tokens.ESCAPED)
_WHOLE = {tokens.INTEGER: SET_INTEGER, tokens.NUMBER: READ_EXACT}
_ANY_VALUE = dict.fromkeys(range(1, tokens.OBJECT + 1), SET_VALID)
_BINARY_TYPES = {pa.binary(), pa.large_binary(), pa.binary_view()}
_Rules = tuple[dict[int, int], dict[int, int]]


@inline
def first_slot(parent: int, length: int, head: int, tail: int) -> int:
    """Where the search for a name starts, before masking. Python runs it too, and the bits that count agree."""
    state = (head + parent) * _MIX + tail + length
    return (state ^ state >> 32 & 0xFFFFFFFF) * _MIX >> 40


class ConstantText:
    """An array that is uploaded once to each stream that uses it."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._uploaded: dict[DeviceStream, Buffer] = {}

    def on(self, stream: DeviceStream) -> Buffer:
        uploaded = self._uploaded.get(stream)
        if uploaded is None:
            uploaded = self._uploaded[stream] = stream.upload(self._array)
        return uploaded


@dataclass
class FieldNode:
    """One wanted field, at any depth, in a `JsonTable`."""

    index: int
    type: pa.DataType
    plain: pa.DataType
    """The type less any dictionary or extension."""
    path: str
    """For messages: "a.b[].c"."""
    place: int
    words: int
    fields: dict[str, "FieldNode"] = field(default_factory=dict)
    elements: "JsonTable | None" = None


class JsonTable:
    """A schema as the table of words that drives the JSON decoder's kernels.

    `type` is the struct of a whole record, or with `path` the type of the values there. `known` is the same type with
    the fields that are not wanted. If it is given, each struct gets a node that takes all other keys, and one, a
    probe, for each of the keys that `probed` has for its path.
    """

    def __init__(
        self,
        type: pa.DataType,
        path: str | None = None,
        *,
        inferred: bool = False,
        known: pa.DataType | None = None,
        probed: Mapping[str, Sequence[str]] | None = None,
        depth: int = 0,
        is_map: bool = False,
    ) -> None:
        self._inferred, self._probed, self._is_map = inferred, probed or {}, is_map
        self.nodes: list[FieldNode] = []
        self.probes: list[FieldNode] = []
        self.others: dict[str, FieldNode] = {}
        """By the path of their struct. They are among `probes` too."""
        self.local_times: list[FieldNode] = []
        self.row_words = 0
        self.passes: set[int] = set()
        """Those that ordinary input needs, here or in the elements of lists."""
        self._entries: list[list[int]] = []
        self._names: list[bytes | None] = []
        self._unwanted: list[tuple[int, bytes]] = []
        self.root = self._add(type, known, path or "", NO_NODE, None, depth)
        self.lists = [node for node in self.nodes if node.elements is not None]
        words = self._pack([len(self.nodes), int(path is None), MAX_NESTING - depth, int(is_map)])
        self.words = self.trusting_words = ConstantText(words)
        if lists := [node.index for node in self.lists if not pa.types.is_map(node.plain)]:
            words = words.copy()
            words[HEADER_WORDS + NODE_WORDS * np.array(lists) + FORM] = TRUSTED
            self.trusting_words = ConstantText(words)

    def _add(
        self, type: pa.DataType, known: pa.DataType | None, path: str, parent: int, name: bytes | None, depth: int
    ) -> FieldNode:
        plain = underlying(type)
        actions, settings = _rules(type, path, self._inferred)
        if self._is_map and parent == NO_NODE:
            actions = actions | {tokens.NULL: REFUSE}
        elif self._is_map and len(self.nodes) == 1:
            if pa.types.is_nested(plain):
                raise mistake(f'column "{path}" has type {type}, but the key of a map in JSON cannot be nested.')
            # An object's keys are strings, whatever they stand for.
            quoted = {tokens.STRING: READ_EXACT} if actions.get(tokens.NUMBER) in (READ_EXACT, SET_DECIMAL) else {}
            actions = actions | quoted | {tokens.NULL: REFUSE}
        node = self._add_node(type, path, parent, name, (actions, settings))
        usual = {READ_FLOAT, READ_SPELLING} if not pa.types.is_boolean(plain) else set()
        self.passes |= usual & set(actions.values()) | ({READ_EXACT} if pa.types.is_decimal(plain) else set())
        if settings.get(RULES, 0) & spellings.LOCAL:
            self.local_times.append(node)
        if pa.types.is_nested(plain) and depth >= MAX_NESTING:
            raise mistake(f'column "{path[:40]}..." is nested more than {MAX_NESTING} deep.')
        if pa.types.is_struct(plain):
            self._add_fields(node, None if known is None else underlying(known), depth + 1)
        elif pa.types.is_nested(plain):
            node.elements = JsonTable(
                element_type(plain),
                path + "[]",
                inferred=self._inferred,
                known=None if known is None else element_type(known),
                probed=self._probed,
                depth=depth + 1,
                is_map=pa.types.is_map(plain),
            )
            self.passes |= node.elements.passes
        self._entries[node.index][AFTER] = len(self.nodes)
        return node

    def _add_fields(self, node: FieldNode, known: pa.DataType | None, depth: int) -> None:
        prefix = f"{node.path}." if node.path else ""
        types = {} if known is None else {each.name: each.type for each in known}
        for each in node.plain:
            path, name = prefix + each.name, each.name.encode()
            if each.name in node.fields:
                raise mistake(f'the schema has two columns named "{path}".')
            if len(name) > MAX_NAME_BYTES:
                raise mistake(f'the name of column "{path[:40]}..." is over {MAX_NAME_BYTES} bytes long.')
            node.fields[each.name] = self._add(each.type, types.get(each.name), path, node.index, name, depth)
        if known is not None and not (self._is_map and node.index == 0):
            self._unwanted += [(node.index, key.encode()) for key in types if key not in node.fields]
            for key in (*self._probed.get(node.path, ()), None):
                path, probe = (prefix + OTHER_KEYS, None) if key is None else (prefix + key, key.encode())
                self.probes.append(self._add_node(pa.null(), path, node.index, probe, (_ANY_VALUE, {})))
            self.others[node.path] = self.probes[-1]
            self._entries[node.index][OTHERS] = self.probes[-1].index

    def _add_node(self, type: pa.DataType, path: str, parent: int, name: bytes | None, rules: _Rules) -> FieldNode:
        actions, settings = rules
        node = FieldNode(len(self.nodes), type, underlying(type), path, self.row_words, 1 + settings.get(IS_WIDE, 0))
        self.nodes.append(node)
        self.row_words += node.words
        entry = [settings.get(word, 0) for word in range(NODE_WORDS)]
        actions = {tokens.NULL: SET_NULL} | actions
        entry[ACTIONS] = sum(actions.get(tag, REFUSE) << 4 * tag for tag in range(tokens.OBJECT + 1))
        entry[PASSES] = sum({1 << (READ_EXACT if action == SET_DECIMAL else action) for action in actions.values()})
        entry[PLACE], entry[PARENT], entry[AFTER] = node.place, parent, node.index + 1
        self._entries.append(entry)
        self._names.append(name)
        return node

    def _pack(self, header: list[int]) -> Any:
        named = list(zip(self._entries, self._names, strict=True))
        named += [([parent * (word == PARENT) for word in range(NODE_WORDS)], name) for parent, name in self._unwanted]
        slots = [0] * (16 << len(named).bit_length())
        slots_at = HEADER_WORDS + NODE_WORDS * len(named)
        names: list[int] = []
        for index, (entry, name) in enumerate(named):
            if name is None:
                continue
            entry[NAME_AT], entry[NAME_LENGTH] = slots_at + len(slots) + len(names), len(name)
            names += np.frombuffer(name + bytes(-len(name) % WORD_BYTES), np.int64).tolist()
            head, tail = (signed(int.from_bytes(part, "little")) for part in (name[:WORD_BYTES], name[-WORD_BYTES:]))
            entry[NAME_HEAD], entry[NAME_TAIL] = head, tail
            slot = first_slot(entry[PARENT], len(name), head, tail)
            while slots[slot % len(slots)]:
                slot += 1
            slots[slot % len(slots)] = index
        entries = (word for entry, _ in named for word in entry)
        return np.array([*header, slots_at, len(slots) - 1, *entries, *slots, *names], np.int64)


def _rules(given: pa.DataType, path: str, inferred: bool) -> _Rules:
    """Return the action for each tag that the type takes, and the words of its node that those actions read.

    Nobody chose an `inferred` type, so it takes no value of another kind than the sample had, and rounds none.
    """
    types, type = pa.types, underlying(given)
    exact = spellings.EXACT * inferred
    if types.is_null(type):
        return {}, {}
    if types.is_unsigned_integer(type):
        return _WHOLE, {MOST: signed((1 << type.bit_width) - 1)}
    if types.is_integer(type) or types.is_duration(type):
        half = 1 << type.bit_width - 1
        return _WHOLE, {MOST: half - 1, MOST_NEGATIVE: signed(half)}
    if types.is_decimal(type) and type.scale <= WIDE_DIGITS:
        high, low = divmod(10 ** min(type.precision, WIDE_DIGITS) - 1, 1 << 64)
        settings = {MOST: signed(low), MOST_NEGATIVE: signed(low), MOST_HIGH: high, UNIT: type.scale}
        actions = dict.fromkeys(_NUMBERS, SET_DECIMAL) | ({} if inferred else {tokens.STRING: READ_EXACT})
        return actions, settings | {IS_WIDE: int(type.precision > WORD_DIGITS)}
    if types.is_floating(type):
        precision, exponent = _FLOATS[type.bit_width]
        return dict.fromkeys((*_NUMBERS, tokens.STRING), READ_FLOAT), {UNIT: precision, MOST: exponent, RULES: exact}
    if types.is_boolean(type) or types.is_timestamp(type) or types.is_date(type) or types.is_time(type):
        return _spelling_rules(type, path, inferred)
    if types.is_struct(type):
        return {tokens.OBJECT: SET_VALID}, {}
    if types.is_map(type):
        return {tokens.OBJECT: SET_VALID, tokens.ARRAY: SET_VALID}, {}
    if types.is_nested(type) and not types.is_union(type) and not types.is_run_end_encoded(type):
        return {tokens.ARRAY: SET_VALID}, {}
    if types.is_fixed_size_binary(type):
        form = UUID if isinstance(given, pa.UuidType) else FIXED_BINARY
        return dict.fromkeys(_STRINGS, READ_ESCAPED), {IS_WIDE: 1, FORM: form, MOST: type.byte_width}
    if kind_of(type) is Kind.STRING:
        actions = {tokens.STRING: SET_VIEW, tokens.ESCAPED: READ_ESCAPED}
        if type not in _BINARY_TYPES and not inferred:
            actions = dict.fromkeys(_ANY_VALUE, SET_SOURCE) | actions
        return actions, {IS_WIDE: 1, FORM: BINARY if type in _BINARY_TYPES else TEXT}
    raise mistake(
        f'column "{path}" has type {given}, which cannot be read from JSON. Use an integer, float, decimal, boolean, '
        "string, binary, timestamp, date, time, duration, struct, list or map type."
    )


def _spelling_rules(type: pa.DataType, path: str, inferred: bool) -> _Rules:
    try:
        form, unit, rules = settings_of(type)
    except ExpressionError as error:
        raise mistake(f'column "{path}": {error}.') from None
    settings = {FORM: form, UNIT: unit, RULES: rules | spellings.EXACT * inferred}
    actions = dict.fromkeys(_STRINGS, READ_SPELLING)
    if form == spellings.BOOLEAN:
        return {tokens.BOOLEAN: SET_BOOLEAN} | ({} if inferred else actions | {tokens.INTEGER: READ_SPELLING}), settings
    if inferred or form == spellings.TIME_OF_DAY or pa.types.is_date64(type):
        return actions, settings
    numbers = {tokens.INTEGER: SET_INTEGER, tokens.NUMBER: READ_SPELLING}
    return actions | numbers, settings | {MOST: spellings.LAST_DAY}
