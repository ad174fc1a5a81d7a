"""Adds to each row features of its key's earlier rows, in event order.

A feature may be of other features, so they are computed in rounds by their depth, each with a history of its own.
A late row is taken if it is known to be its key's latest so far.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.columns.column import Column, Kind, WideColumn, WordColumn, is_wide, kind_of
from streamgpu.columns.sizes import ceiling_bytes
from streamgpu.core.errors import DataError
from streamgpu.core.time import AFTER_ALL_US, format_duration
from streamgpu.devices.base import Argument, DeviceStream
from streamgpu.expr.features import Feature
from streamgpu.expr.identity import identity, readable
from streamgpu.expr.program import Program, Project
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators import late
from streamgpu.operators.buffering.base import SLACK_ROWS, InOrderOperator, OneInputSpec, Settings, Tables
from streamgpu.operators.buffering.columns import (
    KEY_LAST,
    BufferedColumns,
    StandIns,
    due_after,
    listed,
    stable_names,
    with_words,
)
from streamgpu.operators.sequence.peers import Peers
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.primitives.compact import kept_rows
from streamgpu.state.rows import moving
from streamgpu.state.rows.keys import KeyIndex, by_position
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import Words, allocated, picked, put, zeros

_FUNCTIONS = {
    "shift": moving.SHIFT,
    "ewm_mean": moving.EWM,
    "rolling_sum": moving.SUM,
    "rolling_count": moving.SUM,
    "rolling_n_unique": moving.DISTINCT,
    "rolling_mean": moving.MEAN,
    "rolling_var": moving.VAR,
    "rolling_std": moving.STD,
    "rolling_min": moving.MIN,
    "rolling_max": moving.MAX,
    "rolling_first": moving.EARLIEST,
    "rolling_last": moving.LATEST,
}
_OF_TEXT = {moving.MIN: moving.MIN_TEXT, moving.MAX: moving.MAX_TEXT}


def input_name(feature: Feature) -> str:
    """The column that has a feature's values."""
    return feature.input.identity if feature.depth == 0 else f"input of {identity(feature.stable_name)}"


def _carried_names(features: Iterable[Feature]) -> list[str]:
    """Return the words in which each row keeps the state of the features that depend on all earlier rows."""
    names = []
    for feature in features:
        is_total = feature.is_cumulative and not feature.picks_row and feature.function != "rolling_n_unique"
        parts = (
            ("mean", "weight") if feature.function == "ewm_mean" else ("count", "first word", "second word") * is_total
        )
        names += [f"{part} of {identity(feature.stable_name)}" for part in parts]
    return names


def history_schema(buffered: BufferedColumns, features: Mapping[str, Feature]) -> pa.Schema:
    types = {name: buffered.schema.field(name).type for name in (*buffered.keys, *buffered.ties, *buffered.order)}
    types |= {input_name(feature): feature.input.type for feature in features.values()}
    return with_words(pa.schema(types), _carried_names(features.values()))


