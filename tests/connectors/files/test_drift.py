"""Folders whose files come from different writers and different years."""

import csv
import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout, MemorySink
from streamgpu.connectors.files.drift import widened
from tests.connectors.files.driver import read
from tests.connectors.files.test_avro_source import container

AVRO_TYPES = {int: "long", float: "double", str: "string", bool: "boolean"}
FORMATS = ["parquet", "csv", "json", "avro"]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".avro":
        path.write_bytes(container(rows, {name: avro_type(name, value) for name, value in rows[0].items()}))
    else:
        with path.open("w") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def avro_type(name, value):
    if isinstance(value, list):
        return {"type": "array", "items": avro_type(name, value[0])}
    if isinstance(value, dict):
        return {
            "type": "record",
            "name": name,
            "fields": [{"name": k, "type": avro_type(k, v)} for k, v in value.items()],
        }
    return AVRO_TYPES[type(value)]


def order(week, number, nested):
    """Over the year a column widens, one goes, two come, one is there for a week, and one changes its case."""
    row = {"id": 10 * week + number, "price": number + 0.5 if week > 20 else number}
    row |= {"Shop" if week > 30 else "shop": f"shop {number}"}
    row |= {"fax": f"fax {week}"} if week < 10 else {"paid": number == 1}
    row |= {"coupon": "spring"} if week == 17 else {}
    if nested:
        row["user"] = {"age": number} | ({"tier": "gold"} if week > 40 else {})
        row["items"] = [({"sku": "x"} if week > 25 else {}) | {"count": 1.5 if week > 45 else 1}]
    return dict(reversed(row.items())) if week % 2 else row


def duckdb_rows(path, format):
    database = pytest.importorskip("duckdb").connect(config={"autoinstall_known_extensions": False})
    options = ", map_inference_threshold = -1" * (format == "json")
    return pa.table(
        database.sql(f"from read_{format}('{path}/**/*.{format}', union_by_name = true{options}) order by id")
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_that_drifts_over_a_year_equals_duckdbs_union_by_name(tmp_path, format):
    known = "parquet" if format == "avro" else format  # DuckDB reads Avro only with an extension that it must fetch.
    for week in range(52):
        for each in {format, known}:
            rows = [order(week, number, nested=format != "csv") for number in range(3)]
            if format == "json":  # DuckDB keeps two such keys apart.
                save(
                    tmp_path / "known" / f"half={week // 26}" / f"{week:02}.json", json.loads(json.dumps(rows).lower())
                )
            save(tmp_path / each / f"half={week // 26}" / f"{week:02}.{each}", rows)
    wanted = duckdb_rows(tmp_path / ("known" if format == "json" else known), known)
    found = sg.Topology("year").spout("orders", FileSpout(tmp_path / format)).collect().sort_by("id")
    assert found.to_pylist() == wanted.to_pylist()
    assert found.schema.field("price").type == pa.float64()


@pytest.mark.parametrize("format", ["parquet", "json", "avro"])
def test_struct_fields_are_matched_in_any_case_and_may_be_missing(tmp_path, format):
    save(tmp_path / f"a.{format}", [{"U": {"A": 1}, "l": [{"X": 1}]}])
    save(tmp_path / f"b.{format}", [{"u": {"b": "x", "a": 2}, "l": [{"y": 3, "x": 2}]}])
    schema = pa.schema({"u": pa.struct({"a": pa.int64(), "b": pa.string()})})
    schema = schema.append(pa.field("l", pa.list_(pa.struct({"x": pa.int64(), "y": pa.int64()}))))
    rows = [{"u": {"a": 1, "b": None}, "l": [{"x": 1, "y": None}]}, {"u": {"a": 2, "b": "x"}, "l": [{"x": 2, "y": 3}]}]
    spout = FileSpout(tmp_path, schema=schema)
    assert read(spout).rows == json.loads(json.dumps(read(FileSpout(tmp_path)).rows).lower()) == rows
    assert read(spout, wanted=pa.schema({"u": pa.struct({"b": pa.string()})})).rows == [
        {"u": {"b": b}} for b in (None, "x")
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_folders_give_the_columns_that_a_file_lacks(tmp_path, format):
    save(tmp_path / "Region=eu" / f"a.{format}", [{"n": 1}])
    save(tmp_path / "Region=us" / f"a.{format}", [{"n": 2, "region": "own"}])
    save(tmp_path / f"top.{format}", [{"n": 3}])
    rows = [{"n": 1, "region": "eu"}, {"n": 2, "region": "own"}, {"n": 3, "region": None}]
    assert read(FileSpout(tmp_path, schema=pa.schema({"n": pa.int64(), "region": pa.string()}))).rows == rows
    assert read(FileSpout(tmp_path)).rows == rows
    if format == "csv":
        assert read(FileSpout(tmp_path / "Region=eu", format="text")).rows[0] == {"line": "n", "Region": "eu"}


@pytest.mark.parametrize("format", ["parquet", "csv", "avro"])
def test_a_column_that_no_file_has_is_an_error(tmp_path, format):
    save(tmp_path / f"a.{format}", [{"n": 1}])
    save(tmp_path / f"b.{format}", [{"n": 2, "price": 3}])
    assert read(FileSpout(tmp_path, schema=pa.schema({"price": pa.int64(), "n": pa.int8()}))).rows[0] == {
        "price": None,
        "n": 1,
    }
    with pytest.raises(sg.ConnectorError, match='no column "prize", and neither has any other file'):
        read(FileSpout(tmp_path, schema=pa.schema({"prize": pa.int64(), "n": pa.int8()})))


@pytest.mark.parametrize("format", ["parquet", "avro"])
def test_files_whose_types_have_nothing_in_common_are_named(tmp_path, format):
    save(tmp_path / f"a.{format}", [{"n": 1}])
    spout = FileSpout(tmp_path)
    save(tmp_path / f"b.{format}", [{"n": "x"}])
    with pytest.raises(sg.ConnectorError, match=rf'b\.{format}" has it as string, and ".*a\.{format}" as int64'):
        FileSpout(tmp_path)
    with pytest.raises(sg.ConnectorError, match=rf'b\.{format}" has column "n" as string, and it was inferred'):
        read(spout)


@pytest.mark.parametrize(
    ("first", "second", "both"),
    [
        (pa.array([-1], pa.int8()), pa.array([255], pa.uint8()), pa.int16()),
        (pa.array([-1]), pa.array([2**64 - 1], pa.uint64()), pa.decimal128(20, 0)),
        (pa.array([2**31 - 1], pa.int32()), pa.array([0.5], pa.float32()), pa.float64()),
        (pa.array([Decimal("123.4")]), pa.array([Decimal("0.125")]), pa.decimal128(6, 3)),
        (pa.array([7], pa.int32()), pa.array([Decimal("0.5")]), pa.decimal128(11, 1)),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), pa.string()),
        (pa.nulls(1), pa.array([[1]]), pa.list_(pa.int64())),
        (pa.array([[1]], pa.large_list(pa.int8())), pa.array([[0.5]]), pa.list_(pa.float64())),
        (pa.array([1], pa.timestamp("ms", "UTC")), pa.array([1], pa.timestamp("us", "CET")), pa.timestamp("us", "UTC")),
        (pa.array([dt.date(2024, 1, 2)]), pa.array([1], pa.timestamp("us")), pa.timestamp("us")),
    ],
)
def test_types_widen_and_keep_every_value(tmp_path, first, second, both):
    assert widened(first.type, second.type) == widened(second.type, first.type) == both
    for name, column in {"a": first, "b": second}.items():
        pq.write_table(pa.table({"v": column}), tmp_path / f"{name}.parquet")
    wanted = [value for column in (first, second) for value in column.to_pylist()]
    wanted = [dt.datetime(2024, 1, 2) if type(value) is dt.date else value for value in wanted]
    assert read(FileSpout(tmp_path)).table["v"].to_pylist() == wanted


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_that_inference_missed_is_an_error_where_a_sink_would_have_written_it(tmp_path, format, caplog):
    def run(name, steps):
        topology = sg.Topology("late")
        steps(topology.spout("in", spout)).sink("out", FileSink(tmp_path / name, format="json"))
        topology.run(device="cpu")

    save(tmp_path / "in" / f"a.{format}", [{"n": 1, "m": 1}])
    spout = FileSpout(tmp_path / "in")
    save(tmp_path / "in" / f"b.{format}", [{"n": 2, "m": 2, "extra": "x"}] * 3)
    run("picked", lambda stream: stream.select("n", "m"))
    assert caplog.text.count("has 'extra'" + " in 3 records" * (format == "json")) == 1
    with pytest.raises(sg.DataError, match=r"has 'extra'.*a sink would be written without it"):
        run("whole", lambda stream: stream.filter(sg.col("n") > 0).with_columns(k=1))
    stream = sg.Topology("look").spout("in", spout)
    assert stream.head(9).num_rows == 4
    with pytest.raises(sg.DataError, match="has 'extra'"):
        stream.collect()


