"""Keeps each key's rows in order while rows come and go, in a treap for each key.

A node is a distinct row of an exact `KeyIndex`, known by its id plus one, so that 0 is no node. Its priority is a hash
of that number. Ids differ from device to device, which changes a tree's shape but not its order. Each node also points
to the next in order, so that a key's first rows are listed without a stack. One thread takes each key.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES, Kind, word_kind
from streamgpu.columns.types import decoded
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Longs, address_of, inline, longs_at, thread_count, thread_index
from streamgpu.primitives.scan import prefix_sums, read_total
from streamgpu.state.arithmetic import float_rank
from streamgpu.state.hashing import float_key, mix
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.store import RowStore
from streamgpu.state.strings import compare_strings
from streamgpu.state.words import Words, allocated, picked, where

# A node's spare words.
_LEFT, _RIGHT, _NEXT, _COPIES, _IS_LINKED, _NODE_WORDS = range(6)
# A forest, as kernels get it, is these words, and then a word, a form and a sign for each column to compare.
_RECORDS, _WIDTH, _SPARE, _ROOTS, _ROOT_WIDTH, _COLUMNS, _LAYOUT = range(7)
_SIGNED, _UNSIGNED, _FLOAT, _STRING = range(4)


@inline
def _record(forest: Longs, node: int) -> Longs:
    return longs_at(forest[_RECORDS] + WORD_BYTES * forest[_WIDTH] * (node - 1))


@inline
def _link(forest: Longs, node: int, which: int) -> Longs:
    """Point to one of a node's spare words."""
    return longs_at(address_of(_record(forest, node)) + WORD_BYTES * (forest[_SPARE] + which))


@inline
def _root(forest: Longs, key: int) -> Longs:
    return longs_at(forest[_ROOTS] + WORD_BYTES * forest[_ROOT_WIDTH] * key)


@inline
def _ordinal(word: int, form: int) -> int:
    return word if form == _SIGNED else word ^ INT_MIN if form == _UNSIGNED else float_rank(float_key(word))


def _compare(forest: Longs, node: int, other: int, columns: int) -> int:
    """Negative, zero or positive, by the first so many columns. Nulls come last."""
    ours, theirs = _record(forest, node), _record(forest, other)
    for at in range(_LAYOUT, _LAYOUT + 3 * columns, 3):
        word, form, order = forest[at], forest[at + 1], 0
        nulls = (ours[word >> 6] >> (word & 63) & 1) - (theirs[word >> 6] >> (word & 63) & 1)
        if nulls != 0:
            return nulls
        if form == _STRING and ours[word] != theirs[word]:
            order = compare_strings(longs_at(ours[word]), longs_at(theirs[word]))
        elif _ordinal(ours[word], form) != _ordinal(theirs[word], form):
            order = -1 if _ordinal(ours[word], form) < _ordinal(theirs[word], form) else 1
        if order != 0:
            return order * forest[at + 2]
    return 0


def _insert(forest: Longs, link: Longs, node: int) -> None:
    """Go down to where its priority puts the node, and split what was there into its two children."""
    left, right, before, after = _link(forest, node, _LEFT), _link(forest, node, _RIGHT), 0, 0
    at, is_placed = link[0], False
    while at != 0:
        if not is_placed and mix(at) < mix(node):
            link[0], is_placed = node, True
        if _compare(forest, node, at, forest[_COLUMNS]) < 0:
            after, link = at, _link(forest, at, _LEFT)
            if is_placed:
                right[0] = at
                right = link
        else:
            before, link = at, _link(forest, at, _RIGHT)
            if is_placed:
                left[0] = at
                left = link
        at = link[0]
    if not is_placed:
        link[0] = node
    left[0], right[0] = 0, 0
    _link(forest, node, _NEXT)[0] = after
    if before != 0:
        _link(forest, before, _NEXT)[0] = node


def _remove(forest: Longs, link: Longs, node: int) -> None:
    """Merge the node's two children in its place."""
    before = 0
    while link[0] != node:
        goes_left = _compare(forest, node, link[0], forest[_COLUMNS]) < 0
        before = before if goes_left else link[0]
        link = _link(forest, link[0], _LEFT if goes_left else _RIGHT)
    left, right = _link(forest, node, _LEFT)[0], _link(forest, node, _RIGHT)[0]
    at = left
    while at != 0:
        before, at = at, _link(forest, at, _RIGHT)[0]
    if before != 0:
        _link(forest, before, _NEXT)[0] = _link(forest, node, _NEXT)[0]
    while left != 0 and right != 0:
        if mix(left) > mix(right):
            link[0] = left
            link = _link(forest, left, _RIGHT)
            left = link[0]
        else:
            link[0] = right
            link = _link(forest, right, _LEFT)
            right = link[0]
    link[0] = left | right


