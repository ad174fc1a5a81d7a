"""Gives a typed message's values the types of the columns that they go to, and never changes what one means."""

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import Kind, kind_of
from streamgpu.columns.types import decoded
from streamgpu.formats.rejects import Rejects, cast_each

types = pa.types


def is_list(type: pa.DataType) -> bool:
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def fits(source: pa.DataType, target: pa.DataType) -> bool:
    """Arrow would also parse text as numbers and cut times down to dates. A field that `source` lacks is null."""
    source, target = decoded(source), decoded(target)
    if source == target or types.is_null(source):
        return True
    if types.is_struct(source) and types.is_struct(target):
        shared = (field for field in target if source.get_field_index(field.name) >= 0)
        return all(fits(source.field(field.name).type, field.type) for field in shared)
    if types.is_map(source) and types.is_map(target):
        return fits(source.key_type, target.key_type) and fits(source.item_type, target.item_type)
    if is_list(source) and is_list(target):
        return fits(source.value_type, target.value_type)
    return _family(target) in _GOES_TO.get(_family(source), ())


def fit(array: pa.Array, type: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
    """`array` has a value for each of the rows of `rejects`. One that does not fit becomes null, and its row bad."""
    if array.type == type:
        return array
    if fits(array.type, type):
        try:
            fitted, bad = cast_each(_widened(array, type), type)
            fitted.validate()  # Arrow's cast can cut a nested list of the null type short.
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError, pa.ArrowInvalid):
            pass  # Arrow has no such cast, which is reported below like any other mismatch.
        else:
            rejects.add(bad, f'column "{path}" has a value that does not fit {type}')
            return fitted
    rejects.add(np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False)), mismatch(path, array.type, type))
    return pa.nulls(len(array), type)


def mismatch(path: str, source: object, target: pa.DataType) -> str:
    return f'column "{path}" is {target}, but the message has {source} there'


def _widened(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Arrow makes times only of integers of their own width, and decimals only if any such integer would fit."""
    if types.is_integer(array.type) and types.is_decimal(type):
        return array.cast(pa.decimal128(20, 0))
    narrow = types.is_integer(array.type) and array.type.bit_width < 64
    return array.cast(pa.int64()) if narrow and _family(type) in ("timestamp", "duration") else array


def _family(type: pa.DataType) -> str | None:
    if kind_of(type) is Kind.STRING or types.is_fixed_size_binary(type):
        return "text"
    if types.is_decimal(type) and not 0 <= type.scale <= type.precision:
        return None  # A damaged Arrow message can claim any scale, and Arrow's cast then crashes.
    names = "integer", "floating", "decimal", "timestamp", "duration", "date", "time"
    return next((name for name in names if getattr(types, f"is_{name}")(type)), None)


_GOES_TO: dict[str | None, tuple[str, ...]] = {
    "text": ("text",),
    "integer": ("integer", "floating", "decimal", "timestamp", "duration"),
    "floating": ("floating",),
    "decimal": ("decimal", "floating"),
    "timestamp": ("timestamp", "integer"),
    "duration": ("duration",),
    "date": ("date", "timestamp"),
    "time": ("time",),
}
