"""The same records, saved in the ways that people and programs save JSON."""

import datetime as dt
import gzip
import json

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout, MemorySink
from streamgpu.core.errors import ConnectorError
from tests.connectors.files.driver import assert_resumes_anywhere, read

TIMES = [dt.datetime(2024, 1, 2, 3, 4, 5), dt.datetime(2024, 2, 13, 14), None]
TABLE = pa.table(
    {
        "id": [9007199254740993, -2, 3],
        "name": ['Zoë "id":"1" \\', "}],\n{", "007"],
        "at": TIMES,
        "user": [{"x": 0.5, "tags": [None, 1]}, None, {"x": 1e30, "tags": []}],
    }
)


def records(time="%Y-%m-%dT%H:%M:%S", number=lambda value: value):
    rows = TABLE.to_pylist()
    for row in rows:
        row.update(id=number(row["id"]), at=row["at"] and row["at"].strftime(time))
        row["user"] = row["user"] and row["user"] | {"x": number(row["user"]["x"])}
    return rows


def lines(rows, **style):
    return "".join(json.dumps(row, ensure_ascii=False, **style) + "\n" for row in rows)


CLEAN = lines(records())
VARIANTS = {
    "utf-16": (CLEAN.replace("\n", "\r\n").encode("utf-16"), {}),
    "windows": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "old mac": (CLEAN.replace("\n", "\r"), {}),
    "an array": (json.dumps(records()), {}),
    "an array, a record a line": ("[" + CLEAN.strip().replace("\n", ",\n") + "]\n", {}),
    "a pretty array": (gzip.compress(json.dumps(records(), indent="\t").replace("\n", "\r\n").encode("utf-16")), {}),
    "pretty objects": ("\ufeff\n" + lines(records(), indent=2), {}),
    "numbers in quotes": (lines(records(number=str)), {"quoted_numbers": True}),
    "some numbers in quotes": (CLEAN.replace("9007199254740993", '"9007199254740993"'), {"quoted_numbers": True}),
    "whole numbers with a point": (CLEAN.replace("993,", "993.0,").replace("-2,", "-2.0,"), {}),
    "day first": (lines(records("%d/%m/%Y %H:%M:%S"), indent=1), {}),
    "month first": (lines(records("%-m/%-d/%Y %-I:%M:%S %p")), {}),
    "month names": (lines(records("%d %b %Y %H:%M:%S")), {}),
    "short years": (lines(records("%d.%m.%y %H:%M:%S")), {"date_order": "dmy"}),
}


def spout_of(tmp_path, data, schema=None, **options):
    (tmp_path / "a.json").write_bytes(data.encode() if isinstance(data, str) else data)
    return FileSpout(tmp_path / "a.json", schema=schema, **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_table_at_any_chunk_size_and_resumes(tmp_path, name):
    data, options = VARIANTS[name]
    for schema, max_bytes in ((None, 1 << 20), (TABLE.schema, 1)):
        spout = spout_of(tmp_path, data, schema, **options)
        found = read(spout, max_bytes)
        assert (found.rejected, found.table) == ([], TABLE)
    assert_resumes_anywhere(spout, 20)


def test_a_null_in_an_inferred_list_is_kept(tmp_path):
    topology, sink = sg.Topology("lists"), MemorySink()
    topology.spout("in", spout_of(tmp_path, '{"a":[null,1]}\n')).sink("out", sink)
    topology.run(device="cpu")
    assert sink.table().to_pylist() == [{"a": [None, 1]}]


def test_a_long_array_is_read_in_pieces_and_a_bad_element_costs_itself(tmp_path):
    rows = [{"n": n, "s": '\\"' * (n % 9)} for n in range(9000)]
    text = json.dumps([*rows, None, [1], {"n": "x"}, {"n": -1}]).replace('"n": 8000,', '"n": 80 00,')
    found = read(spout_of(tmp_path, text, pa.schema({"n": pa.int64(), "s": pa.string()})), 5000)
    assert found.rows == [*rows[:8000], *rows[8001:], {"n": -1, "s": None}]
    assert [origin.rpartition(":")[2] for origin, _, _ in found.rejected] == [
        f"record {n}" for n in (8001, 9001, 9002, 9003)
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('[{"n": 1},\n{"n": 2}', "its array is never closed"),
        ('{\n"n": 1\n}\n{\n"n": 2\n', "the record that starts on line 4 is never closed"),
        ('[\n{"n": 1},\n{"s": "a},\n{"n": 3}]', "on line 3 a string is not closed"),
        ('[\n{"n": 1},\n"user": {"n": 2}}]', "on line 3 there is something outside any record"),
        ('{"data": [{"n": 1}]}', 'an array under the key "data"'),
    ],
)
def test_what_would_be_misread_is_an_error(tmp_path, data, message):
    with pytest.raises(ConnectorError, match=message):
        read(spout_of(tmp_path, data, pa.schema({"n": pa.int64()})))


@pytest.mark.parametrize("first", ['{"n":', "{", '[{"n":0}]', '[{"n":0}', "[INFO] started", "[]"])
def test_a_bad_first_line_does_not_make_lines_something_else(tmp_path, first):
    found = read(spout_of(tmp_path, first + '\n{"n":1}\n{"n":2}\n'))
    assert (found.rows, found.bad) == ([{"n": 1}, {"n": 2}], [(1, first.encode())])