@kernel
def change_trees(
    runs: int, starts: Longs, order: Longs, keys: Longs, ids: Longs, weights: Longs, forest: Longs, overdrawn: Longs
) -> None:
    """All the weights are added first, so that a row which comes and goes within the batch is never linked."""
    for run in range(thread_index(), runs, thread_count()):
        for at in range(starts[run], starts[run + 1]):
            row = order[at] if address_of(order) != 0 else at
            _link(forest, ids[row] + 1, _COPIES)[0] += weights[row]
        for at in range(starts[run], starts[run + 1]):
            row = order[at] if address_of(order) != 0 else at
            node = ids[row] + 1
            is_linked, is_live = _link(forest, node, _IS_LINKED), 1 if _link(forest, node, _COPIES)[0] > 0 else 0
            if is_live > is_linked[0]:
                _insert(forest, _root(forest, keys[row]), node)
            elif is_live < is_linked[0]:
                _remove(forest, _root(forest, keys[row]), node)
            is_linked[0] = is_live
            if _link(forest, node, _COPIES)[0] < 0:
                overdrawn[0] = 1


@kernel
def list_leaders(
    count: int,
    keys: Longs,
    groups: Longs,
    forest: Longs,
    k: int,
    tied: int,
    numbers: int,
    counts: Longs,
    offsets: Longs,
    ids: Longs,
    ranks: Longs,
    weights: Longs,
) -> None:
    """With no `offsets` it only counts. A group is the rows of a key that have this value in their first column."""
    for probe in range(thread_index(), count, thread_count()):
        is_grouped, word = address_of(groups) != 0, forest[_LAYOUT]
        at, node = _root(forest, keys[probe])[0], 0
        while at != 0:
            is_early = is_grouped and _record(forest, at)[word] < groups[probe]
            node, at = node if is_early else at, _link(forest, at, _RIGHT if is_early else _LEFT)[0]
        listed, ahead, rank, previous = 0, 0, 1, 0
        while node != 0 and not (is_grouped and _record(forest, node)[word] != groups[probe]):
            if tied == 0 or previous == 0 or _compare(forest, node, previous, tied) != 0:
                rank = ahead + 1
            if rank > k:
                break
            copies = _link(forest, node, _COPIES)[0]
            shown = copies if tied != 0 else min(copies, k - ahead)
            apart = numbers != 0 and tied == 0
            for copy in range(shown if apart else 1):
                if address_of(offsets) != 0:
                    out = offsets[probe] + listed
                    ids[out], ranks[out], weights[out] = node - 1, (rank + copy) * numbers, 1 if apart else shown
                listed += 1
            ahead, previous, node = ahead + copies, node, _link(forest, node, _NEXT)[0]
        counts[probe] = listed


@dataclass(frozen=True)
class Leaders:
    """The first rows of some keys, in order: each distinct row's id, its rank or 0, and how many copies get in."""

    ids: Words
    ranks: Words
    weights: Words


