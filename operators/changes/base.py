"""What the operators behind `as_changelog` and updating spouts share.

Both keep the table that the changes add up to. So what they emit is a true changelog whatever they are given: each
retraction repeats a row that was inserted, even if the change named only a key, came twice, or came out of order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import INSERT, OP, RETRACT, Batch
from streamgpu.core.errors import DataError
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.identity import readable
from streamgpu.expr.resolve import Typed
from streamgpu.operators.base import ToAllKeys
from streamgpu.operators.buffering.base import BufferingOperator, BufferingSpec
from streamgpu.operators.buffering.columns import OperatorInput
from streamgpu.operators.spec import InputSpec, Use
from streamgpu.state.words import where, words_of

ACTION = "row action"
"""The int64 column that says what a row does to the table."""
INVALID, INSERTS, RETRACTS, TRUNCATES = 0, 1, -1, 2


@dataclass(frozen=True)
class ChangelogSpec(BufferingSpec):
    """The base spec of the steps that apply changes to a table."""

    source: OperatorInput
    action: Typed
    truncates: bool

    needs_time = False
    passes_late_rows = False

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        """A truncation must meet every key, in its place among the other changes, so it takes one task."""
        [spec] = super().input_specs(use)
        return [replace(spec, columns={**spec.columns, ACTION: self.action}, keys=() if self.truncates else spec.keys)]

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        """A table's row must not show null for a value that it has, so no column can be added."""
        read = self.buffered(use)[0].input_spec.columns
        for name, table in self.tables(use).items():
            part = stored.parts.get(name)
            if part and part.rows and (new := [each for each in table.schema.names if each not in part.schema.names]):
                what = f'column "{readable(read[new[0]].stable_name)}"' if new[0] in read else f"their {new[0]}"
                return super().difference_from(use, stored) or f"it kept its rows without {what}, which is now read"
        return super().difference_from(use, stored)

    def ordered_by(self, use: Use) -> Sequence[str] | None:
        return use.columns


class ChangeApplier(BufferingOperator):
    """The base of the operators that apply changes. It checks each row's action, and cuts a batch at a truncation."""

    def __init__(self, spec: ChangelogSpec, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        (self._buffered,) = spec.buffered(use)
        self._bolt, self._truncates = use.bolt, spec.truncates

    def parts(self, batch: Batch) -> list[Batch]:
        stream, batch = self._stream, batch.compact(self._stream)
        actions, first, parts = words_of(batch, ACTION, stream), 0, list[Batch]()
        if where(actions, stream, INVALID, INVALID).count:
            raise DataError(
                f'bolt "{self._bolt}" got a row whose "{OP}" is neither "{INSERT}" nor "{RETRACT}". If the rows are '
                "marked in another way, give as_changelog() a key=, and say in deleted= which rows remove their key."
            )
        if self._truncates and (cuts := where(actions, stream, TRUNCATES, TRUNCATES)).count:
            for cut in stream.download_array(cuts.buffer)[: cuts.count].tolist():
                parts += [batch.slice(first, cut - first), ToAllKeys(1, batch.slice(cut, 1).columns)]
                first = cut + 1
        parts.append(batch.slice(first, batch.rows - first) if first else batch)
        return [part for part in parts if part.rows]

    def _advance(self) -> Iterable[Batch]:
        return ()
