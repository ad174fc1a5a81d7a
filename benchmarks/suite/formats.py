"""The rows that read data as people have it, beside DuckDB: nested orders with decimal money, and a raw web log."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.suite.bench import Bench, against
from benchmarks.suite.engines import DUCKDB
from benchmarks.suite.figures import Figure
from benchmarks.suite.records import START_MS, Records, batches, chosen, fixed_point, join, text

_CATEGORIES = "automotive baby beauty books clothing electronics garden grocery health kitchen music pets sports toys"
_AGENTS = [
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/122.0.0.0 Safari/537.36",
    "Mozilla/5.0 (X11; Linux x86_64; rv:123.0) Gecko/20100101 Firefox/123.0",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 17_3 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Mobile/15E148",
    "curl/8.5.0",
]
_ROUTES = [f"/api/{category}/{action}" for category in _CATEGORIES.split() for action in ("search", "item", "reviews")]


def nested(bench: Bench) -> Iterator[Figure]:
    yield from _beside_duckdb(bench, "Nested orders, to revenue by category", Orders(4_000_000), "nested", 2)


def log(bench: Bench) -> Iterator[Figure]:
    yield from _beside_duckdb(bench, "An nginx log, to p95 by route", AccessLog(4_000_000), "log", 1)


def _beside_duckdb(bench: Bench, work: str, records: Records, job: str, target: float) -> Iterator[Figure]:
    pairs = [bench.pair(engine, records, records.events // 10, job) for engine in bench.wanted(DUCKDB)]
    yield from against(work, bench.race(pairs, 3), {"duckdb": target})


@dataclass(frozen=True)
class Orders:
    """Orders of one to five items, a hundred a second and up to 2 s out of order."""

    events: int
    suffix = ".jsonl"

    def lines(self) -> Iterator[pa.StringArray]:
        random = np.random.default_rng(7)
        for numbers in batches(self.events):
            ends = np.cumsum(random.integers(1, 6, rows := len(numbers)))
            count = int(ends[-1])
            items = join(
                *('{"sku":"sku-', text(random.integers(0, 100_000, count))),
                *('","category":"', chosen(random, _CATEGORIES.split(), count)),
                *('","quantity":', text(random.integers(1, 6, count))),
                *(',"price":', fixed_point((10 ** random.uniform(2, 5, count)).astype(np.int64), 2), "}"),
            )
            placed = pa.array(START_MS + 10 * numbers - random.integers(0, 2000, rows), pa.timestamp("ms"))
            yield join(
                *('{"id":', text(numbers)),
                *(',"placed":"', pc.replace_substring(placed.cast(pa.string()), " ", "T")),
                *('Z","customer":{"id":', text(random.integers(0, 1_000_000, rows))),
                *(',"country":"', chosen(random, ["US", "DE", "FR", "JP", "BR"], rows)),
                *('"},"items":[', pc.binary_join(pa.ListArray.from_arrays(np.append(0, ends), items), ","), "]}\n"),
            )


@dataclass(frozen=True)
class AccessLog:
    """A thousand requests a second to 42 routes, in nginx's combined format. Latencies are log-normal, around 50 ms."""

    events: int
    suffix = ".log"

    def lines(self) -> Iterator[pa.StringArray]:
        random = np.random.default_rng(7)
        for numbers in batches(self.events):
            rows = len(numbers)
            seconds, places = np.unique((START_MS + numbers) // 1000, return_inverse=True)
            times = pc.strftime(pa.array(seconds, pa.timestamp("s")), "%d/%b/%Y:%H:%M:%S +0100").take(places)
            address = pc.binary_join_element_wise("10", *map(text, random.integers(0, 256, (3, rows))), ".")
            query = pc.if_else(random.random(rows) < 0.5, join("?id=", text(random.integers(0, 10**6, rows))), "")
            yield join(
                *(address, " - - [", times, '] "', chosen(random, ["GET", "GET", "GET", "POST"], rows), " "),
                *(chosen(random, _ROUTES, rows), query, ' HTTP/1.1" '),
                *(chosen(random, ["200"] * 7 + ["304", "404", "500"], rows), " "),
                *(text(random.integers(0, 50_000, rows)), ' "'),
                *(chosen(random, ["-", "https://example.com/", "https://example.com/offers/today"], rows), '" "'),
                *(chosen(random, _AGENTS, rows), '" '),
                *(fixed_point(random.lognormal(np.log(50), 1, rows).astype(np.int64), 3), "\n"),
            )
