"""A stable sort by any columns, and the segments of equal keys that a scan gives a thread each.

Each column becomes one or more words that order as integers. They are sorted from the least significant, by as many
digits as their range needs, and one that is already in order costs a single look.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.column import Kind, WordColumn, is_set, word_kind
from streamgpu.columns.types import decoded
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    INT_MIN,
    Bytes,
    Longs,
    address_of,
    atomic_max,
    atomic_min,
    bytes_at,
    multiply_high,
    thread_count,
    thread_index,
)
from streamgpu.primitives.compact import kept_rows
from streamgpu.primitives.sort import sort_items
from streamgpu.state.arithmetic import float_rank
from streamgpu.state.hashing import GOLDEN, float_key
from streamgpu.state.words import Words, allocated, numbered, picked

_SIGNED, _UNSIGNED, _FLOAT, _NULLS, _LENGTH, _CHUNK = range(6)
_FIND_BESTS, _FIND_BARS, _SIFT = range(3)
_CHUNK_BYTES = 7
_WHOLE, _LOW_HALF, _HIGH_HALF = (0, -1), (0, 0xFFFFFFFF), (32, -1)
_GPU_TILE = 32


@dataclass(frozen=True)
class SortKey:
    """A column to sort by. Nulls come last either way, NaN is the largest float, and strings go by their bytes."""

    column: WordColumn
    descending: bool = False


@dataclass(frozen=True)
class Segments:
    """Rows grouped by id, so that a kernel can give each group to one thread."""

    order: Words
    """The rows, by id and then as they came."""
    starts: Words
    """Where each id starts in `order`, and then where the last ends."""

    @property
    def count(self) -> int:
        return self.starts.count - 1

    def firsts(self, values: Words, stream: DeviceStream) -> Words:
        """Return the value of each segment's first row."""
        return picked(values, picked(self.order, self.starts.slice(0, self.count), stream), stream)


def _rank(form: int, offset: int, values: Longs, valid: Bytes, row: int) -> int:
    if not is_set(valid, row):
        return 1 if form == _NULLS else 0
    if form == _SIGNED:
        return values[row]
    if form == _UNSIGNED:
        return values[row] ^ INT_MIN
    if form == _FLOAT:
        return float_rank(float_key(values[row]))
    if form == _LENGTH:
        return values[2 * row + 1]
    chunk = 0
    if form == _CHUNK:
        for at in range(offset, offset + _CHUNK_BYTES):
            chunk = chunk << 8 | (bytes_at(values[2 * row])[at] if at < values[2 * row + 1] else 0)
    return chunk


@kernel
def rank_rows(
    count: int,
    tile: int,
    order: Longs,
    values: Longs,
    valid: Bytes,
    form: int,
    offset: int,
    flip: int,
    shift: int,
    mask: int,
    ranks: Longs,
    survey: Longs,
    changes: Bytes,
) -> None:
    """`ranks` gets a word for each row, and `survey` their least, their most, and whether any is out of `order`.

    `changes`, unless None, is set at each place in `order` whose rank is not that of the one before, and at both ends.
    """
    for first in range(thread_index() * tile, count, thread_count() * tile):
        least, most, descents, before = INT_MAX, INT_MIN, 0, 0
        for at in range(max(first - 1, 0), min(first + tile, count)):
            rank = (_rank(form, offset, values, valid, order[at]) ^ flip) >> shift & mask
            if at >= first:
                ranks[order[at]] = rank
                least, most, descents = min(least, rank), max(most, rank), descents | ((at > 0) & (rank < before))
                if address_of(changes) != 0:
                    changes[at] |= (at == 0) | (rank != before)
            before = rank
        if address_of(changes) != 0 and first == 0:
            changes[count] = 1
        atomic_min(survey, 0, least)
        atomic_max(survey, 1, most)
        atomic_max(survey, 2, descents)


@kernel
def sift_rows(
    step: int,
    count: int,
    ids: Longs,
    values: Longs,
    valid: Bytes,
    form: int,
    flip: int,
    k: int,
    bests: Longs,
    keep: Bytes,
) -> None:
    """An id's rows are dealt into `k` lots. A row that is behind the best of every lot has `k` rows ahead of it."""
    for at in range(thread_index(), count, thread_count()):
        if step == _FIND_BARS:
            for lot in range(at * k, at * k + k):
                bests[at * k] = max(bests[at * k], bests[lot])
            continue
        rank = _rank(form, 0, values, valid, at) ^ flip if is_set(valid, at) else INT_MAX
        if step == _FIND_BESTS:
            atomic_min(bests, ids[at] * k + multiply_high(at * GOLDEN, k), rank)
        else:
            keep[at] = rank <= bests[ids[at] * k]


