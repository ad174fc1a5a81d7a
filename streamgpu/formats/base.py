"""How spouts hand the engine undecoded chunks, so that reading and decoding run on every core.

Their partitions' `poll` returns a `Chunk` in place of a record batch. It is called under a lock, so it only decides
which bytes come next. `Decoder.decode` does the rest, for many chunks of one partition at once and in any order.
A user's spout reaches this through `EncodedSpout`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch
from streamgpu.core.spout import Spout
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel

MAX_RECORD_BYTES = 16 << 20
MAX_NESTING = 128

Rows = NDArray[np.int64]
_NO_ROWS: Rows = np.empty(0, np.int64)


class ListsTooLargeError(Exception):
    """The error of a decoder whose records' lists would take more than the room it was given. It decoded nothing."""


class Chunk:
    """A run of whole records, not yet decoded and perhaps not yet read. Its partition stays open until it is."""

    nbytes: int
    """Its size in the input, in the unit of `Spout.total_input_bytes`."""


@dataclass(slots=True)
class Decoded:
    """A decoded chunk: its columns, and what is needed to report its bad records."""

    batch: Batch
    """The wanted columns, in order, with a row for each record. Bad and skipped records are rows that are not kept."""
    records: int
    """What it adds to `rows_read`: the good, the bad and the skipped. A file's blank lines are none of these."""
    payloads: Callable[[Rows], pa.Array]
    """The records' bytes as a binary array, for any ascending rows: a row can still be rejected for its time."""
    origins: Callable[[Rows, int], pa.Array]
    """Where the rows came from, as strings, given the sum of `span` over the partition's earlier chunks."""
    span: int = 0
    """How many lines (or rows) of its partition it covers, where origins are numbered by them."""
    skipped: int = 0
    """Tombstones and empty messages."""
    bad_rows: Rows = field(default_factory=lambda: _NO_ROWS)
    """In ascending order."""
    reasons: pa.Array | None = None
    """A string for each of `bad_rows`."""
    maskable: bool = True
    """False if a payload may hold a secret with no name beside it, as a CSV row may. It is then never shown."""
    rest: Callable[[], "Decoded"] | None = None
    """Decodes the next part of a chunk that has turned out too large for one batch. A part may have no rows.

    It is called only once the earlier chunks of the partition have been decoded to their ends.
    """

    def parts(self) -> Iterator["Decoded"]:
        """Yield this part and then the others, each decoded when it is asked for."""
        part = self
        yield part
        while part.rest is not None:
            yield (part := part.rest())


class Decoder(ABC):
    """The decoder of one spout's chunks, for one task. Making one is cheap, and touches no input."""

    name: str
    """What it does, for `explain`: "decode JSON"."""
    on_device: bool
    """Whether it decodes in kernels on the stream's device. If not, it returns Arrow columns."""
    partition_bytes = 0
    """About what it keeps for each partition that it is part of the way through."""

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        """Return the kernels that an ordinary chunk launches on the stream, to compile ahead and for `explain`."""
        return ()

    @abstractmethod
    def decode(self, chunk: Any, stream: DeviceStream) -> Decoded:
        """Decode one of its spout's chunks. A bad record never raises; an unreadable input is a ConnectorError."""


class DecodingSpout(Spout):
    """A spout whose partitions return chunks."""

    @abstractmethod
    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        """`wanted` is `schema` less the columns and struct fields that the topology does not use. It may be empty."""


def numbered(prefix: str, numbers: Rows) -> pa.Array:
    """Return origins such as "record 17": `prefix`, and then each of `numbers`."""
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def value_bytes(array: pa.LargeBinaryArray) -> pa.Buffer:
    """Return an array's values back to back, with no copy."""
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return data[bounds[0] : bounds[-1]]
