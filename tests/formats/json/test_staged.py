"""A GPU's decoder against Python's, where its stage and its layout have their edges. The CPU must agree too."""

import json
import random

import pyarrow as pa
import pytest

from streamgpu.devices.emulated.costs import counted, total
from streamgpu.formats.json.staged import STAGE_BYTES
from streamgpu.formats.json.staged_lines import BACK_BYTES, TILE_BYTES
from tests.devices.support import own_device
from tests.formats.json.support import EMPTY, decode_lines, decode_messages, expected, outcomes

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
    for spare in range(0, 80, 3):
        records = [b'{"s":"","n":1}', b'{"s":"%s","n":2}' % (b"y" * (STAGE_BYTES - 20 - spare)), b'{"s":"z","n":3}']
        assert_as_python(records, SCHEMA, stream)


@pytest.mark.parametrize("fields", [10, 11, 31, 62, 63, 70])
def test_more_fields_than_shared_memory_or_a_layout_has_room_for(stream, fields):
    schema = {f"{at}": pa.int64() for at in range(fields)}
    rows = [{name: (row + int(name)) % 9 - row % 3 for name in list(schema)[row % 5 == 4 :]} for row in range(140)]
    assert_as_python([json.dumps(row, separators=",:").encode() for row in rows], schema, stream)


def test_a_line_that_starts_and_ends_at_each_place_near_a_tiles_edge(stream):
    starts = [(before, 40) for before in (*range(20), *range(BACK_BYTES - 2, BACK_BYTES + 3))]
    for before, after in starts + [(40, after) for after in (*range(-20, 55, 3), -1, 0, 2)]:
        lengths = [16, TILE_BYTES - 16 - before, before + after]
        records = [b'{"s":"%s","n":7}' % (b"y" * (length - 15)) for length in lengths]
        wanted = [expected(record, SCHEMA) for record in records]
        assert outcomes(decode_lines(records, SCHEMA, stream), stream) == wanted


@pytest.mark.parametrize("first_bytes", [0, 5000])
def test_short_lines_take_many_rounds_and_may_be_more_than_was_guessed(stream, first_bytes):
    """The first lines are those that a decoder guesses by."""
    choose = random.Random(first_bytes)
    records = [b'{"s":"%s"}' % (b"x" * first_bytes)]
    records += [choose.choice([b"", b"\r", b"{}", b'{"n":%d}' % row, b'{"n":\x8a\x0b']) for row in range(9000)]
    wanted = [expected(record, SCHEMA) if record.strip() else EMPTY for record in records]
    assert outcomes(decode_lines(records, SCHEMA, stream), stream) == wanted


@pytest.mark.slow
@pytest.mark.parametrize(("decode", "length"), [(decode_lines, 100), (decode_lines, 900), (decode_messages, 250)])
def test_a_gpu_reads_text_that_fits_its_stage_about_once(decode, length):
    stream, records = own_device().stream(), [b'{"s":"%s","n":%d}' % (b"x" * length, row) for row in range(512)]
    with counted() as costs:
        decode(records, {"n": pa.int64()}, stream)
    assert 1 < total(costs).sectors * 32 / sum(map(len, records)) < 1.5


def test_every_byte_at_every_place_of_a_strings_words(stream):
    texts = [b"a" * place + bytes([byte]) + b"b" * 9 for byte in range(256) if byte != 10 for place in (0, 7, 8, 13)]
    assert_as_python([b'{"s":"%s"}' % text for text in (b"", *texts) if b"\0" not in text], SCHEMA, stream)
