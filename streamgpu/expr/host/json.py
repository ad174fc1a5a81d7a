"""Reads JSON in a column of text. The decoder is in the layer above this one, so the DSL gives it to this module."""

from collections.abc import Callable

import pyarrow as pa

decoder: Callable[[pa.Array, pa.DataType], pa.Array]
"""Gives null where the text is null or cannot be read as the type."""


def decode(texts: pa.Array, type: pa.DataType) -> pa.Array:
    return decoder(texts, type)  # noqa: F821 (the DSL sets it)
