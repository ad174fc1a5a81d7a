"""Reads and writes JSON in a column of text. The codecs are in a higher layer, so the DSL gives them to this module."""

from collections.abc import Callable

import pyarrow as pa

decoder: Callable[[pa.Array, pa.DataType], pa.Array]
"""Gives null where the text is null or cannot be read as the type."""
encoder: Callable[[pa.Array], pa.Array]
"""Gives the JSON text of each value, which for a null is `null`."""


def decode(texts: pa.Array, type: pa.DataType) -> pa.Array:
    return decoder(texts, type)  # noqa: F821 (the DSL sets it)


def encode(values: pa.Array) -> pa.Array:
    return encoder(values)  # noqa: F821
