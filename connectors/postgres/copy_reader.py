"""Takes the messages of a COPY out of libpq, a block at a time.

libpq gives one message a call, and a change is up to three messages. Called from Python, that would cost several times
as much as all the decoding. So a kernel makes the calls, without the GIL, and libpq still sees to TLS and to errors.
"""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.formats.pgoutput.log import CopyMessages
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, bytes_at, copy_bytes
from streamgpu.kernels.native import call_native

BLOCK_BYTES = 256 << 10
_BYTES_PER_MESSAGE = 32
_FULL, _DRAINED, _ENDED, _FAILED = range(4)


@kernel
def receive_copy_data(
    connection: int, get: int, consume: int, free: int, data: Bytes, room: int, bounds: Longs, most: int, result: Longs
) -> None:
    """`result` is the address and length of a message that did not fit, how many did, and why it stopped."""
    count, size, size_at_read, stop = 0, 0, -1, _FULL
    while count < most and stop == _FULL:
        length = call_native(get, connection, address_of(result), 1)
        if length > room - size:
            result[1] = length
            break
        if length > 0:
            copy_bytes(data, size, bytes_at(result[0]), 0, length)
            call_native(free, result[0], 0, 0)
            count, size = count + 1, size + length
            bounds[count] = size
        elif length < 0:
            stop = _ENDED if length == -1 else _FAILED
        elif size == size_at_read:  # Even a short read may leave more behind, since TLS gives one record a read.
            stop = _DRAINED
        else:
            size_at_read, stop = size, _FULL if call_native(consume, connection, 0, 0) != 0 else _FAILED
    result[2], result[3] = count, stop


@functools.cache
def _libpq() -> ctypes.CDLL:
    """Return the copy of the library that psycopg has loaded. An extension's handle also finds what it links to."""
    from psycopg import pq

    is_extension = pq.__impl__ != "python"
    return ctypes.CDLL(sys.modules[pq.PGconn.__module__].__file__ if is_extension else pq.misc.find_libpq_full_path())


class CopyBlock(NamedTuple):
    """What had arrived at one moment."""

    messages: CopyMessages
    is_drained: bool
    is_last: bool


class CopyReader:
    """A reader of the messages that a connection gets while it is in a COPY."""

    def __init__(self, connection: Any) -> None:
        """`connection` is psycopg's `PGconn`."""
        self._connection = connection
        functions = _libpq().PQgetCopyData, _libpq().PQconsumeInput, _libpq().PQfreemem
        self._functions = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
        self._data, self._bounds = HOST.allocate(BLOCK_BYTES), np.zeros(BLOCK_BYTES // _BYTES_PER_MESSAGE + 1, np.int64)

    def read(self) -> CopyBlock:
        """Never wait. After the last block, the connection has the COPY's result."""
        from psycopg import OperationalError

        result, room = HOST.write([0, 0, 0, 0]), (self._data, self._data.size, HOST.upload(self._bounds))
        given = self._connection.pgconn_ptr, *self._functions
        HOST.launch(receive_copy_data, 1, *given, *room, len(self._bounds) - 1, result)
        address, length, count, stop = HOST.read(result)
        if stop == _FAILED:
            raise OperationalError(self._connection.error_message.decode(errors="replace"))
        bounds = self._bounds[: count + 1].copy()
        data = HOST.download(self._data)[: bounds[-1]].to_pybytes()
        if length:
            data, bounds = data + ctypes.string_at(address, length), np.append(bounds, bounds[-1] + length)
            _libpq().PQfreemem(ctypes.c_void_p(address))
        return CopyBlock(CopyMessages(pa.py_buffer(data), bounds), stop == _DRAINED, stop == _ENDED)
