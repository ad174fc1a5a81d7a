import threading
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.columns.batch import Batch
from streamgpu.columns.convert import on_device
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.runtime.exchange.channel import Barrier, Data, InputGate, Room, Watermark
from streamgpu.runtime.exchange.outlet import Outlet


def data(*numbers):
    return Data.of(pa.record_batch({"n": list(numbers)}))


def whole(*numbers):
    return data(*numbers), [(0, 0, len(numbers))]


def drain(input_gate):
    messages = [message for message, _ in iter(input_gate.take, None)]
    return [message.batch["n"].to_pylist() if isinstance(message, Data) else message for message in messages]


def channels(count, wake=lambda: None):
    input_gate = InputGate(lambda: None, lambda lingers: None)
    return input_gate, *(input_gate.connect(index, Room([wake]), False) for index in range(count))


def exchange(senders, receivers=1, leads=False):
    """Its `wakes` list who was woken, and how."""
    lock, wakes = threading.Lock(), []
    room = Room([lambda: wakes.append("senders")])
    gates = [
        InputGate(lambda n=n: wakes.append((n, "now")), lambda lingers, n=n: wakes.append((n, "soon")), lock)
        for n in range(receivers)
    ]
    outlet = Outlet([gate.connect(0, room, True) for gate in gates], room, senders, lock, leads)
    return SimpleNamespace(outlet=outlet, put=outlet.put, gates=gates, gate=gates[0], wakes=wakes)


def test_the_watermark_is_the_least_of_the_channels():
    input_gate, a, b = channels(2)
    a.put(Watermark(10))
    assert drain(input_gate) == []
    b.put(Watermark(5))
    assert drain(input_gate) == [Watermark(5)]
    b.put(Watermark(AFTER_ALL_US))
    assert drain(input_gate) == [Watermark(10)]


def test_nothing_behind_a_barrier_is_taken_until_all_channels_reach_it():
    input_gate, a, b, last = channels(3)
    for message in data(1), Barrier(7), data(2):
        a.put(message)
    b.put(data(3))
    assert drain(input_gate) == [[1], [3]]
    b.put(Barrier(7))
    assert drain(input_gate) == []
    last.put(Barrier(7))
    assert drain(input_gate) == [Barrier(7), [2]]


def test_waiting_batches_merge_and_no_watermark_overtakes_them():
    input_gate, a = channels(1)
    for message in data(1), Watermark(1), data(2), Watermark(2), Barrier(1), data(3):
        a.put(message)
    assert drain(input_gate) == [[1, 2], Watermark(2), Barrier(1), [3]]
    assert input_gate.nbytes == 0


def test_a_full_channel_wakes_its_sender_when_there_is_room():
    woken = []
    input_gate, a = channels(1, lambda: woken.append(True))
    while not a.full:
        a.put(data(*range(100_000)))
    assert not woken
    input_gate.take()
    assert not a.full
    assert woken == [True]


def test_an_outlet_sends_the_least_watermark_of_its_senders():
    x = exchange(senders=2, receivers=2)
    x.put(0, Watermark(10))
    assert not x.wakes
    x.put(1, Watermark(5))
    assert [drain(gate) for gate in x.gates] == [[Watermark(5)]] * 2


def test_an_outlet_holds_back_what_follows_a_barrier_until_every_sender_has_reached_it():
    x = exchange(senders=2)
    for message in whole(1), Barrier(7), whole(2), Watermark(9):
        x.put(0, message)
    x.put(1, Watermark(9))
    x.put(1, whole(3))
    assert drain(x.gate) == [[1, 3]]
    assert x.outlet.blocks(0) and not x.outlet.blocks(1)
    x.put(1, Barrier(7))
    assert drain(x.gate) == [Barrier(7), [2], Watermark(9)]
    assert "senders" in x.wakes and not x.outlet.blocks(0)


def test_a_sender_can_pass_its_barrier_on_elsewhere_while_others_fill_the_channels_behind_it():
    x = exchange(senders=2)
    x.put(0, whole(1))
    for sender in 0, 1:
        x.put(sender, Barrier(1))
    while not x.outlet.blocks(1):
        x.put(1, whole(*range(100_000)))
    assert not x.outlet.blocks(0)


def test_a_hold_delays_the_leading_watermark_but_not_past_a_barrier():
    x = exchange(senders=2, leads=True)
    x.put(0, Watermark(4))
    x.put(1, Watermark(10))
    assert drain(x.gate) == [Watermark(4)]
    for message in Barrier(1), Watermark(20):
        x.put(1, message)
    x.put(0, Barrier(1))
    assert drain(x.gate) == [Watermark(10), Barrier(1)]


