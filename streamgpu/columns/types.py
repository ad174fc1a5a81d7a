"""The types that a stream carries, and casts between types that lose nothing."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

_PLAIN_OF_VIEW = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType, pa.MapType


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema as a stream carries it: any value may be null, and there is no metadata.

    Dictionaries have indices of 32 bits at least, since batches are merged. Run-end encoding is undone, and so are
    views inside other types, since Arrow cannot pick rows out of either.
    """
    return pa.schema([(field.name, _plain(field.type)) for field in schema])


def _plain(type: pa.DataType) -> pa.DataType:
    if pa.types.is_run_end_encoded(type):
        return _plain(type.value_type)
    if pa.types.is_dictionary(type) and (type.index_type.bit_width < 32 or type.value_type in _PLAIN_OF_VIEW):
        return pa.dictionary(pa.int32(), _PLAIN_OF_VIEW.get(type.value_type, type.value_type), type.ordered)
    return _with_children(type, lambda child: _plain(_PLAIN_OF_VIEW.get(child, child)))


def _with_children(type: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    if pa.types.is_struct(type):
        return pa.struct([(field.name, change(field.type)) for field in type])
    if pa.types.is_map(type):
        return pa.map_(change(type.key_type), change(type.item_type), type.keys_sorted)
    if pa.types.is_fixed_size_list(type):
        return pa.list_(change(type.value_type), type.list_size)
    if _is_list(type):
        return (pa.list_ if pa.types.is_list(type) else pa.large_list)(change(type.value_type))
    return type


def decoded(type: pa.DataType) -> pa.DataType:
    """Return the type of a dictionary's values, or any other type as it is."""
    return type.value_type if pa.types.is_dictionary(type) else type


def underlying(type: pa.DataType) -> pa.DataType:
    """Return the type that holds a dictionary's or an extension type's values, or any other type as it is."""
    while isinstance(type, pa.DictionaryType | pa.BaseExtensionType):
        type = type.value_type if isinstance(type, pa.DictionaryType) else type.storage_type
    return type


def fields_of(type: pa.DataType) -> dict[str, pa.DataType] | None:
    """Return the fields of a `StructColumn` of this type, or None if it has none. A union's first is its type code."""
    type = underlying(type)
    if not isinstance(type, pa.StructType | pa.UnionType):
        return None
    fields = {"\0code": pa.int8()} if isinstance(type, pa.UnionType) else {}
    for place, field in enumerate(type):
        fields[f"\0{place}" if field.name in fields else field.name] = field.type
    return fields


def is_list_like(type: pa.DataType) -> bool:
    """Return whether it is a `ListColumn`'s type: any kind of list, or a map."""
    return isinstance(underlying(type), _LISTS)


def element_type(type: pa.DataType) -> pa.DataType:
    """Return the type of a list's elements, or the struct of a map's key and value."""
    return underlying(type).field(0).type


def leaves(type: pa.DataType) -> Iterator[pa.DataType]:
    """Yield the types that have none inside them."""
    if type.num_fields == 0:
        yield type
    for index in range(type.num_fields):
        yield from leaves(type.field(index).type)


def cast_exactly(array: pa.Array, type: pa.DataType, *, picking: bool = False) -> pa.Array:
    """Arrow's safe cast, but ArrowInvalid also for a float made infinite, or a field dropped unless `picking`."""
    if pa.types.is_run_end_encoded(array.type) and array.type != type:
        array = pc.run_end_decode(array)
    if array.type == type:
        return array
    cast = array.cast(type)
    _compare(array, cast, picking)
    return cast


def _compare(before: pa.Array, after: pa.Array, picking: bool) -> None:
    if pa.types.is_struct(before.type) and pa.types.is_struct(after.type):
        for field in before.type:
            if after.type.get_field_index(field.name) >= 0:
                _compare(pc.struct_field(before, [field.name]), pc.struct_field(after, [field.name]), picking)
            elif not picking:
                raise pa.ArrowInvalid(f'{after.type} has no field "{field.name}"')
    elif _is_list(before.type) and _is_list(after.type):
        _compare(before.flatten(), after.flatten(), picking)
    elif pa.types.is_floating(before.type) and pa.types.is_floating(after.type):
        infinite = [pc.is_inf(each.cast(pa.float64())).true_count for each in (before, after)]
        if infinite[0] != infinite[1]:
            raise pa.ArrowInvalid(f"a value is too large for {after.type}")


def _is_list(type: pa.DataType) -> bool:
    return bool(pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type))
