"""`DeviceBolt`, the batches that it is given, and the collector that leaves its output on the device."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.columns import convert
from streamgpu.columns.batch import TIME, Batch
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, Column, Kind, WordColumn, is_set, kind_of
from streamgpu.columns.conform import conform
from streamgpu.columns.elements.widen import widen
from streamgpu.core.bolt import Bolt, Collector
from streamgpu.core.errors import BoltError, suggest
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, thread_count, thread_index
from streamgpu.operators.python import device_arrays
from streamgpu.operators.python.collector import MAIN, BoltCollector, BoltOutput
from streamgpu.operators.python.device_arrays import DeviceArray
from streamgpu.state.user.call import BoltCall


class DeviceColumn:
    """A column on the bolt's device. With no nulls, it can be given as it is to `from_dlpack` or `asarray`."""

    def __init__(self, name: str, column: Column, rows: int, stream: DeviceStream) -> None:
        self._name, self._column, self._rows, self._stream = name, column, rows, stream

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f'<DeviceColumn "{self._name}" of {self._rows} {self.type} on {self._stream.device.name}>'

    @property
    def type(self) -> pa.DataType:
        return self._column.type

    @cached_property
    def values(self) -> DeviceArray:
        """Int64 or float64, whatever the column's own width; a matrix for vectors. A null's value may be anything."""
        type, stream, rows = self.type, self._stream, self._rows
        if (vectors := self._vectors) is not None:
            flat = vectors.values.slice(vectors.offset * type.list_size, rows * type.list_size)
            dtype = np.dtype(flat.type.to_pandas_dtype())
            host = np.frombuffer(flat.buffers()[1], dtype, len(flat), flat.offset * dtype.itemsize)
            return self._lend(stream.upload(host), dtype, (rows, type.list_size))
        if kind_of(type) not in (Kind.INT, Kind.FLOAT):
            raise BoltError(f'used column "{self._name}" as an array, but it is {type}. Read it with .to_arrow().')
        name = "f8" if kind_of(type) is Kind.FLOAT else "u8" if type == pa.uint64() else "i8"
        return self._lend(convert.to_words(self._column, stream).values, name, (rows,))

    @cached_property
    def valid(self) -> DeviceArray | None:
        """A boolean for each row, false where it is null or is a vector with a null in it. None if there are none."""
        column, stream, rows = self._column, self._stream, self._rows
        if (vectors := self._vectors) is not None:
            column = ArrowColumn(vectors)
        if not isinstance(column, ArrowColumn):
            if column.valid is None or stream.download_array(column.valid.slice(0, rows), np.uint8).all():
                return None
            return self._lend(column.valid, bool, (rows,))
        present = column.array.is_valid().to_numpy(zero_copy_only=False)
        if vectors is not None and vectors.values.null_count:
            width = self.type.list_size
            elements = vectors.values.slice(vectors.offset * width, rows * width)
            present = present & elements.is_valid().to_numpy(zero_copy_only=False).reshape(rows, width).all(axis=1)
        return None if present.all() else self._lend(stream.upload(present), bool, (rows,))

    def to_arrow(self) -> pa.Array:
        """Return the column on the host, which from a GPU takes a copy."""
        return convert.to_arrow(self._column, self._rows, self._stream)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._whole().__array_interface__

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._stream.device.is_gpu:
            raise AttributeError("it is on the CPU")
        return self._whole().__cuda_array_interface__

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.values.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._whole().__dlpack__(**options)

    def _whole(self) -> DeviceArray:
        values = self.values
        if self.valid is not None:
            raise BoltError(
                f'used column "{self._name}" as an array, but it has nulls. Use its .values with its .valid, or put '
                "fill_null() before the bolt."
            )
        return values

    @cached_property
    def _vectors(self) -> pa.Array | None:
        type = self.type
        if pa.types.is_fixed_size_list(type):
            numeric = pa.types.is_integer(type.value_type) or pa.types.is_floating(type.value_type)
            return self.to_arrow() if numeric else None
        return None

    def _lend(self, buffer: Buffer, dtype: Any, shape: tuple[int, ...]) -> DeviceArray:
        self._stream.wait()
        return DeviceArray(buffer, dtype, shape, self._stream.device)


