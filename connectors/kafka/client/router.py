"""Keeps one connection busy for each leader, and moves partitions between them as leaders change.

A partition belongs either to one broker's task or to the task that finds leaders, and only its owner hands it on. So
it is never in two requests at once, which keeps its order and leaves no reply stale.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from streamgpu.connectors.kafka.client.cluster import KafkaCluster
from streamgpu.connectors.kafka.client.connection import BrokerConnection
from streamgpu.connectors.kafka.client.errors import RetriableError
from streamgpu.connectors.kafka.settings import Address
from streamgpu.core.errors import EngineError, StreamError
from streamgpu.core.retry import Backoff


class RequestRoute:
    """A partition, as the I/O thread sees it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.broker: BrokerRoutes[Any] | None = None
        self.backoff: Backoff | None = None
        """None if its last request went well."""
        self.replica: Address | None = None
        """The follower that serves it in its leader's place."""


_Route = TypeVar("_Route", bound=RequestRoute)


@dataclass
class BrokerRoutes(Generic[_Route]):
    """The connection to one broker, and the partitions that are routed to it."""

    connection: BrokerConnection
    routes: dict[int, _Route] = field(default_factory=dict)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    quiet_rounds: int = 0
    """How many requests in a row have found nothing to do. It goes back to 0 when a partition joins."""

    async def rest(self) -> None:
        await self.woken.wait()
        self.woken.clear()


class RequestRouter(ABC, Generic[_Route]):
    """The base of the fetcher and the producer, which sends each partition's requests to its leader.

    Its methods run on the I/O thread, unless they say otherwise.
    """

    def __init__(self, cluster: KafkaCluster) -> None:
        self.error: StreamError | None = None
        """The error that stopped the router. Any thread may read it."""
        self.cluster = cluster
        self._topic = cluster.settings.topic
        self._brokers: dict[Address, BrokerRoutes[_Route]] = {}
        self._borrowed = ExitStack()
        self._lost: list[_Route] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = self._searching = False
        self._warned_at = 0.0

    @abstractmethod
    async def choose(self, broker: BrokerRoutes[_Route]) -> list[_Route]:
        """Wait until some of the broker's partitions have work, and return them."""

    @abstractmethod
    async def exchange(self, broker: BrokerRoutes[_Route], routes: list[_Route]) -> None:
        """Send one request, and handle its reply. Raising RetriableError retries all of `routes`."""

    def add(self, route: _Route) -> None:
        self.cluster.connections.hold(self)
        if not self._place(route):
            self.retry(route, "it has no leader")

    def remove(self, route: _Route) -> None:
        if route.broker is not None:
            del route.broker.routes[route.number]
            route.broker = None
        if route in self._lost:
            self._lost.remove(route)

    def retry(self, route: _Route, reason: str) -> None:
        self.remove(route)
        backoff = route.backoff = route.backoff or Backoff(self.cluster.settings.retry_us)
        where = f'partition {route.number} of Kafka topic "{self._topic}"'
        if not backoff.may_retry():
            self.fail(self.cluster.give_up(backoff.gave_up(where, reason)))
        elif self._warned_at < backoff.began and backoff.warn(where, reason):  # Once for all that failed together.
            self._warned_at = time.monotonic()
        self._lost.append(route)
        if not self._searching:
            self._searching = True
            self.spawn(self._find_leaders())

    def fail(self, error: StreamError) -> None:
        self.error = self.error or error
        self._stop()

    async def close(self) -> None:
        self._stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._borrowed.close()
        self.cluster.connections.release(self)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until the router stops. Its error is the router's."""
        if self._stopped:
            work.close()
            return
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def _place(self, route: _Route) -> bool:
        address = route.replica or self.cluster.leaders.get(route.number)
        if address is None:
            return False
        if address not in self._brokers:
            self._brokers[address] = BrokerRoutes(self._borrowed.enter_context(self.cluster.connections.lend(address)))
            self.spawn(self._serve(self._brokers[address]))
        broker = route.broker = self._brokers[address]
        broker.routes[route.number] = route
        broker.quiet_rounds = 0
        broker.woken.set()
        return True

    async def _serve(self, broker: BrokerRoutes[_Route]) -> None:
        while True:
            routes = await self.choose(broker)
            try:
                await self.exchange(broker, routes)
            except RetriableError as error:
                for route in routes:
                    if route.broker is broker:
                        self.retry(route, str(error))

    async def _find_leaders(self) -> None:
        while self._lost:
            await asyncio.sleep(min(route.backoff.wait_seconds if route.backoff else 0 for route in self._lost))
            reason = None
            try:
                await self.cluster.refresh()
            except RetriableError as error:
                reason = str(error)
            lost, self._lost = self._lost, []
            for route in lost:
                if reason or not self._place(route):
                    self.retry(route, reason or "it has no leader")
        self._searching = False

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, StreamError):
            self.fail(error)
        elif error is not None:
            bug = EngineError(f'the Kafka client for topic "{self._topic}" failed with {error!r}')
            bug.__cause__ = error
            self.fail(bug)
