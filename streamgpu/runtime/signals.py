"""Runs a job to its end under Ctrl-C and SIGTERM."""

import logging
import signal
import threading
from collections.abc import Callable, Sequence
from types import FrameType

from streamgpu.core.errors import StreamError
from streamgpu.runtime.job import Job
from streamgpu.runtime.report import Report

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WATCH_SECONDS = 0.1
_log = logging.getLogger("streamgpu")


def run_to_end(job: Job, watch: Callable[[Job], None] = lambda job: None) -> Report:
    run_all([job], lambda: watch(job))
    return job.wait()


def run_all(jobs: Sequence[Job], watch: Callable[[], None]) -> None:
    """Launch prepared jobs, and wait for all. The first signal stops them cleanly, and the second gives them up."""
    received: list[int] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        # A handler can interrupt this thread inside any lock, so it takes none.
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    # Only the main thread may handle signals.
    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, on_signal) for number in handled}
    try:
        for job in jobs:
            job._launch()
        stopping = False
        while not all(job._over.wait(_WATCH_SECONDS) for job in jobs):
            if received and not stopping:
                stopping = True
                _log.warning("Stopping: writing out what has been read. A second signal exits at once.")
                for job in jobs:
                    job._ask_to_stop()
            watch()
    except BaseException:
        for job in jobs:
            job._cancel(StreamError("the run was interrupted"))
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
