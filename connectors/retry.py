"""Tries again while a sink's server is down."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from streamgpu.core.errors import TransientError
from streamgpu.core.time import SECOND_US, format_duration

_T = TypeVar("_T")
_FIRST_WAIT_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 2.0
_log = logging.getLogger("streamgpu")


def retrying(attempt: Callable[[], _T], retry_us: int) -> _T:
    """Repeat `attempt` while it raises TransientError, for `retry_us` from its first failure."""
    deadline, wait = None, _FIRST_WAIT_SECONDS
    while True:
        try:
            return attempt()
        except TransientError as error:
            if deadline is None:
                deadline = time.monotonic() + retry_us / SECOND_US
                _log.warning("%s Trying again for %s.", error, format_duration(retry_us))
            if (left := deadline - time.monotonic()) <= 0:
                raise TransientError(f"{error} Gave up after {format_duration(retry_us)} (retry_for=).") from None
            time.sleep(min(wait, left))
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
