"""The functions of `ColumnCall`s: those that make, open or search structs and lists, with no visit to the host."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import (
    WORD_BYTES,
    ArrowColumn,
    Column,
    Kind,
    ListColumn,
    StructColumn,
    WideColumn,
    WordColumn,
    word_kind,
)
from streamgpu.columns.convert import on_device, pack, to_arrow
from streamgpu.columns.lists import flatten
from streamgpu.columns.packing import both
from streamgpu.columns.select import take_columns, take_or_null
from streamgpu.columns.types import underlying
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.expr import regex
from streamgpu.expr.host.strings import group_spans
from streamgpu.expr.rows import elements
from streamgpu.expr.rows.regex import find_groups, put_groups
from streamgpu.expr.types import INT64

# Each takes a batch of its arguments, which are named "0", "1" and so on.


def _open(args: Batch, stream: DeviceStream, place: int = 0) -> WordColumn | StructColumn | ListColumn | WideColumn:
    return on_device(args.columns[str(place)], args.rows, args.keep, stream)


def _lists(args: Batch, stream: DeviceStream) -> ListColumn:
    lists = _open(args, stream)
    assert isinstance(lists, ListColumn)
    return lists


def field(args: Batch, stream: DeviceStream, name: str) -> Column:
    if isinstance(column := args.columns["0"], ArrowColumn) and pa.types.is_struct(column.type):
        return ArrowColumn(pc.struct_field(column.array, [name]))
    struct = _open(args, stream)
    assert isinstance(struct, StructColumn)
    return struct.fields[name]


def struct(args: Batch, stream: DeviceStream, type: pa.DataType) -> Column:
    return StructColumn(type, dict(zip(type.names, args.columns.values(), strict=True)))


def nulls(args: Batch, stream: DeviceStream) -> Column:
    """Return integers that are null where the argument is."""
    return WordColumn(INT64, stream.filled(args.rows * WORD_BYTES), _open(args, stream).valid)


def packed(args: Batch, stream: DeviceStream) -> Column:
    """Return bytes that are equal only where the values are."""
    return replace(args.words(("0",), stream), type=pa.binary())


def ranges(args: Batch, stream: DeviceStream, type: pa.DataType) -> Column:
    """Return the place of each list's first element and its length, as a pair of words."""
    lists = _lists(args, stream)
    return WideColumn(type, lists.ranges, lists.valid)


def with_ranges(args: Batch, stream: DeviceStream, type: pa.DataType) -> Column:
    """Return the lists with the `ranges` of the second argument, which lie within their own."""
    pairs = _open(args, stream, 1)
    assert isinstance(pairs, WideColumn)
    return ListColumn(type, pairs.values, _lists(args, stream).elements, pairs.valid)


def element(args: Batch, stream: DeviceStream) -> Column:
    """Return the elements at the places in the second argument. A place that is negative or null gives null."""
    places = args.words(("1",), stream)
    wanted = both(places.valid, args.keep, args.rows, stream)
    return take_or_null(_lists(args, stream).elements, places.values, wanted, args.rows, stream)


def map_part(args: Batch, stream: DeviceStream, place: int, type: pa.DataType) -> Column:
    """Return the lists of the maps' keys, or with a `place` of 1 their values."""
    maps = _lists(args, stream)
    return ListColumn(type, maps.ranges, _entries(maps.elements, place), maps.valid)


def _entries(entries: Column, place: int) -> Column:
    if isinstance(entries, ArrowColumn):
        return ArrowColumn(entries.array.field(place))
    assert isinstance(entries, StructColumn)
    return list(entries.fields.values())[place]


def _form(type: pa.DataType) -> int:
    if underlying(type) == pa.uint64():
        return elements.UNSIGNED
    return {Kind.INT: elements.SIGNED, Kind.FLOAT: elements.FLOAT, Kind.STRING: elements.STRING}[word_kind(type)]


