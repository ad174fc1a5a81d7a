"""Files in and out of whole topologies."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout
from streamgpu.devices.registry import get_device


def save(path, values):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"n": list(map(str, values))}), path, row_group_size=1100)
    elif path.suffix == ".csv":
        path.write_text("n\n" + "".join(f"{value}\n" for value in values))
    else:
        path.write_text("".join(json.dumps({"n": value}) + "\n" for value in values))


@pytest.mark.parametrize(("extension", "first_line"), [("jsonl", 1), ("csv", 2), ("parquet", 1)])
def test_many_threads_keep_the_order_and_the_origins(tmp_path, extension, first_line, device_name, monkeypatch):
    monkeypatch.setattr(get_device(device_name), "batch_bytes", 4000)
    paths = [tmp_path / f"{name}.{extension}" for name in "ab"]
    for path in paths:
        save(path, ["x" if n % 700 == 0 else n for n in range(3000)])
    topology = sg.Topology("copy")
    rows = topology.spout("in", FileSpout(paths, schema=pa.schema({"n": pa.int64()}), ordered=True))
    rows.sink("out", FileSink(tmp_path / "out", max_file_bytes=2000))
    rows.rejected.sink("bad", FileSink(tmp_path / "bad", format="json"))
    report = topology.run(threads=3, device=device_name)

    assert (report.rows_read, report.rows_rejected) == (6000, 10)
    assert pq.read_table(tmp_path / "out")["n"].to_pylist() == 2 * [n for n in range(3000) if n % 700]
    (bad,) = (tmp_path / "bad").iterdir()
    origins = {json.loads(line)["origin"] for line in bad.read_text().splitlines()}
    assert origins == {f"{path}:{n + first_line}" for path in paths for n in range(0, 3000, 700)}


def test_a_failed_run_names_the_line_and_leaves_no_file(tmp_path):
    save(tmp_path / "a.csv", [1, "x"])
    topology = sg.Topology("copy")
    rows = topology.spout("in", FileSpout(tmp_path / "a.csv", schema=pa.schema({"n": pa.int64()})))
    rows.sink("out", FileSink(tmp_path / "out"))
    with pytest.raises(sg.DataError, match=r'a\.csv:3: column "n"'):
        topology.run(device="cpu")
    assert list((tmp_path / "out").iterdir()) == []
