"""Nexmark's auction site: of every 50 events, one is a new person, three are new auctions and the rest are bids.

Half the bids go to a hot auction and three quarters come from a hot bidder. The hot ids move on at every hundredth.
The proportions and sizes are Nexmark's, but the random numbers are not those of any other generator.
"""

from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import pyarrow as pa

from streamgpu.topologies.generated import Generated, Numbers, draw, pick

START = datetime(2024, 1, 1, 23, 59, 30, tzinfo=UTC)
LONGEST_AUCTION = timedelta(seconds=10)

_ROUND, _AUCTIONS, _BIDS = 50, 3, 46
_FIRST_ID, _FIRST_CATEGORY, _CATEGORIES = 1000, 10, 5
_HOT_EVERY, _OPEN_AUCTIONS, _ACTIVE_PEOPLE, _LEAD = 100, 100, 1000, 10
_CHANNELS, _HOT_CHANNELS = 10_000, ["Google", "Facebook", "Baidu", "Apple"]
_CITIES = ["Phoenix", "Los Angeles", "San Francisco", "Boise", "Portland", "Bend", "Redmond", "Seattle", "Cheyenne"]
_STATES = ["AZ", "CA", "ID", "OR", "WA", "WY"]
_TIME = pa.timestamp("us", "UTC")
_US = timedelta(microseconds=1)


class Events:
    """The first `count` events, at `per_second` of event time. Each of its three spouts gives one kind."""

    def __init__(self, count: int, per_second: float = 10_000) -> None:
        self._step_us = max(1, round(1e6 / per_second))
        rounds, rest = divmod(count, _ROUND)
        self.persons = Generated(self._persons, rounds + min(rest, 1))
        self.auctions = Generated(self._auctions, rounds * _AUCTIONS + min(max(rest - 1, 0), _AUCTIONS))
        self.bids = Generated(self._bids, rounds * _BIDS + max(rest - 1 - _AUCTIONS, 0))

    def _persons(self, n: Numbers) -> pa.RecordBatch:
        return pa.record_batch(
            {
                "id": n + _FIRST_ID,
                "name": pick(n, 1, _texts(12)),
                "email": pick(n, 2, _texts(16)),
                "card": pick(n, 3, _texts(19)),
                "city": pick(n, 4, pa.array(_CITIES)),
                "state": pick(n, 5, pa.array(_STATES)),
                "time": pa.array(self._time_us(n * _ROUND), _TIME),
                "extra": pick(n, 6, _texts(128)),
            }
        )

    def _auctions(self, n: Numbers) -> pa.RecordBatch:
        rounds = n // _AUCTIONS
        time_us, initial = self._time_us(rounds * _ROUND + 1 + n % _AUCTIONS), _price(n, 11)
        # On average an auction lasts until a hundred more have opened.
        longest_us = min(2 * _OPEN_AUCTIONS * _ROUND // _AUCTIONS * self._step_us, LONGEST_AUCTION // _US)
        return pa.record_batch(
            {
                "id": n + _FIRST_ID,
                "item": pick(n, 12, _texts(20)),
                "description": pick(n, 13, _texts(100)),
                "initial_bid": initial,
                "reserve": initial + _price(n, 14),
                "time": pa.array(time_us, _TIME),
                "expires": pa.array(time_us + 1 + draw(n, 15, longest_us), _TIME),
                "seller": _recent(n, 16, rounds, _ACTIVE_PEOPLE, hot_in=4),
                "category": _FIRST_CATEGORY + draw(n, 18, _CATEGORIES),
                "extra": pick(n, 19, _texts(324)),
            }
        )

    def _bids(self, n: Numbers) -> pa.RecordBatch:
        rounds, (channels, urls) = n // _BIDS, _channels()
        channel = draw(n, 21, 2 * _CHANNELS)
        channel = np.where(channel < _CHANNELS, channel, _CHANNELS + channel % len(_HOT_CHANNELS))
        return pa.record_batch(
            {
                "auction": _recent(n, 22, (rounds + 1) * _AUCTIONS - 1, _OPEN_AUCTIONS, hot_in=2),
                "bidder": _recent(n, 24, rounds, _ACTIVE_PEOPLE, hot_in=4, hot_offset=1),
                "price": _price(n, 26),
                "channel": channels.take(channel),
                "url": urls.take(channel),
                "time": pa.array(self._time_us(n + (rounds + 1) * (1 + _AUCTIONS)), _TIME),
                "extra": pick(n, 27, _texts(16)),
            }
        )

    def _time_us(self, events: Numbers) -> Numbers:
        return events * self._step_us + int(START.timestamp()) * 1_000_000


def _recent(n: Numbers, salt: int, last: Numbers, active: int, hot_in: int, hot_offset: int = 0) -> Numbers:
    """The hot id, but one time in `hot_in` any of the latest `active`, or of the few that are about to appear."""
    first = np.maximum(last - active, 0)
    other = first + draw(n, salt, last + 1 + _LEAD - first)
    return _FIRST_ID + np.where(draw(n, salt + 1, hot_in) > 0, last // _HOT_EVERY * _HOT_EVERY + hot_offset, other)


def _price(n: Numbers, salt: int) -> Numbers:
    """In cents, log-uniform from a dollar to a million dollars."""
    return np.asarray(100 * np.exp(draw(n, salt, 1 << 30) * (np.log(1e6) / (1 << 30))), np.int64)


@cache
def _texts(length: int, count: int = 4096) -> pa.Array:
    letters = (ord("a") + draw(np.arange(count * length), length, 26)).astype(np.uint8)
    return pa.array(letters.view(f"S{length}")).cast(pa.string())


@cache
def _channels() -> tuple[pa.Array, pa.Array]:
    """Each channel's name and URL. The hot ones come last, and nine in ten of the others have an id in their URL."""
    names = [f"channel-{at}" for at in range(_CHANNELS)] + _HOT_CHANNELS
    urls = [
        f"https://example.com/{text[:4]}/{text[4:8]}/{text[8:]}/item.htm?query=1"
        + (f"&channel_id={at * 7919}" if at % 10 and at < _CHANNELS else "")
        for at, text in enumerate(_texts(12, len(names)).to_pylist())
    ]
    return pa.array(names), pa.array(urls)
