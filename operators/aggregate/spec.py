"""The spec of an aggregation. docs/checkpoint-format.md describes its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ORDER, TIME
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MILLISECOND_US, SECOND_US, format_duration, format_time
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.identity import identity, identity_over
from streamgpu.expr.program import Program, Project
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.aggregate import changelog, count_windows, fixed_windows, running, sessions, sliding
from streamgpu.operators.aggregate.base import AggregatorConfig, bound_spans
from streamgpu.operators.aggregate.corrected_sessions import CorrectedSessionAggregator, plan_sessions
from streamgpu.operators.aggregate.cumulating_windows import CumulatingWindowAggregator
from streamgpu.operators.aggregate.functions import ROWS, AggregateFunction, WholeRows
from streamgpu.operators.aggregate.layout import EARLIEST, GROUPS, LATEST, OUTPUTS, GroupLayout, mark_of
from streamgpu.operators.aggregate.partial import PartialAggregator
from streamgpu.operators.aggregate.signed_sums import formula_of
from streamgpu.operators.aggregate.stored_form import CLOSED, LATE, MARKS, MARKS_TYPE, WAITING, StoredRowsForm
from streamgpu.operators.aggregate.updating_windows import CorrectedWindowAggregator, RevisedWindowAggregator
from streamgpu.operators.base import Operator, StatefulOperator
from streamgpu.operators.late import late_schema
from streamgpu.operators.processing_time import ProcessingTimeWindows
from streamgpu.operators.spec import InputSpec, OperatorContext, PartialSpec, StatefulSpec, Use
from streamgpu.operators.windows import END, START, Window
from streamgpu.primitives.compact import list_kept
from streamgpu.primitives.sort import SORT_KERNELS
from streamgpu.state.codegen import find_kernel, result_kernel
from streamgpu.state.panes import Panes
from streamgpu.state.partition import LEAVING_KERNELS
from streamgpu.state.words import flag_between, pick_words

_DEFERRING = "session", "count", "expiring"
_TICKS_PER_WINDOW = 100
_FASTEST_TICK_US = 10 * MILLISECOND_US


@dataclass(frozen=True)
class Trigger:
    """An aggregation's window, its notion of time, and how often it emits early results."""

    window: Window | None
    processing: bool = False
    emit_us: int | None = None
    ttl_us: int | None = None
    """With no window: how long a key is kept after its last row."""
    lateness_us: int | None = None
    """For how long after a window's end late rows correct its result."""
    weighted: bool = False
    """Whether the input is updating."""
    revised: bool = False
    """Whether it has a window, and any row of its input may still change. Then no window ever closes."""

    @property
    def updating(self) -> bool:
        return self.window is None or self.revised or self.emit_us is not None or self.lateness_us is not None

    @property
    def early(self) -> bool:
        """Whether a group's result is emitted before the watermark passes its window's end."""
        return self.window is None or self.revised or self.emit_us is not None


