"""Computes the columns of matches from their rows."""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from streamgpu.columns.batch import ORDER, TIME, Batch
from streamgpu.columns.column import WORD_BYTES, Column, WordColumn
from streamgpu.columns.sizes import cuts
from streamgpu.core.time import MILLISECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.program import Program, Project
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.aggregate.group_state import GroupState
from streamgpu.operators.aggregate.layout import GROUPS, GroupLayout
from streamgpu.operators.patterns import kernels
from streamgpu.operators.patterns.matcher import Matches
from streamgpu.operators.patterns.references import MATCH_TIME, MATCH_TIME_TYPE, VARIABLE, Measures, RowPlace
from streamgpu.state.codegen import find_kernel, result_kernel
from streamgpu.state.panes import Panes
from streamgpu.state.rows.spans import Spans
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import numbered, zeros

_MATCH = " match"
_ONE_PANE = Panes(MILLISECOND_US, MILLISECOND_US)


class MeasureProgram:
    """The measures of a pattern, compiled. Aggregates are those of `aggregate`, with a group for each match."""

    def __init__(self, bolt: str, measures: Measures) -> None:
        self._values = list(measures.values)
        self._reads: dict[RowPlace, dict[str, str]] = defaultdict(dict)
        for name, read in measures.reads.items():
            self._reads[read.place][name] = read.value.identity
        functions = list(measures.aggregates.values())
        inputs = {name: typed for function in functions for name, typed in function.inputs.items()}
        self._inputs, self._results = Program([Project(bolt, inputs)]), Program([Project(bolt, measures.results)])
        self._layout = GroupLayout(bolt, pa.schema({_MATCH: pa.int64()}), [_MATCH], functions) if functions else None
        self.on_host = [*self._inputs.on_host, *self._results.on_host]

    def kernels(self, on_gpu: bool) -> list[Kernel]:
        own = [kernels.find_rows, *self._results.kernels()]
        if (layout := self._layout) is None:
            return own
        own += kernels.measure_matches, kernels.classify_rows, *self._inputs.kernels()
        own += find_kernel(layout.layouts[GROUPS]), result_kernel(layout.layouts[GROUPS])
        return own + layout.kernels(on_gpu, adds=True, merges=False, reads=bool(layout.member_tables))

    def new_groups(self, stream: DeviceStream) -> GroupState | None:
        """Return the working memory of a task's aggregates, if there are any."""
        return None if self._layout is None else GroupState(self._layout, _ONE_PANE, stream)

    def run(self, matches: Matches, rows: RowStore, groups: GroupState | None) -> Iterator[tuple[Matches, Batch]]:
        """Yield the matches a micro-batch at a time, with their measures."""
        stream = matches.stream
        row_bytes = stream.batch_bytes // rows.piece_rows
        sizes = row_bytes * len(self._reads) + self._results.added_bytes + WORD_BYTES
        lengths = 0 if groups is None else stream.download_array(matches.lengths().buffer)[: matches.count]
        for first, count in cuts(sizes + lengths * row_bytes, matches.count, stream.batch_bytes):
            piece = matches.slice(first, count)
            columns: dict[str, Column] = {MATCH_TIME: WordColumn(MATCH_TIME_TYPE, piece.word(kernels.TIME).buffer)}
            for place, names in self._reads.items():
                found = rows.take(piece.rows_at(place), names.values(), missing=True).columns
                columns |= {name: found[value] for name, value in names.items()}
            columns |= {} if groups is None else self._aggregate(piece, rows, groups).columns
            yield piece, self._results.run(Batch(count, columns), stream)

    def _aggregate(self, matches: Matches, rows: RowStore, groups: GroupState) -> Batch:
        """A row's position in its match stands for its time, so that `implode` and `min_by` go by that."""
        stream = matches.stream
        for owners, positions in Spans(None, matches.lengths(), stream).pairs(rows.piece_rows):
            members, takers = matches.classify(owners, positions)
            values = rows.take(members, self._values).with_columns({VARIABLE: takers.column})
            nothing = zeros(members.count, stream).column
            hidden = {_MATCH: owners.column, TIME: positions.column, **dict.fromkeys(ORDER, nothing)}
            groups.add(self._inputs.run(values, stream).with_columns(hidden), nothing)
        count = matches.count
        keys = Batch(count, {_MATCH: numbered(0, count, stream).column, TIME: zeros(count, stream).column})
        results = groups.results(groups.groups.find(keys))
        groups.clear()
        assert self._layout is not None
        return results.select(function.name for function in self._layout.functions)
