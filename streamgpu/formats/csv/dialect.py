"""How one CSV file is written: what its header shows, what the user said, and what a sample of its cells shows.

A column's type is inferred from that sample. Whatever another type would alter is kept as text.
"""

import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.core.errors import ConnectorError
from streamgpu.formats.base import Rows
from streamgpu.formats.csv.convert import convert
from streamgpu.formats.options import TextOptions
from streamgpu.formats.spellings import (
    DATE_ADVICE,
    DAY_OR_MONTH,
    DECIMAL_ADVICE,
    UNSURE,
    Readings,
    counts_as_times,
    counts_from_zero,
    infer_time_type,
    iso_times,
    needs_mark,
    needs_order,
    plain_numbers,
    shown_marks,
    shown_order,
    unit_advice,
)

LIKE_NULL = r"(?i)^\s*(?:#?n/?a|null|none|nil|\\N|[-?.]|--)\s*$"
NULL_ADVICE = "if it stands for no value, add it to null_values="

_types = pa.types
_QUOTED_FRACTION = re.compile(rb',(?<=\d,)\d+"')
_AMOUNT = r"^\s*(?:[-+(]?\p{Sc} ?-?\d[\d., ]*\)?|[-+]?\d[\d., ]*(?:\p{Sc}|%))\s*$"
_SERIAL = re.compile(r"[3-5]\d{4}")
"""The days from 1900 to a date between 1982 and 2064."""
_FRACTION_OR_THOUSANDS = r"^\s*[-+]?[1-9]\d{{0,2}}{}\d{{3}}\s*$"
_FEW_FILES = 8
_MOST_DIGITS = 38
_log = logging.getLogger("streamgpu")

_NUMBER = r"^[-+]?\d*\.?\d*(?:[eE][-+]?\d+)?$"
_TIME = r"^\d{4}-\d\d-\d\d"

# Each is tried if every cell has its shape, and chosen if every cell converts.
_CANDIDATES = (
    (r"-?\d+", pa.int64()),
    (r"(?i)-?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf|infinity)", pa.float64()),
    (r"-?\d+(?:\.0+)?", pa.int64()),  # Too large for a float.
    (r"(?i)true|false", pa.bool_()),
)


