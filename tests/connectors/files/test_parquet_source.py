import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamgpu.connectors.files import FileSpout
from streamgpu.core.errors import ConnectorError
from streamgpu.devices.cpu import HOST
from tests.connectors.files.driver import assert_resumes_anywhere, read


def sample(rows):
    return pa.table(
        {
            "id": range(rows),
            "name": [None if i % 7 == 0 else f"n{i}" for i in range(rows)],
            "tags": [[i] * (i % 3) for i in range(rows)],
            "price": [Decimal(i) / 100 for i in range(rows)],
            "at": [None if i % 5 == 0 else {"x": i, "in": {"y": -i, "z": "z"}} for i in range(rows)],
            "at.x": [0.5] * rows,
        }
    )


@pytest.mark.parametrize("group_rows", [3, 40, 100])
@pytest.mark.parametrize("max_bytes", [1, 700, 5000, 1 << 20])
def test_rows_and_their_numbers_at_any_size_of_chunk_and_row_group(tmp_path, group_rows, max_bytes):
    path = tmp_path / "a.parquet"
    pq.write_table(sample(100), path, row_group_size=group_rows)
    spout = FileSpout(path)
    found = read(spout, max_bytes)
    assert found.table.equals(pq.read_table(path))
    assert found.origins == [f"{path}:{row}" for row in range(1, 101)]
    assert found.nbytes == spout.total_input_bytes() == path.stat().st_size


def test_resumes_inside_row_groups_and_across_files(tmp_path):
    pq.write_table(sample(50), tmp_path / "a.parquet", row_group_size=23)
    pq.write_table(sample(50).slice(0, 0), tmp_path / "b.parquet")
    (tmp_path / "c.parquet").touch()
    pq.write_table(sample(50), tmp_path / "d.parquet", row_group_size=2)
    assert_resumes_anywhere(FileSpout(tmp_path, ordered=True), 1000)


