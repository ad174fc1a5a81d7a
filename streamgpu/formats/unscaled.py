"""Decimals that are written as the big-endian bytes of an unscaled integer, as Avro and Kafka Connect write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.column import Kind, kind_of
from streamgpu.formats.base import Rows
from streamgpu.formats.rejects import Rejects, cast_each

_BYTES, _DIGITS = 32, 76
_LEAST_SCALE = -38


def from_unscaled(unscaled: pa.Array, scales: int | Rows, type: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
    """Return a column of `type`: decimals, integers, floats or text. `scales` may have one for each value.

    A value that does not fit exactly becomes null, and its row bad. Only a float may round it.
    """
    rows = len(unscaled)
    present = unscaled.is_valid().to_numpy(zero_copy_only=False)
    integers, fitting = _little_endian(unscaled.cast(pa.large_binary()))
    scales = np.broadcast_to(scales, rows)
    fitting &= present & (scales >= _LEAST_SCALE) & (scales <= _DIGITS)
    result = pa.nulls(rows, type)
    for scale in np.unique(scales[fitting]).tolist():
        bitmap = pa.py_buffer(np.packbits(fitting & (scales == scale), bitorder="little"))
        values = pa.Array.from_buffers(pa.decimal256(_DIGITS, scale), rows, [bitmap, integers])
        # Arrow's cast of a decimal to a float is not rounded correctly, and its cast of text is.
        values = values if kind_of(type) in (None, Kind.INT) else values.cast(pa.string())
        result = pc.coalesce(cast_each(values, type)[0], result)
    lost = present & result.is_null().to_numpy(zero_copy_only=False)
    rejects.add(np.flatnonzero(lost), f'column "{path}" has a value that does not fit {type}')
    return result


def _little_endian(array: pa.Array) -> tuple[pa.Buffer, np.ndarray]:
    """Return the integers in 32 bytes each, and which of them fit in those."""
    lengths = pc.binary_length(array).fill_null(0).to_numpy()
    out = np.zeros((len(array), _BYTES), np.uint8)
    if not lengths.any():
        return pa.py_buffer(out.reshape(-1)), lengths == 0
    _, offsets, data = array.buffers()
    starts, text = np.frombuffer(offsets, np.int64, len(array), 8 * array.offset), np.frombuffer(data, np.uint8)
    signs = np.where(lengths > 0, text.take(starts, mode="clip") >> 7, 0).astype(np.uint8) * np.uint8(0xFF)
    out[:] = signs[:, None]
    for place in range(min(int(lengths.max()), _BYTES)):
        out[:, place] = np.where(place < lengths, text.take(starts + lengths - 1 - place, mode="clip"), signs)
    fitting = out[:, -1] >> 7 == signs >> 7
    if (lengths > _BYTES).any():  # A fixed type pads with the sign, so the bytes ahead of the last 32 must be all that.
        heads = starts + np.maximum(lengths - _BYTES, 0)
        for sign in 0, 0xFF:
            others = np.concatenate(([0], np.cumsum(text != sign)))
            fitting &= (signs != sign) | (others[heads] == others[starts])
    return pa.py_buffer(out.reshape(-1)), fitting
