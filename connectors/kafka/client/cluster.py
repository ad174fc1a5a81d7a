"""Asks the cluster about a topic: who leads its partitions, where they start and end, and who coordinates."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from streamgpu.connectors.kafka.client.connection import BrokerConnection
from streamgpu.connectors.kafka.client.errors import (
    UNKNOWN_TOPIC,
    BrokerAbsentError,
    CoordinatorBusyError,
    RetriableError,
    UnknownTopicError,
    failure,
)
from streamgpu.connectors.kafka.client.pool import ConnectionPool
from streamgpu.connectors.kafka.client.position import LogPosition
from streamgpu.connectors.kafka.settings import Address, ClientSettings
from streamgpu.core.errors import DROP_SPOUT, ConnectorError, TransientError
from streamgpu.core.retry import Backoff
from streamgpu.core.time import SECOND_US

_Result = TypeVar("_Result")

EARLIEST, LATEST = -2, -1
"""The times that stand for a partition's two ends."""

START_SECONDS = 10
_ABSENT_SECONDS = 2  # A topic that was just made takes a moment to reach every broker.
_SPARE_BROKERS = 2
_HEDGE_SECONDS = 0.25


GROUP, TRANSACTION = 0, 1
"""The kinds of coordinator."""

_BUSY_SHARE = 0.1
"""A busy coordinator is ready within milliseconds, so it gets this share of the usual wait."""


