"""The contract between the runtime and the built-in bolts that a task runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.state.store.tables import TableSpec


class ToAllKeys(Batch):
    """A batch that concerns every key and empties the operator, as a truncation does.

    Where state has spilled, the operator gets the batch again after each range of keys has been loaded.
    """


class Operator(ABC):
    """The running part of a built-in bolt. Each task has its own operator, bound to the task's `DeviceStream`.

    The runtime exhausts each returned iterable before the next call, and pauses in between its batches while the
    channels downstream are full. So a large output is yielded in pieces, lazily.
    """

    @abstractmethod
    def process(self, batch: Batch) -> Iterable[Batch]:
        """Take a batch, which may have no kept row. Only its late rows can be earlier than the last watermark.

        An operator that needs event time judges late rows as `operators/late.py` describes. It yields the rows that it
        cannot take as a `LateBatch`.
        """

    def receive(self, batch: Batch, input: int) -> Iterable[Batch]:
        """Like `process`, for a bolt with several inputs. `input` is the index of the input that sent the batch."""
        return self.process(batch)

    def tick(self) -> Iterable[Batch]:
        """Called every `tick_us` of the operator's spec, until the input ends."""
        return ()

    def output_watermark(self, input_us: int) -> int:
        """Return the time before which the operator emits nothing more. Asked after every call until the input ends."""
        return input_us

    def close(self) -> None:  # noqa: B027
        """Release what the operator holds outside Python's memory. Called once, however its task ends."""

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        """Emit what the watermark completes, before it is passed on. `AFTER_ALL_US` ends the stream."""
        return ()

    @property
    def due_us(self) -> int:
        """The least watermark for which `advance` has anything to do. Its task may sleep through earlier ones."""
        return AFTER_ALL_US if type(self).advance is Operator.advance else BEFORE_ALL_US

    def flush(self) -> Iterable[Batch]:
        """Emit what is buffered but is not state, ahead of a barrier."""
        return ()

    @property
    def state_bytes(self) -> int:
        """The memory held between batches. It is read after every batch, so it must be cheap to compute."""
        return 0


class RecordableStep(ABC):
    """An operator whose kernels for a usual batch can be recorded, and replayed in one call with its neighbours'.

    For such a batch, `finish(apply(batch, prepare(batch), stream))` must do what `process` does.
    """

    keeps_rows = False
    """Whether `apply` returns the output itself, with the same rows and hidden columns, so that a step may follow."""

    @abstractmethod
    def prepare(self, batch: Batch) -> Any:
        """Return all of its state that `apply` needs, or None if the batch must go to `process`.

        The batch is the input of the first recorded step, so only its rows and hidden columns are sure to be its own.
        """

    @abstractmethod
    def apply(self, batch: Batch, prepared: Any, stream: DeviceStream) -> Any:
        """Launch the kernels, by the rules of a `Replayer`: no state but `prepared`, and no stream but this one."""

    def finish(self, applied: Any) -> Iterable[Batch]:
        """Take what `apply` returned into the operator's state, and return the output."""
        return [applied]


class StatefulOperator(Operator):
    """An operator with state, which it declares as tables. It works on the rows in its memory, and on nothing else.

    The task's `StateStore` does the rest: checkpoints, restores, rescaling and spilling. At any moment after a `flush`
    it may `scan` the operator, replace it by a new one, and `load` that with only the keys that the next batch or
    watermark needs. So all that an operator remembers is in its tables or its `facts`, and keys are independent.
    """

    tables: Mapping[str, TableSpec] = {}
    input_keys: Sequence[Sequence[str]] = ()
    """For each input, the columns of a batch that match the tables' keys. With none, it cannot spill."""
    independent_rows = False
    """Whether a watermark needs only the rows that are due. Otherwise it needs every row of their keys."""
    splits_batches = True
    """Whether a batch may be taken in two halves, by its keys, when their rows are too many to load at once."""

    def parts(self, batch: Batch) -> list[Batch]:
        """Cut a batch into those that `receive` is to get in turn. It must not read the state."""
        return [batch]

    def reads(self, input: int) -> Iterable[str]:
        """Return the tables in which a batch needs its keys' rows. Only with `independent_rows` may that be fewer.

        An operator that reads none can have rows for one key both in memory and on disk, so its `load` must merge them.
        """
        return self.tables

    def writes(self, input: int) -> Iterable[str]:
        """Return the tables in which a batch may change its keys' rows, at once or at the next `flush`."""
        return self.tables

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Return the state that belongs to no key, as JSON. It has the spec's "kind", and "watermark_us"."""

    @abstractmethod
    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        """Take the facts of the tasks whose rows this operator is to have, before it is given those rows.

        At a rescale it is called again, with its own facts and the senders'. Earlier watermarks may arrive again.
        """

    def scan(self, table: str) -> Iterable[pa.RecordBatch]:
        """Yield a copy of every row that can still matter, in the table's schema, in batches of bounded size."""
        return ()

    def find(self, table: str, keys: Batch) -> Iterable[pa.RecordBatch] | None:
        """Like `scan`, for some distinct keys, whose columns are named "0", "1" and so on.

        With None the store scans instead, and a checkpoint or a lookup takes time in proportion to the whole table.
        """
        return None

    def load(self, table: str, batches: Iterable[pa.RecordBatch], rows: int) -> None:
        """Add about this many rows that `scan` gave, in any order. Nothing is emitted.

        It is called between any two other calls, for each table in turn, and perhaps several times for one key. The
        rows may be from an earlier watermark, and due.
        """
        raise NotImplementedError

    def remove(self, leaving: NDArray[np.bool_]) -> Mapping[str, Iterable[pa.RecordBatch]] | None:
        """Remove the rows of the key groups that are `leaving`, and return them. With None it is rebuilt instead."""
        return None

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        """Convert rows of a checkpoint's table, which another version of the job may have written, to its own tables.

        Rows that need no change are returned as they are, so that their file is not written again. By default a new
        column is null, and a column or table that has gone is dropped.
        """
        return [(table, conformed(rows, self.tables[table].schema))] if table in self.tables else []


def conformed(rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return the rows with the columns of `schema`, by name. Those that they lack are null."""
    if rows.schema == schema:
        return rows
    names = set(rows.schema.names)
    columns = [rows[field.name] if field.name in names else pa.nulls(rows.num_rows, field.type) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
