"""Reports what a spout's schema leaves out of its files, and what of the schema the files never have."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable

from streamgpu.core.errors import DataError

_MOST_NAMES = 20
_RECORDS_TO_JUDGE = 100_000
"""A job that may never end is told of a field that so many records have all lacked."""
_log = logging.getLogger("streamgpu")


class ColumnCensus:
    """One run's count of the columns that inference missed, and of the fields that no record has had."""

    def __init__(self, written_whole: bool = False) -> None:
        """`written_whole` says that a sink writes whatever columns the spout has, so one that is missed is a loss."""
        self.written_whole = written_whole
        self._lock = threading.Lock()
        self._unread: Counter[str] = Counter()
        self._reported: dict[str, int] = {}
        self._absent: frozenset[str] | None = None
        self._records = 0

    @property
    def awaits_fields(self) -> bool:
        """Whether some field may yet have to be reported as absent."""
        return self._absent != frozenset()

    def note_unread(self, path: str, name: str, records: int = 0) -> None:
        """A file has a column or key that the inferred schema lacks. `records` have it, where they can be counted."""
        found = f'"{path}" has {name[:100]!r}' + (f" in {_counted(records)}" if records else "")
        if self.written_whole:
            raise DataError(
                f"{found}, which the sample that the schema was inferred from lacks, so a sink would be written "
                "without it. Give schema=: with that column to keep it, or without to leave it out."
            )
        with self._lock:
            if name in self._unread or len(self._unread) < _MOST_NAMES:
                self._unread[name] += records
                if name not in self._reported:
                    self._reported[name] = records
                    _log.warning(
                        "%s, which is not read, since the schema was inferred from a sample without it.", found
                    )

    def note_absent(self, fields: frozenset[str], records: int) -> None:
        """None of some more `records` has any of these `fields`."""
        if records and self.awaits_fields:
            with self._lock:
                self._absent = fields if self._absent is None else self._absent & fields
                self._records += records
            self.report(final=False)

    def report(self, *, final: bool) -> None:
        if not final and not (self._absent and self._records >= _RECORDS_TO_JUDGE):
            return
        with self._lock:
            if self._absent:
                problem = "The schema has %s, which none of the %s so far has, so that is null. Is it spelt as there?"
                _log.warning(problem, _listed(sorted(self._absent)), _counted(self._records))
                self._absent = frozenset()
            for name, records in self._unread.items() if final else ():
                if records > self._reported[name]:
                    self._reported[name] = records
                    _log.warning("In all, %r was not read from %s. To read it, give schema=.", name, _counted(records))


def _counted(records: int) -> str:
    return f"{records:,} record{'s' * (records != 1)}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, list(names)[:_MOST_NAMES]))
