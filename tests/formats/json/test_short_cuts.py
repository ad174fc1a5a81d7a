"""The CPU's short cuts agree with Python at the edges of their vectors, compiled for this CPU and for one with AVX2."""

import ctypes
import json
import mmap
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.devices.cpu import HOST
from streamgpu.formats.json.decoder import PADDING, JsonDecoder
from tests.formats.json.support import BAD, decode_lines, decode_messages, expected, outcomes
from tests.other_cpus import compiling_for


@pytest.fixture(scope="module", autouse=True, params=["this CPU", pytest.param("haswell", marks=pytest.mark.slow)])
def model(request):
    if request.param == "this CPU":
        yield
    else:
        with compiling_for(request.param, needs="avx2"):
            yield


def agrees(records, schema):
    records = [record.encode() for record in records]
    wanted = [expected(record, schema) for record in records]
    for decode in decode_lines, decode_messages:
        found = outcomes(decode(records, schema, HOST), HOST)
        for record, outcome, right in zip(records, found, wanted, strict=True):
            assert outcome == right, record
    return wanted


def numbers(rng):
    """Every length up to 20 digits, with the point at every place, and each sign."""
    for length in range(1, 21):
        for digits in ("9" * length, "1" + "0" * (length - 1), str(rng.randrange(10 ** (length - 1), 10**length))):
            for sign in "", "-":
                yield from (sign + digits, f"{sign}0.{digits}", f"{sign}{digits}e0", f"{sign}0{digits}")
                yield from (f"{sign}{digits[:point]}.{digits[point:]}" for point in range(length + 1))


@pytest.mark.parametrize(
    "type", [pa.int64(), pa.uint8(), pa.int32(), pa.float64(), pa.decimal128(18, 0), pa.decimal128(18, 9)], ids=str
)
def test_numbers_of_every_shape(type):
    texts = ["1", *numbers(random.Random(1)), "0", "-0", "-0.0", "null", "-", "1.5"]
    for first in "1.5", "1":  # A tile's first record decides which kind of number is expected.
        wanted = agrees([f'{{"v":{text}}}' for each in texts for text in (first, each)], {"v": type})
    assert 0.5 < sum(outcome != BAD for outcome in wanted) / len(wanted) < 0.99


def test_a_short_float_has_the_bits_that_python_reads():
    rng = random.Random(2)
    texts = [f"{Decimal(rng.randrange(-(10**13), 10**13)).scaleb(-rng.randrange(13)):f}" for _ in range(5000)]
    rows = decode_lines([f'{{"v":{text}}}'.encode() for text in (*texts, "-0.0")], {"v": pa.float64()}, HOST)
    found = rows.batch.to_arrow(HOST)["v"].to_pylist()
    assert [value.hex() for value in found] == [float(text).hex() for text in (*texts, "-0.0")]


@pytest.mark.parametrize("key_bytes", [1, 12, 27, 28, 29, 60])
@pytest.mark.parametrize("model_bytes", [3, 70])
def test_strings_and_keys_around_the_end_of_a_vector(key_bytes, model_bytes):
    text, number = "s" * key_bytes, "n" * key_bytes
    values = ["x" * size + end for size in range(135) for end in ("", '\\"', "é", "\t")]
    records = [
        f'{{"{text}":"{value}","{number}":{10 ** (len(value) % 19)}}}'
        for each in values
        for value in ("m" * model_bytes, each)
    ]
    assert agrees(records, {text: pa.string(), number: pa.int64()}).count(BAD) == 135


@pytest.mark.parametrize("further_names", [0, 60])
def test_records_with_no_common_layout(further_names):
    """Keys share their first bytes, and some are longer than those that are compared as vectors."""
    rng = random.Random(3)
    keys = ["k" * size for size in (0, 1, 7, 8, 9, 15, 16, 17, 63, 64, 65)] + ["k" * 15 + "j", "k" * 16 + "j"]
    schema = dict.fromkeys([*keys[::2], *map(str, range(further_names))], pa.string())
    schema["o"] = pa.struct({"n": pa.int8()})
    good = ["0", "-7", "0.5", "-12.25", "1e3", "true", "false", "null", '""', '"a,}"', "[1]", "1" * 31, "1" * 33]
    good += [json.dumps("v" * size) for size in (62, 63, 64)]
    bad = ["01", "-", "1.", ".5", "1.2.3", "tru", "nulls", "falsey", '"a"b', "", "1" * 31 + "."]
    records = []
    for _ in range(1500):
        members = [(key, rng.choice(bad if rng.random() < 0.02 else good)) for key in rng.choices(keys, k=5)]
        members += [("o", rng.choice(['{"n":1}', '{"n":300}', "null", "{}"])) for _ in range(rng.randrange(3))]
        rng.shuffle(members)
        colon, comma = rng.choice([(":", ","), (": ", ", "), (": ", ", "), (" :", " ,  ")])
        records.append("{" + comma.join(f'"{key}"{colon}{value}' for key, value in members) + "}")
    assert 100 < agrees(records, schema).count(BAD) < 700


def test_a_layout_is_kept_from_tile_to_tile_only_for_the_records_that_have_it():
    """Runs of each shape begin and end within tiles. The last shape has more values than a layout may have steps."""
    rng = random.Random(4)
    wide = "".join(f',"w{number}":{number}' for number in range(1100))
    shapes = ['{"n":%d,"o":{"s":"a"}}', '{"o":null,"n":%d}', '{"x":[%d]}', '{"n":%d,"o":{}}', '{"n":%d' + wide + "}"]
    runs = [(shape, rng.choice([1, 50, 300, 700]) if len(shape) < 99 else 5) for shape in rng.choices(shapes, k=40)]
    records = [shape % rng.randrange(1000) for shape, length in runs for _ in range(length)]
    assert BAD not in agrees(records, {"n": pa.int64(), "o": pa.struct({"s": pa.string()}), "w1099": pa.int64()})


def before_a_guard_page(raw):
    """A read of one byte beyond the padding ends the process."""
    room = -(-len(raw) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + mmap.PAGESIZE)
    pages[room - len(raw) : room] = raw
    data, no_access = pa.py_buffer(pages), 0
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(data.address + room), mmap.PAGESIZE, no_access) == 0
    return data.slice(room - len(raw), len(raw))


@pytest.mark.parametrize("share_a_layout", [True, False])
@pytest.mark.parametrize("filler", [b"x", b"1", b'"'])
def test_a_last_record_that_is_cut_anywhere_is_read_within_the_padding(share_a_layout, filler):
    schema = {"a": pa.string(), "long": pa.string(), "n": pa.int64(), "f": pa.float64()}
    whole = b'{"a":"x","long":"%s","n":12,"f":1.5}' % (b"x" * 70)
    earlier = [whole if share_a_layout else b'{"k%d":1}' % number for number in range(20)]
    for length in range(1, len(whole) + 1):
        records = [*earlier, whole[:length]]
        raw, lengths = b"".join(records), np.array([len(record) for record in records])
        data, starts = before_a_guard_page(raw + filler * PADDING), np.cumsum(lengths) - lengths
        rows = JsonDecoder(pa.schema(schema)).decode_messages(data, len(raw), starts, lengths, HOST)
        assert outcomes(rows, HOST)[-1] == expected(records[-1], schema)
