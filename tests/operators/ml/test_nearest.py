import math

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout
from tests.harness import collect, source

RANDOM = np.random.default_rng(0)
REFERENCE, QUERIES = RANDOM.normal(size=(301, 130)), RANDOM.normal(size=(40, 130)).astype(np.float32)


def vectors(matrix):
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


@pytest.mark.parametrize(("metric", "batch_rows"), [("euclidean", 40), ("cosine", 7)])
def test_it_agrees_with_scikit_learn(metric, batch_rows, device_name):
    oracle = pytest.importorskip("sklearn.neighbors").NearestNeighbors(n_neighbors=5, metric=metric)
    distances, indices = oracle.fit(REFERENCE).kneighbors(QUERIES.astype(np.float64))
    topology, stream = source({"id": range(len(QUERIES)), "v": vectors(QUERIES)}, batch_rows)
    out = collect(stream.nearest("v", vectors(REFERENCE), k=5, metric=metric).select("id", "neighbors", "distances"))
    topology.run(device=device_name)
    assert out.table()["neighbors"].to_pylist() == indices.tolist()
    np.testing.assert_allclose(out.table()["distances"].to_pylist(), distances, rtol=1e-12)


def test_columns_and_lists_are_put_end_to_end_and_a_gap_gives_null(device_name):
    columns = {
        "a": [0, 3, None, 9, 9, 9, 1],
        "b": pa.array([[0], [0], [0], None, [None], [1], [1]], pa.list_(pa.int8())),
        "c": [0.0, 2.0, 0.0, 0.0, 0.0, math.nan, 0.0],
    }
    topology, stream = source(columns)
    found = stream.filter(sg.col("a").fill_null(0) != 1).nearest(
        ["a", "b", sg.col("c") * 2], [[9, 9, 9], [0, 0, 0], [0, 0, 0]], device=device_name
    )
    out = collect(found.select("neighbor", "distance"))
    assert "the 1 nearest to a, b, c * 2 of 3 vectors of 3, by euclidean distance" in topology.explain()
    topology.run(device="cpu")
    assert out.table().to_pydict() == {"neighbor": [1, 1, *[None] * 4], "distance": [0.0, 5.0, *[None] * 4]}


def test_a_json_record_with_a_vector_of_the_wrong_length_is_rejected_alone(tmp_path):
    (tmp_path / "in.json").write_text('{"v": [1, 2]}\n{"v": [1, 2, 3]}\n{}\n{"v": []}\n{"v": [4, 6]}\n')
    topology = sg.Topology("test")
    schema = pa.schema({"v": pa.list_(pa.float32(), 2)})
    stream = topology.spout("in", FileSpout(tmp_path / "in.json", schema=schema, format="json"))
    out, bad = collect(stream.nearest("v", [[1, 2]])), collect(stream.rejected, "bad")
    topology.run(device="cpu")
    assert out.table()["distance"].to_pylist() == [0.0, None, 5.0]
    reason = 'column "v" is a vector of 2, but the value has a length of {}'
    assert bad.table()["reason"].to_pylist() == [reason.format(3), reason.format(0)]


def test_a_list_of_the_wrong_length_names_both_sides():
    topology, stream = source({"v": [[1.0, 2.0], [1.0]]})
    collect(stream.nearest("v", [[0, 0]]))
    with pytest.raises(sg.DataError, match="`v` has 1 elements, but the reference set needs 2"):
        topology.run(device="cpu")


@pytest.mark.parametrize(
    ("vector", "reference", "options", "message"),
    [
        ("v", [[0, 0, 0]], {}, "vectors of 2 elements in `v`, but the reference set needs 3"),
        ("s", [[0]], {}, "needs numbers or lists of them, but `s` is string"),
        ("w", [[0]], {}, 'reads column "w"'),
        ([], [[0]], {}, "needs a vector"),
        ("v", [[0, 0], [1]], {}, "all of one length"),
        ("v", [0, 0], {}, r"its shape is \(2,\)"),
        ("v", [[0, 0], [None, 1]], {}, "vector 1 of the reference set has a null"),
        ("v", [[0, 0]], {"metric": "cosine"}, "vector 0 of the reference set has no direction"),
        ("v", [[0, 0]], {"ids": "sku"}, "must be a table or a Parquet file"),
        ("v", pa.table({"skus": [1], "v": [[0, 0]]}), {"ids": "sku"}, 'no column "sku". Did you mean "skus"'),
        ("v", pa.table({"sku": [None], "v": [[0, 0]]}), {"ids": "sku"}, '"sku" of the reference set has a null'),
        ("v", pa.table({"u": [[1]], "v": [[0, 0]]}), {}, "one column of vectors, but has u, v"),
        ("v", __file__, {}, "neither NumPy's .npy nor Parquet"),
        ("v", [[0, 0]], {"k": 2}, "k=2 must be a whole number from 1 to 1"),
        ("v", [[0, 0]], {"k": 1}, 'adds a column "distances", which spout "in" has already'),
    ],
)
def test_mistakes_are_found_at_the_call(vector, reference, options, message):
    _, stream = source({"v": vectors(np.ones((1, 2))), "s": ["a"], "distances": [0]})
    with pytest.raises(sg.TopologyError, match=message):
        stream.nearest(vector, reference, **options)


@pytest.mark.parametrize("k", [None, 2])
def test_a_tables_ids_stand_for_its_rows(k, device_name):
    table = pa.table(
        {"sku": pa.array(["a", "b", "c"]).dictionary_encode(), "v": [[0, 0], [5, 5], [9, 9]], "note": list("xyz")}
    )
    topology, stream = source({"v": [[8, 8], None, [1, 1]]})
    out = collect(stream.nearest("v", table, ids="sku", k=k))
    topology.run(device=device_name)
    assert out.table()[1].to_pylist() == ([["c", "b"], None, ["a", "b"]] if k else ["c", None, "a"])


def test_lists_that_were_decoded_on_the_device_are_checked_there(tmp_path, device_name):
    def run(lines):
        (tmp_path / "in.json").write_text(lines)
        topology, schema = sg.Topology("test"), pa.schema({"v": pa.list_(pa.float32())})
        stream = topology.spout("in", FileSpout(tmp_path / "in.json", schema=schema, format="json"))
        out = collect(stream.nearest("v", [[1, 2]]))
        topology.run(device=device_name)
        return out.table()["distance"].to_pylist()

    assert run('{"v": [4, 6]}\n{}\n{"v": [null, 1]}\n{"v": [1, 2]}\n') == [5.0, None, None, 0.0]
    with pytest.raises(sg.DataError, match="`v` has 0 elements, but the reference set needs 2"):
        run('{"v": [4, 6]}\n{"v": []}\n')