def test_only_wanted_columns_and_fields_are_read(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(sample(20), path)
    group = pq.read_metadata(path).row_group(0)
    with path.open("r+b") as file:  # Wreck the others.
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema in ("name", "at.in.z"):
                file.seek(column.dictionary_page_offset)
                file.write(b"\xff" * column.total_compressed_size)
    spout = FileSpout(path)
    at = pa.struct({"in": pa.struct({"y": pa.int64()}), "x": pa.int64()})
    found = read(spout, wanted=pa.schema({"at": at, "at.x": pa.float64()}))
    assert found.rows == [{"at": {"in": {"y": -i}, "x": i} if i % 5 else None, "at.x": 0.5} for i in range(20)]
    assert read(spout, wanted=pa.schema({"at": pa.struct([])})).rows == [
        {"at": {} if i % 5 else None} for i in range(20)
    ]
    assert read(spout, wanted=pa.schema([])).records == 20
    with pytest.raises(ConnectorError, match=r"a\.parquet\" as Parquet"):
        read(spout, 100)


def test_required_fields_of_a_null_struct_are_no_fault(tmp_path):
    x, y = (pa.field(name, pa.int64(), nullable=False) for name in "xy")
    pq.write_table(pa.table({"s": pa.array([None, {"x": 1, "y": 2}], pa.struct([x, y]))}), tmp_path / "a.parquet")
    found = read(FileSpout(tmp_path, schema=pa.schema({"s": pa.struct([y, x])})))
    assert (found.rows, found.rejected) == ([{"s": None}, {"s": {"y": 2, "x": 1}}], [])


@pytest.mark.slow
def test_a_huge_row_group_is_read_in_bounded_batches_by_many_threads(tmp_path):
    rows = 2_000_000
    pq.write_table(pa.table({"n": np.arange(rows)}), tmp_path / "a.parquet", row_group_size=rows)
    spout = FileSpout(tmp_path)
    partition = spout.open(spout.partitions()[0], None)
    chunks = list(iter(lambda: partition.poll(1 << 18), None))
    before = pa.total_allocated_bytes()

    def decode(chunk):
        values = spout.make_decoder(spout.schema).decode(chunk, HOST).batch.to_arrow(HOST)["n"].to_numpy()
        assert pa.total_allocated_bytes() - before < 8 * rows // 2
        return values[0], values[-1] + 1

    with ThreadPoolExecutor(3) as pool:
        starts, ends = zip(*pool.map(decode, chunks), strict=True)
    assert (*starts, rows) == (0, *ends)


def test_a_value_that_does_not_cast_costs_its_row_alone(tmp_path, stream):
    stamps = pa.array([1000, 2000, 3001, 4000, 5000], pa.timestamp("ns"))
    lists = [[1], [2], [3], [4], [500]]
    pq.write_table(pa.table({"n": [1, 300, 3, None, 5], "t": stamps, "l": lists}), tmp_path / "a.parquet")
    schema = pa.schema({"t": pa.timestamp("us", "UTC"), "n": pa.int8(), "l": pa.list_(pa.int8())})
    found = read(FileSpout(tmp_path, schema=schema), stream=stream)
    assert found.table.schema == schema
    assert found.rows == [
        {"t": datetime(1970, 1, 1, 0, 0, 0, 1, UTC), "n": 1, "l": [1]},
        {"t": datetime(1970, 1, 1, 0, 0, 0, 4, UTC), "n": None, "l": [4]},
    ]
    assert [(line, json.loads(payload)["n"]) for line, payload in found.bad] == [(2, 300), (3, 3), (5, 5)]
    assert [reason[:10] for reason in found.reasons] == ['column "n"', 'column "t"', 'column "l"']


def test_a_footer_that_counts_no_rows_is_read_by_its_row_groups(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": range(5)}), path, row_group_size=3)
    path.write_bytes(path.read_bytes().replace(b"\x00\x16\x0a\x19", b"\x00\x16\x00\x19"))
    assert pq.read_metadata(path).num_rows == 0
    assert read(FileSpout(path)).table["n"].to_pylist() == list(range(5))


def test_a_repeated_name_is_numbered(tmp_path):
    pq.write_table(pa.table([[1], ["x"], [2.5]], names=["a", "b", "a"]), tmp_path / "a.parquet")
    spout = FileSpout(tmp_path)
    assert read(spout).rows == [{"a": 1, "b": "x", "a_1": 2.5}]
    assert read(spout, wanted=pa.schema({"a_1": pa.float64()})).rows == [{"a_1": 2.5}]


@pytest.mark.parametrize("path", ["", "day=1", "**/*.parquet"])
def test_a_delta_table_is_refused_unless_its_files_are_named(tmp_path, path):
    for folder in ("_delta_log", "day=1"):
        (tmp_path / folder).mkdir()
    pq.write_table(sample(1), tmp_path / "day=1" / "a.parquet")
    for schema in (None, sample(1).schema):
        with pytest.raises(ConnectorError, match="DeltaSpout"):
            read(FileSpout(tmp_path / path, schema=schema))
    with pytest.raises(ConnectorError, match="DeltaSpout"):
        FileSpout(tmp_path / path, schema=sample(1).schema, format="parquet", follow=True).restore_positions({})
    assert read(FileSpout(tmp_path / "day=1" / "a.parquet")).records == 1


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"nmae": pa.string()}, 'has no column "nmae"'),
        ({"at": pa.struct({"w": pa.int64()})}, 'has no column "at.w"'),
        ({"tags": pa.int64()}, "does not convert to int64"),
    ],
)
def test_a_schema_that_the_file_cannot_fill_is_an_error(tmp_path, schema, message):
    pq.write_table(sample(5), tmp_path / "a.parquet")
    with pytest.raises(ConnectorError, match=message):
        read(FileSpout(tmp_path, schema=pa.schema(schema)))


@pytest.mark.slow
def test_a_damaged_footer_is_an_error_or_does_no_harm(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": range(5)}), path, row_group_size=3, store_schema=False, write_statistics=False)
    whole, outcomes = path.read_bytes(), set()
    for at in range(len(whole) - 8 - pq.read_metadata(path).serialized_size, len(whole)):
        for bit in (1, 2, 128):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            try:
                outcomes.add(read(FileSpout(path, schema=pa.schema({"n": pa.int64()})), 16).records)
            except ConnectorError:
                outcomes.add("error")
    assert outcomes == {5, "error"}


def test_a_truncated_file_is_an_error(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(sample(5), path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ConnectorError, match="as Parquet"):
        FileSpout(path)
