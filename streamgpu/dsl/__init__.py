"""`Stream` and its calls, with which users build a logical plan. The planner chooses how it runs."""

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.host import json


def _decode_json(texts: pa.Array, type: pa.DataType) -> pa.Array:
    """Imported on demand, to keep start-up short."""
    from streamgpu.formats.json.decoder import check_type, decode_texts

    check_type(type)
    return decode_texts(texts, type)


def _encode_json(values: pa.Array) -> pa.Array:
    from streamgpu.formats.json.encoder import JsonEncoder

    batch = pa.record_batch({"": values})
    objects = JsonEncoder(batch.schema).encode(batch, newline=False)
    return pc.binary_slice(objects, len('{"":'), -1).view(pa.large_string())


json.decoder, json.encoder = _decode_json, _encode_json