class KafkaCluster:
    """A client's view of one topic: its brokers, its id, and each partition's leader."""

    def __init__(self, settings: ClientSettings, *, create_topic: bool) -> None:
        """`create_topic` lets the broker make a topic that is missing at the start, if it is set up to."""
        self.settings = settings
        self.leaders: dict[int, Address | None] = {}
        self.in_sync: dict[int, dict[int, Address]] = {}
        """Each partition's in-sync replicas, by their node ids."""
        self.brokers = list(settings.servers)
        self.connections = ConnectionPool(settings)
        self.topic_id: str | None = None
        self._no_topic = False
        self._create_topic = create_topic

    async def start(self, step: Callable[[], Awaitable[_Result]]) -> _Result:
        """Find the leaders and then take `step`, trying again for a few seconds at most."""
        backoff, reason = Backoff(START_SECONDS * SECOND_US), f"no answer came within {START_SECONDS} s"
        try:
            async with asyncio.timeout(START_SECONDS):
                while True:
                    try:
                        await self.refresh()
                        return await step()
                    except RetriableError as error:
                        reason = str(error)
                        if isinstance(error, BrokerAbsentError) and time.monotonic() - backoff.began > _ABSENT_SECONDS:
                            break
                    if not backoff.may_retry():
                        break
                    await asyncio.sleep(backoff.wait_seconds)
        except TimeoutError:
            pass  # It is reported below, with the last reason.
        raise self.give_up(f'Cannot open Kafka topic "{self.settings.topic}" at {self.settings.server_list}: {reason}.')

    def give_up(self, message: str) -> ConnectorError:
        """Make the error for a failure that has lasted too long. It is transient, unless the topic is not there."""
        return (ConnectorError if self._no_topic else TransientError)(message)

    async def refresh(self) -> None:
        await self.ask_any(self.refresh_from)

    async def ask_any(self, request: Callable[[BrokerConnection], Awaitable[_Result]]) -> _Result:
        """Take the first answer. Another broker is asked whenever one fails or is slow, so a dead one costs little."""

        async def ask(address: Address) -> _Result:
            with self.connections.lend(address) as connection:
                return await request(connection)

        spare = [broker for broker in self.brokers if broker not in self.settings.servers]
        addresses = [*self.settings.servers, *random.sample(spare, min(len(spare), _SPARE_BROKERS))]
        random.shuffle(addresses)  # A broker that is cut off from the others gives the same stale answer every time.
        tasks: list[asyncio.Task[_Result]] = []
        pending: set[asyncio.Task[_Result]] = set()
        failures = []
        try:
            while addresses or pending:
                if addresses:
                    tasks.append(asyncio.create_task(ask(addresses.pop())))
                    pending.add(tasks[-1])
                patience = _HEDGE_SECONDS if addresses else None
                done, pending = await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    try:
                        return task.result()
                    except RetriableError as error:
                        failures.append(error)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        kind = BrokerAbsentError if all(isinstance(error, BrokerAbsentError) for error in failures) else RetriableError
        raise kind("; ".join(sorted({str(error) for error in failures})))

    async def offsets(self, time_ms: int, partitions: Iterable[int]) -> dict[int, LogPosition]:
        """Return each partition's first committed offset at or after a time, or -1."""
        return await self.ask_leaders(partitions, lambda connection, numbers: connection.offsets(numbers, time_ms))

    async def epoch_ends(self, epoch: int, partitions: Iterable[int]) -> dict[int, int]:
        """Return the offset at which a leader epoch ended in each partition, or -1 if its log has not got that far."""
        return await self.ask_leaders(partitions, lambda connection, numbers: connection.epoch_ends(numbers, epoch))

    async def ask_leaders(
        self, partitions: Iterable[int], request: Callable[[BrokerConnection, list[int]], Awaitable[dict[int, _Result]]]
    ) -> dict[int, _Result]:
        """Ask each leader about those of `partitions` that it leads, and merge the answers."""

        async def ask(leader: Address, numbers: list[int]) -> dict[int, _Result]:
            with self.connections.lend(leader) as connection:
                return await request(connection, numbers)

        asked = (ask(leader, numbers) for leader, numbers in self.by_leader(partitions).items())
        found: dict[int, _Result] = {}
        for answer in await asyncio.gather(*asked, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            found |= answer
        return found

    def by_leader(self, partitions: Iterable[int]) -> dict[Address, list[int]]:
        groups = defaultdict(list)
        for number in partitions:
            leader = self.leaders.get(number)
            if leader is None:
                raise RetriableError(f"partition {number} has no leader")
            groups[leader].append(number)
        return groups

    async def refresh_from(self, connection: BrokerConnection) -> None:
        topic, found = self.settings.topic, await connection.metadata(self._create_topic)
        self._no_topic = found.error == UNKNOWN_TOPIC
        if self._no_topic:
            raise (RetriableError if self._create_topic else BrokerAbsentError)("the topic does not exist")
        if found.error:
            raise failure(found.error, f'describe topic "{topic}"')
        if self.topic_id and found.topic_id and found.topic_id != self.topic_id:
            raise ConnectorError(
                f'Kafka topic "{topic}" was deleted and made again during the run, so its offsets mean nothing. '
                f"To use the new topic, run the job again; if it has checkpoints, {DROP_SPOUT}."
            )
        self.topic_id, self.leaders = self.topic_id or found.topic_id, found.leaders
        self.brokers, self.in_sync = found.brokers or self.brokers, found.in_sync
        self._create_topic = False


class BrokerCoordinator:
    """The way to the coordinator of a consumer group or a transactional id, which follows it when it moves.

    It is for the I/O thread.
    """

    def __init__(self, cluster: KafkaCluster, kind: int, key: str) -> None:
        self.reason = "no answer came"
        """Why the last try failed."""
        self._cluster = cluster
        self._kind = kind
        self._key = key
        self._address: Address | None = None

    async def ask(
        self, request: Callable[[BrokerConnection], Awaitable[_Result]], retry_us: int, quiet: bool = False
    ) -> _Result:
        """Repeat `request` until it is answered, so a repeat must do no harm."""
        backoff, self.reason = Backoff(retry_us), "no answer came"
        what = f'the coordinator of Kafka {"group" if self._kind == GROUP else "transaction"} "{self._key}"'
        while True:
            try:
                if self._address is None:
                    self._address = await self._cluster.ask_any(
                        lambda connection: connection.coordinator(self._kind, self._key)
                    )
                with self._cluster.connections.lend(self._address) as connection:
                    return await request(connection)
            except RetriableError as error:
                self.reason, kind = str(error), type(error)
            if kind is not CoordinatorBusyError:
                self._address = None
            if not backoff.may_retry():
                raise (ConnectorError if kind is UnknownTopicError else TransientError)(
                    backoff.gave_up(what, self.reason)
                )
            if not quiet:
                backoff.warn(what, self.reason)
            await asyncio.sleep(backoff.wait_seconds * (_BUSY_SHARE if kind is CoordinatorBusyError else 1))
