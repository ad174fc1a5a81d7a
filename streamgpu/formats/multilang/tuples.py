"""Rows as Storm's tuples, which are JSON arrays. Their values are written and read as a JSON file's are."""

import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.formats.json.encoder import JsonEncoder
from streamgpu.formats.messages import joined

_AROUND_VALUE = len('{"":'), -len("}")


def encode_tuples(batch: pa.RecordBatch) -> list[bytes]:
    parts: list[pa.Array | bytes] = [pa.repeat(pa.scalar(b"[", pa.large_binary()), batch.num_rows)]
    for index, column in enumerate(batch.columns):
        alone = pa.record_batch([column], names=[""])
        objects = JsonEncoder(alone.schema).encode(alone, newline=False)
        parts += [b"," if index else b"", pc.binary_slice(objects, *_AROUND_VALUE)]
    return list(joined(*parts, b"]").to_pylist())


def as_record(values: object, names: Sequence[str]) -> bytes | None:
    """Return a JSON object for the decoder, or None if there is not one value for each name."""
    if not isinstance(values, list) or len(values) != len(names):
        return None
    return json.dumps(dict(zip(names, values, strict=True))).encode()


def wrong_length(names: Sequence[str]) -> str:
    return f"a tuple must have one value for each of {', '.join(names)}"
