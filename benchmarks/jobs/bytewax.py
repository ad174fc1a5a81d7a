"""Bytewax, with one worker. It has no Parquet sink, so it writes CSV."""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import orjson
from bytewax import operators
from bytewax.connectors.files import FileSink, FileSource
from bytewax.dataflow import Dataflow
from bytewax.operators import windowing
from bytewax.run import cli_main

_EPOCH = datetime.fromtimestamp(0, UTC)
Bid = tuple[int, int]
"""Its time and price. Keeping the whole dictionary would give the garbage collector work."""
Totals = tuple[int, int, int]


def keyed_bids(lines: list[str]) -> list[tuple[str, Bid]]:
    """One call for a whole batch, which is Bytewax's cheapest step."""
    return [(str(bid["auction"]), (bid["ts"], bid["price"])) for bid in map(orjson.loads, lines) if bid["price"] >= 100]


def add(totals: Totals, bid: Bid) -> Totals:
    _, price = bid
    return totals[0] + 1, totals[1] + price, max(totals[2], price)


def merge(left: Totals, right: Totals) -> Totals:
    return left[0] + right[0], left[1] + right[1], max(left[2], right[2])


def as_lines(results: list[tuple[str, tuple[int, Totals]]]) -> list[tuple[str, str]]:
    return [("file", f"{window * 10_000},{key},{n},{total},{top}") for key, (window, (n, total, top)) in results]


task = json.loads(sys.argv[1])
Path(task["out"], "auctions").mkdir()
flow = Dataflow("hot_auctions")
lines = operators.input("lines", flow, FileSource(task["source"], batch_size=100_000))
# The wall clock is held still, or it would advance the watermark and drop bids that are on time.
clock = windowing.EventClock(
    ts_getter=lambda bid: datetime.fromtimestamp(bid[0] / 1000, UTC),
    wait_for_system_duration=timedelta(seconds=2),
    now_getter=lambda: _EPOCH,
    to_system_utc=lambda time: None,
)
windower = windowing.TumblingWindower(length=timedelta(seconds=10), align_to=_EPOCH)
bids = operators.flat_map_batch("bids", lines, keyed_bids)
closed = windowing.fold_window("totals", bids, clock, windower, lambda: (0, 0, 0), add, merge, ordered=False).down
sink = FileSink(Path(task["out"], "auctions", "all.csv"))
operators.output("out", operators.flat_map_batch("csv", closed, as_lines), sink)
cli_main(flow)