@dataclass
class Dialect:
    """The conventions of one CSV file: its header, its delimiter, and how it spells numbers and dates."""

    path: str
    header: Sequence[str]
    delimiter: str
    padded: bool
    """Whether the header has a space after every delimiter, so that the spaces around a cell are not its own."""
    options: TextOptions
    warned: set[str]
    """Shared by a spout's files, so that each thing is said once."""
    start: bytes | bytearray = b""
    """The file's first few kilobytes."""
    sample: Callable[[], Mapping[str, pa.Array]] = dict
    """The first cells of the columns that may be numbers or dates. A clean file is never asked for them."""
    readings: Readings | None = None
    """Shared by a spout's files. None for messages."""
    keeps_na: bool = False
    """Whether NA is text in a column of text."""
    has_only_text: bool = True
    """Whether all the spout's columns are text, so that a row of nothing but "" may be meant as it stands."""

    @property
    def is_file(self) -> bool:
        return self.readings is not None

    @property
    def quoting(self) -> bool:
        return self.options.quoting is not False

    @property
    def text_nulls(self) -> list[str]:
        """The cells that are null in a column of any type, unless they are quoted."""
        return [""] if self.keeps_na else self.options.nulls

    def mark(self, name: str) -> str | None:
        """The column's decimal mark, if it is known."""
        mark = self.options.decimal or self._shown[0].get(name)
        if mark == "," and not self.may_have_commas:  # Or cells that had been read as plain would have been misread.
            return None
        return mark or (UNSURE if self.delimiter == ";" else None)

    def convert(self, field: pa.Field, cells: pa.Array, *, exact: bool) -> tuple[pa.Array, Rows]:
        """Return the values, and the rows whose cells do not convert. Plain cells are read at no extra cost."""
        name, type = field.name, field.type
        if _is_number(type) and self.may_have_commas and self.mark(name) in (",", UNSURE):
            self.note_reading(field, cells)
            return convert(self.numbers(name, self.without_nulls(cells), exact=exact), type, exact=exact)
        if _types.is_timestamp(type) and len(cells) and _SERIAL.fullmatch(cells[0].as_py() or ""):
            self.warn(f'has five-digit numbers in column "{name}". They are times in 1970, not a spreadsheet\'s dates')
        values, bad = convert(cells, type, exact=exact)
        if not len(bad):
            return values, bad
        again = self.without_nulls(cells.take(bad))
        self.note_reading(field, again)
        if _is_number(type):
            again = self.numbers(name, again, exact=exact)
        elif _is_time(type):
            again = self.times(name, again)
            again = counts_as_times(again, type) if not exact and self._counts_from_zero(field) else again
        mended, still_bad = convert(again, type, exact=exact)
        if len(still_bad) == len(bad):
            return values, bad
        places = np.arange(len(cells))
        places[bad] = len(cells) + np.arange(len(bad))
        return pa.concat_arrays([values, mended]).take(places), bad[still_bad]

    def advice(self, field: pa.Field, cells: pa.Array) -> pa.Array:
        """For each cell that does not convert, the option that may settle it, or nothing."""
        advice = pc.if_else(pc.match_substring_regex(cells, LIKE_NULL), f"; {NULL_ADVICE}", "")
        if _is_number(field.type) and not self.options.decimal:
            return pc.if_else(needs_mark(cells), f"; {DECIMAL_ADVICE}", advice)
        if _types.is_timestamp(field.type):
            advice = pc.binary_join_element_wise(advice, unit_advice(cells, field.type), "")
        if _is_time(field.type) and not self.options.date_order:
            return pc.if_else(needs_order(cells), f"; {DATE_ADVICE}", advice)
        return advice

    def note_reading(self, field: pa.Field, cells: pa.Array) -> None:
        """Tell the spout's other files how this one reads the first of `cells` that another could read differently."""
        if self.readings is None or (self.path, field.name) in self.readings.noted:
            return
        if _is_time(field.type) and not self.options.date_order:
            reading, doubtful = self._shown[1].get(field.name), DAY_OR_MONTH
        elif _is_number(field.type) and not self.options.decimal:
            reading = self.mark(field.name)
            reading, doubtful = reading or ".", _FRACTION_OR_THOUSANDS.format("[.,]" if reading else "[.]")
        else:
            return
        if reading not in (None, UNSURE) and len(found := cells.filter(pc.match_substring_regex(cells, doubtful))):
            self.readings.note(self.path, field.name, str(reading), found[0].as_py())

    def warn(self, problem: str) -> None:
        if problem not in self.warned:
            self.warned.add(problem)
            _log.warning('"%s" %s.', self.path, problem)

    def numbers(self, name: str, cells: pa.Array, *, exact: bool) -> pa.Array:
        return plain_numbers(cells, self.mark(name), spaces=not exact)

    def times(self, name: str, cells: pa.Array) -> pa.Array:
        given = self.options.date_order
        return iso_times(cells, given or self._shown[1].get(name), short_years=given is not None)

    def unpadded(self, cells: pa.Array) -> pa.Array:
        """A quote after a space did not open its cell, so it is still there."""
        trimmed = pc.ascii_trim(cells, " \t")
        unquoted = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
        nulls = pc.and_(pc.is_in(trimmed, pa.array(self.text_nulls)), pc.not_equal(trimmed, cells))
        quoted = pc.match_substring_regex(cells, r'^ +"(?:[^"]|"")*" *$')
        return pc.if_else(quoted, unquoted, pc.if_else(nulls, None, trimmed))

    def without_nulls(self, cells: pa.Array) -> pa.Array:
        """Outside text, they are null in quotes and among spaces too."""
        return pc.if_else(pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(self.options.nulls)), None, cells)

    @functools.cached_property
    def _counts_from_zero(self) -> Callable[[pa.Field], bool]:
        sample = self.sample  # The cache must not hold the dialect that holds it.

        @functools.cache
        def counts(field: pa.Field) -> bool:
            cells = sample().get(field.name) if _types.is_timestamp(field.type) else None
            return cells is not None and counts_from_zero(cells, field.type)

        return counts

    @functools.cached_property
    def may_have_commas(self) -> bool:
        return self.options.decimal == "," or self.delimiter != "," or bool(_QUOTED_FRACTION.search(self.start))

    @functools.cached_property
    def _shown(self) -> tuple[dict[str, str | None], dict[str, str | None]]:
        """A column whose own numbers show no mark has that of the others, if they agree."""
        sample = self.sample()
        marks = {name: shown_marks(cells) or set() for name, cells in sample.items()}
        of_all = set().union(*marks.values())
        chosen = {name: min(own or of_all) if len(own or of_all) == 1 else None for name, own in marks.items()}
        return chosen, {name: shown_order(cells) for name, cells in sample.items()}


def _is_number(type: pa.DataType) -> bool:
    return bool(_types.is_integer(type) or _types.is_floating(type) or _types.is_decimal(type))


def _is_time(type: pa.DataType) -> bool:
    return bool(_types.is_timestamp(type) or _types.is_date(type))


