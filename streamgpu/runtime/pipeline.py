"""One task's instances of its stage's operators, as a tree that ends in channels.

Every method is a generator that yields after output has been sent, which is where a task may pause.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from streamgpu.columns.batch import Batch
from streamgpu.devices.base import Lane
from streamgpu.operators.base import Operator, StatefulOperator
from streamgpu.operators.stateless import Compute, MapBatches
from streamgpu.planner.graph import Write
from streamgpu.planner.plan import Aggregating, Calling, Computing, Exchange, Stage, Target
from streamgpu.runtime.channel import Barrier, Channel, Data, Message, Watermark
from streamgpu.runtime.routing import Router

Work = Iterator[None]
Parcel = tuple[Channel, Message]


class _Pipe(Protocol):
    def push(self, batch: Batch) -> Work: ...

    def signal(self, message: Watermark | Barrier) -> Work: ...


def carries(exchange: Exchange, message: Watermark | Barrier) -> bool:
    """A sink has no use for a watermark, so it is not woken for one."""
    return isinstance(message, Barrier) or not isinstance(exchange.to.head.step, Write)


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
        self, stage: Stage, task: int, key_groups: int, lane: Lane, connect: Callable[[Exchange], Sequence[Channel]]
    ) -> None:
        """`connect` gives the task's channel to each receiver of an exchange."""
        self._held: list[Parcel] = []
        self._own_channels: list[Channel] = []
        self.holders: list[tuple[str, Operator]] = []
        """The operators that hold memory between batches, with their bolts' names."""

        def build(target: Target) -> _Pipe:
            if isinstance(target, Exchange):
                channels = connect(target)
                self._own_channels += [] if target.ordered else channels
                return _Outlet(target, Router(target, task, key_groups, lane), channels, self._held)
            operator = _operator(target.operator, lane)
            if isinstance(target.operator, Aggregating):
                self.holders.append((target.operator.node.name, operator))
            return _Chained(operator, [build(reader) for reader in target.targets])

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

    def signal(self, message: Watermark | Barrier) -> Work:
        for pipes in self._ports.values():
            for pipe in pipes:
                yield from pipe.signal(message)

    def take_held(self) -> list[Parcel]:
        """Return what was pushed to ordered exchanges. They get their signals from the `Sequencer`."""
        held = self._held.copy()
        self._held.clear()
        return held


def _operator(planned: Computing | Calling | Aggregating, lane: Lane) -> Operator:
    if isinstance(planned, Computing):
        return Compute(planned.program, lane)
    if isinstance(planned, Calling):
        return MapBatches(planned.bolt, planned.function, lane)
    return planned.aggregation.operator(planned.phase, lane)
