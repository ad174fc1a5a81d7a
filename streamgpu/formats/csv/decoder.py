"""Scanned CSV records to columns. Arrow splits the well-formed ones into cells, which are then converted."""

import codecs
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import ArrowColumn, Column, Kind, kind_of
from streamgpu.core.errors import ConnectorError, EngineError
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Rows
from streamgpu.formats.csv.dialect import Dialect
from streamgpu.formats.csv.scan import (
    CELLS,
    END,
    EXTRA_LINE,
    FAULT,
    FAULT_CELL,
    LINE_FEED,
    LINES,
    RETURN,
    STRAY_QUOTE,
    CsvRecords,
)
from streamgpu.formats.options import ENCODING_ADVICE
from streamgpu.formats.rejects import OVERLONG_PAYLOAD_BYTES, Rejects

_SHOWN_CHARACTERS = 40
QUOTING_ADVICE = "if quotes are plain text in this file, give quoting=False"
_TWO_CAPITALS = re.compile("[A-Z]{2}")
_FAULTS = {
    STRAY_QUOTE: "a quote opens the cell, and none closes it just before a delimiter or a line end",
    EXTRA_LINE: "a line ends outside quotes, though a message must hold just one record",
}


@dataclass(slots=True)
class CsvRows:
    """The result of decoding a chunk of CSV, with a row for each record. Blank lines have no row."""

    batch: Batch
    lines: Rows
    """The line that each row starts on, from 0."""
    bad_rows: Rows
    reasons: pa.Array | None
    payloads: Callable[[Rows], pa.Array]


class CsvDecoder:
    """The decoder of scanned CSV records into columns."""

    def __init__(self, schema: pa.Schema, inferred_note: str | None, max_record_bytes: int) -> None:
        """`inferred_note` ends the reason for a value that contradicts an inferred schema; None for a given one."""
        self._schema = schema
        self._inferred_note = inferred_note
        self._max_record_bytes = max_record_bytes

    def decode(self, records: CsvRecords, dialect: Dialect, stream: DeviceStream, first_line: int = 1) -> CsvRows:
        text = _Text(records, dialect, self._max_record_bytes)
        if dialect.is_file and dialect.options.quoting is None and (line := text.swallowed_lines()) is not None:
            raise ConnectorError(
                f"The quote that opens a cell at {dialect.path}:{first_line + line} is closed only on a later line, "
                "and the lines between look like rows. Give quoting=False if quotes are plain text in this file, or "
                "quoting=True if that is one cell."
            )
        rejects = text.check()
        parsed = np.flatnonzero(rejects.good)
        # Each row's place among those parsed, where some were not.
        places = pa.array(np.cumsum(rejects.good) - 1, mask=~rejects.good) if len(parsed) < text.rows else None
        columns: dict[str, Column] = {}
        for field, cells in zip(self._schema, self._cells(text, parsed, dialect), strict=True):
            if (
                cells.null_count
                and kind_of(field.type) is Kind.STRING
                and dialect.options.null_values is None
                and not dialect.keeps_na
            ):
                _warn_of_na_as_code(field.name, cells, text, parsed, dialect)
            values, bad = dialect.convert(field, cells, exact=self._inferred_note is not None)
            if len(bad):
                refused = cells.take(bad)
                shown = pc.utf8_slice_codeunits(refused, 0, _SHOWN_CHARACTERS)
                problem = f'" does not convert to {field.type}'
                advice = dialect.advice(field, refused)
                rejects.add(parsed[bad], f'column "{field.name}": "', shown, problem, advice, self._inferred_note or "")
            columns[field.name] = ArrowColumn(values if places is None else values.take(places))
        keep, bad_rows, reasons = rejects.result(stream)
        return CsvRows(Batch(text.rows, columns, keep), text.first_lines, bad_rows, reasons, text.payloads)

    def sample(self, records: CsvRecords, dialect: Dialect) -> dict[str, pa.Array]:
        """Return the cells of the well-formed records, as strings."""
        text = _Text(records, dialect, self._max_record_bytes)
        cells = self._cells(text, np.flatnonzero(text.check().good), dialect)
        return dict(zip(self._schema.names, cells, strict=True))

    def _cells(self, text: "_Text", rows: Rows, dialect: Dialect) -> list[pa.Array]:
        places = {name: place for place, name in enumerate(dialect.header)}
        cells = _split(text.joined(rows), len(rows), dialect, [places[name] for name in self._schema.names])
        return list(map(dialect.unpadded, cells)) if dialect.padded else cells


