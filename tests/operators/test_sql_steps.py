"""The steps that only SQL adds, through crashes, rescaling and spilling."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from streamgpu.expr.resolve import columns_of
from streamgpu.operators.buffering.columns import OperatorInput
from streamgpu.operators.sequence.first_seen import FirstSeen
from streamgpu.operators.sequence.sort import Sort
from tests.harness import bag, source
from tests.operators import suite

_RNG = random.Random(3)
ROWS = [
    {"id": id, "key": _RNG.choice([None, *map(str, range(60))]), "ts": 100 * id + _RNG.randrange(900)}
    for id in range(300)
]
TABLE = pa.Table.from_pylist(ROWS, pa.schema({"id": pa.int64(), "key": pa.string(), "ts": pa.timestamp("ms")}))
VARIANTS = suite.variants(not_emulated=["small batches", "rebalance", "crash"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_first_row_to_arrive_of_each_key_is_kept(variant, device_name):
    def build(rows, parallelism):
        columns = columns_of(rows.schema)
        return rows.apply(FirstSeen(OperatorInput(columns, [columns["key"]], False)), parallelism=parallelism)

    firsts = {row["key"]: tuple(row.values()) for row in reversed(ROWS)}
    suite.check(suite.Case({"rows": TABLE}, build, lambda: list(firsts.values()), forgets=False), variant, device_name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_sort_by_time_loses_only_late_rows(variant, device_name):
    def build(rows, parallelism):
        columns = columns_of(rows.schema)
        return rows.apply(Sort(OperatorInput(columns, [], True), [columns["key"]], [True]))

    late = [row["id"] for row in ROWS if row["ts"] < max(each["ts"] for each in ROWS[: row["id"] + 1]) - 500]
    kept = [tuple(row.values()) for row in ROWS if row["id"] not in late]
    case = suite.Case({"rows": TABLE}, build, lambda: kept, max_delay="500ms", keyed=False, left_out=late)
    suite.check(case, variant, device_name)


@pytest.mark.parametrize("batch_rows", [7, None])
def test_a_late_row_still_counts_in_its_open_windows_when_they_become_its_time(batch_rows, device_name):
    pytest.importorskip("sqlglot")
    topology, _ = source(TABLE, batch_rows, event_time="ts", max_delay="500ms", late="drop")
    counted = topology.sql(
        """SELECT window_end, COUNT(*) FROM HOP(TABLE `in`, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '2' SECOND)
        WHERE window_end > ts GROUP BY window_start, window_end"""
    )
    counts = Counter()
    for row in ROWS:
        arrival = max(each["ts"] for each in ROWS[: row["id"] + 1]) - 500
        counts.update(end for end in (row["ts"] // 1000 * 1000 + ahead for ahead in (1000, 2000)) if end > arrival)
    assert counts.total() < 2 * len(ROWS) and "retime-1" in {node.name for node in topology._graph.nodes}
    assert bag(counted.collect(device=device_name)) == Counter(counts.items())
