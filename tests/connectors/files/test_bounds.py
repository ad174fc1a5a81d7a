"""The kernels that frame files read nothing beyond their input and its padding, whatever its bytes are."""

import contextlib
import ctypes
import random

import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.formats.avro.container import END, ContainerError, find_blocks
from streamgpu.formats.csv import scan
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.text import decode_text
from tests.formats.json.test_bounds import fenced_page  # noqa: F401

# ruff: noqa: F811

MARKER = b"sixteen bytes!!!"


def at_the_fences(page, pieces, spare=0):
    """Yield random runs of `pieces`, each with the buffer that holds it at the page's start and then at its end."""
    draw = random.Random(1)
    for _ in range(1000):
        raw = b"".join(draw.choices(pieces, k=draw.randint(1, 12)))
        for start in (0, page.size - len(raw) - spare):
            ctypes.memmove(page.address + start, raw + b"\n" * spare, len(raw) + spare)
            yield raw, page.slice(start, len(raw) + spare)


def test_csv_records_cover_the_text(fenced_page):
    for raw, data in at_the_fences(fenced_page, [b'"', b",", b'","', b"\r", b"\n", b"a", b"abcdefg"]):
        whole, unfinished = (scan.Scanner(",").scan(data, last, len(raw))[scan.END].tolist() for last in (True, False))
        assert whole[-1] == len(raw) and whole == sorted(set(whole))
        assert unfinished == whole[: len(unfinished)]


def test_lines_of_text_are_those_between_line_feeds(fenced_page):
    for raw, data in at_the_fences(fenced_page, [b"\n", b"\r\n", b"\0", b"\xf0\x9f", b"a", b"x" * 31], PADDING):
        rows = decode_text(data, len(raw), pa.binary(), 1000, HOST)
        lines = [line.lstrip(b"\0") for line in raw.splitlines()]
        assert rows.messages.payloads(slice(None)).to_pylist() == list(filter(None, lines))


def test_avro_blocks_end_with_the_marker(fenced_page):
    found = 0
    for raw, data in at_the_fences(fenced_page, [b"\x02\x02a" + MARKER, MARKER, b"\0", b"\x02", b"\x01", b"\xff" * 4]):
        with contextlib.suppress(ContainerError):
            ends = find_blocks(data, MARKER)[0][:, END].tolist()
            assert all(end <= len(raw) and raw[:end].endswith(MARKER) for end in ends)
            found += len(ends)
    assert found > 100
