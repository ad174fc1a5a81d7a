"""Keeps connections between requests, since a new one costs a TLS handshake and a sign-in."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

from streamgpu.connectors.kafka.client.connection import BrokerConnection
from streamgpu.connectors.kafka.settings import Address, ClientSettings

_HELD_SECONDS = 300.0  # Half of the time after which a broker closes an idle connection.
_LINGER_SECONDS = 2.0  # Enough to get from listing a topic to opening it.


class ConnectionPool:
    """One connector's idle connections. It is for the I/O thread.

    A spout is not told when its run is over, so they are kept for long only while something holds the pool.
    """

    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings
        self._idle: dict[BrokerConnection, asyncio.TimerHandle] = {}
        self._holders: set[object] = set()
        self._process = os.getpid()

    @contextmanager
    def lend(self, address: Address) -> Iterator[BrokerConnection]:
        if self._process != os.getpid():  # A fork's child must not use its parent's sockets.
            self._idle, self._process = {}, os.getpid()
        connection = next((idle for idle in self._idle if idle.address == address), None)
        if connection is None:
            connection = BrokerConnection(address, self._settings)
        else:
            self._idle.pop(connection).cancel()
        try:
            yield connection
        finally:
            if connection.is_open:
                seconds = _HELD_SECONDS if self._holders else _LINGER_SECONDS
                self._idle[connection] = asyncio.get_running_loop().call_later(seconds, self._drop, connection)

    def hold(self, holder: object) -> None:
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        """Close the idle connections, unless another still holds the pool."""
        self._holders.discard(holder)
        for connection in () if self._holders else list(self._idle):
            self._drop(connection)

    def _drop(self, connection: BrokerConnection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()
