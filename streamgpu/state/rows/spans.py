"""Expands matches into pairs a bounded piece at a time, so that a hot key costs no more memory than any other."""

from collections.abc import Iterator

from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, address_of, longs_at, thread_count, thread_index
from streamgpu.primitives.scan import prefix_sums, read_total
from streamgpu.state.words import NO_ROW, Words, allocated

_GPU_TILE = 16


@kernel
def expand_spans(
    first: int, count: int, tile: int, spans: int, each: int, offsets: Longs, starts: Longs, owners: Longs, items: Longs
) -> None:
    """Write pairs `first` to `first + count`. Work is shared out by pair, so threads do as much whatever the skew."""
    for begin in range(thread_index() * tile, count, thread_count() * tile):
        span, high = 0, spans
        while high - span > 1:
            middle = (span + high) >> 1
            if offsets[middle] <= first + begin:
                span = middle
            else:
                high = middle
        for at in range(begin, min(begin + tile, count)):
            while offsets[span + 1] <= first + at:
                span += 1
            owners[at] = span if each == 1 else span // each
            if address_of(starts) == 0:
                items[at] = first + at - offsets[span]
            else:
                items[at] = longs_at(starts[span])[first + at - offsets[span]] if starts[span] != 0 else NO_ROW


class Spans:
    """The matches of some probe rows, called owners, as `each` runs of row numbers for each owner.

    The runs must stay where they are in memory while this is used.
    """

    def __init__(self, starts: Words | None, counts: Words, stream: DeviceStream, each: int = 1) -> None:
        """A start is the address of the first item, or 0 for items that are all `NO_ROW`. Waits for the stream.

        With no `starts`, each run's items are 0, 1, 2 and so on.
        """
        self._starts, self._spans, self._each, self._stream = starts, counts.count, each, stream
        self._offsets = prefix_sums(counts.buffer, counts.count, stream)
        self.total = read_total(self._offsets, counts.count, stream)

    def pairs(self, most: int) -> Iterator[tuple[Words, Words]]:
        """Yield owners and their items, in order, at most `most` at a time."""
        for first in range(0, self.total, most):
            yield self._piece(first, min(most, self.total - first))

    def all_pairs(self) -> tuple[Words, Words]:
        return self._piece(0, self.total)

    def _piece(self, first: int, count: int) -> tuple[Words, Words]:
        stream = self._stream
        tile = _GPU_TILE if stream.device.is_gpu else max(count, 1)
        owners, items = allocated(count, stream), allocated(count, stream)
        spans = self._spans, self._each, self._offsets, self._starts.buffer if self._starts else None
        stream.launch(expand_spans, -(-count // tile), first, count, tile, *spans, owners.buffer, items.buffer)
        return owners, items
