"""One task's instances of its stage's operators, as a tree that ends in channels.

Every method is a generator that yields after output has been sent, which is where a task may pause.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

from streamgpu.columns.batch import Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.operators.base import Operator, StatefulOperator
from streamgpu.operators.collector import MAIN
from streamgpu.operators.order import OrderByValue
from streamgpu.operators.spec import Site
from streamgpu.operators.stateless import Compute, MapBatches
from streamgpu.planner.graph import Write
from streamgpu.planner.plan import (
    Aggregating,
    Calling,
    Computing,
    Exchange,
    Operating,
    Ordering,
    Planned,
    Stage,
    Target,
    is_left_out,
)
from streamgpu.runtime.channel import Barrier, Channel, Data, Message, Watermark
from streamgpu.runtime.routing import Router

Work = Iterator[None]
Parcel = tuple[Channel, Message]


class _Pipe(Protocol):
    def push(self, batch: Batch) -> Work: ...

    def signal(self, message: Watermark | Barrier) -> Work: ...


def carries(exchange: Exchange, message: Watermark | Barrier) -> bool:
    """A sink has no use for a watermark, so it is not woken for one."""
    return isinstance(message, Barrier) or not (isinstance(exchange.to.head.step, Write) or exchange.is_timeless)


class _Chained:
    def __init__(self, operator: Operator, readers: Sequence[_Pipe]) -> None:
        self._operator = operator
        self._readers = readers

    def push(self, batch: Batch) -> Work:
        return self._pass_on(self._operator.process(batch))

    def signal(self, message: Watermark | Barrier) -> Work:
        operator = self._operator
        yield from self._pass_on(
            operator.flush() if isinstance(message, Barrier) else operator.advance(message.time_us)
        )
        for reader in self._readers:
            yield from reader.signal(message)

    def _pass_on(self, batches: Iterable[Batch]) -> Work:
        for batch in batches:
            for reader in self._readers if batch.rows else ():
                yield from reader.push(batch)


class _Head(_Chained):
    """The operator of an `Operate` step, which knows its inputs apart and has a watermark of its own."""

    _input_us = _passed_us = BEFORE_ALL_US

    def receive(self, batch: Batch, input: int) -> Work:
        yield from self._pass_on(self._operator.receive(batch, input))
        yield from self._pass_watermark()

    def tick(self) -> Work:
        if self._input_us < AFTER_ALL_US:
            yield from self._pass_on(self._operator.tick())
            yield from self._pass_watermark()

    def signal(self, message: Watermark | Barrier) -> Work:
        if isinstance(message, Watermark):
            self._input_us = max(self._input_us, message.time_us)
        if isinstance(message, Barrier) or message.time_us == AFTER_ALL_US:
            yield from super().signal(message)
        else:
            yield from self._pass_on(self._operator.advance(message.time_us))
            yield from self._pass_watermark()

    def _pass_watermark(self) -> Work:
        if (
            self._input_us < AFTER_ALL_US
            and (time_us := self._operator.output_watermark(self._input_us)) > self._passed_us
        ):
            self._passed_us = time_us
            for reader in self._readers:
                yield from reader.signal(Watermark(time_us))


class _Outlet:
    def __init__(self, exchange: Exchange, router: Router, channels: Sequence[Channel], held: list[Parcel]) -> None:
        self._exchange = exchange
        self._router = router
        self._channels = channels
        self._held = held

    def push(self, batch: Batch) -> Work:
        for task, part in self._router.deal(batch):
            if self._exchange.ordered:
                self._held.append((self._channels[task], Data.of(part)))
            else:
                self._channels[task].put(Data.of(part))
        yield

    def signal(self, message: Watermark | Barrier) -> Work:
        if not self._exchange.ordered and carries(self._exchange, message):
            for channel in self._channels:
                channel.put(message)
        yield from ()


class Pipeline:
    def __init__(
        self, stage: Stage, site: Site, key_groups: int, connect: Callable[[Exchange], Sequence[Channel]]
    ) -> None:
        """`connect` gives the task's channel to each receiver of an exchange."""
        self._held: list[Parcel] = []
        self._own_channels: list[Channel] = []
        self.holders: list[tuple[str, Operator]] = []
        """The operators that hold memory between batches, with their bolts' names."""
        self._operators: list[Operator] = []
        self._head: _Head | None = None

        def build(target: Target) -> _Pipe:
            if isinstance(target, Exchange):
                channels = connect(target)
                self._own_channels += [] if target.ordered else channels
                return _Outlet(target, Router(target, site.task, key_groups, site.lane), channels, self._held)
            if is_left_out(stage, target):
                return build(target.targets[0])
            planned, readers = target.operator, [build(reader) for reader in target.targets]
            operator = _operator(planned, site)
            self._operators.append(operator)
            if isinstance(planned, Aggregating):
                self.holders.append((planned.node.name, operator))
            elif isinstance(planned, Operating):
                self.holders.append((planned.use.bolt, operator))
                self._head = _Head(operator, readers)
                return self._head
            return _Chained(operator, readers)

        self._ports = {name: [build(target) for target in targets] for name, targets in stage.ports.items()}
        self.stateful = {bolt: operator for bolt, operator in self.holders if isinstance(operator, StatefulOperator)}

    @property
    def full(self) -> bool:
        return any(channel.full for channel in self._own_channels)

    def is_read(self, port: str) -> bool:
        return bool(self._ports[port])

    def push(self, port: str, batch: Batch) -> Work:
        for pipe in self._ports[port]:
            yield from pipe.push(batch)

    def receive(self, batch: Batch, input: int) -> Work:
        """Take a batch from a channel."""
        return self.push(MAIN, batch) if self._head is None else self._head.receive(batch, input)

    def tick(self) -> Work:
        return iter(()) if self._head is None else self._head.tick()

    def close(self) -> None:
        with ExitStack() as stack:
            while self._operators:
                stack.callback(self._operators.pop().close)

    def signal(self, message: Watermark | Barrier) -> Work:
        for pipes in self._ports.values():
            for pipe in pipes:
                yield from pipe.signal(message)

    def take_held(self) -> list[Parcel]:
        """Return what was pushed to ordered exchanges. They get their signals from the `Sequencer`."""
        held = self._held.copy()
        self._held.clear()
        return held


def _operator(planned: Planned, site: Site) -> Operator:
    lane = site.lane
    if isinstance(planned, Computing):
        return Compute(planned.program, lane)
    if isinstance(planned, Calling):
        return MapBatches(planned.bolt, planned.function, lane)
    if isinstance(planned, Aggregating):
        return planned.aggregation.operator(planned.phase, lane)
    if isinstance(planned, Ordering):
        return OrderByValue(planned.columns, lane)
    return planned.spec.operator(planned.use, site)
