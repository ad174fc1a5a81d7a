import random
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from tests.connectors.lake.readers import MOMENT, TYPED, Delta, opened, run

ODD = "a`) OR (1=1) --\"'.b"


@pytest.mark.parametrize("partition_by", [(), "part"])
def test_random_changes_leave_what_a_dict_would(tmp_path, partition_by):
    lake, rng, expected = Delta(tmp_path), random.Random(1), {}
    schema = pa.schema({ODD: pa.int64(), "Name": pa.string(), "part": pa.bool_(), "v": pa.list_(pa.int64())})
    schema = schema.append(pa.field("_op", pa.string()))
    with opened(lake.sink(key=[ODD, "Name"], partition_by=partition_by), schema, buffer_bytes=900) as sink:
        for checkpoint in range(1, 4):
            rows = []
            for n in range(60):
                key = rng.choice([None, *range(3**checkpoint)]), rng.choice([None, "", "x"])
                rows.append(row := (*key, rng.random() < 0.5, [n], rng.choice(["insert", "insert", "retract"])))
                expected[key] = row[:-1] if row[-1] == "insert" else None
            sink.write(pa.record_batch(list(zip(*rows, strict=True)), schema=schema))
            sink.commit(owed := sink.prepare(checkpoint))
            version = lake.commits()
            sink.commit(owed)
            assert lake.commits() == version
            assert sorted(lake.read().rows(), key=repr) == sorted(filter(None, expected.values()), key=repr)
    assert version > 3, "no checkpoint was too large for one merge"
    assert not list(tmp_path.glob(".pending*"))


def test_a_key_of_any_flat_type_finds_its_row(tmp_path):
    lake = Delta(tmp_path)
    # A table's statistics hold these only roughly, so a merge that trusted them would skip the file.
    typed = TYPED | {
        "fine": (pa.timestamp("us", "UTC"), MOMENT.replace(microsecond=999_999)),
        "digits": (pa.decimal128(38, 18), Decimal("1234567890123456789.123456789012345678")),
        "big": (pa.int64(), 2**63 - 1),
    }
    columns = {name: pa.array([value], type) for name, (type, value) in typed.items()}
    key = [name for name, column in columns.items() if not column.type.num_fields]
    run(lake.sink(), columns | {"n": [0]})
    before = lake.read()
    for n in 1, 2:
        run(lake.sink(key=key), columns | {"n": [n]})
        assert lake.numbers() == [n]
    assert lake.read().drop("n").equals(before.drop("n"))


def test_a_stale_writer_cannot_undo_later_changes(tmp_path, monkeypatch):
    lake, (old, new) = Delta(tmp_path), (pa.record_batch({"k": [1], "n": [n]}) for n in (1, 2))
    with opened(lake.sink(key="k"), old.schema) as stale, opened(lake.sink(key="k"), old.schema) as fresh:
        stale.write(old)
        owed, upsert = stale.prepare(1), stale._table.upsert

        def overtaken(*arguments):
            fresh.commit(owed)
            fresh.write(new)
            fresh.commit(fresh.prepare(2))
            upsert(*arguments)

        monkeypatch.setattr(stale._table, "upsert", overtaken)
        stale.commit(owed)
    assert lake.read().rows() == [(1, 2)]


def test_a_merge_that_a_compaction_overtakes_is_made_again(tmp_path, monkeypatch):
    lake, rows = Delta(tmp_path), pa.record_batch({"k": [1, 3], "n": [5, 5]})
    for k in 1, 2:
        write_deltalake(tmp_path, pa.table({"k": [k], "n": [0]}), mode="append")
    with opened(lake.sink(key="k"), rows.schema) as sink:
        upsert = sink._table.upsert
        monkeypatch.setattr(sink._table, "upsert", lambda *each: (monkeypatch.undo(), lake.compact(), upsert(*each)))
        sink.write(rows)
        sink.commit(sink.prepare(1))
    assert sorted(lake.read().rows()) == [(1, 5), (2, 0), (3, 5)]


