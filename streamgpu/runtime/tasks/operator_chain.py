"""One task's instances of its stage's operators, as a tree that ends in channels.

Every method that passes rows on is a generator. It yields after output has been sent, which is where a task may pause.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import ArrowColumn
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.operators.base import Operator, RecordableStep, StatefulOperator
from streamgpu.operators.late import FOR_LATE, LateBatch
from streamgpu.operators.python.collector import MAIN
from streamgpu.operators.spec import OperatorContext, StatefulSpec
from streamgpu.planner.graph import INPUT
from streamgpu.planner.logical import Operate
from streamgpu.planner.plan import Exchange, Link, SpecExec, Stage, Target
from streamgpu.runtime.assignment import SAME_WORKER
from streamgpu.runtime.exchange.channel import Barrier, Watermark
from streamgpu.runtime.exchange.partitioner import Partitioner, PendingOutput, Route, carries
from streamgpu.runtime.memory import StateAccount, StateBudget
from streamgpu.runtime.metrics import losses
from streamgpu.runtime.metrics.counters import TaskCounters
from streamgpu.runtime.tasks.managed_operator import ManagedOperator
from streamgpu.runtime.tasks.recorded_steps import Compactor, RecordedSteps

Work = Iterator[None]


class _ChainedOperator:
    """An operator in the tree, with the readers of its output: further operators, and exchanges."""

    def __init__(self, operator: Operator, readers: Sequence["_Node"], emit_late: Callable[[LateBatch], Work]) -> None:
        self._operator = operator
        self._readers = readers
        self._emit_late = emit_late
        self._series: list[tuple[_ChainedOperator, RecordableStep]] = []
        """Itself and the operators after it that can share a recording."""
        self._recorded: RecordedSteps | None = None

    def record_with_readers(self, stream: DeviceStream, counters: TaskCounters) -> None:
        if not isinstance(step := self._operator, RecordableStep):
            return
        self._series = [(self, step)]
        if step.keeps_rows and len(self._readers) == 1 and isinstance(reader := self._readers[0], _ChainedOperator):
            self._series += reader._series
        self._recorded = RecordedSteps([step for _, step in self._series], stream, counters.totals)

    def forget_recordings(self) -> None:
        self._series, self._recorded = [], None

    def push(self, batch: Batch) -> Work:
        count, applied = self._recorded.apply(batch) if self._recorded and batch.rows else (0, None)
        if not count:
            return self.pass_on(self._operator.process(batch))
        node, step = self._series[count - 1]
        return node.pass_on(step.finish(applied))

    def signal(self, message: Watermark | Barrier) -> Work:
        operator = self._operator
        yield from self.pass_on(operator.flush() if isinstance(message, Barrier) else operator.advance(message.time_us))
        for reader in self._readers:
            yield from reader.signal(message)

    def flush(self) -> Work:
        return self.pass_on(self._operator.flush())

    def pass_on(self, batches: Iterable[Batch]) -> Work:
        for batch in batches:
            if isinstance(batch, LateBatch):
                yield from self._emit_late(batch)
                continue
            for reader in self._readers if batch.rows else ():
                yield from reader.push(batch)


_Node = _ChainedOperator | Partitioner


class _HeadOperator(_ChainedOperator):
    """An operator with state, such as a join. It tells its inputs apart, and may hold back its watermark."""

    _input_us = _passed_us = BEFORE_ALL_US
    runs_to_latest = False

    def receive(self, batch: Batch, input: int) -> Work:
        yield from self.pass_on(self._operator.receive(batch, input))
        yield from self._pass_watermark()

    def tick(self) -> Work:
        if self._input_us < AFTER_ALL_US:
            yield from self.pass_on(self._operator.tick())
            yield from self._pass_watermark()

    def signal(self, message: Watermark | Barrier) -> Work:
        if isinstance(message, Watermark):
            if self.runs_to_latest and self._input_us < message.time_us == AFTER_ALL_US:
                yield from self.pass_on(self._operator.advance(max(self._input_us, message.latest_us)))
                yield from self.pass_on(self._operator.flush())
            self._input_us = max(self._input_us, message.time_us)
        if isinstance(message, Barrier) or message.time_us == AFTER_ALL_US:
            yield from super().signal(message)
        else:
            yield from self.pass_on(self._operator.advance(message.time_us))
            yield from self._pass_watermark()

    def _pass_watermark(self) -> Work:
        if self._input_us == AFTER_ALL_US:
            return
        if (time_us := self._operator.output_watermark(self._input_us)) > self._passed_us:
            self._passed_us = time_us
            for reader in self._readers:
                yield from reader.signal(Watermark(time_us))


class OperatorChain:
    """The built-in operators of one task, which pass batches to one another by calls, with no channel between.

    The operators last as long as the task. The tree that joins them to the channels is built again for each epoch.
    """

    def __init__(
        self,
        stage: Stage,
        counters: TaskCounters,
        report: Callable[[losses.DroppedRows], None],
        budget: StateBudget,
        manage: Callable[[str, StatefulOperator, Callable[[], Operator]], ManagedOperator],
    ) -> None:
        self._stage = stage
        self._report = report
        self._counters = counters
        self._budget, self._manage = budget, manage
        self.pending: PendingOutput = []
        """What was pushed to ordered exchanges. They get it, and their signals, from the `ReorderBuffer`."""
        self._operators: dict[Link, Operator] = {}
        self._nodes: list[_Node] = []
        self._partials: dict[Link, StateAccount] = {}
        self.managed: ManagedOperator | None = None
        """The operator with state. It heads its stage, so a chain has one at most."""

    @property
    def state_bytes(self) -> int:
        return sum(operator.state_bytes for link, operator in self._operators.items() if link.stateful_bolt)

    @property
    def full(self) -> bool:
        return any(route.outlet.blocks(route.sender) for route in self._own_routes)

    @property
    def overrun_bytes(self) -> int:
        """How far its channels are past their limits."""
        return sum(route.outlet.overrun_bytes(route.sender) for route in self._own_routes)

    @property
    def due_us(self) -> int:
        """The least watermark that could make one of its operators do anything."""
        return min([operator.due_us for operator in self._operators.values()], default=AFTER_ALL_US)

    def connect(self, routes: Mapping[Exchange, Route], context: OperatorContext, alone: bool) -> None:
        """Attach an epoch's channels. `alone` is whether the stage has no other task."""
        self._routes, self._context, self._alone = routes, context, alone
        self._own_routes = [route for exchange, route in routes.items() if not exchange.ordered]
        self.passes_watermarks = any(carries(exchange, Watermark(BEFORE_ALL_US)) for exchange in routes)
        # A partial aggregate is empty after a barrier, and must forget a watermark that may now start lower.
        for link in [link for link in self._operators if link.is_partial]:
            self._operators.pop(link).close()
        self._build()

    def account_for_partials(self) -> None:
        for link, account in self._partials.items():
            self._budget.update(account, self._operators[link].state_bytes if link in self._operators else 0)

    def flush(self) -> Work:
        return self._head.pass_on(self.managed.flush()) if self.managed and self._head else iter(())

    def flush_partial(self, bolt: str) -> Work:
        """Flush the partial phase of an aggregate, if the chain has it."""
        node = self._partial_nodes.get(bolt)
        return iter(()) if node is None else node.flush()

    def spill_if_over(self) -> Work:
        return self._head.pass_on(self.managed.spill_if_over()) if self.managed and self._head else iter(())

    def push(self, port: str, batch: Batch) -> Work:
        for node in self._ports[port]:
            yield from node.push(batch)

    def emit_late(self, batch: LateBatch) -> Work:
        """Send late rows that the stage's head cannot take to its `.late` stream, or else drop them."""
        head, stream = self._stage.head, self._context.stream
        assert head.late is not None
        if not self._ports[head.late.port]:
            for dropped in losses.reports(head.name, batch, stream):
                self._counters.totals["rows_dropped"] += len(dropped.serials)
                self._report(dropped)
            return
        given = {
            name.removeprefix(FOR_LATE): column for name, column in batch.columns.items() if name.startswith(FOR_LATE)
        }
        rows = Batch(batch.rows, given, batch.keep).compact(stream)
        if rows.rows:
            columns = {
                f.name: rows.columns.get(f.name) or ArrowColumn(pa.nulls(rows.rows, f.type)) for f in head.late.schema
            }
            if len(head.inputs) > 1:
                columns[INPUT] = ArrowColumn(pa.repeat(head.inputs[batch.input].source.label, rows.rows))
            yield from self.push(head.late.port, Batch(rows.rows, columns))

    def receive(self, batch: Batch, input: int) -> Work:
        """Take a batch from a channel."""
        return self.push(MAIN, batch) if self._head is None else self._head.receive(batch, input)

    def tick(self) -> Work:
        return iter(()) if self._head is None else self._head.tick()

    def close(self) -> None:
        self._budget.close(self)
        self._forget_recordings()
        with ExitStack() as stack:
            while self._operators:
                stack.callback(self._operators.popitem()[1].close)

    def signal(self, message: Watermark | Barrier) -> Work:
        for nodes in self._ports.values():
            for node in nodes:
                yield from node.signal(message)

    def take_pending(self) -> PendingOutput:
        pending = self.pending.copy()
        self.pending.clear()
        return pending

    def _build(self) -> None:
        self._head: _HeadOperator | None = None
        self._forget_recordings()
        self._partial_nodes: dict[str | None, _ChainedOperator] = {}
        self._ports = {name: [self._node(each) for each in targets] for name, targets in self._stage.ports.items()}

    def _forget_recordings(self) -> None:
        """The tree is a cycle, so their memory would otherwise wait for the collector."""
        while self._nodes:
            self._nodes.pop().forget_recordings()

    def _node(self, target: Target) -> _Node:
        if isinstance(target, Exchange):
            self._nodes.append(Partitioner(target, self._routes[target], self._context, self._counters, self.pending))
            return self._nodes[-1]
        if target.is_partial and self._skips_partial(target.targets[0]):
            return self._node(target.targets[0])
        readers = [self._node(reader) for reader in target.targets]
        if target not in self._operators:
            self._operators[target] = self._make(target)
        operator, only = self._operators[target], readers[0] if len(readers) == 1 else None
        ends_recording = isinstance(operator, RecordableStep) and operator.keeps_rows
        if ends_recording and isinstance(only, Partitioner) and only.sends_arrow:
            readers = [self._chained(Compactor(only.columns), readers)]
        node = self._chained(operator, readers)
        if target.is_partial:
            self._partial_nodes[target.stateful_bolt] = node
        elif target.stateful_bolt:
            node = self._head = _HeadOperator(self._operators[target], readers, self.emit_late)
            step = self._stage.head.step
            node.runs_to_latest = isinstance(step, Operate) and step.spec.runs_to_latest
        return node

    def _chained(self, operator: Operator, readers: Sequence[_Node]) -> _ChainedOperator:
        self._nodes.append(node := _ChainedOperator(operator, readers, self.emit_late))
        node.record_with_readers(self._context.stream, self._counters)
        return node

    def _make(self, link: Link) -> Operator:
        context = self._context
        if link.is_partial and isinstance(exchange := link.targets[0], Exchange) and not context.stream.device.is_gpu:
            route = self._routes[exchange]
            if all(route.resident) and not context.stream.device.is_gpu:  # There, each batch sent is a wait.
                context = replace(context, shuffle_is_cheap=route.outlet.watch())
        operator, bolt = link.make_operator(context), link.stateful_bolt
        if bolt and link.is_partial:
            self._partials[link] = self._budget.open(self, StateAccount(bolt, None, is_limited=False))
        if not (bolt and isinstance(operator, StatefulOperator)):
            return operator
        self.managed = self._manage(bolt, operator, lambda: link.make_operator(self._context))
        spec = link.operator.spec if isinstance(link.operator, SpecExec) else None
        return spec.clocked(self.managed, self._context) if isinstance(spec, StatefulSpec) else self.managed

    def _skips_partial(self, exchange: Target) -> bool:
        """Return whether pre-aggregation would gain nothing, so that raw rows should go to the final aggregate.

        That is so within one worker, if one task feeds one task, or if the final aggregate is on another device.
        """
        assert isinstance(exchange, Exchange)
        route = self._routes[exchange]
        one_to_one = self._alone and len(route.channels) == 1
        return max(route.distances) == SAME_WORKER and (one_to_one or not any(route.resident))