class RollingHistory:
    """The recent rows of each key, and the features that look back over them.

    `state/rows/moving.py` has the arithmetic. Rows that have left every window are freed by replaying the others into a
    new history, as a restore does.
    """

    def __init__(
        self,
        bolt: str,
        buffered: BufferedColumns,
        features: Mapping[str, Feature],
        forget_us: int | None,
        stream: DeviceStream,
    ) -> None:
        self.schema = history_schema(buffered, features)
        self._bolt = bolt
        self._buffered = buffered
        self._features = features
        self._forget_us = forget_us
        self._stream = stream
        self._empty()

    def _empty(self) -> None:
        self._sweep_at_rows = SLACK_ROWS
        totals = sum(feature.function.startswith("rolling_") for feature in self._features.values())
        self._rows = RowStore(self.schema, self._stream, spare=moving.LINK_WORDS + moving.TOTAL_WORDS * totals)
        state_words = moving.KEY_WORDS + moving.WINDOW_WORDS * len(self._features)
        self._keys = KeyIndex(self._buffered.key_schema(), self._stream, state_words=state_words)
        key_types = self._buffered.key_schema().types
        self._values = {
            name: KeyIndex(by_position([*key_types, feature.input.type]), self._stream, state_words=1)
            for name, feature in self._features.items()
            if feature.function == "rolling_n_unique"
        }
        """For each distinct count: an id for each pair of a key and a value, with the latest row that has it."""

    @property
    def held_bytes(self) -> int:
        return self._rows.held_bytes + sum(index.held_bytes for index in (self._keys, *self._values.values()))

    @property
    def most_rows(self) -> int:
        """How many rows may be added at once, since a feature that picks a row may give each a far larger value."""
        shifted = (each.input.type for each in self._features.values() if each.picks_row)
        return self._rows.piece_rows if any(kind_of(type) in (Kind.STRING, None) for type in shifted) else INT_MAX

    def add(self, batch: Batch) -> dict[str, Column]:
        """Take the next rows in event order, and return their features."""
        stream, rows = self._stream, batch.rows
        carried = {name: zeros(rows, stream).column for name in _carried_names(self._features.values())}
        outputs = self._roll(batch.with_columns(carried), replaying=False)
        columns: dict[str, Column] = dict(outputs)
        for name, feature in self._features.items():
            if feature.picks_row:
                earlier = self._rows.take(Words(outputs[name].values, rows), [input_name(feature)], missing=True)
                (columns[name],) = earlier.columns.values()
        if self._rows.count > self._sweep_at_rows:
            self.sweep(INT_MIN)
        return columns

    def latest(self, batch: Batch) -> Batch:
        """Return the time and order of the latest row of each row's key, or nulls."""
        stream, ids = self._stream, self._keys.find(self._buffered.keys_of(batch))
        lasts = picked(self._keys.keys.spare(moving.LAST), ids, stream)
        stream.launch(moving.last_rows, batch.rows, batch.rows, lasts.buffer)
        return self._rows.take(lasts, self._buffered.order, missing=True)

    def live(self, least_us: int, of_keys: Batch | None = None) -> Iterator[Batch]:
        """Yield the rows that are in some window of a key whose last row is from `least_us` on, in order."""
        stream, rows, keys = self._stream, self._rows, self._keys.keys
        ids = self._keys.known(of_keys)
        table = stream.write(self._table({name: _output(each, 0, stream) for name, each in self._features.items()}))
        flags, state = stream.filled(rows.count), (keys.spare(0).buffer, keys.width, len(self._features), table)
        stream.launch(moving.flag_history, ids.count, ids.count, ids.buffer, *state, *self._records(), least_us, flags)
        return map(rows.take, rows.pieces(Words(*kept_rows(flags, rows.count, stream))))

    def sweep(self, least_us: int) -> None:
        live = self.live(least_us)
        self._empty()
        self.replay(live)

    def replay(self, batches: Iterable[Batch]) -> None:
        """Add rows that `live` gave, in event order, of keys that it does not have."""
        for batch in batches:
            self._roll(batch, replaying=True)
            self._sweep_at_rows += 3 * batch.rows

    def _roll(self, batch: Batch, *, replaying: bool) -> dict[str, WordColumn | WideColumn]:
        stream, keys, rows = self._stream, self._keys.keys, batch.rows
        ids, first = self._keys.add(self._buffered.keys_of(batch)), self._rows.append(batch)
        groups, overflow = segments_of(ids, stream), stream.write([INT_MAX])
        outputs = {name: _output(feature, rows, stream) for name, feature in self._features.items()}
        for name, index in self._values.items():
            pairs = index.add(self._buffered.keys_of(batch, input_name(self._features[name])))
            put(self._rows.spare(self._total_of(name)).slice(first, rows), None, pairs, stream)
        segments = groups.count, groups.starts.buffer, groups.order.buffer, ids.buffer, keys.spare(0).buffer, keys.width
        features = self._forget_us or INT_MAX, len(outputs), stream.write(self._table(outputs)), int(replaying)
        stream.launch(moving.roll_rows, groups.count, *segments, first, *self._records(), *features, overflow)
        # A window that is replayed fills up row by row, so its sums are not those of any real window.
        if not replaying and (place := stream.read(overflow)[0]) != INT_MAX:
            name = list(outputs)[place]
            raise DataError(
                f'bolt "{self._bolt}": `{name}` overflows {outputs[name].type}. Cast the column to float64 before '
                "summing it."
            )
        return outputs

    def _records(self) -> tuple[Argument, ...]:
        return self._rows.records, self._rows.width, self._rows.cells.stop, self._rows.word_of(TIME)

    def _total_of(self, name: str) -> int:
        """Return which of a row's spare words is the first of a rolling feature's total."""
        rolling = [each for each, feature in self._features.items() if feature.function.startswith("rolling_")]
        return moving.LINK_WORDS + moving.TOTAL_WORDS * rolling.index(name)

    def _table(self, outputs: Mapping[str, WordColumn | WideColumn]) -> Iterator[int]:
        for (name, feature), out in zip(self._features.items(), outputs.values(), strict=True):
            function, form, option, total = _FUNCTIONS[feature.function], _form(out), feature.ddof, 0
            if function == moving.EWM:
                (option,) = struct.unpack("q", struct.pack("d", feature.alpha))
                form = int(feature.adjust)
            elif feature.picks_row:
                function = _OF_TEXT.get(function, function)
            if carried := _carried_names([feature]):
                total = self._rows.word_of(carried[0])
            elif function != moving.SHIFT:
                total = self._rows.cells.stop + self._total_of(name)
            if function == moving.SUM and form != moving.FLOAT:
                function = moving.SUM_WIDE if form == moving.WIDE else moving.SUM_INTS
            elif function == moving.DISTINCT:
                latest = self._values[name].keys.spare(0)
                option, form = latest.buffer.address, latest.stride
            value = 0 if function == moving.SHIFT else self._rows.word_of(input_name(feature))
            assert out.valid is not None
            yield from (function, form, value, feature.rows or INT_MAX, feature.span_us or INT_MAX, feature.min_samples)
            yield from (option, total, out.values.address, out.valid.address)


