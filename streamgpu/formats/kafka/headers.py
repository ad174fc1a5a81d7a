"""Encodes the headers of outgoing messages."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.column import WORD_BYTES, WordColumn
from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.builder import nullable_views, write_field
from streamgpu.formats.kafka.layout import write_varint
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of

_LENGTH_BYTES = 5


@kernel
def write_headers(count: int, firsts: Longs, names: Longs, values: Longs, out: Bytes, sections: Longs) -> None:
    at = 0
    for row in range(count):
        start = at
        at = write_varint(out, at, firsts[row + 1] - firsts[row])
        for header in range(firsts[row], firsts[row + 1]):
            at = write_field(out, write_field(out, at, names, header), values, header)
        sections[2 * row], sections[2 * row + 1] = address_of(out) + start, at - start


def header_sections(firsts: NDArray[np.int64], names: pa.Array, values: pa.Array) -> WordColumn:
    """Return the bytes that end each record. `firsts` has the number of headers ahead of each, and then their total.

    `names` and `values` are large_binary arrays, and no name is null.
    """
    count = len(firsts) - 1
    out = HOST.allocate(_LENGTH_BYTES * (count + 2 * len(names)) + names.nbytes + values.nbytes)
    sections, fields = HOST.allocate(2 * count * WORD_BYTES), [nullable_views(names), nullable_views(values)]
    HOST.launch(write_headers, 1, count, HOST.upload(firsts), fields[0].values, fields[1].values, out, sections)
    return WordColumn(pa.binary(), sections, None, (out,))
