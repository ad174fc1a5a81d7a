"""A GPU's decoder against Python's, where its stage and its layout have their edges. The CPU must agree too."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.devices.emulated.costs import counted
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.json.lines import line_starts
from streamgpu.formats.json.staged import STAGE_BYTES
from streamgpu.formats.json.staged_lines import LINE_TILE_BYTES
from tests.devices.support import own_device
from tests.formats.json.support import decode_lines, decode_messages, expected, outcomes

SCHEMA = {"n": pa.int64(), "small": pa.int8(), "s": pa.string(), "in": pa.struct({"n": pa.uint64()}), "no": pa.string()}
VALUES = [
    *("1234567890123456789"[:digits] for digits in range(1, 20)),
    *("0", "-0", "-7", "00", "07", "00000000", "0000000012", "127", "128", "100000000", "1.0", "1e2", "12345678.0"),
    *(f'"{"abcdefghijklmnopqrstuvwxyz"[:length]}"' for length in range(26)),
    *('"a\\nb"', '"abcdefghi\\""', '"é"', '"abcdefghijklmnopé"', '"\x01"', '"abc', 'abc"'),
    *("null", "true", "[]", "{}", " 1", "-", ""),
]  # fmt: skip


def assert_as_python(records, schema, stream):
    wanted = [expected(record, schema) for record in records]
    for decode in decode_lines, decode_messages:
        assert outcomes(decode(records, schema, stream), stream) == wanted


@pytest.mark.parametrize("model", [("1", "2", '"s"', "3", "4"), ("null", "null", "null", "null", '"x"')])
def test_any_value_in_the_place_of_any_of_the_models(stream, model):
    shape = '{{"n":{},"small":{}, "s": {},"in":{{"n":{}}},"a key that is not wanted":{}}}'
    rows = [model, *((*model[:at], value, *model[at + 1 :]) for at in range(len(model)) for value in VALUES)]
    assert_as_python([shape.format(*row).encode() for row in rows], SCHEMA, stream)


@pytest.mark.parametrize("longest", [150, 300, 700, 3 * STAGE_BYTES])
def test_records_that_fill_the_stage_twice_or_do_not_fit(stream, longest):
    choose = random.Random(longest)
    lengths = [choose.randrange(longest) if longest < 1000 or row % 67 == 0 else 5 for row in range(300)]
    records = [json.dumps({"s": "x" * length, "n": row}).encode() for row, length in enumerate(lengths)]
    records[7::50] = [
        record.replace(b"x", b"\\t", 1)[: len(record) + row % 2] for row, record in enumerate(records[7::50])
    ]
    assert_as_python(records, SCHEMA, stream)


def test_a_record_that_ends_at_each_place_near_the_stages_end(stream):
    for spare in range(0, 64, 3):
        records = [b'{"s":"","n":1}', b'{"s":"%s","n":2}' % (b"y" * (STAGE_BYTES - 20 - spare)), b'{"s":"z","n":3}']
        assert_as_python(records, SCHEMA, stream)


@pytest.mark.parametrize("fields", [10, 11, 31, 62, 63, 70])
def test_more_fields_than_shared_memory_or_a_layout_has_room_for(stream, fields):
    schema = {f"{at}": pa.int64() for at in range(fields)}
    rows = [{name: (row + int(name)) % 9 - row % 3 for name in list(schema)[row % 5 == 4 :]} for row in range(140)]
    assert_as_python([json.dumps(row, separators=",:").encode() for row in rows], schema, stream)


@pytest.mark.parametrize("size", [1, 16, 17, 257, LINE_TILE_BYTES, LINE_TILE_BYTES + 1, 11 * LINE_TILE_BYTES - 5])
@pytest.mark.parametrize("others", [1, 50])
def test_lines_are_found_whatever_the_size_of_the_chunk(stream, size, others):
    letters = np.frombuffer(b"\n" + b"\x0b\x8a\x00a" * others, np.uint8)
    text = np.random.default_rng(size).choice(letters, size + PADDING)
    text[size - 1 :] = ord("\n")
    starts, lines = line_starts(stream.upload(text), size, stream)
    assert stream.download_array(starts)[: lines + 1].tolist() == [0, *np.flatnonzero(text[:size] == ord("\n")) + 1]


@pytest.mark.slow
@pytest.mark.parametrize("length", [100, 250])
def test_a_gpu_reads_text_that_fits_its_stage_about_once(length):
    stream, records = own_device().stream(), [b'{"s":"%s","n":%d}' % (b"x" * length, row) for row in range(1024)]
    with counted() as costs:
        decode_lines(records, {"n": pa.int64()}, stream)
    assert 1 < costs["decode_json_staged"].sectors * 32 / sum(map(len, records)) < 1.5
