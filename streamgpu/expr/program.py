"""Fuses consecutive filters and projections into one kernel, or a few where the host must do some of the work."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from streamgpu.columns.batch import HIDDEN, Batch, Path
from streamgpu.columns.sizes import bounded, ceiling_bytes
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.codegen import Check, can_fail
from streamgpu.expr.functions.logic import as_condition
from streamgpu.expr.growth import growth_of
from streamgpu.expr.resolve import Typed
from streamgpu.expr.stages import MASK, ColumnStage, HostStage, KernelStage, Made, column_of, sources_of
from streamgpu.expr.syntax import describe, walk
from streamgpu.expr.terms import Call, ColumnCall, Compute, Form, HostCall, Literal, ReadColumn, Term, field_of, stored
from streamgpu.expr.types import BOOL, in_kernel
from streamgpu.kernels.kernel import Kernel


@dataclass(frozen=True)
class Filter:
    """A program's step that keeps the rows where a predicate is true. A non-boolean one is an `ExpressionError`."""

    bolt: str
    predicate: Typed


@dataclass(frozen=True)
class Project:
    """A program's step that computes new columns."""

    bolt: str
    columns: Mapping[str, Typed]
    """All the visible columns of its output, in order."""


class Program:
    """A sequence of filters and projections, compiled into as few kernels as possible. Tasks and threads share it.

    It raises exactly the errors that its steps would if each ran alone.
    """

    def __init__(self, steps: Sequence[Filter | Project]) -> None:
        fused = _Fusion(steps)
        self._outputs = None if fused.columns is None else {name: stored(t) for name, t in fused.columns.items()}
        self._mask = None if fused.keep.op is Form.KEPT else (fused.keep, MASK)
        outputs = self._outputs or {}
        roots = [*outputs.values(), fused.keep, *(check.term for check in fused.checks)]
        terms = walk(roots, lambda term: term.children)
        self._stages = _plan(terms, outputs, fused.keep, fused.checks)
        self._copies, self.added_bytes = growth_of(terms, outputs.values())
        """`added_bytes` is the most that its constants add to a row."""
        sources = (term.source for term in terms if isinstance(term.op, HostCall) and term.source)
        self.on_host: list[str] = list(dict.fromkeys(map(describe, sources)))
        """The parts that Arrow evaluates on the host."""
        self._called = [kernel for term in terms if isinstance(term.op, ColumnCall) for kernel in term.op.kernels]

    def kernels(self) -> list[Kernel]:
        return [
            *(stage.kernel for stage in self._stages if isinstance(stage, KernelStage)),
            *dict.fromkeys(self._called),
        ]

    def run_in_pieces(self, batch: Batch, stream: DeviceStream) -> Iterator[Batch]:
        """Like `run`, but cuts a batch first if long constants or string functions could make too many bytes of it."""
        return (self.run(piece, stream) for piece in bounded(batch, stream, self._copies, self.added_bytes))

    def takes_whole(self, rows: int, stream: DeviceStream) -> bool:
        """Return whether kernels alone run it, and any batch of so many rows is one piece."""
        return not (
            self.on_host or self._copies or (self.added_bytes and rows * self.added_bytes > ceiling_bytes(stream))
        )

    def run(self, batch: Batch, stream: DeviceStream) -> Batch:
        made: Made = {}
        for stage in self._stages:
            stage.run(batch, stream, made)
        columns = batch.columns
        if self._outputs is not None:
            columns = {name: column_of(term, batch, made) for name, term in self._outputs.items()}
            columns.update((name, column) for name, column in batch.columns.items() if name.startswith(HIDDEN))
        return Batch(batch.rows, columns, batch.keep if self._mask is None else made[self._mask])