class OrderedRows:
    """For each key, a multiset of rows in order. A change takes time in the logarithm of its key's rows."""

    def __init__(
        self, schema: pa.Schema, keys: pa.Schema, by: Sequence[tuple[str, bool]], stream: DeviceStream
    ) -> None:
        """`by` has columns, each with whether it descends. Rows that tie in those go by all their columns in turn."""
        self._rows = KeyIndex(schema, stream, state_words=_NODE_WORDS, exact=True)
        self._keys = KeyIndex(keys, stream, state_words=1)
        self._stream = stream
        order = [*by, *((name, False) for name in schema.names if name not in dict(by))]
        layout = [(name, _form(schema.field(name).type), -1 if descends else 1) for name, descends in order]
        layout += [(name, _SIGNED, 1) for name, form, _ in layout if form == _FLOAT]  # 0.0 and -0.0 are two rows.
        self._layout = [word for name, form, sign in layout for word in (self.store.word_of(name), form, sign)]

    @property
    def store(self) -> RowStore:
        """A distinct row's id is its row here."""
        return self._rows.keys

    @property
    def held_bytes(self) -> int:
        return self._rows.held_bytes + self._keys.held_bytes

    def key_ids(self, keys: Batch) -> Words:
        return self._keys.add(keys)

    def change(self, key_ids: Words, rows: Batch, weights: Words) -> bool:
        """Return whether it had every row that is retracted. Waits for the stream."""
        stream, ids, overdrawn = self._stream, self._rows.add(rows), self._stream.filled(WORD_BYTES)
        # One CPU thread takes the rows as they came, which needs no sort.
        keys = segments_of(key_ids, stream) if stream.device.is_gpu else None
        runs = (keys.count, keys.starts.buffer, keys.order.buffer) if keys else (1, stream.write([0, ids.count]), None)
        given = key_ids.buffer, ids.buffer, weights.buffer, self._forest(), overdrawn
        stream.launch(change_trees, runs[0], *runs, *given)
        return not stream.read(overdrawn)[0]

    def leaders(self, key_ids: Words, groups: Words | None, k: int, *, tied: int = 0, ranked: bool = False) -> Leaders:
        """Return the first `k` rows of each key, or of one group of it: the rows with that value in the first of `by`.

        Rows that are equal in the first `tied` of `by` share a rank, and all get in. Waits for the stream.
        """
        return self._listed(key_ids, groups, k, tied, ranked)[0]

    def by_key(self, key_ids: Words) -> tuple[Leaders, Buffer]:
        """Return all the rows of each key, and the offsets at which each key's start, and the last key's end."""
        return self._listed(key_ids, None, INT_MAX, 0, False)

    def keep(self, ids: Words, keys_of: Callable[[Batch], Batch]) -> None:
        """Free all other rows, if they are half of the store or more. The trees are built again, with new ids."""
        stream, old = self._stream, self.store
        if 2 * ids.count <= old.count:
            self._rows = KeyIndex(old.schema, stream, state_words=_NODE_WORDS, exact=True)
            self._keys.clear()
            for piece in old.pieces(ids):
                rows = old.take(piece, borrow=True)
                self.change(self.key_ids(keys_of(rows)), rows, picked(old.spare(_COPIES), piece, stream))

    def _listed(self, key_ids: Words, groups: Words | None, k: int, tied: int, ranked: bool) -> tuple[Leaders, Buffer]:
        stream, count, counts = self._stream, key_ids.count, allocated(key_ids.count, self._stream)
        given = count, key_ids.buffer, groups.buffer if groups else None, self._forest(), k, tied, int(ranked)
        stream.launch(list_leaders, count, *given, counts.buffer, None, None, None, None)
        offsets = prefix_sums(counts.buffer, count, stream)
        total = read_total(offsets, count, stream)
        found = Leaders(*(allocated(total, stream) for _ in range(3)))
        outputs = found.ids.buffer, found.ranks.buffer, found.weights.buffer
        stream.launch(list_leaders, count, *given, counts.buffer, offsets, *outputs)
        return found, offsets

    def ids(self, keys: Batch | None) -> Words:
        """Return the distinct rows that some keys have, or all keys."""
        if keys is None:
            return where(self.store.spare(_COPIES), self._stream, 1)
        return self.leaders(self._keys.known(keys), None, INT_MAX).ids

    def with_copies(self, ids: Words, name: str, *, borrow: bool = False) -> Iterator[Batch]:
        """Yield these rows in pieces, with each one's number of copies in the column `name`."""
        for piece in self.store.pieces(ids):
            copies = picked(self.store.spare(_COPIES), piece, self._stream)
            yield self.store.take(piece, borrow=borrow).with_columns({name: copies.column})

    def _forest(self) -> Buffer:
        store, roots = self.store, self._keys.keys.spare(0)
        nodes = store.records.address, store.width, store.cells.stop
        return self._stream.write([*nodes, roots.buffer.address, roots.stride, len(self._layout) // 3, *self._layout])


def _form(type: pa.DataType) -> int:
    if decoded(type) == pa.uint64():
        return _UNSIGNED
    return {Kind.INT: _SIGNED, Kind.FLOAT: _FLOAT, Kind.STRING: _STRING}[word_kind(type)]