class DeviceBatch:
    """A batch whose columns are on the bolt's device. It and the batches made from it keep their event time."""

    def __init__(self, rows: int, columns: Mapping[str, Any], time: Column | None, stream: DeviceStream) -> None:
        self._columns, self._time, self._stream = columns, time, stream
        self._masks: tuple[Any, ...] = ()
        self.num_rows = rows

    @staticmethod
    def _of(batch: Batch, schema: pa.Schema, stream: DeviceStream) -> "DeviceBatch":
        columns = {name: DeviceColumn(name, batch.columns[name], batch.rows, stream) for name in schema.names}
        return DeviceBatch(batch.rows, columns, batch.columns.get(TIME), stream)

    def __len__(self) -> int:
        return self.num_rows

    def __repr__(self) -> str:
        return f"<DeviceBatch of {self.num_rows} rows of {', '.join(self._columns)} on {self.device}>"

    def __getitem__(self, name: str) -> DeviceColumn:
        if name not in self._columns:
            known = f"{suggest(str(name), self._columns)}Its columns are {', '.join(self._columns)}."
            raise BoltError(f'read column "{name}", which its batch does not have. {known}')
        column: DeviceColumn = self._columns[name]
        return column

    @property
    def device(self) -> str:
        """As in "cpu" or "cuda:0"."""
        return self._stream.device.name

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    @property
    def times(self) -> DeviceColumn | None:
        """Each row's event time in microseconds since 1970, if it has one."""
        return None if self._time is None else DeviceColumn("times", self._time, self.num_rows, self._stream)

    def with_columns(self, **columns: Any) -> "DeviceBatch":
        """Add or replace columns. Each is an array, a column, or a pair as of a column's `values` and `valid`."""
        return self._derived({**self._columns, **columns}, self._masks)

    def select(self, *names: str) -> "DeviceBatch":
        return self._derived({name: self[name] for name in names}, self._masks)

    def filter(self, mask: Any) -> "DeviceBatch":
        """Leave out the rows where `mask` is false when the batch is emitted. Until then its columns have every row."""
        return self._derived(self._columns, (*self._masks, mask))

    def _derived(self, columns: Mapping[str, Any], masks: tuple[Any, ...]) -> "DeviceBatch":
        derived = DeviceBatch(self.num_rows, columns, self._time, self._stream)
        derived._masks = masks
        return derived


class DeviceBolt(Bolt):
    """A bolt that gets its columns where they lie, on the CPU or a GPU, and may emit arrays that lie there too."""

    @abstractmethod
    def process(self, batch: DeviceBatch, out: Collector) -> None:
        """Handle a batch, which is never empty. `ctx.times` is None: see `batch.times`."""


