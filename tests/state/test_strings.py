"""A table's strings are hashed and compared by their ends first, and every byte must still count."""

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, thread_count, thread_index
from streamgpu.state.strings import hash_string, same_string, view_of


@kernel
def compare_all(count: int, views: Longs, hashes: Longs, same: Longs) -> None:
    for row in range(thread_index(), count, thread_count()):
        hashes[row] = hash_string(view_of(views, row), 7)
        for other in range(count):
            same[row * count + other] = same_string(view_of(views, row), view_of(views, other))


def test_strings_of_any_length_differ_by_any_byte(stream):
    distinct = [bytes(size) for size in range(27)]
    distinct += [bytes(at) + b"\x80" + bytes(size - at - 1) for size in range(27) for at in range(size)]
    texts = distinct + distinct[::-1]  # So each is there twice, between other neighbours.
    count = len(texts)
    column = Batch.from_arrow(pa.record_batch({"text": texts})).words(("text",), stream)
    hashes, same = stream.allocate(8 * count), stream.allocate(8 * count * count)
    stream.launch(compare_all, count, count, column.values, hashes, same)
    hashes, same = stream.download_array(hashes), stream.download_array(same).reshape(count, count)
    expected = np.array([[ours == theirs for theirs in texts] for ours in texts])
    assert (same == expected).all() and ((hashes[:, None] == hashes) == expected).all()
