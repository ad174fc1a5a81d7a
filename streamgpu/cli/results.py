"""Shows a query's result: as a table, which on a terminal is redrawn as the result changes, or as lines of JSON.

A value is only ever text here. It is escaped, and is never read as markup.
"""

import json
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.live import Live
from rich.text import Text

from streamgpu.cli.sources import print_as_json
from streamgpu.columns.batch import OP
from streamgpu.core.errors import StateLimitError
from streamgpu.core.sizes import format_size
from streamgpu.core.terminal import escape_line
from streamgpu.dsl.stream import Stream
from streamgpu.expr.types import NUMBERS, Family, family_of
from streamgpu.formats.json.encoder import JsonEncoder
from streamgpu.state.rows.weights import rows_left

Order = Sequence[tuple[str, bool, bool]]
"""Columns, each with whether it descends and whether its nulls come first."""

MOST_BYTES = 256 << 20
"""Of an updating result, all of whose rows must be kept, since any may be retracted."""
_LEAST_WAITING_BYTES = 1 << 20
_WIDEST_CELL = 60
_REDRAWS_A_SECOND = 4
_FRAME_LINES = 5


class ResultView:
    """The rows of a result so far. One thread adds batches, and another may look.

    Of a result that only adds rows it keeps the first `most_rows`, or if that has no end, the latest.
    """

    def __init__(self, schema: pa.Schema, is_updating: bool, is_bounded: bool, order: Order, most_rows: int) -> None:
        self._is_updating, self._is_bounded, self._order, self._most_rows = is_updating, is_bounded, order, most_rows
        self._rows = schema.empty_table()
        self._waiting: list[pa.RecordBatch] = []
        self._count = self._waiting_bytes = 0
        self._lock = threading.Lock()

    def add(self, batch: pa.RecordBatch) -> None:
        with self._lock:
            self._waiting.append(batch)
            self._count += batch.num_rows
            self._waiting_bytes += batch.nbytes
            if self._waiting_bytes > max(self._rows.nbytes, _LEAST_WAITING_BYTES):
                self._apply()
                if self._rows.nbytes > MOST_BYTES:
                    raise StateLimitError(
                        f"The result is over {format_size(MOST_BYTES)}, which is too large to show. Add a LIMIT, or "
                        "INSERT it into a table."
                    )

    def _apply(self) -> None:
        rows = pa.Table.from_batches([*self._rows.to_batches(), *self._waiting], self._rows.schema)
        self._waiting, self._waiting_bytes = [], 0
        if self._is_updating:
            left = rows_left(rows)
            self._rows, self._count = left.append_column(rows.field(OP), _inserts(left, rows)), left.num_rows
        else:
            first = 0 if self._is_bounded else max(rows.num_rows - self._most_rows, 0)
            self._rows = rows.take(pa.array(range(first, min(first + self._most_rows, rows.num_rows)), pa.int64()))

    def current(self) -> tuple[pa.Table, int]:
        """Return the rows that are kept, in order, and how many the result has."""
        with self._lock:
            if self._waiting:
                self._apply()
            rows, count = self._rows, self._count
        return (_sorted(rows.drop_columns(OP), self._order) if self._is_updating else rows), count

    def lines(self, most_rows: int, status: str = "") -> list[str]:
        rows, count = self.current()
        is_tail, shown = not (self._is_updating or self._is_bounded), min(most_rows, rows.num_rows)
        which = f", of which these are the {'last' if is_tail else 'first'} {shown:,}" * (shown < count)
        footer = f"{count:,} row{'s' * (count != 1)}{which}.{status}"
        return [*_lines(rows.slice(rows.num_rows - shown if is_tail else 0, shown)), footer]


def _inserts(left: pa.Table, changes: pa.Table) -> pa.Array:
    return pa.repeat("insert", left.num_rows).cast(changes.field(OP).type)


def _sorted(rows: pa.Table, order: Order) -> pa.Table:
    """After the query's own order come its columns in turn, so that rows keep their places between draws."""
    plain = [(each.name, False, True) for each in rows.schema]
    keys: dict[str, tuple[Any, str]] = {}
    for name, descending, nulls_first in (*order, *plain):
        if family_of(type := rows.field(name).type) not in (Family.OTHER, Family.NULL):
            column = rows[name].cast(type.value_type) if pa.types.is_dictionary(type) else rows[name]
            keys.setdefault(f"null {name}", (column.is_null(), "descending" if nulls_first else "ascending"))
            keys.setdefault(f"value {name}", (column, "descending" if descending else "ascending"))
    columns, ways = {name: key[0] for name, key in keys.items()}, [(name, key[1]) for name, key in keys.items()]
    return rows.take(pc.sort_indices(pa.table(columns), ways)) if keys else rows


def _cells(column: pa.ChunkedArray) -> list[str]:
    """The encoder of JSON can spell any value, where Python has no object for some."""
    batch = pa.record_batch({"": column.combine_chunks()})
    texts = JsonEncoder(batch.schema, "flink-sql").encode(batch, newline=False).to_pylist()
    values = (text[len('{"":') : -1].decode() for text in texts)
    return [_cell("NULL" if each == "null" else json.loads(each) if each[0] == '"' else each) for each in values]


def _cell(text: str) -> str:
    text = escape_line(text[: 2 * _WIDEST_CELL])
    return text if cell_len(text) <= _WIDEST_CELL else set_cell_size(text, _WIDEST_CELL - 1) + "…"


def _lines(rows: pa.Table) -> list[str]:
    columns = []
    for field, column in zip(rows.schema, rows.columns, strict=True):
        title, *cells = texts = [_cell(field.name), *_cells(column)]
        width, is_number = max(map(cell_len, texts)), family_of(field.type) in NUMBERS
        gaps = ((text, " " * (width - cell_len(text))) for text in (title, "-" * width, *cells))
        columns.append([gap + text if is_number else text + gap for text, gap in gaps])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def show_table(rows: pa.Table, format: str) -> None:
    if format == "json":
        print_as_json(rows.schema, rows.to_batches())
    else:
        print("\n".join(_lines(rows)), flush=True)


def show_result(
    batches: Generator[pa.RecordBatch, None, None], stream: Stream, order: Order, format: str, most_rows: int
) -> None:
    """Run the query until it ends or is interrupted. Its rows so far are shown in either case."""
    is_updating, is_bounded = stream._port.is_updating, stream._port.time.bounded
    with closing(batches):
        if format == "json" and not (is_updating and is_bounded):
            return print_as_json(stream.schema, batches)
        view = ResultView(stream.schema, is_updating, is_bounded, order, most_rows)
        try:
            with _redrawing(view, most_rows) if format == "table" and sys.stdout.isatty() else nullcontext():
                for batch in batches:
                    view.add(batch)
        except KeyboardInterrupt:
            if format == "table":
                print("\n".join(view.lines(most_rows, " The query was stopped.")), flush=True)
            raise
    if format == "json":
        return show_table(view.current()[0], format)
    return print("\n".join(view.lines(most_rows)), flush=True)


def _redrawing(view: ResultView, most_rows: int) -> Live:
    console = Console()

    def frame() -> Text:
        fitting = max(min(most_rows, console.height - _FRAME_LINES), 1)
        return Text("\n".join(view.lines(fitting, " Ctrl-C stops.")), no_wrap=True, overflow="ellipsis")

    return Live(console=console, get_renderable=frame, refresh_per_second=_REDRAWS_A_SECOND, transient=True)