def _output(feature: Feature, rows: int, stream: DeviceStream) -> WordColumn | WideColumn:
    """The output of a feature that picks a row has the numbers of rows, whatever its type."""
    if is_wide(feature.type) and not feature.picks_row:
        return WideColumn(feature.type, allocated(2 * rows, stream).buffer, stream.allocate(rows))
    return WordColumn(feature.type, allocated(rows, stream).buffer, stream.allocate(rows))


def _form(output: WordColumn | WideColumn) -> int:
    if isinstance(output, WideColumn):
        return moving.WIDE
    if kind_of(output.type) is Kind.FLOAT:
        return moving.FLOAT
    return moving.UNSIGNED if output.type == pa.uint64() else moving.SIGNED


@dataclass(frozen=True)
class Rolling(OneInputSpec):
    """The spec of rolling features, which SQL calls an OVER aggregation."""

    features: Mapping[str, Feature]
    results: Mapping[str, Typed]
    """The output's columns, from the input's and the features."""
    forget_us: int | None

    kind = "rolling"

    @property
    def rounds(self) -> dict[str, dict[str, Feature]]:
        """The features of each round, by the name of the round's history in a checkpoint."""
        depths = sorted({feature.depth for feature in self.features.values()})
        return {f"history {n}": {k: each for k, each in self.features.items() if each.depth == n} for n in depths}

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        later = [*(self.results[name] for name in use.columns), *(f.input for f in self.features.values() if f.depth)]
        read = tuple({path[0] for typed in later for path in typed.paths})
        values = [feature.input for feature in self.features.values() if feature.depth == 0]
        return [self.source.buffered(Use(use.bolt, read), order=True, also=values)]

    def programs(self, use: Use) -> list[Program]:
        """Return what follows each round: the next one's values, or at last the results."""
        values = [{input_name(each): each.input for each in round.values()} for round in self.rounds.values()]
        results = {name: self.results[name] for name in use.columns}
        return [Program([Project(use.bolt, columns)]) for columns in (*values[1:], results)]

    def settings(self, use: Use) -> Settings:
        features = sorted(feature.stable_name for feature in self.features.values())
        order = {"order": self.source.row_order.stable_names}
        return {"keys": stable_names(self.source.keys), "features": features, "memory": [self._memory()], **order}

    def refusal(self, setting: str, before: Sequence[str], now: Sequence[str]) -> str | None:
        """A feature may go. A new one would be computed from only some of the rows that it looks back over."""
        if setting == "memory":
            return f"it was {before[0]}, and would now be {now[0]}"
        if setting != "features":
            return super().refusal(setting, before, now)
        added = [f"`{readable(name)}`" for name in now if identity(name) not in set(map(identity, before))]
        if not added:
            return None
        return (
            f"it has not kept the earlier rows that {' and '.join(added)} would look back over. A new feature can go "
            "in an in_order() step of its own"
        )

    def tables(self, use: Use) -> Tables:
        (buffered,) = self.buffered(use)
        due = None if self.forget_us is None else due_after(KEY_LAST, self.forget_us - 1)
        return buffered.waiting_tables(use) | {
            name: buffered.table(self.stored_history(buffered, round), due, expires=True)
            for name, round in self.rounds.items()
        }

    def stored_history(self, buffered: BufferedColumns, features: Mapping[str, Feature]) -> pa.Schema:
        return with_words(history_schema(buffered, features), [] if self.forget_us is None else [KEY_LAST])

    def summary(self) -> str:
        return f"{', '.join(self.features)} by {listed(self.source.keys)}, {self._memory()}"

    def host_work(self, use: Use) -> Sequence[str]:
        return [text for program in self.programs(use) for text in program.on_host]

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [moving.roll_rows, moving.flag_history, *(k for each in self.programs(use) for k in each.kernels())]

    def operator(self, use: Use, context: OperatorContext) -> InOrderOperator:
        return _RollingOperator(self, use, context.stream)

    def _memory(self) -> str:
        return f"forgetting after {format_duration(self.forget_us)}" if self.forget_us else "never forgetting a key"