def infer_column(name: str, samples: Sequence[tuple[Dialect, pa.Array]]) -> pa.DataType:
    """`samples` has each file's cells. Raise where they are numbers or dates that can be read in two ways.

    To find how one file spells its values takes many calls. Plain spellings, and text, show without asking them all.
    """
    samples = [(dialect, cells) for dialect, cells in samples if cells.null_count < len(cells)]
    if len(samples) > _FEW_FILES:
        pooled = samples[0][0].without_nulls(pc.unique(pa.chunked_array([cells for _, cells in samples])))
        in_doubt = pc.any(pc.match_substring_regex(pooled, _FRACTION_OR_THOUSANDS.format("[.]"))).as_py()
        is_plain = not any(each.options.decimal == "," or (in_doubt and each.may_have_commas) for each, _ in samples)
        if is_plain and (type := infer_type(pa.chunked_array([pooled]))) != pa.string():
            return type
        few = samples[:: len(samples) // _FEW_FILES]
        has_values = any(dialect.without_nulls(cells).null_count < len(cells) for dialect, cells in few)
        if has_values and _infer_as_spelt(name, few) == pa.string():
            return pa.string()
    type = _infer_as_spelt(name, samples)
    for dialect, cells in samples if len(samples) > 1 else ():
        dialect.note_reading(pa.field(name, type), cells)
    return type


def _infer_as_spelt(name: str, samples: Sequence[tuple[Dialect, pa.Array]]) -> pa.DataType:
    samples = [(dialect, pc.unique(dialect.without_nulls(pc.unique(cells))).drop_null()) for dialect, cells in samples]
    numbers = [dialect.numbers(name, cells, exact=True) for dialect, cells in samples]
    type = infer_type(pa.chunked_array(numbers, pa.string()))
    if type != pa.string():
        for dialect, cells in samples:
            if dialect.delimiter == dialect.mark(name) and not dialect.options.decimal:  # "1,2" may be a list.
                _refuse(dialect, name, cells.filter(pc.match_substring(cells, ",")), DECIMAL_ADVICE)
        return type
    times = [dialect.times(name, cells) for dialect, cells in samples]
    if pa.types.is_temporal(type := infer_type(pa.chunked_array(times, pa.string()))):
        return type
    for (dialect, cells), as_numbers, as_times in zip(samples, numbers, times, strict=True):
        read = pc.or_(pc.match_substring_regex(as_numbers, _NUMBER), pc.match_substring_regex(as_times, _TIME))
        unread = cells.filter(pc.invert(read))
        if not dialect.options.date_order and not needs_order(unread).false_count:
            _refuse(dialect, name, unread, DATE_ADVICE)
        if dialect.mark(name) in (None, UNSURE) and not needs_mark(unread).false_count:
            _refuse(dialect, name, unread.filter(pc.match_substring_regex(unread, "[.,]")), DECIMAL_ADVICE)
        if len(unread) and not pc.match_substring_regex(unread, _AMOUNT).false_count:
            way = "to compute with it, take the symbol off with .str.replace(), and cast it"
            dialect.warn(f'has amounts such as "{unread[0].as_py():.40}" in column "{name}", so that is text; {way}')
        elif 0 < 2 * len(unread) < len(cells):
            like_null = pc.match_substring_regex(unread, LIKE_NULL)[0].as_py()
            way = NULL_ADVICE if like_null else "to have such rows rejected, give schema="
            dialect.warn(f'has "{unread[0].as_py():.40}" among the values of column "{name}", so that is text; {way}')
    return pa.string()


def _refuse(dialect: Dialect, name: str, cells: pa.Array, advice: str) -> None:
    if len(cells):
        raise ConnectorError(
            f'In "{dialect.path}", column "{name}" has "{cells[0].as_py():.40}", which can be read in more than one '
            f"way: {advice}, or schema= to keep it as text."
        )


def infer_type(sample: pa.ChunkedArray) -> pa.DataType:
    cells = pc.unique(pc.ascii_trim(pc.unique(sample).drop_null(), " \t"))
    cells = cells.filter(pc.invert(pc.is_in(cells, pa.array(["", "NA"]))))
    if not len(cells):
        return pa.string()
    for shape, type in _CANDIDATES:
        if pc.all(pc.match_substring_regex(cells, f"^(?:{shape})$")).as_py():
            values, bad = convert(cells, type, exact=True)
            # A column that has only words such as "Nan" and "INF" is text.
            if not len(bad) and (type != pa.float64() or pc.any(pc.is_finite(values)).as_py()):
                return type
    return _decimal_type(cells) or infer_time_type(cells) or pa.string()


def _decimal_type(cells: pa.Array) -> pa.DataType | None:
    """Return a type for fractions that a float would round, if one holds them all."""
    parts = pc.extract_regex(cells, r"^-?(?P<whole>0|[1-9]\d*)(?:\.(?P<fraction>\d+))?$")
    if parts.null_count:
        return None
    whole, scale = (pc.max(pc.binary_length(parts.field(part))).as_py() for part in ("whole", "fraction"))
    return pa.decimal128(_MOST_DIGITS, scale) if scale and whole + scale <= _MOST_DIGITS else None
