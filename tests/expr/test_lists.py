import random

import pyarrow as pa
import pytest

from streamgpu.core.errors import TopologyError
from streamgpu.expr.api import col
from streamgpu.expr.program import Program, Project
from streamgpu.expr.resolve import resolve
from tests.expr.harness import Fails, check, or_null


def element(values, index):
    if not -len(values) <= index < len(values):
        raise Fails
    return values[index]


def test_elements_and_lengths_are_pythons(stream):
    data = pa.record_batch(
        {
            "words": [["x"], ["a", None, "c"], None, [], ["d", "e"]],
            "vector": pa.array([[0, 0], [1, 2], [3, None], None, [5, 6]], pa.list_(pa.float32(), 2)),
        }
    ).slice(1)
    words, vector = col("words").list, col("vector").list
    cases = [
        (words.len(), pa.int64(), lambda words: len(words)),
        (words.get(1), pa.string(), lambda words: element(words, 1)),
        (words.get(-3), pa.string(), lambda words: element(words, -3)),
        (words.get(2, null_on_oob=True), pa.string(), lambda words: or_null(element, words, 2)),
        (vector.get(-1), pa.float32(), lambda vector: vector[-1]),
    ]
    check(stream, data, cases)


def test_only_a_list_has_elements():
    with pytest.raises(TopologyError, match="expected a list, but found int64"):
        resolve(col("n").list.get(0), pa.schema({"n": pa.int64()}))


def test_a_piece_of_a_split_is_pythons_and_needs_no_list(stream):
    some = random.Random(1)  # A dot differs from a slash in its lowest bit, which a search by words could confuse.
    longer = ["".join(some.choices("/.é", [1, some.choice([1, 9]), 1], k=size // 5)) for size in range(200)]
    data = pa.record_batch({"s": ["a/b/c", "", None, "/", "é//", "a///b////c", "abc", "x/é/", *longer]})
    cases = []
    for by, index in ("/", 0), ("/", 2), ("//", 1), ("/./", 0):
        pieces = col("s").str.split(by).list
        cases += [
            (pieces.get(index), pa.string(), lambda s, by=by, index=index: element(s.split(by), index)),
            (
                pieces.get(index + 1, null_on_oob=True),
                pa.string(),
                lambda s, b=by, i=index: or_null(element, s.split(b), i + 1),
            ),
        ]
    check(stream, data, cases)
    assert not Program([Project("bolt", {"piece": resolve(cases[0][0], data.schema)})]).on_host
