"""An index that finds the member at a given rank in each group, such as the least or the middle one, as members change.

A group has two pairing heaps. The near heap holds the members that come before the rank, with its last on top, and the
far heap holds the rest, with the wanted member on top. For a minimum or maximum the near heap stays empty. A change
only notes a member's new count, in constant time. A member whose count is 0 stays in its heap until it comes to the
top. So a change costs amortised logarithmic time at most, however large its group is.

Links are one more than a member's record, so that 0 is none. The index is only a cache, and is never stored.
"""

import math
from dataclasses import dataclass
from typing import get_args

import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES, Kind, WordColumn, word_kind
from streamgpu.columns.convert import copy_strings
from streamgpu.columns.types import decoded
from streamgpu.devices.base import Argument, DeviceStream
from streamgpu.expr.syntax import Interpolation
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MIN,
    Bytes,
    Longs,
    atomic_add,
    atomic_load,
    atomic_swap_if,
    float_bits,
    float_from_bits,
    inline,
    longs_at,
    outline,
    thread_count,
    thread_index,
)
from streamgpu.state.arithmetic import float_rank
from streamgpu.state.hashing import one_nan
from streamgpu.state.records import KEYS, record_at
from streamgpu.state.strings import compare_strings, put_string
from streamgpu.state.table import AccumulatorTable
from streamgpu.state.words import NO_ROW, Words, picked, put, scaled, zeros

_NEAREST, _LOWER, _HIGHER, _MIDPOINT, _LINEAR = range(5)
"""In the order of `Interpolation`."""

_COPIES, _PLACE, _CHILD, _NEXT, _NODE_WORDS = range(5)
"""A member's node: its count as last noted, where it is, and its links."""
_NOWHERE, _IN_WAITING, _IN_NEAR, _IN_FAR = range(4)
_TOTAL, _DISTINCT, _NEAR_TOTAL, _WAITING, _NEAR, _FAR, _HEAD_WORDS = range(7)
"""A group's head: its values, its distinct values, those in its near heap, its list of new members, and its heaps."""
_COUNT = KEYS + 1
"""The word of a member's record that counts it."""
_SIGNED, _UNSIGNED, _FLOAT, _STRING = range(4)

_Heaps = tuple[Longs, Longs, int, int]
"""The nodes, the members' records and their width, and the form of their values."""


@dataclass(frozen=True)
class Ranking:
    """The rank that is wanted in each group: 0 is the least value, and 1 the greatest."""

    quantile: float
    interpolation: Interpolation = "nearest"


@inline
def _node(nodes: Longs, link: int) -> Longs:
    return record_at(nodes, link - 1, _NODE_WORDS)


@kernel
def note_members(
    count: int, found: Longs, lists: Longs, records: Longs, width: int, nodes: Longs, heads: Longs
) -> None:
    """Bring the nodes of the `found` records up to date. A record may be there many times, and one thread takes it."""
    for at in range(thread_index(), count, thread_count()):
        if found[at] != NO_ROW and lists[at] != NO_ROW:
            node, head = _node(nodes, found[at] + 1), record_at(heads, lists[at], _HEAD_WORDS)
            copies, was = max(records[found[at] * width + _COUNT], 0), atomic_load(node, _COPIES)
            if was != copies and atomic_swap_if(node, _COPIES, was, copies) == was:
                atomic_add(head, _TOTAL, copies - was)
                atomic_add(head, _DISTINCT, min(copies, 1) - min(was, 1))
                if node[_PLACE] == _IN_NEAR:
                    atomic_add(head, _NEAR_TOTAL, copies - was)
                elif node[_PLACE] == _NOWHERE:
                    first, seen = NO_ROW, atomic_load(head, _WAITING)
                    while seen != first:
                        first = seen
                        seen = atomic_swap_if(head, _WAITING, first, found[at] + 1)
                    node[_PLACE], node[_NEXT] = _IN_WAITING, first


@inline
def _value(heaps: _Heaps, link: int) -> int:
    return heaps[1][(link - 1) * heaps[2] + KEYS]