class _Text:
    """The records of a chunk that are not blank."""

    def __init__(self, records: CsvRecords, dialect: Dialect, max_record_bytes: int) -> None:
        self._dialect, columns = dialect, len(dialect.header)
        self._data, words = records.data, records.words
        self._max_record_bytes = max_record_bytes
        data = np.frombuffer(self._data, np.uint8)
        ends = np.minimum(words[END], len(data))
        starts, first_lines = np.append(0, ends[:-1]), np.append(0, words[LINES, :-1])
        stops = ends - (data[ends - 1] == LINE_FEED)
        stops -= (stops > starts) & (data[stops - 1] == RETURN)  # Of a CRLF, or alone.
        filled = stops > starts
        if columns > 1 and len(lone := np.flatnonzero(filled & (words[CELLS] == 1))):
            spaces = pc.match_substring_regex(_ranges(self._data, starts[lone], stops[lone]), r"^[ \t]+$")
            filled[lone] = ~spaces.to_numpy(zero_copy_only=False)
        if dialect.options.skip_empty_rows is not False:
            filled &= stops - starts + 1 != words[CELLS]
            if columns > 1:
                filled[self._padded_or_quoted_blanks(starts, stops, filled)] = False
        kept = slice(None) if filled.all() else filled
        self._starts, self._stops, self._ends = starts[kept], stops[kept], ends[kept]
        self._words = words[:, kept]
        self.first_lines = first_lines[kept]
        self.rows = len(self._starts)

    def _padded_or_quoted_blanks(self, starts: Rows, stops: Rows, filled: NDArray[np.bool_]) -> Rows:
        """Return the empty rows of writers that put a space after each delimiter, or that quote every cell."""
        dialect, data = self._dialect, np.frombuffer(self._data, np.uint8)
        gap = re.escape(dialect.delimiter)
        forms = [f" *(?:{gap} *)+", *[f'""(?:{gap}"")+'] * (dialect.quoting and not dialect.has_only_text)]
        may_be = np.zeros(256, np.bool_)
        may_be[list(b' "' + dialect.delimiter.encode())] = True
        rows = np.flatnonzero(filled & may_be[data[starts]])
        rows = rows[may_be[data[starts[rows] + 1 - (stops[rows] - starts[rows] < 2)]]]
        if not len(rows):
            return rows
        blank = pc.match_substring_regex(_ranges(self._data, starts[rows], stops[rows]), f"^(?:{'|'.join(forms)})$")
        return rows[np.flatnonzero(blank.to_numpy(zero_copy_only=False))]

    def check(self) -> Rejects:
        """Reject the records that are not well-formed, whichever columns are wanted."""
        header = self._dialect.header
        rejects, words, limit = Rejects(self.rows), self._words, self._max_record_bytes
        overlong = np.flatnonzero(self._stops - self._starts > limit)
        rejects.add(overlong, f"the record is larger than the limit of {limit} bytes")
        for fault, problem in _FAULTS.items():
            if len(rows := np.flatnonzero(words[FAULT] == fault)):
                names = pa.array([*(f'column "{name}"' for name in header), "past the last column"])
                advice = f"; {QUOTING_ADVICE}" * (fault == STRAY_QUOTE and self._dialect.is_file)
                rejects.add(rows, names.take(np.minimum(words[FAULT_CELL, rows], len(header))), f": {problem}{advice}")
        if len(rows := np.flatnonzero(words[CELLS] != len(header))):
            cells, lines = words[CELLS, rows], words[LINES, rows] - self.first_lines[rows]
            lacking = pa.array([*(f', so column "{name}" is missing' for name in header), ""])
            rejects.add(
                rows,
                f"the header has {len(header)} {'cell' if len(header) == 1 else 'cells'} and this record has ",
                pa.array(cells),
                lacking.take(np.minimum(cells, len(header))),
                pc.if_else(lines > 1, "; it spans several lines, perhaps through a stray quote", ""),
            )
        self._check_utf8(header, rejects)
        return rejects

    def swallowed_lines(self) -> int | None:
        """Return the first line of a record whose lines look like rows of their own, joined by two stray quotes.

        A cell seldom holds tabs, so there two full lines are enough. With another delimiter, each line must have
        the header's count of cells. That is enough from three lines of three cells, and below it they must all start
        with a number too.
        """
        delimiter, gaps = self._dialect.delimiter.encode(), len(self._dialect.header) - 1
        lines = self._words[LINES] - self.first_lines
        if not gaps or not len(rows := np.flatnonzero(lines >= 2)):
            return None
        texts = _ranges(self._data, self._starts[rows], self._stops[rows])
        counts = pc.count_substring(texts, delimiter).to_numpy()
        suspects = counts >= 2 * gaps
        if delimiter != b"\t":
            numbered = rf"^(?:\d+{re.escape(self._dialect.delimiter)}[^\r\n]*(?:\r\n?|\n|$))+$"
            all_numbered = pc.match_substring_regex(texts, numbered).to_numpy(zero_copy_only=False)
            suspects = (counts == lines[rows] * gaps) & (all_numbered | ((lines[rows] >= 3) & (gaps >= 2)))
        for suspect in np.flatnonzero(suspects):
            widths = [line.count(delimiter) for line in texts[suspect].as_py().splitlines()]
            if widths[0] == gaps and (delimiter == b"\t" or set(widths) == {gaps}):
                return int(self.first_lines[rows[suspect]])
        return None

    def joined(self, rows: Rows) -> pa.Buffer:
        """Return the rows' bytes back to back, with their line endings."""
        if (self._ends[rows] - self._starts[rows]).sum() == self._data.size:
            return self._data
        taken = _ranges(self._data, self._starts[rows], self._ends[rows])
        return taken.buffers()[2][: taken.total_values_length]

    def payloads(self, rows: Rows) -> pa.Array:
        starts, stops = self._starts[rows], self._stops[rows]
        kept = min(OVERLONG_PAYLOAD_BYTES, self._max_record_bytes)
        stops = np.where(stops - starts > self._max_record_bytes, starts + kept, stops)
        return _ranges(self._data, starts, stops).cast(pa.binary())

    def _check_utf8(self, header: Sequence[str], rejects: Rejects) -> None:
        if _is_utf8(self._data):
            return
        wrong = np.flatnonzero(np.frombuffer(self._data, np.uint8) != np.frombuffer(_mended(self._data), np.uint8))
        rows = np.unique(np.searchsorted(self._ends, wrong, side="right"))
        rows = rows[rejects.good[rows]]
        data, everything = self.joined(rows), range(len(header))
        before, after = (_split(text, len(rows), self._dialect, everything) for text in (data, _mended(data)))
        encoding = self._dialect.options.encoding or "UTF-8"
        for name, cells, mended in zip(header, before, after, strict=True):
            changed = pc.not_equal(cells, mended).fill_null(False).to_numpy(zero_copy_only=False)
            rejects.add(rows[changed], f'column "{name}": the text is not {encoding}; {ENCODING_ADVICE}')


