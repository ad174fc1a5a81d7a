"""Chooses a CSV column's type from a sample of its cells, keeping as text whatever another type would alter."""

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.formats.csv.convert import convert

_ZONED = r"(?i):.*[-+z]"

# Each is tried if every cell has its shape, and chosen if every cell converts.
_CANDIDATES = (
    (r"-?\d+", pa.int64()),
    (r"(?i)-?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf|infinity)", pa.float64()),
    (r"(?i)true|false", pa.bool_()),
    (r"\d{4}-\d\d-\d\d", pa.date32()),
    (r"\d{4}-\d\d-\d\d[^.]*(?:\.\d{1,6}0*(?:\D.*)?)?", pa.timestamp("us")),
    (r"\d{4}-\d\d-\d\d.*", pa.timestamp("ns")),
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
