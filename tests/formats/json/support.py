"""Feeds the decoder, and says by Python's own json, int, float and datetime what it should make of a record."""

import json
import json.scanner
import math
import re
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa

from streamgpu.formats.json.decoder import PADDING, JsonDecoder

BAD, EMPTY = "bad", "empty"
TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
TRUTHS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def staged(raw, stream, filler=b'1"}'):
    """The padding is text that would complete a record that is cut short."""
    data = stream.staging(len(raw) + PADDING)
    memoryview(data).cast("B")[:] = raw + (filler * PADDING)[:PADDING]
    return data


def decode_text(raw, schema, stream, **options):
    return JsonDecoder(pa.schema(schema), **options).decode_lines(staged(raw, stream), len(raw), stream)


def decode_lines(records, schema, stream, **options):
    return decode_text(b"".join(record + b"\n" for record in records), schema, stream, **options)


def decode_messages(records, schema, stream, **options):
    """None is a tombstone."""
    raw, starts = bytearray(), []
    for index, record in enumerate(records):
        starts.append(len(raw))
        raw += (record or b"") + [b"", b"}", b'"}', b"1}", b"e}", b"\x80\x80", b"\n"][index % 7]
    lengths = np.array([-1 if record is None else len(record) for record in records], np.int64)
    decoder = JsonDecoder(pa.schema(schema), **options)
    return decoder.decode_messages(staged(bytes(raw), stream), len(raw), np.array(starts, np.int64), lengths, stream)


def outcomes(rows, stream):
    """For each row its values, with times as their ticks; or BAD; or EMPTY."""
    batch = rows.batch.to_arrow(stream)
    batch.validate(full=True)
    values = iter(batch.cast(pa.schema(_ticks(pa.struct(batch.schema)))).to_pylist())
    keep = [1] * rows.batch.rows if rows.batch.keep is None else stream.download_array(rows.batch.keep, np.uint8)
    bad = set(rows.bad_rows.tolist())
    found = [next(values) if kept else BAD if row in bad else EMPTY for row, kept in enumerate(keep)]
    assert [row for row, outcome in enumerate(found) if outcome == BAD] == rows.bad_rows.tolist()
    assert found.count(EMPTY) == rows.empty
    return found


def column(texts, type, stream):
    """Decode each text as the value of one column."""
    rows = decode_lines([f'{{"v":{text}}}'.encode() for text in texts], {"v": type}, stream)
    return [outcome if outcome == BAD else outcome["v"] for outcome in outcomes(rows, stream)]


def _ticks(type):
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_ticks(field.type)) for field in type])
    if pa.types.is_list(type):
        return pa.list_(_ticks(type.value_type))
    if pa.types.is_temporal(type):
        return pa.int64() if type.bit_width == 64 else pa.int32()
    return type


def expected(record, schema):
    try:
        value = _PARSER.decode(record.decode("utf-8-sig"))
        _require(isinstance(value, dict))
        return _convert(value, pa.struct(pa.schema(schema)))
    except ValueError:
        return BAD


class _Number:
    def __init__(self, text):
        self.text = text


def _refuse(constant):
    raise ValueError(constant)


class _Object(dict):
    text = ""


class _Array(list):
    text = ""


def _keeping_text(parse, kind):
    def parse_keeping_text(state, *arguments):
        value, end = parse(state, *arguments)
        value = kind(value)
        value.text = state[0][state[1] - 1 : end]
        return value, end

    return parse_keeping_text


_PARSER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_refuse)
_PARSER.parse_object = _keeping_text(_PARSER.parse_object, _Object)
_PARSER.parse_array = _keeping_text(_PARSER.parse_array, _Array)
_PARSER.scan_once = json.scanner.py_make_scanner(_PARSER)


def _require(condition):
    if not condition:
        raise ValueError


def _convert(value, type):
    types = pa.types
    if value is None:
        return None
    if types.is_struct(type):
        _require(isinstance(value, dict))
        return {field.name: _convert(value.get(field.name), field.type) for field in type}
    if types.is_list(type):
        _require(isinstance(value, list))
        return [_convert(element, type.value_type) for element in value]
    if types.is_map(type):
        if isinstance(value, list):
            entries = [_convert(entry, type.field(0).type) for entry in value]
            _require(all(entry and entry["key"] is not None for entry in entries))
            return list({entry["key"]: entry["value"] for entry in entries}.items())
        _require(isinstance(value, dict))
        return [(_convert(key, type.key_type), _convert(item, type.item_type)) for key, item in value.items()]
    if types.is_decimal(type):
        text = getattr(value, "text", value)
        _require(isinstance(text, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?", text))
        scaled = Fraction(text) * 10**type.scale
        _require(scaled.denominator == 1 and abs(scaled) < 10**type.precision)
        return Decimal(f"{scaled}e{-type.scale}")
    if types.is_integer(type):
        _require(isinstance(value, _Number) and abs(float(value.text)) < 1e20)
        exact = Decimal(value.text.lower().split("e")[0] if float(value.text) == 0 else value.text)
        limits = np.iinfo(type.to_pandas_dtype())
        _require(exact == int(exact) and limits.min <= exact <= limits.max and bool(exact) == bool(float(value.text)))
        return int(exact)
    if types.is_float64(type):
        _require(isinstance(value, _Number) and math.isfinite(float(value.text)))
        return float(value.text)
    _require(not types.is_null(type))
    if types.is_boolean(type):
        text = json.dumps(value) if isinstance(value, bool) else getattr(value, "text", value).strip(" \t").lower()
        _require(text in TRUTHS)
        return TRUTHS[text]
    return value.encode().decode() if isinstance(value, str) else getattr(value, "text", json.dumps(value is True))
