"""Calendar days in a time zone. Window `n` starts at the local midnight that is `n` sizes after that of the epoch."""

import numpy as np

from streamgpu.core.time import SECOND_US
from streamgpu.expr.host.zones import Seconds, from_wall_seconds, periods_of


class Days:
    def __init__(self, size_us: int, zone: str) -> None:
        self._size_seconds = size_us // SECOND_US
        self._zone = zone

    def starts_us(self, windows: Seconds) -> Seconds:
        return from_wall_seconds(windows * self._size_seconds, self._zone) * SECOND_US

    def windows_at(self, times_us: Seconds) -> Seconds:
        first, last = self._windows_at(np.array([times_us.min(), times_us.max()]))
        return np.full(len(times_us), first) if first == last else self._windows_at(times_us)

    def _windows_at(self, times_us: Seconds) -> Seconds:
        seconds = times_us // SECOND_US
        periods, period = periods_of(seconds, self._zone)
        windows = (seconds + periods.offsets[period]) // self._size_seconds
        # Where clocks go back over midnight, a date comes twice. The day that has begun goes on.
        later: Seconds = windows + (times_us >= self.starts_us(windows + 1))
        return later