def test_deleting_an_absent_key_can_be_repeated(tmp_path):
    lake, rows = Delta(tmp_path), pa.record_batch({"k": [1], "_op": ["retract"]})
    with opened(lake.sink(key="k"), rows.schema) as sink:
        sink.write(rows)
        sink.commit(owed := sink.prepare(1))
        write_deltalake(tmp_path, pa.table({"k": [1]}), mode="append")
        sink.commit(owed)
    assert lake.read().rows() == [(1,)]


def test_a_key_for_an_append_only_stream(tmp_path):
    lake, nan = Delta(tmp_path), float("nan")
    write_deltalake(tmp_path, pa.table({"k": [0.0, nan, 5.0], "n": [0, 0, 0], "theirs": ["a", "b", "c"]}))
    run(lake.sink(key="k"), {"k": [-0.0, 0.0, -nan, 1.0], "n": [1, 2, 3, 4]})
    assert sorted(lake.read().drop("k").rows()) == [(0, "c"), (2, "a"), (3, "b"), (4, None)]
    run(lake.sink(key="k", if_exists="replace"), {"k": [1.0, 1.0], "n": [5, 6]})
    assert lake.read().rows() == [(1.0, 6, None)]


@pytest.mark.slow
def test_an_updating_stream_brings_its_key(tmp_path):
    lake, topology = Delta(tmp_path / "table"), sg.Topology("revenue")
    log = pa.table({"id": [1, 2, 3, 1, 2], "shop": ["n", "n", None, "s", None], "price": [5, 7, 1, 6, None]})
    orders = topology.spout("log", MemorySpout(log, batch_rows=1)).as_changelog(
        key="id", deleted=sg.col("price").is_null()
    )
    orders.sink("out", lake.sink(), parallelism=2)
    with pytest.raises(sg.TopologyError, match='lacks "id"'):
        orders.sink("other", lake.sink(key="shop"))
    topology.run(device="cpu", checkpoint=tmp_path / "store")
    assert lake.read().sort("id").rows() == [(1, "s", 6), (3, None, 1)]


@pytest.mark.slow
def test_an_aggregate_with_no_key_keeps_one_row(tmp_path):
    lake = Delta(tmp_path / "table")

    def total(log, store, **options):
        topology, spout = sg.Topology("total"), MemorySpout(pa.table(log), batch_rows=1)
        orders = topology.spout("log", spout).as_changelog(key="id", deleted=sg.col("price").is_null())
        orders.aggregate(revenue=sg.col("price").sum()).sink("out", lake.sink(**options))
        with pytest.raises(sg.TopologyError, match="Give the sink key="):  # It has no key, but many rows.
            orders.union(orders).sink("other", lake.sink())
        topology.run(device="cpu", checkpoint=tmp_path / store, at_end="suspend")
        return lake.read().rows()

    log = {"id": [1, 2, 1, 1, 2, 3], "price": [5, 7, 6, None, None, 4]}
    for count, expected in (2, [(12,)]), (3, [(13,)]), (5, []), (6, [(4,)]):
        assert total({name: values[:count] for name, values in log.items()}, "store") == expected
    write_deltalake(lake.path, pa.table({"revenue": [1]}), mode="append")
    with pytest.raises(sg.TopologyError, match="several rows"):
        total(log, "second")
    assert total(log, "third", if_exists="replace") == [(4,)]


def test_mistakes(tmp_path):
    DeltaTable.create(tmp_path, pa.schema({"k": pa.int64()}), configuration={"delta.appendOnly": "true"})
    for key, rows, message in (
        ("K", {"k": [1]}, 'mean "k"'),
        ("k", {"k": [[1]]}, "nested"),
        ("k", {"k": [1]}, "append-only"),
    ):
        with pytest.raises(sg.TopologyError, match=message):
            run(Delta(tmp_path).sink(key=key), rows)