def test_numbers_are_unquoted_unasked_only_where_the_schema_and_the_whole_sample_agree(tmp_path, stream, caplog):
    data = '{"a":"1","b":1}\n{"a":"007"}\n{"a":"2","b":"2"}\n{"a":"3", "t":"01/02/2024"}\n'
    schema = pa.schema({"a": pa.int64(), "b": pa.int64(), "t": pa.date32()})
    found = read(spout_of(tmp_path, data, schema), stream=stream)
    assert found.rows == [{"a": 1, "b": 1, "t": None}]
    assert found.bad == list(enumerate(data.encode().splitlines(), 1))[1:]
    assert "quoted_numbers=True" in found.reasons[1] and "date_order=" in found.reasons[2]
    assert read(spout_of(tmp_path, data, schema, quoted_numbers=False)).rows == []
    assert read(spout_of(tmp_path, '{"a":"1","t":"01/02/2024 10:00"}')).rows == [{"a": "1", "t": "01/02/2024 10:00"}]
    assert "quoted_numbers=True" in caplog.text and "date_order=" in caplog.text


def test_another_encoding_is_named_as_the_cause(tmp_path):
    data = '{"s":"é"}\n'.encode("cp1252")
    assert "encoding=" in read(spout_of(tmp_path, data, pa.schema({"s": pa.string()}))).reasons[0]
    with pytest.raises(ConnectorError, match="encoding="):
        spout_of(tmp_path, data)


def test_an_inferred_float_does_not_round_a_later_integer(tmp_path, stream):
    spout = spout_of(tmp_path, '{"x":0.5,"l":[0.5]}\n')
    later = ['{"x":9007199254740991}', '{"x":1e30}', '{"x":-9007199254740993}', '{"l":[9007199254740993]}']
    (tmp_path / "a.json").write_text("\n".join(later))
    found = read(spout, stream=stream)
    assert found.table["x"].to_pylist() == [9007199254740991, 1e30] and [line for line, _ in found.bad] == [3, 4]
    assert all("an integer that a float would round" in reason for reason in found.reasons)
    assert not read(FileSpout(tmp_path / "a.json", schema=spout.schema), stream=stream).rejected


@pytest.mark.parametrize(("later", "key"), [('{"b":2}', "b"), ('{"l":[{"b":2}]}', "l[].b"), ('{"b":null}', None)])
def test_a_key_that_the_sample_lacked_is_reported_with_its_count(tmp_path, caplog, later, key):
    spout = spout_of(tmp_path, '{"a":1,"l":[{}]}\n')
    (tmp_path / "a.json").write_text(f"{later}\n" * 3)
    assert len(read(spout, 1).rows) == 3
    wanted = [f"has '{key}' in 1 record, which is not read", f"'{key}' was not read from 3 records"] if key else []
    assert all(part in message for part, message in zip(wanted, caplog.messages, strict=True))


def test_a_field_that_no_record_has_is_reported_with_the_count(tmp_path, caplog):
    schema = pa.schema({"a": pa.int64(), "b": pa.int64(), "prize": pa.int64()})
    assert len(read(spout_of(tmp_path, '{"a":1}\n{"b":null,"price":1}\n', schema), 1).rows) == 2
    [message] = caplog.messages
    assert "has 'prize', which none of the 2 records" in message


@pytest.mark.parametrize("cut", [7, 10, 14, 16, 21])
def test_records_on_one_line_are_read_once_wherever_a_run_found_the_file_to_end(tmp_path, cut):
    data, schema = '{"n":1}{"n":2}{"n":3}\n', pa.schema({"n": pa.int64()})
    first = read(spout_of(tmp_path, data[:cut], schema))
    rest = read(spout_of(tmp_path, data, schema), position=first.marks[-1][0])
    assert first.rows + rest.rows == [{"n": 1}, {"n": 2}, {"n": 3}]


def test_two_files_that_read_one_date_differently_are_both_named(tmp_path):
    (tmp_path / "a.json").write_text(lines([{"day": "01/02/2024"}, {"day": "13/02/2024"}]))
    (tmp_path / "b.json").write_text(lines([{"DAY": "01/02/2024"}, {"DAY": "02/13/2024"}]))
    with pytest.raises(ConnectorError, match=r"a\.json.*day first.*b\.json.*month first.*date_order"):
        read(FileSpout(tmp_path, schema=pa.schema({"day": pa.date32()})))


@pytest.mark.parametrize("format", ["json", "csv"])
@pytest.mark.parametrize(("unit", "step"), [("ms", 86_400_000), ("ms", 20_240_305 // 5), ("us", 60_000_000)])
def test_times_that_count_from_zero_are_not_taken_for_another_unit(tmp_path, format, unit, step):
    def result(numbers):
        path = tmp_path / f"a.{format}"
        path.write_text(
            lines({"t": each} for each in numbers) if format == "json" else "t\n" + "\n".join(map(str, numbers))
        )
        return read(FileSpout(path, schema=pa.schema({"t": pa.timestamp(unit, "Europe/Paris")})), 100)

    counts = list(range(0, 60 * step, step))
    assert result(counts).table["t"].cast(pa.int64()).to_pylist() == counts
    assert len(result([0, -1, 1709674442, 1709674443, 1709674444]).rejected) == 3
    assert len(result([19850301, 19850302, 19850303, 20240305]).rejected) == 1
