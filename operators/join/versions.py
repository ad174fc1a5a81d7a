"""Turns the changes to a table into an append-only stream of its rows' versions, for an as-of join.

A row that is deleted, or that a filter drops, must stop matching from then on. So it still gives a version: one that
has only its key, and is not `PRESENT`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, INSERT, OP, RETRACT, Batch, Path
from streamgpu.columns.column import ArrowColumn
from streamgpu.core.errors import DataError
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.api import col
from streamgpu.expr.program import Filter, Program, Project
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators import late
from streamgpu.operators.base import Operator
from streamgpu.operators.buffering.base import arrow_lines
from streamgpu.operators.changes.base import ACTION, INSERTS, INVALID
from streamgpu.operators.spec import OperatorContext, StatelessSpec, Use
from streamgpu.state.words import numbered, where, words_of

PRESENT = "row present"
"""The int64 column that is 1 in a version that is a row of the table, and 0 in one that only ends the last."""


@dataclass(frozen=True)
class TableVersions(StatelessSpec):
    """The spec of the step that lists a table's versions. Its input is append-only: the rows that change the table."""

    table: Mapping[str, Typed]
    """The table's columns, and the `ACTION` of the change."""
    steps: Sequence[Filter | Project]
    """What is done to the table before the join."""
    keys: Mapping[str, str]
    """For each column of the output that holds a part of the key, the table's column."""
    schema: pa.Schema
    stands_for: frozenset[str]
    """The names of the bolts whose work it repeats. They run only if something else reads them."""

    def programs(self, use: Use) -> tuple[Program, Program]:
        """Return the programs that make the table's rows, and that take those that are present through the steps."""
        steps, first = self._pruned(use)
        is_present = resolve(col(ACTION) == INSERTS, pa.schema({ACTION: pa.int64()}))
        return Program([Project(use.bolt, first)]), Program([Filter(use.bolt, is_present), *steps])

    def reads(self, use: Use) -> Iterable[Path]:
        return {path for typed in self._pruned(use)[1].values() for path in typed.paths}

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [late.split_flags, *(kernel for program in self.programs(use) for kernel in program.kernels())]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        on_host = [work for program in self.programs(use) for work in program.on_host]
        return [f"list the versions of the row of each {', '.join(self.keys)}", *arrow_lines(on_host)]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _VersionLister(self, use, context.stream)

    def _pruned(self, use: Use) -> tuple[list[Filter | Project], dict[str, Typed]]:
        """Return the steps and the table's columns, less the columns that nothing reads."""
        wanted, steps = set(use.columns), list[Filter | Project]()
        for step in reversed(self.steps):
            if isinstance(step, Project):
                step = Project(step.bolt, {name: typed for name, typed in step.columns.items() if name in wanted})
                wanted = {path[0] for typed in step.columns.values() for path in typed.paths}
            else:
                wanted |= {path[0] for path in step.predicate.paths}
            steps.insert(0, step)
        wanted |= {ACTION, *self.keys.values()}
        return steps, {name: typed for name, typed in self.table.items() if name in wanted}


class _VersionLister(Operator):
    """The operator of `TableVersions`. It emits the two kinds of version apart, since the join orders them anyway."""

    def __init__(self, spec: TableVersions, use: Use, stream: DeviceStream) -> None:
        self._spec, self._use, self._stream = spec, use, stream
        self._to_table, self._steps = spec.programs(use)

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream = self._stream
        for piece in self._to_table.run_in_pieces(batch, stream):
            changes, first = piece.compact(stream), 0
            if where(words_of(changes, ACTION, stream), stream, INVALID, INVALID).count:
                raise DataError(
                    f'bolt "{self._use.bolt}" got a row whose "{OP}" is neither "{INSERT}" nor "{RETRACT}".'
                )
            for present in self._steps.run_in_pieces(changes, stream) if changes.rows else ():
                assert present.keep is not None
                yield present.with_columns({PRESENT: numbered(1, present.rows, stream, step=0).column})
                removed = late.split(changes.slice(first, present.rows), present.keep, stream)[0].compact(stream)
                first += present.rows
                if removed.rows:
                    yield self._ending(removed)

    def _ending(self, changes: Batch) -> Batch:
        count, keys, schema = changes.rows, self._spec.keys, self._spec.schema
        nulls = {name: ArrowColumn(pa.nulls(count, schema.field(name).type)) for name in self._use.columns}
        ending = changes.select(name for name in changes.columns if name.startswith(HIDDEN)).with_columns(nulls)
        ending = ending.with_columns({name: changes.columns[column] for name, column in keys.items()})
        return ending.with_columns({PRESENT: numbered(0, count, self._stream, step=0).column})
