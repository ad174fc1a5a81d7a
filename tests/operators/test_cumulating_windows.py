from collections import defaultdict

import pytest

import streamgpu as sg
from tests.harness import collect, rows, source
from tests.late_oracle import in_event_order
from tests.operators import suite
from tests.operators.test_late_rows import ROWS, X, check

SIZE, EVERY = 120, 30


def windows_of(offset):
    """Return each window's rows, and the rows that came after their last window had ended."""
    groups, missed = defaultdict(list), []
    for row in ROWS:
        start = (row["ts"] - offset) // SIZE * SIZE + offset
        ends = [end for end in range(start + EVERY, start + SIZE + 1, EVERY) if end > max(row["ts"], row["arrival"])]
        missed += [] if ends else [row]
        for end in ends:
            groups[start, end, row["key"]].append(row)
    return groups, missed


@pytest.mark.parametrize("variant", suite.variants(not_emulated=["crash", "rebalance", "small batches"]))
@pytest.mark.parametrize("offset", [0, 50])
def test_each_window_has_the_rows_since_its_periods_start_that_came_before_it_ended(offset, variant, device_name):
    def build(stream, parallelism):
        window = sg.cumulating(f"{SIZE}ms", every=f"{EVERY}ms", offset=f"{offset}ms" if offset else None)
        keyed = stream.key_by("key").window(window, parallelism=parallelism)
        if offset:
            return keyed.aggregate(first=sg.col("id").first(), values=X.n_unique())
        return keyed.aggregate(n=sg.count(), x=X.sum())

    def results(own):
        values = [row["x"] for row in own]
        return (in_event_order(own)[0]["id"], len(set(values))) if offset else (len(own), sum(values))

    groups, missed = windows_of(offset)
    check(build, [(*group, *results(own)) for group, own in groups.items()], missed, variant, device_name)


def test_a_window_reads_as_the_call_that_makes_it():
    assert str(sg.cumulating("24h", every="60m", offset="-1h")) == 'cumulating("1d", every="1h", offset="23h")'
    assert sg.cumulating("1m", every="60s") == sg.tumbling("1m")


def test_what_it_cannot_do_is_refused():
    window = sg.cumulating("1m", every="10s")
    _, stream = source({"key": [1], "ts": [0]}, event_time="ts", max_delay="1s")
    for call, message in [
        (lambda: sg.cumulating("1m", every="7s"), "must be a whole multiple of every='7s'"),
        (lambda: sg.cumulating("1mo", every="1d"), "cannot be in months"),
        (lambda: stream.window(window, emit="1s"), "takes neither emit="),
        (lambda: stream.window(window, time="processing"), "goes by event time"),
        (lambda: stream.window(window).top_k(1, by="key"), r"top_k\(\) needs sg.tumbling"),
        (lambda: stream.as_changelog(key="key").window(window).aggregate(n=sg.count()), "would never close"),
    ]:
        with pytest.raises(sg.TopologyError, match=message):
            call()


def test_a_row_that_is_retracted_is_in_no_window():
    """The late row takes key "a" from a count of 1 to 2, so no key is left with a count of 1."""
    topology, stream = source({"key": [*"abab"], "ts": [0, 15, 1, 16]}, 1, event_time="ts", max_delay="0s")
    counts = stream.key_by("key").window(sg.tumbling("10ms"), allowed_lateness="1s").aggregate(n=sg.count())
    sink = collect(counts.key_by("n").window(sg.cumulating("30ms", every="10ms")).aggregate(keys=sg.count()))
    topology.run(threads=1)
    assert sorted(rows(sink)) == [(0, 10, 2, 1), (0, 20, 2, 2), (0, 30, 2, 2)]