def _precedes(heaps: _Heaps, descending: bool, left: int, right: int) -> bool:
    """No two members of a group are equal."""
    ours, theirs, form = _value(heaps, left), _value(heaps, right), heaps[3]
    if form == _STRING:
        ours, theirs = compare_strings(longs_at(ours), longs_at(theirs)), 0
    elif form == _FLOAT:
        ours, theirs = float_rank(ours), float_rank(theirs)
    elif form == _UNSIGNED:
        ours, theirs = ours ^ INT_MIN, theirs ^ INT_MIN
    return (ours < theirs) != descending


@outline
def _meld(heaps: _Heaps, descending: bool, left: int, right: int) -> int:
    if left == 0 or right == 0:
        return left | right
    top, under = (left, right) if _precedes(heaps, descending, left, right) else (right, left)
    _node(heaps[0], under)[_NEXT] = _node(heaps[0], top)[_CHILD]
    _node(heaps[0], top)[_CHILD] = under
    return top


@outline
def _paired(heaps: _Heaps, descending: bool, first: int) -> int:
    """Meld a list of heaps two by two, and return the list of those, which is in reverse."""
    pairs = 0
    while first != 0:
        second = _node(heaps[0], first)[_NEXT]
        rest = _node(heaps[0], second)[_NEXT] if second != 0 else 0
        pair = _meld(heaps, descending, first, second)
        _node(heaps[0], pair)[_NEXT] = pairs
        pairs, first = pair, rest
    return pairs


def _with_list(heaps: _Heaps, descending: bool, top: int, first: int) -> int:
    """Add a list of nodes as one balanced heap, so that no later removal of the top has to go through them all."""
    while first != 0 and _node(heaps[0], first)[_NEXT] != 0:
        first = _paired(heaps, descending, first)
    return _meld(heaps, descending, top, first)


@outline
def _without_top(heaps: _Heaps, descending: bool, top: int) -> int:
    node = _node(heaps[0], top)
    pairs, top = _paired(heaps, descending, node[_CHILD]), 0
    node[_CHILD], node[_PLACE] = 0, _NOWHERE
    while pairs != 0:
        rest = _node(heaps[0], pairs)[_NEXT]
        top, pairs = _meld(heaps, descending, top, pairs), rest
    return top


def _take_waiting(heaps: _Heaps, descending: bool, head: Longs) -> None:
    link, near, far = head[_WAITING], 0, 0
    while link != 0:
        node = _node(heaps[0], link)
        rest = node[_NEXT]
        if head[_NEAR] != 0 and _precedes(heaps, descending, link, head[_NEAR]):
            node[_PLACE], node[_NEXT], near = _IN_NEAR, near, link
            head[_NEAR_TOTAL] += node[_COPIES]
        else:
            node[_PLACE], node[_NEXT], far = _IN_FAR, far, link
        link = rest
    head[_WAITING] = 0
    head[_NEAR] = _with_list(heaps, not descending, head[_NEAR], near)
    head[_FAR] = _with_list(heaps, descending, head[_FAR], far)


@outline
def _at_rank(heaps: _Heaps, descending: bool, head: Longs, rank: int) -> int:
    """Move members between the heaps until the one that has `rank` values before it is on top of the far heap."""
    while head[_NEAR_TOTAL] > rank:
        link = head[_NEAR]
        head[_NEAR], node = _without_top(heaps, not descending, link), _node(heaps[0], link)
        if node[_COPIES] != 0:
            head[_NEAR_TOTAL] -= node[_COPIES]
            head[_FAR], node[_PLACE] = _meld(heaps, descending, head[_FAR], link), _IN_FAR
    while head[_NEAR_TOTAL] + _node(heaps[0], head[_FAR])[_COPIES] <= rank:
        link = head[_FAR]
        head[_FAR], node = _without_top(heaps, descending, link), _node(heaps[0], link)
        if node[_COPIES] != 0:
            head[_NEAR_TOTAL] += node[_COPIES]
            head[_NEAR], node[_PLACE] = _meld(heaps, not descending, head[_NEAR], link), _IN_NEAR
    return _value(heaps, head[_FAR])