@kernel
def narrow_flags(rows: int, words: Longs, present: Bytes, earlier: Bytes, flags: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        flags[row] = (words[row] != 0) & is_set(present, row) & is_set(earlier, row)


class DeviceCall(BoltCall):
    """A `BoltCall` whose event times are copied to the host only if `parents=` or state needs them."""

    batch: Any
    _times: pa.Array | None

    @property
    def times(self) -> pa.Array | None:
        if isinstance(self.batch, DeviceBatch) and self._times is None and (column := self.batch.times) is not None:
            self._times = column.to_arrow()
        return self._times

    @times.setter
    def times(self, times: pa.Array | None) -> None:
        self._times = times


class DeviceCollector(BoltCollector):
    """The collector of a `DeviceBolt`. It leaves on the device every column that can stay there."""

    def __init__(self, outputs: Mapping[str, BoltOutput], call: BoltCall, stream: DeviceStream) -> None:
        super().__init__(outputs, call)
        self._stream = stream

    def emit(
        self, data: Any, *, parents: Any = None, time: Any = None, stream: str | None = None, task: int | None = None
    ) -> None:
        if not isinstance(data, DeviceBatch | Mapping):
            super().emit(data, parents=self._to_host(parents), time=self._to_host(time), stream=stream, task=task)
            return
        output, derived = self._output(stream), isinstance(data, DeviceBatch)
        given = data._columns if isinstance(data, DeviceBatch) else data
        if set(given) != set(output.schema.names):
            conform(dict.fromkeys(given), output.schema)  # It names both sets of columns.
        taken = {each.name: self._column(given[each.name], each) for each in output.schema}
        counts = {name: rows for name, (_, rows) in taken.items()} | ({"the batch": len(data)} if derived else {})
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"{name} has {rows}" for name, rows in counts.items())
            raise BoltError(f"gave columns of different lengths: {lengths}.")
        batch = Batch(next(iter(counts.values()), 0), {name: column for name, (column, _) in taken.items()})
        if batch.rows == 0:
            return
        times: Column | None = None
        if isinstance(data, DeviceBatch):
            times = data._time
            if times is not None and times is not getattr(self._call.batch, "_time", None):
                earliest_us = convert.to_arrow(times, batch.rows, self._stream).to_numpy().min()
                self._check_not_behind(int(earliest_us), "emitted a row at")  # It was kept from an earlier call.
            for mask in data._masks:
                batch.keep = self._flags(mask, batch.rows, batch.keep)
        if times is None or parents is not None or time is not None:
            found = self._times(given, batch.rows, self._to_host(parents), self._to_host(time), output)
            times = None if found is None else ArrowColumn(found)
        marks = self._receiver(batch.rows, task, output)
        if times is not None and self.may_emit_late_rows:
            marks |= self._lateness(convert.to_arrow(times, batch.rows, self._stream), self._to_host(parents))
        hidden = {name: ArrowColumn(array) for name, array in marks.items()}
        batch.columns |= hidden if times is None else {TIME: times, **hidden}
        self._emitted.append((stream or MAIN, batch))

    def _column(self, values: Any, field: pa.Field) -> tuple[Column, int]:
        """Return the values as a column of the field's type, and their length."""
        stream, valid = self._stream, None
        if isinstance(values, tuple) and len(values) == 2 and hasattr(values[0], "shape") and values[0].shape:
            values, valid = values
        column, rows = self._own(values)
        if isinstance(column, WordColumn):
            if valid is not None:
                column, valid = WordColumn(column.type, column.values, self._flags(valid, rows, None)), None
            if _holds(field.type, column.type):
                return WordColumn(field.type, column.values, column.valid, column.owners), rows
        if column is not None and column.type == field.type and valid is None:
            return column, rows
        array = values if column is None else convert.to_arrow(column, rows, stream)
        if valid is not None:
            present = stream.download_array(self._flags(valid, rows, None), np.uint8) != 0
            array = array.take(pa.array(np.arange(rows), mask=~present))
        array = conform({field.name: array}, pa.schema([field]))[0]
        return ArrowColumn(array), len(array)

    def _own(self, values: Any) -> tuple[Column | None, int]:
        """Return an array as a column of its own type, which the user's later writes cannot change, or else None."""
        stream = self._stream
        if isinstance(values, DeviceColumn):
            if values._stream.device is not stream.device:
                raise BoltError("gave a column that it was lent on another device.")
            return values._column, len(values)
        if (foreign := device_arrays.on_gpu(values, stream.device)) is not None:
            source = foreign.elements
            words = stream.allocate(source.rows * source.width * WORD_BYTES)
            if not isinstance(values, device_arrays.DeviceArray):  # It was computed before it was lent.
                device_arrays.follow(foreign.owner, stream)
            widen(source, words, (source.width, 1), stream)
            stream.wait()
            column = WordColumn(pa.from_numpy_dtype(source.dtype), words)
            if not foreign.is_matrix:
                return column, source.rows
            flat = convert.to_arrow(column, source.rows * source.width, stream)
            return ArrowColumn(pa.FixedSizeListArray.from_arrays(flat, source.width)), source.rows
        if (host := device_arrays.on_host(values)) is None:
            return None, 0
        if host.ndim not in (1, 2):
            raise BoltError(f"gave an array of shape {host.shape}. It must have one or two dimensions.")
        flat = pa.array(host.flatten())
        array = flat if host.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, host.shape[1])
        return ArrowColumn(array), len(host)

    def _flags(self, mask: Any, rows: int, earlier: Buffer | None) -> Buffer:
        column, count = self._own(mask)
        if (
            column is None
            or count != rows
            or not (pa.types.is_boolean(column.type) or pa.types.is_integer(column.type))
        ):
            raise BoltError(f"gave a mask that is not an array of {rows} booleans.")
        words, flags = convert.to_words(column, self._stream), self._stream.allocate(rows)
        self._stream.launch(narrow_flags, rows, rows, words.values, words.valid, earlier, flags)
        return flags

    def _to_host(self, values: Any) -> Any:
        column, rows = self._own(values)
        return values if column is None else convert.to_arrow(column, rows, self._stream)


def _holds(declared: pa.DataType, given: pa.DataType) -> bool:
    """Whether any words of the one type are the same values in the other."""
    if declared == pa.float64():
        return bool(pa.types.is_floating(given))
    counts_ticks = pa.types.is_timestamp(declared) or pa.types.is_duration(declared)
    if declared == pa.int64() or counts_ticks:
        return bool(pa.types.is_integer(given) and given != pa.uint64()) or declared == given
    return bool(declared == given)
