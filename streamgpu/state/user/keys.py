"""Reads the keys that a bolt passes to its state, and checks them against its grouping."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import Batch, Path
from streamgpu.columns.conform import as_array
from streamgpu.columns.types import cast_exactly
from streamgpu.core.errors import BoltError
from streamgpu.core.groupings import Grouping
from streamgpu.devices.cpu import HOST
from streamgpu.kernels.kernel import Kernel
from streamgpu.state.partition import KeyPartitioner
from streamgpu.state.user.call import BoltCall
from streamgpu.state.user.paging import index_kernels
from streamgpu.state.user.types import stored_type

KEY = "key:"
"""Starts the stored name of a key's column, which ends in its place in the grouping."""

Inputs = Sequence[tuple[str, Grouping]]
"""The name and the grouping of each of a bolt's inputs."""


def why_unkeyed(inputs: Inputs) -> str | None:
    """Return what keeps a bolt with these inputs from having keys, if anything does."""
    first_name, first = inputs[0]
    for name, grouping in inputs:
        if grouping.kind != "fields":
            return f'fields_grouping() on every input, and "{name}" has a {grouping}'
        if grouping.keys != dict(inputs)[name].keys:  # The task could not tell which key a row came by.
            return f'one grouping for each stream, and "{name}" has two. Put a select() in front of one'
        try:
            types = list(map(stored_type, grouping.key_types))
        except pa.ArrowNotImplementedError:
            return f'keys with no union or list view in them, and "{name}" is grouped by one'
        if types != list(map(stored_type, first.key_types)):
            return (
                f'keys of the same types on every input, and "{first_name}" is grouped by '
                f'({", ".join(map(str, first.key_types))}) but "{name}" by ({", ".join(map(str, grouping.key_types))})'
            )
    return None


class KeyColumns:
    """The key columns of a bolt's state. It converts a user's keys, and checks that this task owns them."""

    def __init__(self, inputs: Inputs, call: BoltCall, task: int, owners: Sequence[int]) -> None:
        first = inputs[0][1]
        self.declared = pa.schema(zip(map(".".join, first.keys), first.key_types, strict=True))
        """As `table` and `on_timer` give them: named after the first input's."""
        self.stored = pa.schema((f"{KEY}{index}", stored_type(type)) for index, type in enumerate(first.key_types))
        self._fields = list(zip(self.declared.names, self.stored.types, strict=True))
        self._names = ", ".join(self.declared.names)
        self._paths = [grouping.keys for _, grouping in inputs]
        self._call = call
        self._partitioner = KeyPartitioner(self.stored.types, len(owners))
        self.own(task, owners)

    def __len__(self) -> int:
        return len(self.stored)

    def own(self, task: int, owners: Sequence[int]) -> None:
        self._task, self._owners = task, np.array(owners)
        self._shared = bool((self._owners != task).any())

    def kernels(self) -> list[Kernel]:
        return [*index_kernels(self.stored.types), *(self._partitioner.kernels() if self._shared else ())]

    def arrays(self, keys: Any) -> list[pa.Array]:
        """Return a bolt's keys in the stored types, and check that they are this task's."""
        columns = zip(self._columns(keys), self._fields, strict=True)
        arrays = [_cast(values, name, type) for values, (name, type) in columns]
        if len({len(array) for array in arrays}) > 1:
            raise BoltError("gave key columns of different lengths.")
        # The rows that it was called with are its own.
        if self._shared and keys is not self._call.batch and len(arrays[0]):
            self._check_owned(pa.RecordBatch.from_arrays(arrays, schema=self.stored))
        return arrays

    def _columns(self, keys: Any) -> list[Any]:
        wanted, is_arrow = self._names, isinstance(keys, pa.RecordBatch | pa.Table)
        if not (is_arrow or isinstance(keys, Mapping)):
            if len(self) > 1:
                raise BoltError(f"gave a {type(keys).__name__} as keys, not a batch with the columns {wanted}.")
            return [keys]
        names = keys.schema.names if is_arrow else list(keys)
        for paths in self._paths[self._call.input or 0], self._paths[0]:
            if all(path[0] in names or ".".join(path) in names for path in paths):
                return [_lookup(keys, names, path) for path in paths]
        raise BoltError(f"gave keys with the columns {', '.join(map(str, names))}, but is grouped by {wanted}.")

    def _check_owned(self, keys: pa.RecordBatch) -> None:
        paths = [(name,) for name in self.stored.names]
        owners = self._owners[self._partitioner.choices(Batch.from_arrow(keys), paths, len(self._owners), HOST)[0]]
        if len(strays := np.flatnonzero(owners != self._task)):
            key = ", ".join(f"{name}={keys[at][strays[0]].as_py()!r}" for at, name in enumerate(self.declared.names))
            raise BoltError(
                f"used the key {key} in task {self._task}, but it belongs to task {owners[strays[0]]}. A task has "
                "state only for the keys that its fields_grouping() sends it."
            )


def _lookup(keys: Any, names: Sequence[str], path: Path) -> Any:
    if path[0] in names and (len(path) == 1 or pa.types.is_struct(as_array(keys[path[0]]).type)):
        return pc.struct_field(as_array(keys[path[0]]), list(path[1:])) if path[1:] else keys[path[0]]
    return keys[".".join(path)]


def _cast(values: Any, name: str, type: pa.DataType) -> pa.Array:
    try:
        return cast_exactly(as_array(values, type), type)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise BoltError(f'gave values for key "{name}" that are not a column of {type}: {error}') from None
