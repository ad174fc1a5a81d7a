"""The CPU's wide reads stay within the input and its padding. On a GPU the emulated device checks that."""

import ctypes
import mmap
import os
import random

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.devices.cpu import HOST
from streamgpu.formats.json.decoder import PADDING, JsonDecoder
from tests.formats.json.support import BAD, expected, outcomes

SCHEMA = pa.schema({"n": pa.int64(), "f": pa.float64(), "s": pa.string(), "l": pa.list_(pa.string())})
SCHEMA = pa.schema([*SCHEMA, ("m", pa.map_(pa.string(), pa.decimal128(9, 2)))])
MEMBERS = [b'"n":1', b'"f":-1.5e3', b'"s":"\\u00e9\xc3\xa9"', b'"l":["a"]', b'"%s":"%s"' % (b"k" * 40, b"v" * 70)]
MEMBERS += [b'"m":{"a":1.5,"b":"2"}']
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


def test_fuzz_whatever_the_bytes_a_record_costs_only_itself(fenced_page):
    """The damaged record ends at the fence, and its neighbour sets up the short cuts."""
    rng = random.Random(5)
    schema = pa.schema([*SCHEMA, ("t", pa.list_(pa.timestamp("ms", "Europe/Paris"))), ("b", pa.bool_())])
    times = b'"t":["Tue, 5 Mar 2024 21:34:02 +0100 (CET)","2024-03-05 9:34 PM",1709674442.5],"b":"t"'
    good = b"{" + b",".join([*MEMBERS, times]) + b"}"
    decoder = JsonDecoder(schema, known=schema)
    alone = None
    for _ in range(int(os.environ.get("STREAMGPU_FUZZ_ROUNDS", "600"))):
        record = bytearray(good)
        for _ in range(rng.randint(1, 4)):
            at, other = rng.randrange(len(record)), rng.randrange(len(good))
            record[at : at + rng.randrange(4)] = rng.choice([rng.randbytes(1), good[other : other + 9], b"[", b"\\"])
        raw = good + record + rng.randbytes(PADDING)
        data = fenced_page.slice(fenced_page.size - len(raw), len(raw))
        ctypes.memmove(data.address, raw, len(raw))
        places = np.array([0, len(good)]), np.array([len(good), len(record)])
        first, second = outcomes(decoder.decode_messages(data, len(raw) - PADDING, *places, HOST), HOST)
        alone = alone or first
        assert first == alone != BAD
        assert second == BAD or expected(bytes(record), SCHEMA) == {name: second[name] for name in SCHEMA.names}
