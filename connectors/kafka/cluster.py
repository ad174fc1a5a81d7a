"""Asks the cluster about a topic: who leads its partitions, and where they start and end."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from typing import TypeVar

from streamgpu.connectors.kafka.replies import UNKNOWN_TOPIC, Absent, Passing
from streamgpu.connectors.kafka.settings import Address, Settings
from streamgpu.connectors.kafka.wire import Link, failure
from streamgpu.core.errors import ConnectorError

_Result = TypeVar("_Result")

EARLIEST, LATEST = -2, -1
"""The times that stand for a partition's two ends."""

_START_SECONDS = 10
_ABSENT_SECONDS = 2  # A topic that was just made takes a moment to reach every broker.
_PAUSE_SECONDS = 0.1
_SPARE_BROKERS = 2


class Cluster:
    def __init__(self, settings: Settings, *, create_topic: bool) -> None:
        """`create_topic` lets the broker make a missing topic, if it is set up to."""
        self.settings = settings
        self.leaders: dict[int, Address | None] = {}
        self._brokers: list[Address] = []
        self._create_topic = create_topic

    async def start(self, step: Callable[[], Awaitable[_Result]]) -> _Result:
        """Find the leaders and then take `step`, trying again for a few seconds at most."""
        began, reason = time.monotonic(), f"no answer came within {_START_SECONDS} s"
        try:
            async with asyncio.timeout(_START_SECONDS):
                while True:
                    try:
                        await self.refresh()
                        return await step()
                    except Passing as error:
                        reason = str(error)
                        if isinstance(error, Absent) and time.monotonic() - began > _ABSENT_SECONDS:
                            break
                    await asyncio.sleep(_PAUSE_SECONDS)
        except TimeoutError:
            pass  # It is reported below, with the last reason.
        raise ConnectorError(
            f'Cannot open Kafka topic "{self.settings.topic}" at {self.settings.server_list}: {reason}.'
        )

    async def refresh(self) -> None:
        """Ask several brokers at once and take the first answer, so that a dead one costs no time."""
        spare = [broker for broker in self._brokers if broker not in self.settings.servers]
        addresses = [*self.settings.servers, *random.sample(spare, min(len(spare), _SPARE_BROKERS))]
        tasks = [asyncio.create_task(self._refresh_from(address)) for address in addresses]
        failures = []
        try:
            for task in asyncio.as_completed(tasks):
                try:
                    return await task
                except Passing as error:
                    failures.append(error)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        kind = Absent if all(isinstance(error, Absent) for error in failures) else Passing
        raise kind("; ".join(sorted({str(error) for error in failures})))

    async def offsets(self, time_ms: int, partitions: Iterable[int]) -> dict[int, int]:
        """Return each partition's first committed offset at or after a time, or -1."""

        async def ask(leader: Address, numbers: list[int]) -> dict[int, int]:
            with closing(Link(leader, self.settings)) as link:
                return await link.offsets(numbers, time_ms)

        asked = (ask(leader, numbers) for leader, numbers in self.by_leader(partitions).items())
        found: dict[int, int] = {}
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
                raise Passing(f"partition {number} has no leader")
            groups[leader].append(number)
        return groups

    async def _refresh_from(self, address: Address) -> None:
        with closing(Link(address, self.settings)) as link:
            code, brokers, leaders = await link.metadata(self._create_topic)
        if code == UNKNOWN_TOPIC:
            raise (Passing if self._create_topic else Absent)("the topic does not exist")
        if code:
            raise failure(code, f'describe topic "{self.settings.topic}"')
        self._brokers, self.leaders = list(brokers.values()), leaders