class _RollingOperator(InOrderOperator):
    """The operator of rolling features. It keeps a `RollingHistory` for each round.

    A history's rows are loaded in any order and in any number of calls, so they wait in a buffer for the next
    watermark, and are then replayed in order.
    """

    def __init__(self, spec: Rolling, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream, spec.forget_us)
        self._programs = spec.programs(use)
        self._histories = {
            name: RollingHistory(use.bolt, self._buffered, round, spec.forget_us, stream)
            for name, round in spec.rounds.items()
        }
        for name, round in spec.rounds.items():
            self._buffers[name] = self._buffered.waiting_rows(spec.stored_history(self._buffered, round), stream)
        with_peers = {name: feature.type for name, feature in spec.features.items() if feature.with_peers}
        read_later = {path[0] for feature in spec.features.values() if feature.depth for path in feature.input.paths}
        assert read_later.isdisjoint(with_peers), "a row has its peers' features only after the last round"
        self._peers = Peers(self._buffered, pa.schema(with_peers), stream) if with_peers else None

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + sum(history.held_bytes for history in self._histories.values())

    def _advance(self) -> Iterator[Batch]:
        for name, history in self._histories.items():
            history.replay(self._buffers[name].release(INT_MAX))
        yield from super()._advance()
        yield from map(self._results, self._peers.release() if self._peers else ())

    def _sweep(self) -> None:
        for history in self._histories.values():
            history.sweep(self._least_us())

    def _handle(self, batch: Batch) -> Iterator[Batch]:
        stream, buffered = self._stream, self._buffered
        if ARRIVAL in batch.columns:
            ids = KeyIndex(buffered.key_schema(), stream).add(buffered.keys_of(batch))
            prior = next(iter(self._histories.values())).latest(batch)
            ties_lose = bool(self._peers or buffered.ties)
            flags = late.overtaken(batch, ids, prior, self._memory_us, stream, ties_lose=ties_lose)
            batch, left_out = late.leave_out(batch, flags, stream)
            yield from left_out
        batch, most = batch.compact(stream), min(history.most_rows for history in self._histories.values())
        if added_bytes := sum(program.added_bytes for program in self._programs):
            most = min(most, max(ceiling_bytes(stream) // added_bytes, 1))
        for first in range(0, batch.rows, most):
            piece = batch if most >= batch.rows else batch.slice(first, min(most, batch.rows - first))
            known = self._roll(piece)
            yield from map(self._results, self._peers.add(piece, known) if self._peers else [known])

    def _roll(self, batch: Batch) -> Batch:
        """Return the rows with their features."""
        hidden = batch.select(self._buffered.passed).columns | late.lateness_of(batch)
        known, (first, *later) = Batch(batch.rows, self._buffered.renamed(batch) | hidden), self._histories.values()
        known = known.with_columns(first.add(batch))
        for history, program in zip(later, self._programs, strict=False):
            known = known.with_columns(history.add(batch.with_columns(program.run(known, self._stream).columns)))
        return known

    def _results(self, known: Batch) -> Batch:
        return self._programs[-1].run(known, self._stream)

    def _least_us(self) -> int:
        """Return how late a key's last row must be for the key to be remembered."""
        if (handled_us := self._handled_us()) == AFTER_ALL_US:
            return INT_MAX
        return INT_MIN if self._memory_us is None else handled_us - self._memory_us + 1

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        if (history := self._histories.get(table)) is None:
            return
        for batch in history.live(self._least_us(), keys):
            if self._memory_us is not None:
                batch = batch.with_columns({KEY_LAST: history.latest(batch).columns[TIME]})
            yield batch

    def _stand_ins(self, stored: StoredBolt) -> StandIns:
        """No row of a history is later than the watermark, so its key is stored for long enough."""
        return {KEY_LAST: max(facts["watermark_us"] for facts in stored.facts)}
