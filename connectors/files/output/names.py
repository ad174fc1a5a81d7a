"""The names of a sink's files, which say where each file came from.

A folder of output has nothing in it but the files, since readers take all that they find. So the names alone must
tell a later run which files it would write a second time.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from streamgpu.core.connector import InputOrigin

TOKEN_BYTES = 6
_NAME = re.compile(
    r"part-(?P<number>\d{10,})-(?P<token>[0-9a-f]{12}"
    r"(?:(?P<job>[0-9a-f]{8})(?P<place>[0-9a-f]{8})(?P<head>[0-9a-f]{8})(?P<after>[0-9a-f]{1,16}))?)"
    r"\.(?:jsonl|csv|parquet)"
)


class RunStamp(NamedTuple):
    """The three digests that a run puts in its files' names."""

    job: str
    """The digest of the job's branch, which until a `restore_from` is the checkpoint store's id."""
    place: str
    """The digest of the narrowest place that holds all the input."""
    head: str
    """The digest of the first input's first bytes."""

    @staticmethod
    def of(job_id: str | None, origins: Sequence[InputOrigin]) -> "RunStamp":
        levels = map(set, zip(*(origin.place for origin in origins), strict=False))
        place = tuple(level.pop() for level in itertools.takewhile(lambda level: len(level) == 1, levels))
        return RunStamp(_digest(job_id), _digest(place), _digest(next(_heads(origins), b"")))


class _Stamped(Protocol):
    """Output that may say which run made it."""

    @property
    def stamp(self) -> RunStamp | None: ...


_Output = TypeVar("_Output", bound=_Stamped)


@dataclass(frozen=True)
class OutputFile:
    """A file that some FileSink wrote, as its name describes it."""

    name: str
    """Its path within the sink's folder."""
    number: int
    token: str
    """The same for the files that one run began between two checkpoints, and for no others."""
    stamp: RunStamp | None
    """None if its name has only the random part of the token."""
    after: int
    """The last checkpoint before it was begun, or 0. Each later checkpoint of its job covers it."""


def file_name(number: int, run: str, stamp: RunStamp, after: int, extension: str) -> str:
    return f"part-{number:010d}-{run}{''.join(stamp)}{after:x}{extension}"


def output_files(names: Iterable[str]) -> Iterator[OutputFile]:
    """Pass over the files that no FileSink wrote."""
    for name in names:
        if match := _NAME.fullmatch(os.path.basename(name)):
            stamp = RunStamp(match["job"], match["place"], match["head"]) if match["job"] else None
            yield OutputFile(name, int(match["number"]), match["token"], stamp, int(match["after"] or "0", 16))


def is_sink_output(path: str) -> bool:
    return _NAME.fullmatch(os.path.basename(path)) is not None


def made_from(files: Sequence[_Output], origins: Sequence[InputOrigin]) -> list[_Output]:
    """Return the files that may have been made from this input: their own input had the same place or start."""
    if not (files and origins):
        return []
    enclosing = {origin.place[:length] for origin in origins for length in range(len(origin.place) + 1)}
    places, heads = set(map(_digest, enclosing)), set(map(_digest, _heads(origins)))
    return [file for file in files if file.stamp is None or file.stamp.place in places or file.stamp.head in heads]


def _heads(origins: Sequence[InputOrigin]) -> Iterator[bytes]:
    return filter(None, (origin.head() for origin in origins))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
