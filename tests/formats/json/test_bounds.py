"""The CPU's wide reads stay within the input and its padding. On a GPU the emulated device checks that."""

import ctypes
import mmap

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.devices.cpu import HOST
from streamgpu.formats.json.decoder import PADDING, JsonDecoder
from tests.formats.json.support import BAD, expected, outcomes

SCHEMA = pa.schema({"n": pa.int64(), "f": pa.float64(), "s": pa.string(), "l": pa.list_(pa.string())})
MEMBERS = [b'"n":1', b'"f":-1.5e3', b'"s":"\\u00e9\xc3\xa9"', b'"l":["a"]', b'"%s":"%s"' % (b"k" * 40, b"v" * 70)]
NO_ACCESS = 0


@pytest.fixture
def fenced_page():
    """A page between two that end the process if they are touched."""
    memory = pa.py_buffer(mmap.mmap(-1, 3 * mmap.PAGESIZE))
    for page in 0, 2:
        address = ctypes.c_void_p(memory.address + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), NO_ACCESS) == 0
    return memory.slice(mmap.PAGESIZE, mmap.PAGESIZE)


@pytest.mark.parametrize("filler", b"1a")
@pytest.mark.parametrize("turns", [[0], [1, 2]], ids=["one layout", "none"])
def test_a_last_message_that_is_cut_short(fenced_page, turns, filler):
    whole, *models = (b"{" + b",".join(MEMBERS[turn:] + MEMBERS[:turn]) + b"}" for turn in (0, *turns))
    decoder = JsonDecoder(SCHEMA)
    for cut in range(1, len(whole)):
        records = [*models, whole[:cut]]
        raw = b"".join(records) + bytes([filler]) * PADDING
        data = fenced_page.slice(0 if cut % 8 == 0 else fenced_page.size - len(raw), len(raw))
        ctypes.memmove(data.address, raw, len(raw))
        lengths = np.array([len(record) for record in records])
        rows = decoder.decode_messages(data, len(raw) - PADDING, np.cumsum(lengths) - lengths, lengths, HOST)
        assert outcomes(rows, HOST) == [expected(whole, SCHEMA)] * len(models) + [BAD]