@pytest.mark.parametrize("format", FORMATS)
def test_a_fraction_that_comes_after_integers_were_inferred_is_rejected_and_names_inference(tmp_path, format):
    save(tmp_path / f"a.{format}", [{"n": 1}])
    spout = FileSpout(tmp_path)
    save(tmp_path / f"b.{format}", [{"n": 1.5}])
    found = read(spout)
    assert (found.rows, ["was inferred" in reason for reason in found.reasons]) == ([{"n": 1}], [True])


def test_a_restore_that_fails_because_new_input_changed_an_inferred_type_says_so(tmp_path):
    def run():
        topology = sg.Topology("nightly")
        totals = topology.spout("in", FileSpout(tmp_path / "in")).key_by("k").aggregate(total=sg.col("n").sum())
        totals.sink("out", MemorySink())
        topology.run(checkpoint=tmp_path / "store", at_end="suspend", device="cpu")

    save(tmp_path / "in" / "1.csv", [{"k": "a", "n": 1}])
    run()
    save(tmp_path / "in" / "2.csv", [{"k": "a", "n": 1.5}])
    with pytest.raises(sg.TopologyError, match='schema of spout "in" is inferred'):
        run()


def test_a_folder_spells_times_as_a_file_does_and_gives_way_to_a_key_on_any_line(tmp_path):
    save(tmp_path / "day=20240305" / "open=t" / "region=eu" / "a.json", [{"n": 1}, {"n": 2, "region": "us"}])
    schema = pa.schema({"n": pa.int64(), "day": pa.date32(), "open": pa.bool_(), "region": pa.string()})
    last = {"n": 2, "day": dt.date(2024, 3, 5), "open": True, "region": "us"}
    assert read(FileSpout(tmp_path, schema=schema)).rows[1] == last
    assert read(FileSpout(tmp_path, schema=schema.remove(1).remove(1))).table["region"].to_pylist() == ["eu", "us"]
