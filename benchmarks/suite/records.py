"""What the generators of input share."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

START_MS = 1_700_000_000_000
_BATCH_ROWS = 100_000


class Records(Protocol):
    """A frozen dataclass that describes an input file. The same fields always give the same lines."""

    events: int
    suffix: str

    def lines(self) -> Iterator[pa.StringArray]: ...


def batches(events: int) -> Iterator[np.ndarray]:
    """The events' numbers."""
    return (np.arange(first, min(first + _BATCH_ROWS, events)) for first in range(0, events, _BATCH_ROWS))


def text(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers).cast(pa.string())


def fixed_point(numbers: np.ndarray, places: int) -> pa.Array:
    whole, fraction = np.divmod(numbers, 10**places)
    return join(text(whole), ".", pc.utf8_lpad(text(fraction), places, "0"))


def chosen(random: np.random.Generator, choices: list[str], rows: int) -> pa.Array:
    return pa.array(choices).take(random.integers(0, len(choices), rows))


def join(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
