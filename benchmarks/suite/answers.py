"""Compares an engine's results with the oracle's, in any order and in either's types."""

import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

Answer = dict[int, tuple[int, int]]
"""By each window's start, its count of rows and the sum of their hashes. Rows with no window are under 0."""

_CSV_COLUMNS = ["window_start", "auction", "bids", "total", "top"]
_IGNORED = {"window_end", "time", "diff"}  # Ours adds the first, and Pathway the others.
_WINDOW_MS = 10_000
_OPEN_MS = 2_500
"""The job's 2 s of delay, and some more since a partition's latest time falls short of the input's."""


def result_files(out: Path) -> list[Path]:
    return [file for file in sorted((out / "auctions").glob("*")) if file.name[0] not in "._" and file.stat().st_size]


def read_answer(out: Path) -> Answer:
    tables = [_read(file) for file in result_files(out)]
    return answer_of(pa.concat_tables(tables, promote_options="permissive")) if tables else {}


def answer_of(table: pa.Table) -> Answer:
    hashes = np.zeros(len(table), np.uint64)
    for name in sorted(set(table.column_names) - _IGNORED):
        hashes = (hashes + _integers(table[name]).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    windowed = "window_start" in table.column_names
    windows = _integers(table["window_start"]) if windowed else np.zeros(len(table), np.int64)
    rows = pa.table({"window": windows, "hash": hashes >> np.uint64(28)})  # So that their sum cannot overflow.
    sums = rows.group_by("window").aggregate([("hash", "count"), ("hash", "sum")])
    return {row["window"]: (row["hash_count"], row["hash_sum"]) for row in sums.to_pylist()}


def check(who: str, found: Answer, expected: Answer, open_until_ms: int | None = None) -> None:
    """Given the time at which the input ends, windows that no watermark closed may be missing."""
    for window in sorted(found.keys() | expected.keys()):
        if window not in found and open_until_ms and window + _WINDOW_MS > open_until_ms - _OPEN_MS:
            continue
        if found.get(window) != expected.get(window):
            got, wanted = (answer.get(window, (0, 0))[0] for answer in (found, expected))
            raise RuntimeError(
                f"{who} gave a wrong answer: its {got:,} rows for window {window} are not the oracle's {wanted:,}."
            )


def _read(file: Path) -> pa.Table:
    with file.open("rb") as content:
        head = content.read(20)
    if head.startswith(b"PAR1"):
        return pq.read_table(file)
    names = None if b"window_start" in head else _CSV_COLUMNS
    return pyarrow.csv.read_csv(file, pyarrow.csv.ReadOptions(column_names=names))


def _integers(column: pa.ChunkedArray) -> np.ndarray:
    """Times in milliseconds, floats in millionths, decimals in cents, and a hash of each text."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("ms", column.type.tz))
    elif pa.types.is_floating(column.type):
        column = pc.round(pc.multiply(column, 1e6))
    elif pa.types.is_decimal(column.type):
        column = pc.multiply(column.cast(pa.decimal128(18, 2)), pa.scalar(100, pa.int8()))
    elif pa.types.is_string(column.type):
        texts = column.unique().drop_null()
        hashes = pa.array([zlib.crc32(text.encode()) for text in texts.to_pylist()], pa.int64())
        column = hashes.take(pc.index_in(column, texts))
    return column.cast(pa.int64()).fill_null(-1).to_numpy()
