"""The reference job's input, and variations on it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.suite.records import START_MS, batches, chosen, join, text
from streamgpu.topologies.bids import bid_lines


@dataclass(frozen=True)
class Bids:
    """The defaults give the reference job's own input."""

    events: int
    keys: int = 10_000
    per_ms: int = 10
    shuffled: bool = False
    """Each record has its own order of keys, and a space after each colon and comma."""
    textual: bool = False
    """Auctions are strings, and prices have cents."""
    further_columns: int = 0
    suffix = ".jsonl"

    @property
    def columns(self) -> dict[str, str]:
        key, price = ("STRING", "DOUBLE") if self.textual else ("BIGINT", "BIGINT")
        further = {f"value_{number}": "BIGINT" for number in range(self.further_columns)}
        return {"auction": key, "price": price, "ts": "BIGINT"} | further

    @property
    def end_ms(self) -> int:
        """No bid is later than this."""
        return self._start_ms + self.events // self.per_ms

    @property
    def _start_ms(self) -> int:
        """Variations start late enough that bids out of order stay in the first window."""
        return START_MS if self == Bids(self.events) else START_MS + 2000

    def lines(self) -> Iterator[pa.StringArray]:
        if self == Bids(self.events):
            yield from bid_lines(self.events)
            return
        random = np.random.default_rng(7)
        for numbers in batches(self.events):
            values = self._values(random, numbers)
            colon, comma = (": ", ", ") if self.shuffled else (":", ",")
            members = [join(f'"{name}"{colon}', value) for name, value in values.items()]
            if self.shuffled:
                rows, pool = len(members[0]), pa.concat_arrays(members)
                orders = random.random((len(members), rows)).argsort(axis=0)
                members = [pool.take(order * rows + np.arange(rows)) for order in orders]
            yield join("{", pc.binary_join_element_wise(*members, comma), "}\n")

    def _values(self, random: np.random.Generator, numbers: np.ndarray) -> dict[str, pa.Array]:
        def between(low: int, high: int) -> pa.Array:
            return text(random.integers(low, high, len(numbers)))

        auction, bidder = between(1000, 1000 + self.keys), between(1, 1_000_000)
        price = text((10 ** random.uniform(1, 6, len(numbers))).astype(np.int64))
        values = {
            "auction": join('"auction-', auction, '"') if self.textual else auction,
            "bidder": bidder,
            "price": join(price, ".", between(10, 100)) if self.textual else price,
            "channel": chosen(random, ['"Google"', '"Facebook"', '"Baidu"', '"Apple"'], len(numbers)),
            "url": join('"https://example.com/item/', auction, "?ref=", bidder, '"'),
            "ts": text(self._start_ms + numbers // self.per_ms - random.integers(0, 2000, len(numbers))),
        }
        return values | {name: between(0, 1_000_000) for name in list(self.columns)[3:]}
