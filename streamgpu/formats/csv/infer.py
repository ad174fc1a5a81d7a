"""Chooses a CSV column's type from a sample of its cells, keeping as text whatever another type would alter."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.core.errors import ConnectorError
from streamgpu.formats.csv.convert import convert
from streamgpu.formats.csv.dialect import LIKE_NULL, NULL_ADVICE, Dialect
from streamgpu.formats.spellings import DATE_ADVICE, DECIMAL_ADVICE, UNSURE, needs_mark, needs_order

_ZONED = r"(?i):.*[-+z]"
_NUMBER = r"^[-+]?\d*\.?\d*(?:[eE][-+]?\d+)?$"
_TIME = r"^\d{4}-\d\d-\d\d"

# Each is tried if every cell has its shape, and chosen if every cell converts.
_CANDIDATES = (
    (r"-?\d+", pa.int64()),
    (r"(?i)-?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf|infinity)", pa.float64()),
    (r"-?\d+(?:\.0+)?", pa.int64()),  # Too large for a float.
    (r"(?i)true|false", pa.bool_()),
    (r"\d{4}-\d\d-\d\d", pa.date32()),
    (r"\d{4}-\d\d-\d\d[^.]*(?:\.\d{1,6}0*(?:\D.*)?)?", pa.timestamp("us")),
    (r"\d{4}-\d\d-\d\d.*", pa.timestamp("ns")),
)


def infer_column(name: str, samples: Sequence[tuple[Dialect, pa.Array]]) -> pa.DataType:
    """`samples` has each file's cells. Raise where they are numbers or dates that can be read in two ways."""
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
        if 0 < 2 * len(unread) < len(cells):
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
                zoned = pa.types.is_timestamp(type) and pc.any(pc.match_substring_regex(cells, _ZONED)).as_py()
                return pa.timestamp(type.unit, "UTC") if zoned else type
    return pa.string()