@kernel
def pick_ranks(
    groups: int,
    quantile: float,
    interpolation: int,
    form: int,
    lists: Longs,
    records: Longs,
    width: int,
    nodes: Longs,
    heads: Longs,
    out: Longs,
    valid: Bytes,
) -> None:
    """Ranks count from the nearer end, so that the near heap has half of the values at most."""
    heaps, descending = (nodes, records, width, form), quantile > 0.5
    for group in range(thread_index(), groups, thread_count()):
        head, value = record_at(heads, lists[group], _HEAD_WORDS), 0
        last = head[_TOTAL] - 1 if lists[group] != NO_ROW else -1
        if last >= 0:
            _take_waiting(heaps, descending, head)
            position = quantile * last
            lower = min(int(position), last)
            share = position - math.floor(position)
            lower += (interpolation == _HIGHER and share > 0) or (interpolation == _NEAREST and share >= 0.5)
            value = _at_rank(heaps, descending, head, last - lower if descending else lower)
            if interpolation >= _MIDPOINT and share > 0:
                higher = _at_rank(heaps, descending, head, last - lower - 1 if descending else lower + 1)
                if higher != value:
                    low, high = float_from_bits(value), float_from_bits(higher)
                    middle = low + share * (high - low) if interpolation == _LINEAR else (low + high) / 2
                    value = one_nan(float_bits(middle))
        valid[group] = last >= 0
        if form == _STRING:
            put_string(out, group, value)
        else:
            out[group] = value


class RankIndex:
    """The nodes of one table of counted members, and the heads of their groups, for one `Ranking`.

    A group is known by the record of its list in the `MemberStore`.
    """

    def __init__(self, table: AccumulatorTable, stream: DeviceStream) -> None:
        self._table, self._stream = table, stream
        self._nodes = self._heads = zeros(0, stream)

    @property
    def held_bytes(self) -> int:
        return self._nodes.buffer.size + self._heads.buffer.size

    def note(self, records: Words, lists: Words, record_count: int, list_count: int) -> None:
        """Take in the counts of these records, each of which is in that one of the `lists`."""
        self._nodes = self._grown(self._nodes, record_count * _NODE_WORDS)
        self._heads = self._grown(self._heads, list_count * _HEAD_WORDS)
        self._stream.launch(note_members, records.count, records.count, records.buffer, lists.buffer, *self._memory())

    def distinct(self, lists: Words) -> Words:
        """Return how many members each of these lists has whose count is not 0."""
        stream, counts = self._stream, zeros(lists.count, self._stream)
        places = scaled(lists, stream, times=_HEAD_WORDS, plus=_DISTINCT)
        put(counts, None, picked(self._heads, places, stream), stream, larger=True)
        return counts

    def pick(self, ranking: Ranking, lists: Words) -> WordColumn:
        """Return the value at this rank in each of these distinct lists, or null if it has none. It may be packed."""
        stream, groups, type = self._stream, lists.count, self._table.layout.keys.types[0]
        form = {Kind.STRING: _STRING, Kind.FLOAT: _FLOAT}.get(word_kind(type), _SIGNED)
        form = _UNSIGNED if decoded(type) == pa.uint64() else form
        out, valid = stream.allocate(groups * WORD_BYTES * (1 + (form == _STRING))), stream.allocate(groups)
        wanted = float(ranking.quantile), get_args(Interpolation).index(ranking.interpolation), form
        stream.launch(pick_ranks, groups, groups, *wanted, lists.buffer, *self._memory(), out, valid)
        column = WordColumn(type, out, valid)
        if form == _STRING:
            copy_strings(column, groups, stream)
        return column

    def _memory(self) -> tuple[Argument, ...]:
        return self._table.records, self._table.layout.width, self._nodes.buffer, self._heads.buffer

    def _grown(self, words: Words, count: int) -> Words:
        if count <= words.count:
            return words
        larger = zeros(max(count, words.count * 3 // 2), self._stream)
        put(larger.slice(0, words.count), None, words, self._stream)
        return larger
