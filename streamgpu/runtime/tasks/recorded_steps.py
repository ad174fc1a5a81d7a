"""Runs neighbouring operators of a chain as one recording."""

from collections.abc import Iterable, Sequence
from typing import Any

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_TYPE_IDS, ArrowColumn
from streamgpu.columns.convert import to_words
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.replay.replayer import Replayer, ReplayTotals
from streamgpu.operators.base import Operator, RecordableStep


class RecordedSteps:
    """A series of steps, each the only reader of the one before, whose kernels are replayed in one call."""

    def __init__(self, steps: Sequence[RecordableStep], stream: DeviceStream, totals: ReplayTotals) -> None:
        self._steps = tuple(steps)
        self._stream = stream
        self._replayer = Replayer(stream, totals)
        self._read_as_words: list[str] = []
        """The Arrow columns that the kernels have been seen to read. The host converts those before a replay."""

    def apply(self, batch: Batch) -> tuple[int, Any]:
        """Take a batch through as many of the steps as accept it. Return their number, and the last one's result."""
        prepared = []
        for step in self._steps:
            if (given := step.prepare(batch)) is None:
                break
            prepared.append(given)
        if not prepared:
            return 0, batch
        columns, replays = batch.columns, self._replayer.replays
        for name in self._read_as_words:
            if type(column := columns.get(name)) is ArrowColumn:
                to_words(column, self._stream)
        result = self._replayer.run(self._apply, batch.rows, batch, prepared)
        if replays == self._replayer.replays:
            self._read_as_words = [
                name for name, each in columns.items() if type(each) is ArrowColumn and each.uploaded
            ]
        return len(prepared), result

    def _apply(self, stream: DeviceStream, batch: Batch, prepared: Sequence[Any]) -> Any:
        result: Any = batch
        for step, given in zip(self._steps, prepared, strict=False):
            result = step.apply(result, given, stream)
        return result


class Compactor(Operator, RecordableStep):
    """The step ahead of an exchange that sends Arrow, which gathers the kept rows within the stage's recording."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        """`columns` are those that the exchange sends, if not all."""
        self._columns = columns

    def process(self, batch: Batch) -> Iterable[Batch]:
        return [batch]

    def prepare(self, batch: Batch) -> tuple[()]:
        return ()

    def apply(self, batch: Batch, prepared: tuple[()], stream: DeviceStream) -> Batch:
        """A batch stays as it is if Arrow must take some of its columns on the host anyway."""
        if self._columns is not None:
            batch = batch.select(name for name in self._columns if name in batch.columns)
        on_host = {name: column for name, column in batch.columns.items() if isinstance(column, ArrowColumn)}
        are_words = not stream.device.is_gpu and WORD_TYPE_IDS.issuperset(each.type.id for each in on_host.values())
        if batch.keep is None or (on_host and not are_words):
            return batch
        return batch.with_columns({name: to_words(each, stream) for name, each in on_host.items()}).compact(stream)