def contenders(key: SortKey, k: int, ids: Words, id_count: int, stream: DeviceStream) -> Buffer:
    """Return a byte for each row, which is 0 only if `k` rows of its id sort strictly before it. No waiting."""
    bests, keep = numbered(INT_MAX, id_count * k, stream, step=0), stream.allocate(ids.count)
    source = ids.buffer, key.column.values, key.column.valid, _form(key.column.type), -key.descending
    for step, count in (_FIND_BESTS, ids.count), (_FIND_BARS, id_count), (_SIFT, ids.count):
        stream.launch(sift_rows, count, step, count, *source, k, bests.buffer, keep)
    return keep


def _form(type: pa.DataType) -> int:
    """Return the form of a value's most significant word."""
    if decoded(type) == pa.uint64():
        return _UNSIGNED
    return {Kind.STRING: _CHUNK, Kind.FLOAT: _FLOAT}.get(word_kind(type), _SIGNED)


class _Ranker:
    """The working memory of a sort: the order so far, and each row's rank in the word that is being sorted."""

    def __init__(self, count: int, stream: DeviceStream) -> None:
        self.order = numbered(0, count, stream)
        self.ranks = allocated(count, stream)
        self._stream = stream

    def survey(
        self, key: SortKey, word: tuple[int, int], part: tuple[int, int] = _WHOLE, changes: Buffer | None = None
    ) -> list[int]:
        stream, count, column = self._stream, self.order.count, key.column
        tile, survey = _GPU_TILE if stream.device.is_gpu else count, stream.write([INT_MAX, INT_MIN, 0])
        flip = -1 if key.descending and word[0] != _NULLS else 0
        source = self.order.buffer, column.values, column.valid, *word, flip, *part
        stream.launch(rank_rows, -(-count // tile), count, tile, *source, self.ranks.buffer, survey, changes)
        return stream.read(survey)

    def words(self, key: SortKey) -> Iterator[tuple[int, int]]:
        """Yield the form and offset of each of a key's words, from the least significant."""
        if (form := _form(key.column.type)) == _CHUNK:
            longest = self.survey(SortKey(key.column), (_LENGTH, 0))[1]
            yield _LENGTH, 0
            yield from ((_CHUNK, offset) for offset in reversed(range(0, longest, _CHUNK_BYTES)))
        else:
            yield form, 0
        if key.column.valid is not None:
            yield _NULLS, 0

    def sort(self, key: SortKey, word: tuple[int, int], part: tuple[int, int] = _WHOLE) -> None:
        least, most, disordered = self.survey(key, word, part)
        if disordered and most - least > INT_MAX:
            self.sort(key, word, _LOW_HALF)
            self.sort(key, word, _HIGH_HALF)
        elif disordered:
            count = self.order.count
            self.order = Words(
                sort_items(self.order.buffer, count, self.ranks.buffer, 1, least, most, self._stream), count
            )


def sort_rows(keys: Sequence[SortKey], count: int, stream: DeviceStream) -> Words:
    """Return the numbers of `count` rows by these keys, and then as they came. Waits for the stream."""
    ranker = _Ranker(count, stream)
    for key in reversed(keys) if count > 1 else ():
        for word in ranker.words(key):
            ranker.sort(key, word)
    return ranker.order


def changes_in(keys: Sequence[SortKey], order: Words, stream: DeviceStream) -> Buffer:
    """Return a byte for each place in an order of all rows, and one more: 1 at both ends, and where a key changes."""
    ranker, changes = _Ranker(order.count, stream), stream.filled(order.count + 1, 0 if order.count else 1)
    ranker.order = order
    for key in keys if order.count else ():
        for word in ranker.words(key):
            ranker.survey(key, word, changes=changes)
    return changes


def segments_of(ids: Words, stream: DeviceStream, then_by: Sequence[SortKey] = ()) -> Segments:
    """Group rows by id, each group in the order of `then_by`. Waits for the stream."""
    by_id = SortKey(ids.column)
    order = sort_rows([by_id, *then_by], ids.count, stream)
    return Segments(order, Words(*kept_rows(changes_in([by_id], order, stream), ids.count + 1, stream)))