class AggregateSpec(StatefulSpec):
    """The spec of an aggregation. It picks the `Aggregator` that suits its window."""

    kind = "aggregate"
    accepts_updates = True

    def __init__(
        self,
        trigger: Trigger,
        keys: Mapping[str, Typed],
        functions: Sequence[AggregateFunction],
        row_count: AggregateFunction,
        results: Mapping[str, Typed],
    ) -> None:
        """`row_count` counts a group's rows, less its retractions.

        `results` are the output's columns, as expressions over the window's bounds, the keys and the functions.
        """
        self.definition = trigger, keys, functions, row_count, results
        window = trigger.window
        self._shape = window._kind if window else "running" if trigger.ttl_us is None else "expiring"
        self._shape = "fixed" if self._shape == "cumulating" else self._shape
        self._is_final = self._shape == "fixed" and not trigger.updating and not trigger.processing
        # Windows that are emitted once need no count of their rows, unless their records would have nothing else.
        counts = not self._is_final or trigger.weighted or not any(function.measures for function in functions)
        self._trigger, self._keys, self._functions = trigger, keys, [*[row_count] * counts, *functions]
        self._rows, self._results = row_count.name, results
        self._inputs = {name: typed for function in self._functions for name, typed in function.inputs.items()}
        self.needs_time = self._shape != "running" and not trigger.processing
        self.makes_time = trigger.processing
        self.runs_to_latest = self._shape == "expiring"
        self.passes_late_rows = not self._is_final
        scans = any(function.member_table and function.scans_members for function in functions)
        defers = self._shape in _DEFERRING or (scans and (window is None or trigger.revised))
        self.tick_us = self._catch_up_us = trigger.emit_us or (SECOND_US if defers else None)
        if window is not None and trigger.processing:
            fine_us = min(max(window._every_us // _TICKS_PER_WINDOW, _FASTEST_TICK_US), SECOND_US)
            self.tick_us = min(fine_us, trigger.emit_us or fine_us)

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        order = self._shape == "count" or any(function.needs_order for function in self._functions)
        time = any(function.needs_time for function in self._functions)
        return [InputSpec({**self._keys, **self._inputs}, tuple(self._keys), order, time=time)]

    def ordered_by(self, use: Use) -> Sequence[str]:
        """Only count windows can have two results for one key at one time."""
        return [name for name in self._wanted(use) if self._shape == "count" or name in self._keys]

    def partial(self, use: Use) -> PartialSpec | None:
        """Rows can be merged early if their group depends on nothing but their own time and key.

        That is not so with a count, a time to live or the clock. A running aggregate's changes follow the order in
        which rows were read, and a window's rows for a user's bolt would get no fewer. A group and its members travel
        in separate batches, so an early result could have one without the other.
        """
        gathers = any(isinstance(function, WholeRows) for function in self._functions)
        shows_halves = self._trigger.early and any(function.member_table for function in self._functions)
        if self._shape not in ("fixed", "session") or self._trigger.processing or gathers or shows_halves:
            return None
        assert self._trigger.window is not None
        eager = self._trigger.early or self._shape == "session"
        return _PartialAggregate(self._layout(use), self._trigger.window, eager, self._summary())

    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator:
        return self.aggregator(self.config(use), use, context.stream)

    def config(self, use: Use) -> AggregatorConfig:
        trigger = self._trigger
        layout, facts = self._layout(use), {"kind": self.kind, **self._settings()}
        facts |= {OUTPUTS: sorted(set(self._emitted_formulas().values()))} if trigger.updating else {}
        marks = {name: each for name, each in self._marks(layout).items() if name in self._wanted(use)}
        return AggregatorConfig(layout, self._program(use), marks, self._rows, facts, self._forms(use))

    def aggregator(self, config: AggregatorConfig, use: Use, stream: DeviceStream) -> StatefulOperator:
        trigger, window = self._trigger, self._trigger.window
        if trigger.ttl_us is not None:
            return running.ExpiringAggregator(config, trigger.ttl_us, trigger.emit_us is None, stream)
        if window is None:
            return running.RunningAggregator(config, trigger.emit_us is None, stream)
        if self._shape == "session" and trigger.lateness_us is not None:
            return CorrectedSessionAggregator(config, window._size_us, trigger.lateness_us, stream)
        if self._shape == "session":
            return sessions.SessionAggregator(config, window._size_us, self.needs_time, stream)
        if self._shape == "count":
            return count_windows.CountWindowAggregator(config, window._rows, use.time, stream)
        if window._kind == "cumulating":
            return CumulatingWindowAggregator(config, window, stream)
        if trigger.revised:
            return RevisedWindowAggregator(config, window, trigger.emit_us is None, stream)
        if trigger.lateness_us is not None:
            return CorrectedWindowAggregator(config, window, trigger.lateness_us, trigger.early, stream)
        return fixed_windows.FixedWindowAggregator(config, window, trigger.updating, stream)

    def clocked(self, operator: Operator, context: OperatorContext) -> Operator:
        if not self._trigger.processing:
            return operator
        assert self.tick_us is not None
        return ProcessingTimeWindows(operator, context, self._catch_up_us and round(self._catch_up_us / self.tick_us))

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        window, layout = self._trigger.window, self._layout(use)
        overlaps = window is not None and window._size_us > window._every_us
        own = {
            "session": [sessions.link_records, sessions.shorten_links, bound_spans],
            "count": [count_windows.count_off, bound_spans],
            "expiring": [running.find_silences],
            "fixed": [sliding.list_pairs, flag_between, list_kept, pick_words] * overlaps,
        }.get(self._shape, [])
        own += [plan_sessions] if self._shape == "session" and self._trigger.updating else []
        own += [changelog.mark_differences, changelog.choose_changes] if self._trigger.updating else []
        moves = bool(own) or (window is not None and window._kind == "cumulating")
        kernels = layout.kernels(
            on_gpu, adds=True, merges=moves or use.merges, reads=moves or bool(layout.member_tables)
        )
        kernels += [find_kernel(layout.layouts[GROUPS])] if own and not self._is_final else []
        return [
            *kernels,
            result_kernel(layout.layouts[GROUPS]),
            *SORT_KERNELS,
            *own,
            *self._program(use).kernels(),
        ]

    def moving_kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [*self._layout(use).kernels(on_gpu, adds=False, merges=True, reads=True), *LEAVING_KERNELS, pick_words]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        window = self._trigger.window
        on_host = [f"by Arrow: {part}" for part in self._program(use).on_host]
        if window is not None and window._timezone is not None:
            on_host.append("finding each row's day")
        return ["final " * use.merges + self._summary(), *(f"(on the host: {part})" for part in on_host)]

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        was, now, layout = _settings_of(stored), self._settings(), self._layout(use)
        if was["processing"] != now["processing"]:
            return f"it went by {'processing' if was['processing'] else 'event'} time"
        if was["window"] != now["window"] and (problem := self._other_window(stored)) is not None:
            return f"its window was {was['window'] or 'none'}, and is now {now['window'] or 'none'}{problem}"
        if was["revised"] != now["revised"]:
            return f"its input was {'' if was['revised'] else 'not '}a table whose rows may all change"
        if was["early"] != now["early"]:
            return f"it {'had' if was['early'] else 'had no'} emit="
        if was["updating"] != now["updating"]:
            return f"it {'had' if was['updating'] else 'had no'} allowed_lateness="
        if now["lateness_us"] > was["lateness_us"] and stored.facts[0]["watermark_us"] > BEFORE_ALL_US:
            before = format_duration(was["lateness_us"])
            return f"its allowed_lateness was {before}, so it has freed windows that late rows could now reach"
        filled, forms = {name for name, part in stored.parts.items() if part.rows}, self._forms(use)
        if was["ttl"] and not now["ttl"] and not filled.isdisjoint({WAITING, LATE}):
            return "it had ttl=, and rows are waiting for the watermark. To keep keys for good, give it a very long ttl"
        if now["ttl"] and not was["ttl"] and filled and stored.facts[0]["watermark_us"] == BEFORE_ALL_US:
            return "it had no watermark, so the age of its keys is not known. Run it with max_delay before adding ttl="
        waiting = (form.difference_in(stored) for form in forms.values())
        if difference := next(filter(None, waiting), None) or layout.difference_from(stored):
            return difference
        gathers = any(isinstance(function, WholeRows) for function in self._functions)
        if gathers and filled - {CLOSED} and not set(layout.new_marks(stored)).isdisjoint(layout.marks_of[ROWS]):
            return "its open windows hold rows with other columns than its input has now"
        return None

    def null_columns(self, use: Use, stored: StoredBolt) -> set[str]:
        """Return the output's columns that are new, and so null in every row about a group that is stored."""
        new = set((layout := self._layout(use)).new_marks(stored))
        return {name for name, marks in self._marks(layout).items() if not new.isdisjoint(marks)}

    def traits(self) -> set[str]:
        """Say what it does in small facts, so that an edit changes only some."""
        measures = (each for function in self._functions if function.name != self._rows for each in function.measures)
        members = (function.member_table for function in self._functions if function.member_table)
        return {
            str(self._trigger.window),
            *(f"key {typed.identity}" for typed in self._keys.values()),
            *(f"{each.function} {each.column and identity(each.column.removeprefix(' '))}" for each in measures),
            *(f"{identity(each.name)} {identity(each.weight)}" for each in members),
        }

    def formulas(self) -> dict[str, str]:
        """Return a digest of how each output is computed from the input. Outputs' names play no part in it."""
        names = {START: START, END: END} | {name: typed.identity for name, typed in self._keys.items()}
        for function in self._functions:
            names[function.name] = " ".join([function.name.rstrip("'"), *(x.identity for x in function.read)])
        signed = {each.name: formula_of(each) for each in self._functions if self._trigger.window is None}
        columns = names | {name: formula for name, formula in signed.items() if formula is not None}
        return {name: identity_over(typed.node, columns) for name, typed in self._results.items()}

    def _emitted_formulas(self) -> dict[str, str]:
        """Return the formulas of the columns that a retraction must repeat, less those that identify its row."""
        heading = START, END, *self._keys
        return {name: each for name, each in self.formulas().items() if self._trigger.updating and name not in heading}

    def _marks(self, layout: GroupLayout) -> dict[str, list[str]]:
        """Return, for each column of the output, the marks that make it null."""
        marks = {
            name: [mark for path in typed.paths for mark in layout.marks_of.get(path[0], ())]
            for name, typed in self._results.items()
        }
        return marks | {name: [*marks[name], mark_of(formula)] for name, formula in self._emitted_formulas().items()}

    def _other_window(self, stored: StoredBolt) -> str | None:
        """Return what to add to the refusal of a changed window, or None if no row would be missed by the change."""
        window, was = self._trigger.window, _settings_of(stored)
        if not (window and window._is_regular and self._is_final) or any(part.rows for part in stored.parts.values()):
            return ""
        watermark_us, emitted_until_us = stored.facts[0]["watermark_us"], fixed_windows.emitted_until(stored.facts)
        start_us = Panes(window._size_us, window._every_us).first_open_window(watermark_us) * window._every_us
        if (
            was["updating"]
            or emitted_until_us == BEFORE_ALL_US
            or watermark_us == AFTER_ALL_US
            or start_us >= emitted_until_us
        ):
            return None
        start = format_time(start_us)
        return f", so the one that starts at {start} would lack rows that have been written in earlier windows"

    def _summary(self) -> str:
        window, emit_us, ttl_us = self._trigger.window, self._trigger.emit_us, self._trigger.ttl_us
        line = "running aggregate" if window is None else f"aggregate in {window}"
        line += " of processing time" * self._trigger.processing + (f" by {', '.join(self._keys)}" * bool(self._keys))
        line += "" if ttl_us is None else f", with a ttl of {format_duration(ttl_us)}"
        line += ", never closed" * self._trigger.revised
        line += f", corrected for {format_duration(late_us)}" if (late_us := self._settings()["lateness_us"]) else ""
        line += "" if emit_us is None else f", with changes every {format_duration(emit_us)}"
        return f"{line}: {', '.join(each.name.strip() for each in self._functions if each.name != self._rows)}"

    def _forms(self, use: Use) -> dict[str, StoredRowsForm]:
        """Return the tables that hold rows and not groups."""
        if self._shape not in _DEFERRING:
            return {}
        hidden = pa.schema(dict.fromkeys([TIME, *(ORDER if self.input_specs(use)[0].order else ())], pa.int64()))
        of_late = late_schema(hidden, *use.for_late or [pa.schema([])]).append(pa.field(MARKS, MARKS_TYPE))
        other = StoredRowsForm(WAITING, self._keys, self._inputs, hidden)
        if self._shape == "session":
            other = StoredRowsForm(CLOSED, self._keys, {}, pa.schema({TIME: pa.int64()}))
        return {LATE: StoredRowsForm(LATE, self._keys, self._inputs, of_late), other.name: other}

    def _settings(self) -> dict[str, Any]:
        trigger = self._trigger
        window, has_ttl = None if trigger.window is None else str(trigger.window), trigger.ttl_us is not None
        flags = {name: getattr(trigger, name) for name in ("processing", "updating", "early", "revised")}
        lateness_us = 0 if trigger.revised else trigger.lateness_us or 0
        return {"window": window, **flags, "ttl": has_ttl, "lateness_us": lateness_us}

    def _layout(self, use: Use) -> GroupLayout:
        keys = pa.schema({name: typed.type for name, typed in self._keys.items()})
        names = [typed.stable_name for typed in self._keys.values()]
        times = [LATEST] if self._shape == "expiring" else [EARLIEST, LATEST] * (self._shape in _DEFERRING)
        return GroupLayout(
            use.bolt, keys, names, self._functions, times, self._emitted_formulas().values(), self._trigger.weighted
        )

    def _wanted(self, use: Use) -> dict[str, Typed]:
        return {name: typed for name, typed in self._results.items() if name in use.columns or name in self._keys}

    def _program(self, use: Use) -> Program:
        return Program([Project(use.bolt, self._wanted(use))])


@dataclass(frozen=True)
class _PartialAggregate(PartialSpec):
    """The spec of the `PartialAggregator` of one bolt."""

    layout: GroupLayout
    window: Window
    eager: bool
    summary: str

    @property
    def columns(self) -> Sequence[str]:
        return self.layout.partial_columns

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return PartialAggregator(self.layout, self.window, self.eager, context)

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return self.layout.kernels(on_gpu, adds=True, merges=False, reads=True)

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return [f"partial {self.summary}"]


def _settings_of(stored: StoredBolt) -> dict[str, Any]:
    """Format 1 may give a window by its durations, and leave out the settings that are off."""
    facts = stored.facts[0]
    window = str(Window(facts["size_us"], facts["every_us"])) if "size_us" in facts else facts["window"]
    flags = {name: facts.get(name, False) for name in ("processing", "updating", "ttl", "revised")}
    return {
        "window": window,
        **flags,
        "early": facts.get("early", flags["updating"]),
        "lateness_us": facts.get("lateness_us", 0),
    }
