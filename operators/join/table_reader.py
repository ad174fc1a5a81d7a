"""Reads a lookup table from a spout that is in no topology: whole at first, and then whatever has arrived."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.core.blame import Blame
from streamgpu.core.errors import DataError
from streamgpu.core.spout import Partition, Spout
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.arrow import decode_arrow_in_parts
from streamgpu.formats.base import Chunk, Decoded, DecodingSpout

_WAIT_SECONDS = 0.005
_CHUNKS_AT_ONCE = 16


class TableReader:
    """A reader of a lookup table's spout.

    Its batches have a row for each record. A row that is not kept is a tombstone or an empty message.
    """

    def __init__(self, bolt: str, spout: Spout, wanted: pa.Schema, stream: DeviceStream) -> None:
        self._blame = Blame(f'the table of bolt "{bolt}"')
        self._spout = spout
        self._wanted = wanted
        self._stream = stream
        self._decoder = spout.make_decoder(wanted) if isinstance(spout, DecodingSpout) else None
        self._open: dict[str, Partition] = {}
        self._spans: dict[str, int] = {}

    def load(self) -> Iterator[Batch]:
        """Yield all that is there now. This waits for the spout, since a row looked up sooner could miss its match."""
        self.close()
        with self._blame:
            names = list(self._spout.partitions())
        for name in names:
            partition, done = self._start(name), False
            while not done:
                decoded = self._poll(name)
                if decoded is not None:
                    yield from self._batches(name, decoded)
                with self._blame:
                    at_end = partition.lag() == 0 or (decoded is None and partition.caught_up())
                    done = partition.finished() or (at_end and not self._spout.bounded)
                if decoded is None and not done:
                    time.sleep(_WAIT_SECONDS)
            if self._spout.bounded and not self._spout.changes_in_place:
                self.close()

    def is_outdated(self) -> bool:
        """Whether the table must be loaded again. Once another task has closed the reader, it cannot tell."""
        with self._blame:
            opened = self._open.values()
            return self._spout.changes_in_place and (not opened or any(each.is_outdated() for each in opened))

    def changes(self) -> Iterator[Batch]:
        """Yield a bounded amount of what has arrived since, with no waiting."""
        with self._blame:
            names = list(self._spout.partitions())
        for name in names:
            if name not in self._open:
                self._start(name)
            for _ in range(_CHUNKS_AT_ONCE):
                if (decoded := self._poll(name)) is None:
                    break
                yield from self._batches(name, decoded)

    def close(self) -> None:
        with self._blame, ExitStack() as stack:
            while self._open:
                stack.callback(self._open.popitem()[1].close)

    def _start(self, name: str) -> Partition:
        with self._blame:
            self._open[name], self._spans[name] = self._spout.open(name, None), 0
        return self._open[name]

    def _poll(self, name: str) -> Decoded | None:
        with self._blame:
            chunk = self._open[name].poll(self._stream.batch_bytes)
            if not isinstance(chunk, Chunk):
                return None if chunk is None else decode_arrow_in_parts(chunk, self._wanted, name, self._stream)
            assert self._decoder is not None
            return self._decoder.decode(chunk, self._stream)

    def _batches(self, name: str, decoded: Decoded) -> Iterator[Batch]:
        parts = decoded.parts()
        while True:
            with self._blame:
                if (part := next(parts, None)) is None:
                    return
                if len(part.bad_rows) and part.reasons is not None:
                    origin = part.origins(part.bad_rows[:1], self._spans[name])[0]
                    raise DataError(
                        f"a bad record at {origin}: {part.reasons[0]}\n"
                        "Rows would be joined wrongly without it, so it cannot be set aside. Mend it, or the schema."
                    )
            self._spans[name] += part.span
            yield part.batch
