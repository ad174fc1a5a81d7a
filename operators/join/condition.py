"""A join's residual condition: the part of SQL's ON that is not an equality of keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamgpu.columns.batch import HIDDEN, Batch
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.program import Filter, Program
from streamgpu.expr.resolve import Typed
from streamgpu.state.rows.store import RowStore, micro_batches
from streamgpu.state.words import Words, joined, numbered, words_of

_PLACE = HIDDEN + "pair"


@dataclass(frozen=True)
class JoinCondition:
    """A condition that two rows with equal keys must also meet, if they are to match."""

    predicate: Typed
    columns: tuple[Mapping[str, Typed], Mapping[str, Typed]]
    """What it reads of the left side and of the right, by the names that the predicate uses."""

    def program(self, bolt: str) -> Program:
        return Program([Filter(bolt, self.predicate)])


def read_by(condition: JoinCondition | None, input: int) -> list[Typed]:
    """Return the columns of one side that a join must buffer for its condition."""
    return list(condition.columns[input].values()) if condition else []


class PairFilter:
    """Evaluates a `JoinCondition` on pairs of rows, whose columns are named as they are buffered."""

    def __init__(self, condition: JoinCondition, bolt: str, stream: DeviceStream) -> None:
        self.reads = [{typed.identity for typed in side.values()} for side in condition.columns]
        self._columns, self._program, self._stream = condition.columns, condition.program(bolt), stream

    def passing(self, left: Batch, right: Batch) -> Words:
        """Return the places of the pairs that meet the condition, in order. Waits for the stream."""
        return joined(self._passing([left, right], 0), self._stream)

    def passing_stored(self, sides: Sequence[tuple[RowStore, Words]]) -> Words:
        """Like `passing`, for some rows of the left side's store beside as many of the right's."""
        places = []
        for first, count in micro_batches(sides, self._stream):
            pieces = zip(sides, self.reads, strict=True)
            taken = [store.take(rows.slice(first, count), names, borrow=True) for (store, rows), names in pieces]
            places += self._passing(taken, first)
        return joined(places, self._stream)

    def _passing(self, sides: Sequence[Batch], first: int) -> list[Words]:
        stream, count = self._stream, sides[0].rows
        pairs = Batch(count, {_PLACE: numbered(first, count, stream).column})
        for batch, columns in zip(sides, self._columns, strict=True):
            pairs = pairs.with_columns({name: batch.columns[typed.identity] for name, typed in columns.items()})
        passed = (piece.select([_PLACE]).compact(stream) for piece in self._program.run_in_pieces(pairs, stream))
        return [words_of(piece, _PLACE, stream) for piece in passed if piece.rows]
