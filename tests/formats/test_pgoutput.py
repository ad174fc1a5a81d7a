"""Seeded streams of pgoutput messages, made here from the protocol's description: whole, cut anywhere, and damaged."""

import ctypes
import mmap
import random
import struct

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.core.errors import ConnectorError, DataError
from streamgpu.devices.cpu import HOST
from streamgpu.formats.pgoutput.decoder import PgoutputDecoder, TableChanges, TableRows, changelog_schema
from streamgpu.formats.pgoutput.log import CopyMessages, LogCursor
from streamgpu.formats.pgoutput.values import converted

TABLE, OTHER = 0xF000_0001, 7
COLUMNS = pa.schema({"id": pa.int64(), "text": pa.string(), "list": pa.list_(pa.string())})
SCHEMA = changelog_schema(COLUMNS, ["id"], None)
UNCHANGED = object()
_PAGES = mmap.mmap(-1, 17 * mmap.PAGESIZE)
_GUARD = pa.py_buffer(_PAGES).address + 16 * mmap.PAGESIZE
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(_GUARD), mmap.PAGESIZE, 0) == 0


def guarded(data):
    """Return a copy that ends where memory does, so that a read beyond it is a crash."""
    _PAGES[16 * mmap.PAGESIZE - len(data) : 16 * mmap.PAGESIZE] = data
    return pa.foreign_buffer(_GUARD - len(data), len(data), _PAGES)


def messages_of(bodies):
    return CopyMessages(guarded(b"".join(bodies)), np.cumsum([0, *map(len, bodies)]))


def wal(body):
    return b"w" + bytes(24) + body


def text_of(value):
    if isinstance(value, list):
        quoted = ("NULL" if s is None else '"' + s.replace("\\", "\\\\").replace('"', '\\"') + '"' for s in value)
        return ("{" + ",".join(quoted) + "}").encode()
    return str(value).encode()


def tuple_of(kind, values):
    def cell(value):
        if value is None or value is UNCHANGED:
            return b"n" if value is None else b"u"
        return b"t" + struct.pack(">i", len(text_of(value))) + text_of(value)

    return kind + struct.pack(">h", len(values)) + b"".join(map(cell, values))


def random_row(rng):
    def text():
        return rng.choice([None, "".join(rng.choices('aN\\"\t\n,{}é', k=rng.randrange(5)))])

    return [rng.randrange(5), text(), rng.choice([None, [text() for _ in range(rng.randrange(3))]])]


def random_log(rng):
    """Return messages, and the place of the commit and the row for each change to the table."""
    described = b"".join(b"\0" + name.encode() + b"\0" + bytes(8) for name in COLUMNS.names)
    bodies, rows = [], []
    for commit in range(100, 100 * rng.randint(2, 6), 100):
        bodies += [b"k" + struct.pack(">qq?", commit - 20, 0, False), wal(b"B" + struct.pack(">qqi", commit, 0, 1))]
        for _ in range(rng.randrange(6)):
            table, new, old = rng.choice([TABLE, TABLE, OTHER]), random_row(rng), rng.randrange(5)
            if rng.random() < 0.2:
                bodies.append(wal(b"R" + struct.pack(">I", table) + b"s\0t\0d\0\3" + described))
            kind, key = rng.choice([b"I", b"U", b"U", b"D", b"T"]), tuple_of(b"K", [old, None, None])
            row = dict.fromkeys(SCHEMA.names) | {"_op": {b"D": "retract", b"T": "truncate"}.get(kind, "insert")}
            if kind == b"T":
                body = struct.pack(">iBII", 2, 0, OTHER, table)
            elif kind == b"D":
                body, row["id"] = struct.pack(">I", table) + key, old
            else:
                row |= zip(COLUMNS.names, new, strict=True)
                if kind == b"U" and rng.random() < 0.3:
                    new[1], row["text"], row["_unchanged"] = UNCHANGED, None, b"\2"
                has_key = kind == b"U" and rng.random() < 0.5
                row["_old_key"] = {"id": old} if has_key and old != new[0] else None
                body = struct.pack(">I", table) + key * has_key + tuple_of(b"N", new)
            bodies.append(wal(kind + body))
            rows += [(commit, row)] * (table == TABLE)
        bodies.append(wal(b"C\0" + struct.pack(">qqq", commit, commit + 50, 0)))
    return bodies, rows


def decode(chunk, key=("id",)):
    decoder = PgoutputDecoder("t", COLUMNS, key, changelog_schema(COLUMNS, key, None))
    batch = decoder.decode(chunk, HOST).batch.to_arrow(HOST)
    batch.validate(full=True)
    return batch.to_pylist()


