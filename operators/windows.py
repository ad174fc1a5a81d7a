"""The shapes of event-time windows."""

from dataclasses import dataclass

from streamgpu.core.location import mistake
from streamgpu.core.time import MILLISECOND_US, Duration, format_duration, parse_duration


@dataclass(frozen=True, repr=False)
class Window:
    """Windows `[start, end)` of one size, aligned to the epoch. Made by `tumbling` or `hopping`."""

    _size_us: int
    _every_us: int

    def __repr__(self) -> str:
        size, every = format_duration(self._size_us), format_duration(self._every_us)
        return f'tumbling("{size}")' if size == every else f'hopping("{size}", every="{every}")'


def tumbling(size: Duration) -> Window:
    """Windows of `size` that follow one another, so that each row is in exactly one.

    >>> tumbling("60s")
    tumbling("1m")
    """
    size_us = _whole_milliseconds(size, "size")
    return Window(size_us, size_us)


def hopping(size: Duration, *, every: Duration) -> Window:
    """Windows of `size`, one starting at each multiple of `every`.

    They overlap when `every` is less than `size`. When it is more, the rows between them are in no window.

    >>> hopping("10s", every="2s")
    hopping("10s", every="2s")
    """
    return Window(_whole_milliseconds(size, "size"), _whole_milliseconds(every, "every"))


def _whole_milliseconds(value: Duration, what: str) -> int:
    duration_us = parse_duration(value, what)
    if duration_us % MILLISECOND_US:
        raise mistake(f"{what}={value!r} must be a whole number of milliseconds, as a window's bounds are.")
    return duration_us
