"""Places a table's keys and accumulators in its records, and names the columns that are read out of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, TIME
from streamgpu.columns.column import Kind, word_kind
from streamgpu.core.errors import EngineError
from streamgpu.state.accumulators import COUNT, Accumulator, AggregateFormula, flag
from streamgpu.state.records import KEYS

NULL_BITS = 32
"""How many keys one word marks as null. The header serves the first so many, and more words follow the keys."""

FLAG_BITS = 63

BOUND = pa.timestamp("ms", "UTC")
"""The type of a window's start and end."""


@dataclass(frozen=True)
class OutputColumn:
    """A column that is read out of records. `read`, `valid` and `overflow` are kernel source."""

    name: str
    type: pa.DataType
    read: str
    valid: str | None = None
    overflow: str | None = None

    @functools.cached_property
    def is_string(self) -> bool:
        return word_kind(self.type) is Kind.STRING


class RecordLayout:
    """The positions of keys and accumulators in an `AccumulatorTable`'s records, and the columns read from them."""

    def __init__(
        self,
        keys: pa.Schema,
        measures: Sequence[tuple[str, str | None, AggregateFormula]],
        *,
        flags: Sequence[str] = (),
        spare: int = 0,
        weighted: bool = False,
    ) -> None:
        """Each measure is its output's name, its input column (None for rows), and what to compute.

        Each of `flags` is a column that gets one bit, which says whether it had a value. The last `spare` words start
        at 0, and are left to the table's owner. If `weighted`, each row counts as often as its `WEIGHT` says.
        """
        self.keys, self.weighted = keys, weighted
        self.key_kinds = [word_kind(type) for type in keys.types]
        self.key_end = KEYS + len(keys) + max(len(keys) - 1, 0) // NULL_BITS
        self.width = self.key_end
        """The words of a record."""
        self.inputs: dict[str | None, dict[Accumulator, int]] = {}
        """The first word of each input's accumulators. Its count comes first, and measures share what they can."""
        for _, column, aggregate in measures:
            placed = self.inputs.setdefault(column, {})
            for accumulator in (COUNT, aggregate.accumulator):
                if weighted and accumulator.weighted is None:
                    raise EngineError(f"{accumulator.parts[0].name}({column}) cannot take a row back")
                if accumulator not in placed:
                    placed[accumulator] = self.width
                    self.width += len(accumulator.initial)
        self.flags = {name: (self.width + at // FLAG_BITS, at % FLAG_BITS) for at, name in enumerate(flags)}
        """The word and the bit of each flag."""
        self.inputs |= {name: {flag(bit): word} for name, (word, bit) in self.flags.items()}
        self.width += -(-len(flags) // FLAG_BITS) + spare
        self.spare = range(self.width - spare, self.width)
        self.words = {name: self.inputs[column][aggregate.accumulator] for name, column, aggregate in measures}
        """The first word of each measure's accumulator."""
        counted = {column for _, column, aggregate in measures if aggregate.accumulator is COUNT}
        self.counts_nulls = set(self.inputs) - counted - set(flags) if None in counted and not weighted else set()
        """Where rows are counted, these inputs' first word counts their nulls, which saves most rows an addition."""
        self.string_cells = [KEYS + index for index, kind in enumerate(self.key_kinds) if kind is Kind.STRING]
        self.string_cells += [at for placed in self.inputs.values() for it, at in placed.items() if it.holds_string]

        self.parts = [
            OutputColumn(_part_name(part.name, column), part.type, self._fill(part.read, column, accumulator))
            for column, placed in self.inputs.items()
            for accumulator in placed
            for part in accumulator.parts
        ]
        self.rows_part = next((at for at, it in enumerate(self.parts) if it.name == _part_name("count", None)), None)
        """Which of `parts` is the count of rows."""
        self.parts_of = {
            name: [_part_name(part.name, column) for part in (*aggregate.accumulator.parts, *COUNT.parts)]
            for name, column, aggregate in measures
        } | {name: [_part_name("count", name)] for name in flags}
        """The columns of the partial form that each measure is computed from."""
        key_outputs = [self._key(index) for index in range(len(keys))]
        self.partial = [
            *key_outputs,
            *self.parts,
            OutputColumn(TIME, pa.int64(), "pane_end(record[PANE], every, cut) - 1"),
        ]
        """The partial form: a row for each key and pane, stamped with the pane's last instant."""
        self.results = [
            OutputColumn("window_start", BOUND, "last_window(record[PANE]) * every_ms"),
            OutputColumn("window_end", BOUND, "last_window(record[PANE]) * every_ms + size_ms"),
            *key_outputs,
            *(self._result(*measure) for measure in measures),
            OutputColumn(TIME, pa.int64(), "(last_window(record[PANE]) * every_ms + size_ms) * MILLISECOND_US - 1"),
        ]

    def null_word(self, key: int) -> int:
        """Return the word whose bit `key % NULL_BITS` marks this key as null."""
        return KEYS - 1 if key < NULL_BITS else KEYS + len(self.keys) + key // NULL_BITS - 1

    def _key(self, index: int) -> OutputColumn:
        field = self.keys.field(index)
        valid = f"record[{self.null_word(index)}] >> {index % NULL_BITS} & 1 == 0"
        return OutputColumn(field.name, field.type, f"record[{KEYS + index}]", valid)

    def _result(self, name: str, column: str | None, aggregate: AggregateFormula) -> OutputColumn:
        valid, overflow = (
            fragment and self._fill(fragment, column, aggregate.accumulator)
            for fragment in (aggregate.valid, aggregate.overflow)
        )
        return OutputColumn(
            name, aggregate.type, self._fill(aggregate.read, column, aggregate.accumulator), valid, overflow
        )

    def _fill(self, fragment: str, column: str | None, accumulator: Accumulator) -> str:
        placed = self.inputs[column]
        count = f"record[{next(iter(placed.values()))}]"
        if column in self.counts_nulls:
            count = f"(record[{self.inputs[None][COUNT]}] - {count})"
        return fragment.format(at=placed[accumulator], count=count)


def _part_name(part: str, column: str | None) -> str:
    """An input's name may start with a space, which keeps it apart from the keys'."""
    return f"{HIDDEN}{part}({(column or '').removeprefix(' ')})"