def read(cursor, bodies, limit=None, key=("id",)):
    rows, messages = [], messages_of(bodies)
    while messages:
        listed = cursor.advance(messages, limit)
        if len(listed.changes):
            rows += decode(TableChanges(messages.data, listed.changes, COLUMNS.names, 0), key)
        messages = None if listed.is_at_limit else listed.rest
    return rows


def copied(row):
    def escaped(value):
        return text_of(value).replace(b"\\", b"\\\\").replace(b"\t", b"\\t").replace(b"\n", b"\\n")

    return b"\t".join(b"\\N" if value is None else escaped(value) for value in row) + b"\n"


def damage(rng, body):
    at, noise = rng.randrange(len(body)), bytes(rng.choices(b'\0\1\xff\x7f\\"{},\t\nNKOtunUDT', k=rng.randrange(4)))
    return rng.choice([body[:at], body[:at] + noise + body[at + len(noise) :], body[:at] + noise + body[at:]])


def test_each_change_is_read_once_wherever_a_connection_is_lost_or_a_limit_is_set():
    for seed in range(150):
        rng = random.Random(seed)
        (bodies, expected), cursor, limit = random_log(rng), LogCursor(TABLE, 1), rng.randrange(1, 600)
        rows = read(cursor, bodies[: rng.randrange(len(bodies))], limit)
        for stop in limit, None:
            cursor.reconnect()
            begins = [at for at, body in enumerate(bodies) if body[25:26] == b"B"]
            first = next((at for at in begins if int.from_bytes(bodies[at][26:34]) >= cursor.latest), len(bodies))
            rows += read(cursor, bodies[first:], stop)
            assert rows == [row for commit, row in expected if stop is None or commit < stop], seed
            assert cursor.earliest <= cursor.latest


def test_copied_rows_are_read():
    rng = random.Random(0)
    rows = [random_row(rng) for _ in range(500)]
    got = decode(TableRows(messages_of(list(map(copied, rows))), COLUMNS.names, 0))
    assert [[row[name] for name in COLUMNS.names] for row in got] == rows


def test_a_damaged_message_is_an_error_and_never_a_read_out_of_bounds():
    refused = 0
    for seed in range(2000):
        rng = random.Random(seed)
        bodies = random_log(rng)[0] if seed % 3 else [copied(random_row(rng))]
        *before, last = bodies[: rng.randint(1, len(bodies))]
        try:
            if seed % 3:
                read(LogCursor(TABLE, 1), [*before, damage(rng, last)], key=("id",) * (seed % 5 > 0))
            else:
                decode(TableRows(messages_of([damage(rng, last)]), COLUMNS.names, 0))
        except (ConnectorError, DataError):
            refused += 1
    assert refused > 1000


def test_a_damaged_array_is_never_read_out_of_bounds():
    refused, rng = 0, random.Random(0)
    for _ in range(2000):
        text = damage(rng, text_of(random_row(rng)[2] or []))
        buffers = [None, pa.py_buffer(np.array([0, len(text)])), guarded(text)]
        try:
            converted(pa.Array.from_buffers(pa.large_binary(), 1, buffers), COLUMNS[2].type).validate(full=True)
        except ValueError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("text", "type"),
    [
        *((text, pa.decimal128(38, 18)) for text in ("NaN", "Infinity", "1" + "0" * 20, "0." + "0" * 18 + "1")),
        *((str(2**bits + 5), pa.decimal128(38, 0)) for bits in (127, 128, 256)),
        (str(2**256 + 5), pa.decimal256(76, 0)),
        ("123.4", pa.decimal128(3, 1)),
        ("1.5", pa.decimal128(38, 0)),
        ("1." + "0" * 50 + "1", pa.decimal128(38, 0)),
        ("32768", pa.int16()),
        ("1e300", pa.float32()),
        *((text, pa.date32()) for text in ("infinity", "0044-03-15 BC", "10000-01-01")),
        ("0044-03-15 12:00:00 BC", pa.timestamp("us")),
        ("2024-01-01 00:00:00.5", pa.timestamp("s")),
        ("24:00:00", pa.time64("us")),
        *((text, pa.list_(pa.string())) for text in ("{{1},{2}}", "[0:1]={1,2}")),
    ],
)
def test_a_value_is_never_altered_to_fit(text, type):
    with pytest.raises(ValueError):
        converted(pa.array([text.encode()], pa.large_binary()), type)
