"""For formats that Arrow decodes, whose calls fail as a whole: finds the bad rows, so that they cost no others."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.types import cast_exactly
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.base import Rows

OVERLONG_PAYLOAD_BYTES = 1024
"""How much is kept of a record that is over the limit."""

_SPLIT = 8


class Rejects:
    """The bad rows of one chunk. A row's first reason is the one that it keeps."""

    def __init__(self, rows: int) -> None:
        self.good = np.ones(rows, np.bool_)
        self.skipped = 0
        self._rows: list[Rows] = []
        self._reasons: list[pa.Array] = []

    def add(self, rows: Rows, *parts: str | pa.Array) -> None:
        """The reason is `parts` joined, each a string or an array with a value for each of `rows`."""
        if len(rows):
            texts = [part if isinstance(part, str) else part.cast(pa.string()) for part in parts]
            new = self.good[rows]
            self._reasons.append(pc.binary_join_element_wise(*texts, pa.repeat("", len(rows)), "").filter(new))
            self._rows.append(rows[new])
            self.good[rows] = False

    def add_elements(self, elements: "Rejects", firsts: Rows) -> None:
        """Make a row bad if one of its elements is. `firsts` has where each row's elements start, in order."""
        if elements._rows:
            rows = np.searchsorted(firsts, np.concatenate(elements._rows), "right") - 1
            rows, first = np.unique(rows, return_index=True)
            self.add(rows, pa.concat_arrays(elements._reasons).take(first))

    def skip(self, rows: Rows) -> None:
        """Drop those of `rows` that are good, with no blame."""
        self.skipped += int(self.good[rows].sum())
        self.good[rows] = False

    def first_reason(self) -> str | None:
        return next((reasons[0].as_py() for reasons in self._reasons if len(reasons)), None)

    def result(self, stream: DeviceStream) -> tuple[Buffer | None, Rows, pa.Array | None]:
        """Return the batch's `keep`, the bad rows in order, and their reasons."""
        if not self._rows:
            return stream.upload(self.good.view(np.uint8)) if self.skipped else None, np.empty(0, np.int64), None
        rows = np.concatenate(self._rows)
        order = np.argsort(rows)
        return stream.upload(self.good.view(np.uint8)), rows[order], pa.concat_arrays(self._reasons).take(order)


def cast_each(array: pa.Array, type: pa.DataType) -> tuple[pa.Array, Rows]:
    """Cast safely. Return the result, null where a value does not convert, and those rows.

    A part that fails is split and tried again, so the calls grow with the bad rows, and each row is seen a few times.
    """
    parts: list[pa.Array] = []
    bad: list[int] = []
    spans = [(0, len(array))]
    while spans:
        start, count = spans.pop()
        part = array.slice(start, count)
        try:
            # A slice of a list still has all of its values, and the cast would look at them.
            parts.append(cast_exactly(pa.concat_arrays([part]) if array.type.num_fields else part, type, picking=True))
        except pa.ArrowInvalid:
            if count <= 1:
                parts.append(pa.nulls(count, type))
                bad.extend(range(start, start + count))
                continue
            step, stop = -(-count // _SPLIT), start + count
            spans += [(first, min(step, stop - first)) for first in reversed(range(start, stop, step))]
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts), np.array(bad, np.int64)
