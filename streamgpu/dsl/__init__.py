"""`Topology` and `Stream`, with which users build a logical plan. The planner chooses how it runs."""

import pyarrow as pa

from streamgpu.expr.host import json


def _decode_json(texts: pa.Array, type: pa.DataType) -> pa.Array:
    """Imported on demand, to keep start-up short."""
    from streamgpu.formats.json.decoder import check_type, decode_texts

    check_type(type)
    return decode_texts(texts, type)


json.decoder = _decode_json