class _Fusion:
    """The fused form of a program's steps: each step's terms rewritten over the input, and the rows that reach it."""

    def __init__(self, steps: Sequence[Filter | Project]) -> None:
        self.keep = Term(BOOL, Form.KEPT)
        self.columns: dict[str, Term] | None = None
        self.checks: list[Check] = []
        self._reads: dict[Path, Term] = {}
        self._firsts: dict[Any, Term] = {}
        self._first_alike: dict[Term, Term] = {}
        for step in steps:
            if isinstance(step, Filter):
                passes = self._bind(as_condition(step.predicate.term), f'bolt "{step.bolt}" cannot apply its filter')
                self.keep = Term(BOOL, Compute("{0} & {1}"), (self.keep, passes))
            else:
                self.columns = {
                    name: self._bind(typed.term, f'bolt "{step.bolt}" cannot compute column "{name}"')
                    for name, typed in step.columns.items()
                }

    def _bind(self, root: Term, context: str) -> Term:
        bound: dict[Term, Term] = {}
        for term in walk([root], lambda term: term.args):
            op = term.op
            if isinstance(op, ReadColumn):
                bound[term] = self._read(term, op.path)
            else:
                skips = isinstance(op, Call) or (isinstance(op, Compute) and op.costly)
                args = tuple(bound[arg] for arg in term.args)
                bound[term] = self._shared(replace(term, args=args, keep=self.keep if skips else None))
        if can_fail(root):
            self.checks.append(Check(bound[root], self.keep, context))
        return bound[root]

    def _shared(self, term: Term) -> Term:
        """Costly work that was done already, for these rows or more, is not done again: a pattern or a udf, say."""
        op: object = (type(term.op), _identity(term.op.function)) if isinstance(term.op, Call) else term.op
        op = repr(op.value) if isinstance(op, Literal) else op  # 0.0 equals -0.0.
        alike = op, term.type, tuple(self._first_alike.get(arg, arg) for arg in term.args)
        first = self._first_alike[term] = self._firsts.setdefault(alike, term)
        return term if term.keep is None else first

    def _read(self, term: Term, path: Path) -> Term:
        if self.columns is not None and not path[0].startswith(HIDDEN):
            column, fields = self.columns[path[0]], path[1:]
            if not fields:
                return column
            if not isinstance(column.op, ReadColumn):
                return reduce(lambda struct, name: self._field(struct, name, term), fields, column)
            path = column.op.path + fields
        return self._reads.setdefault(path, Term(term.type, ReadColumn(path)))

    def _field(self, struct: Term, name: str, read: Term) -> Term:
        return self._shared(replace(field_of(struct, name), source=read.source, keep=self.keep))


def _identity(value: Any) -> Any:
    """Return something that is equal for functions that were made alike."""
    if isinstance(value, partial):
        return tuple(map(_identity, (value.func, *value.args, *value.keywords, *value.keywords.values())))
    return value if isinstance(value, Hashable) else id(value)


def _plan(
    terms: Sequence[Term], outputs: Mapping[str, Term], keep: Term, checks: Sequence[Check]
) -> list[KernelStage | ColumnStage | HostStage]:
    """Before each round of calls, a kernel makes its arguments. A later kernel computes afresh what it shares
    with an earlier one, which costs less than a column in memory; so the last kernel alone reports faults."""
    stages: list[KernelStage | ColumnStage | HostStage] = []
    made: set[Term] = set()
    masked: set[Term] = set()

    def launch(columns: Mapping[Term, str], masks: Sequence[Term], checks: Sequence[Check]) -> None:
        new = [(t, name) for t, name in columns.items() if t not in made and not isinstance(t.op, ReadColumn | Call)]
        masks = [mask for mask in masks if mask not in masked and mask.op is not Form.KEPT]
        if new or masks or checks:
            stages.append(KernelStage(new, masks, checks))
            made.update(columns)
            masked.update(masks)

    rounds = _rounds(terms)
    stage_of = {term: group for groups in rounds for group in groups.values() for term in group}
    wanted = set(outputs.values())
    for term in terms:
        if not isinstance(term.op, Call):
            wanted.update(term.args)
        else:
            wanted.update(arg for arg in sources_of(term) if stage_of.get(arg) is not stage_of[term])
    for groups in rounds:
        args = (arg for group in groups.values() for term in group for arg in sources_of(term))
        launch(
            {arg: "argument" for arg in args if not isinstance(arg.op, Literal)},
            list(dict.fromkeys(rows for rows, _ in groups)),
            [],
        )
        for (rows, kind), group in groups.items():
            stages.append(HostStage(group, rows, wanted) if kind is HostCall else ColumnStage(group, rows))
    launch({term: name for name, term in outputs.items() if in_kernel(term.type)}, [keep], checks)
    return stages


def _rounds(terms: Sequence[Term]) -> list[dict[tuple[Term, type], list[Term]]]:
    """Return the calls by the round in which their arguments are ready, then by the rows that reach them and kind."""
    ready: dict[Term, int] = {}
    rounds: dict[int, dict[tuple[Term, type], list[Term]]] = defaultdict(lambda: defaultdict(list))
    for term in terms:
        if isinstance(term.op, Call) and term.keep is not None:
            # One that reads the result of another of its kind, for the same rows, follows it in the same round.
            after = [
                ready[arg] + (type(arg.op) is not type(term.op) or arg.keep is not term.keep)
                for arg in (*sources_of(term), term.keep)
            ]
            ready[term] = max(after)
            rounds[ready[term]][term.keep, type(term.op)].append(term)
        else:
            ready[term] = max((ready[child] for child in term.children), default=0)
    return [rounds[number] for number in sorted(rounds)]
