"""The tables of offsets agree with `zoneinfo`, asked about one time after another."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from streamgpu.expr.host.zones import from_wall_seconds, periods_of


def seconds(*fields):
    return int(datetime(*fields, tzinfo=UTC).timestamp())


@pytest.mark.parametrize("name", ["Australia/Lord_Howe", "Pacific/Apia"])
def test_offsets_both_ways_over_the_centuries(name):
    zone, rng = ZoneInfo(name), random.Random(name)
    instants = [rng.randrange(seconds(1700, 1, 1), seconds(2060, 1, 1)) for _ in range(2000)]
    moments = [datetime.fromtimestamp(instant, zone) for instant in instants]

    periods, at = periods_of(np.array(instants), name)
    back = from_wall_seconds(np.array(instants) + periods.offsets[at], name)

    assert periods.offsets[at].tolist() == [moment.utcoffset() // timedelta(seconds=1) for moment in moments]
    assert back.tolist() == [moment.replace(fold=0).timestamp() for moment in moments]


def test_a_skipped_time_is_the_change_and_a_repeated_one_the_earlier():
    walls = np.array([seconds(2024, 3, 31, 2, 30), seconds(2024, 10, 27, 2, 30), seconds(2024, 10, 27, 3)])
    wanted = [seconds(2024, 3, 31, 1), seconds(2024, 10, 27, 0, 30), seconds(2024, 10, 27, 2)]
    assert from_wall_seconds(walls, "Europe/Paris").tolist() == wanted
    assert from_wall_seconds(walls, "-05:30").tolist() == (walls + 19_800).tolist()