def _warn_of_na_as_code(name: str, cells: pa.Array, text: _Text, rows: Rows, dialect: Dialect) -> None:
    """R writes NA for a null, but among codes of two letters it may be Namibia, or North America."""
    problem = f'has NA among the codes in column "{name}". It is read as null; to keep it, give null_values=[]'
    if problem in dialect.warned or cells.null_count == len(cells):
        return
    if _TWO_CAPITALS.fullmatch(cells[pc.index(cells.is_valid(), True).as_py()].as_py()):
        literal = replace(dialect, options=replace(dialect.options, null_values=[]))
        if _split(text.joined(rows), len(rows), literal, [dialect.header.index(name)])[0].null_count < cells.null_count:
            dialect.warn(problem)


def _split(data: pa.Buffer, rows: int, dialect: Dialect, wanted: Sequence[int]) -> list[pa.Array]:
    """Return the wanted cells of well-formed records as unchecked strings, null where empty or NA and not quoted."""
    if not rows or not wanted:
        return [pa.array([], pa.string()) for _ in wanted]
    if data[:3].to_pybytes() == codecs.BOM_UTF8:  # Arrow would drop it, though it is not at the file's start.
        data = pa.py_buffer(b"\n" + data.to_pybytes())
    names = [str(place) for place in wanted]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=data.size + 1, column_names=list(map(str, range(len(dialect.header))))
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter, quote_char=dialect.quoting and '"', newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=names,
            null_values=dialect.text_nulls,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    if table.num_rows != rows:
        raise EngineError(f"Arrow found {table.num_rows} CSV records where the scanner found {rows}")
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _ranges(data: pa.Buffer, starts: Rows, stops: Rows) -> pa.Array:
    """Copy out ascending ranges that do not overlap."""
    offsets = np.append(np.column_stack([starts, stops]), data.size)
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), data])
    return with_gaps.take(np.arange(0, len(with_gaps), 2))


def _is_utf8(data: pa.Buffer) -> bool:
    offsets = pa.py_buffer(np.array([0, data.size], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, data]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _mended(data: pa.Buffer) -> pa.Buffer:
    """Put a question mark in place of each byte that is not UTF-8."""
    return pa.py_buffer(str(data, errors="surrogateescape").encode(errors="replace"))