def _search(args: Batch, stream: DeviceStream, goal: int, by_key: bool) -> tuple[ListColumn, Column, Buffer]:
    """Return the lists, their elements in order, and the place among those of each list's find."""
    lists, rows = _lists(args, stream), args.rows
    flat = flatten(lists, rows, args.keep, stream)
    among = pack(_entries(flat.elements, 0) if by_key else flat.elements, flat.count, None, stream)
    wanted = args.words(("1",), stream) if goal == elements.EQUAL else among
    places = stream.allocate(rows * WORD_BYTES)
    given = _form(among.type), among.values, among.valid, goal, wanted.values, wanted.valid
    stream.launch(elements.search_lists, rows, rows, flat.offsets, *given, places)
    return lists, flat.elements, places


def found(args: Batch, stream: DeviceStream, goal: int, by_key: bool = False) -> Column:
    """Return each list's least or largest element, or `by_key` each map's value for the second argument."""
    _, entries, places = _search(args, stream, goal, by_key)
    return take_or_null(_entries(entries, 1) if by_key else entries, places, None, args.rows, stream)


def place_of(args: Batch, stream: DeviceStream) -> Column:
    """Return a number that is negative where the list lacks the second argument."""
    lists, _, places = _search(args, stream, elements.EQUAL, False)
    return WordColumn(INT64, places, lists.valid)


def totals(args: Batch, stream: DeviceStream, type: pa.DataType) -> Column:
    """Return a struct of each list's sum, and its count of elements that are not null."""
    lists, rows, sum_type = _lists(args, stream), args.rows, type.field("sum").type
    flat = flatten(lists, rows, args.keep, stream)
    numbers = on_device(flat.elements, flat.count, None, stream)
    assert isinstance(numbers, WordColumn | WideColumn)
    form = elements.WIDE if isinstance(numbers, WideColumn) else _form(numbers.type)
    sums = stream.allocate(rows * WORD_BYTES * (1 if form == elements.FLOAT else 2))
    counts = stream.allocate(rows * WORD_BYTES)
    stream.launch(elements.sum_lists, rows, rows, flat.offsets, form, numbers.values, numbers.valid, sums, counts)
    total = (WordColumn if form == elements.FLOAT else WideColumn)(sum_type, sums, lists.valid)
    return StructColumn(type, {"sum": total, "count": WordColumn(INT64, counts, lists.valid)}, lists.valid)


def groups(
    args: Batch, stream: DeviceStream, pattern: str, count: int, wanted: Sequence[int], type: pa.DataType
) -> Column:
    """Return a struct of some of a compiled pattern's `count` groups, which are views of the text. Group 0 counts."""
    texts, rows, program = args.words(("0",), stream), args.rows, regex.compiled(pattern)
    assert program is not None
    views, flags = stream.allocate(2 * count * rows * WORD_BYTES), stream.allocate(count * rows)
    left, words = stream.filled((1 + rows) * WORD_BYTES), stream.upload(np.frombuffer(program.words, np.int64))
    given = args.keep, texts.values, texts.valid, words, int(program.anchored), int(program.ascii_only), count
    stream.launch(find_groups, rows, rows, *given, views, flags, left)
    if undecided := stream.read(left.slice(0, WORD_BYTES))[0]:
        chosen = left.slice(WORD_BYTES, undecided * WORD_BYTES)
        hard = take_columns({"": replace(texts, type=pa.large_string())}, chosen, undecided, stream)[""]
        spans = stream.upload(group_spans(to_arrow(hard, undecided, stream), pattern).ravel())
        stream.launch(put_groups, undecided * count, undecided, chosen, count, spans, rows, texts.values, views, flags)
    size = 2 * rows * WORD_BYTES
    fields: dict[str, Column] = {
        each.name: WordColumn(each.type, views.slice(at * size, size), flags.slice(at * rows, rows), texts.owners)
        for each, at in zip(type, wanted, strict=True)
    }
    return StructColumn(type, fields, texts.valid)
