"""An arena holds little more than its strings, whatever the size of the batches that bring them."""

import pyarrow as pa
import pytest

from streamgpu.columns.batch import Batch
from streamgpu.devices.cpu import HOST
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import numbered


@pytest.mark.parametrize("batch_kb", [300, 1400, 2100, 2800, 5000])
def test_little_of_a_chunk_is_wasted(batch_kb):
    texts = pa.record_batch({"s": [f"{number:01000}" for number in range(batch_kb)]})
    store, batches = RowStore(texts.schema, HOST), 40_000 // batch_kb
    for _ in range(batches):
        last = store.append(Batch.from_arrow(texts))
    assert store.held_bytes - store.records.size < 1.2 * batches * texts.nbytes
    for first in 0, last:
        assert store.take(numbered(first, batch_kb, HOST)).to_arrow(HOST) == texts