def test_fragments_gather_until_a_channel_is_ripe_or_a_barrier_comes():
    x = exchange(senders=1, receivers=2)
    for _ in range(3):
        x.put(0, (data(1, 2), [(0, 0, 1), (1, 1, 1)]))
    assert x.wakes == [(0, "soon"), (1, "soon")]
    assert x.gate.take()[0].batch["n"].to_pylist() == [1, 1, 1]
    x.put(0, whole(5))
    assert drain(x.gate) == [], "a task that has caught up chases single fragments"
    assert x.wakes[2:] == [(0, "soon")]
    x.put(0, whole(*range(600_000)))
    assert x.wakes[3:] == [(0, "now")]
    x.put(0, Barrier(1))
    assert (1, "now") in x.wakes


def test_a_watermark_that_closes_nothing_wakes_nobody_but_comes_before_the_next_barrier():
    x = exchange(senders=1)
    x.gate.due_us = 10
    x.put(0, Watermark(9))
    assert not x.wakes
    x.put(0, Barrier(1))
    assert drain(x.gate) == [Watermark(9), Barrier(1)]
    x.wakes.clear()
    x.put(0, Watermark(10))
    assert x.wakes == [(0, "soon")]


def test_a_small_range_counts_for_the_batch_that_it_keeps_alive():
    x, batch = exchange(senders=1, receivers=2), data(*range(100_000))
    x.put(0, (batch, [(0, 0, 1), (1, 1, 99_999)]))
    assert x.gate.nbytes >= batch.nbytes // 2


COLUMNS = {
    "number": (pa.int32(), lambda n: n),
    "text": (pa.string(), lambda n: "é" * (n % 20)),
    "wide": (pa.decimal128(30, 0), lambda n: n << 70),
    "struct": (
        pa.struct({"a": pa.float64(), "b": pa.string()}),
        lambda n: {"a": n / 2, "b": str(n) if n % 3 else None},
    ),
}


@pytest.mark.parametrize("with_lists", [False, True])
def test_a_task_gets_its_ranges_of_many_batches_as_one(stream, with_lists):
    x, random, expected = exchange(senders=1, receivers=2), np.random.default_rng(1), []
    columns = COLUMNS | ({"list": (pa.list_(pa.int64()), lambda n: [n] * (n % 3))} if with_lists else {})
    x.gates[1].stream = stream
    for number, rows in enumerate([300, 2, 41, 70]):
        values = random.integers(1000, size=rows).tolist()
        arrays = {
            name: pa.array([None if number % 2 and n % 5 == 0 else make(n) for n in values], type)
            for name, (type, make) in columns.items()
        }
        table = pa.record_batch(arrays | {"on the host": pa.array([[n] for n in values])})
        batch, keep = Batch.from_arrow(table), random.random(rows) < (0.5 if number == 2 else 1)
        batch = batch.with_columns({name: on_device(batch.columns[name], rows, None, stream) for name in columns})
        batch.keep = None if keep.all() else stream.upload(keep.view(np.uint8))
        first = rows // 2
        x.put(0, (Data.of(batch), [(0, 0, first), (1, first, rows - first)]))
        expected += table.slice(first).filter(keep[first:]).to_pylist()
    del batch, table, arrays
    taken = [message.batch for message, _ in iter(x.gates[1].take, None)]
    assert len(taken) == (4 if with_lists else 1)
    assert [row for each in taken for row in each.to_arrow(stream).to_pylist()] == expected


@pytest.mark.parametrize("waiting", [data(7), Watermark(5)])
def test_a_busy_channel_does_not_hold_up_a_quiet_one(waiting):
    """The task never runs out of work, so no pause ends the quiet channel's rest."""
    gate = InputGate(lambda: None, lambda lingers: None)
    quiet, busy = gate.connect(0, Room([]), True), gate.connect(1, Room([]), False)
    busy.put(Watermark(9))
    quiet.put(data(6))
    assert gate.take()[1] == 0
    quiet.put(waiting)
    taken = []
    for _ in range(10):
        busy.put(data(1))
        taken.append(gate.take())
    assert any(message == waiting or input == 0 for message, input in taken) and not quiet.messages


def test_a_long_queue_of_whole_batches_is_taken_at_once():
    """With a step for each, a task that has fallen behind would stay behind, and barriers would wait ever longer."""
    gate, channel = channels(1)
    for n in range(100):
        channel.put(Data.of(Batch.from_arrow(pa.record_batch({"n": [n]}))))
    assert gate.take()[0].batch.to_arrow(gate.stream)["n"].to_pylist() == list(range(100))
