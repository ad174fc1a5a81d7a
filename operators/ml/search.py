# mypy: disable-error-code="empty-body"
"""Finds each row's nearest points, exactly.

The points lie in tiles of 16, with the same coordinate of all together. A row is compared with a tile in 16 separate
float64 sums, so vector instructions change the order of no sum, and both machines give the same bits. Unless the points
are few, `screening` first bounds the row's distance to every tile. The row then visits tiles in the order of their
bounds, until none that is left could have a point as near as those found. The bounds save time, and decide nothing.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import (
    ALL_LANES,
    INT_MAX,
    ON_GPU,
    WARP_THREADS,
    Bytes,
    Float32s,
    Floats,
    Int32s,
    Longs,
    address_of,
    ballot,
    float32s_at,
    floats_at,
    inline,
    int32s_at,
    intrinsic,
    lane_index,
    longs_at,
    scratch,
    shuffle,
    thread_count,
    thread_index,
    trailing_zeros,
    warp_barrier,
)
from streamgpu.operators.ml import screening
from streamgpu.operators.ml.features import Matrix, number_at
from streamgpu.operators.ml.screening import TILE, RoundedPoints, Screen, bound_tiles_on_cpu, row_limit, upload_aligned

_BOUNDED_PER_OPERATION = 16
"""Coordinates that the product takes in the time that a visit takes for one."""
_FEW_POINTS, _FEW_COORDINATES = 4 * TILE, 2048
"""Within either, to visit every tile costs less than to bound them."""
_CPU_SECTION, _GPU_SECTION = 4096, 16_384
"""How many points are bounded at a time. For each visit, a row looks through the bounds of one section."""
_CPU_PANEL = 16 * screening.CPU_ROWS
"""So many rows meet a group of points while it is in the nearest cache."""
_FETCHED_BYTES = 2048


@kernel
def begin_search(rows: int, width: int, values: Floats, cosine: int, k: int, found: Longs, gaps: Floats) -> None:
    """For the cosine, rows are float64s, and get a length of 1. One of length 0 becomes NaNs."""
    for at in range(thread_index(), rows * k, thread_count()):
        found[at], gaps[at] = -1, math.inf
    for row in range(thread_index(), rows if cosine != 0 else 0, thread_count()):
        total = 0.0
        for at in range(row * width, row * width + width):
            total += values[at] * values[at]
        length = math.sqrt(total) if 0.0 < total < math.inf else math.nan
        for at in range(row * width, row * width + width):
            values[at] /= length


@inline
def _beats(found: Longs, gaps: Floats, at: int, point: int, gap: float) -> bool:
    return gap < gaps[at] or (gap == gaps[at] and point < found[at])


@inline
def _offer(found: Longs, gaps: Floats, k: int, point: int, gap: float) -> None:
    """Keep a row's `k` best in order. In a tie the earlier point is ahead, and a NaN or an infinity is never taken."""
    at = k - 1
    if _beats(found, gaps, at, point, gap):
        while at > 0 and _beats(found, gaps, at - 1, point, gap):
            found[at], gaps[at] = found[at - 1], gaps[at - 1]
            at -= 1
        found[at], gaps[at] = point, gap


@inline
def _offer_all(found: Longs, gaps: Floats, k: int, point: int, sums: Floats, near: int) -> None:
    """Offer those of a tile's points, from `point` on, that have a bit in `near`."""
    while near != 0:
        _offer(found, gaps, k, point + trailing_zeros(near), sums[trailing_zeros(near)])
        near &= near - 1


@intrinsic("streamgpu.operators.ml.lowering")
def tile_gaps(
    row: int, narrow_row: int, width: int, tile: int, narrow_tile: int, k: int, worst: float, gaps: Floats
) -> int:
    """A bit for each point of a tile that may be among the `k` best, whose last is at a squared distance of `worst`.

    If there is any, the squared distances of all are put in `gaps`. `row` and `tile` are addresses. It is written in
    IR because the compiler makes no vectors of separate sums.
    """


@inline
def _address(values: Floats, narrow: int, at: int) -> int:
    return address_of(values) + at * (4 if narrow != 0 else WORD_BYTES)


@inline
def _visit(
    row: int, narrow: int, width: int, tile: int, narrow_tile: int, point: int, k: int, found: Longs, gaps: Floats
) -> None:
    """Offer the points of a tile, of which `point` is the first. `found` and `gaps` are the row's own."""
    sums = floats_at(address_of(scratch()))
    _offer_all(found, gaps, k, point, sums, tile_gaps(row, narrow, width, tile, narrow_tile, k, gaps[k - 1], sums))


@inline
def _visit_by_warp(
    row: int, narrow: int, width: int, tile: int, narrow_tile: int, point: int, k: int, found: Longs, gaps: Floats
) -> None:
    """`_visit`, with a lane for each point."""
    lane, gap = lane_index(), math.nan
    if lane < TILE:
        gap = 0.0
        for column in range(width):
            difference = number_at(floats_at(row), narrow, column)
            difference -= number_at(floats_at(tile), narrow_tile, column * TILE + lane)
            gap += difference * difference
    near = ballot(ALL_LANES, gap <= gaps[k - 1])
    warp_barrier(ALL_LANES)
    while near != 0:
        if lane == trailing_zeros(near):
            _offer(found, gaps, k, point + lane, gap)
        warp_barrier(ALL_LANES)
        near &= near - 1


@kernel
def search_tiles(
    rows: int,
    width: int,
    values: Floats,
    narrow: int,
    k: int,
    found: Longs,
    gaps: Floats,
    tiles: Floats,
    narrow_tiles: int,
    first_point: int,
    count: int,
) -> None:
    """Visit all of `count` tiles. `found` and `gaps` have `k` places for each row."""
    for row in range(thread_index(), rows, thread_count()):
        vector = _address(values, narrow, row * width)
        own_found, own_gaps = _of_row(found, gaps, row * k)
        for point in range(0, count * TILE, TILE):
            tile = _address(tiles, narrow_tiles, point * width)
            _visit(vector, narrow, width, tile, narrow_tiles, first_point + point, k, own_found, own_gaps)


@inline
def _of_row(found: Longs, gaps: Floats, first: int) -> tuple[Longs, Floats]:
    return longs_at(address_of(found) + first * WORD_BYTES), floats_at(address_of(gaps) + first * WORD_BYTES)


@intrinsic("streamgpu.operators.ml.lowering")
def least_bound(bounds: Float32s, count: int) -> int:
    """`_least` in the CPU's vectors. `count` is a multiple of 16."""


@inline
def _least(bounds: Float32s, count: int) -> int:
    """Return which of `count` bounds is the least. A warp reduces them as integers, each with its place."""
    if not ON_GPU:
        return least_bound(bounds, count)
    bits, least = int32s_at(address_of(bounds)), INT_MAX
    for at in range(lane_index(), count, WARP_THREADS):
        value = bits[at]
        least = min(least, (value ^ (value >> 63 & 0x7FFFFFFF)) << 32 | at)
    for power in range(5):
        least = min(least, shuffle(ALL_LANES, least, lane_index() ^ 1 << power))
    return least & 0xFFFFFFFF


@inline
def _visit_by_bounds(
    row: int,
    narrow: int,
    width: int,
    tiles: Floats,
    narrow_tiles: int,
    first_point: int,
    count: int,
    k: int,
    found: Longs,
    gaps: Floats,
    bounds: Float32s,
    best: int,
    scale: float,
    square: float,
) -> None:
    """Visit tiles, from the `best`, until their bounds rule the rest out. `bounds` are the row's, and are used up."""
    while bounds[best] < math.inf and bounds[best] <= row_limit(gaps[k - 1], scale, square):
        point, tile = first_point + best * TILE, _address(tiles, narrow_tiles, best * TILE * width)
        if ON_GPU:
            _visit_by_warp(row, narrow, width, tile, narrow_tiles, point, k, found, gaps)
        else:
            _visit(row, narrow, width, tile, narrow_tiles, point, k, found, gaps)
        if lane_index() == 0:
            bounds[best] = math.inf
        warp_barrier(ALL_LANES)
        best = _least(bounds, count)


@inline
def _visit_first(
    row: int,
    narrow: int,
    width: int,
    tiles: Floats,
    narrow_tiles: int,
    count: int,
    k: int,
    found: Longs,
    gaps: Floats,
    bounds: Float32s,
    best: int,
    room: Floats,
) -> int:
    """Visit a row's first `k` tiles together, and return the best that is left. `room` has `k (TILE + 1)` words.

    Their nearest points are `k` points, so no point that is further than all of those need be offered. One by one, the
    first tiles would offer most of theirs, only for later ones to push them out.
    """
    picked, worst = longs_at(_address(room, 0, k * TILE)), 0.0
    for at in range(k):
        picked[at], bounds[best] = best, math.inf
        best = _least(bounds, count)
    for at in range(k):
        tile, sums = _address(tiles, narrow_tiles, picked[at] * TILE * width), floats_at(_address(room, 0, at * TILE))
        nearest = tile_gaps(row, narrow, width, tile, narrow_tiles, 1, math.inf, sums)
        if nearest == 0:  # The row has a NaN.
            return best
        worst = max(worst, sums[trailing_zeros(nearest)])
    for at in range(k):
        sums, near = floats_at(_address(room, 0, at * TILE)), 0
        for lane in range(TILE):
            near |= int(sums[lane] <= worst) << lane
        _offer_all(found, gaps, k, picked[at] * TILE, sums, near)
    return best


@kernel
def search_section_on_gpu(
    rows: int,
    width: int,
    values: Floats,
    narrow: int,
    k: int,
    found: Longs,
    gaps: Floats,
    tiles: Floats,
    narrow_tiles: int,
    first_point: int,
    scale: float,
    squares: Floats,
    bounds: Float32s,
    count: int,
) -> None:
    """A warp takes each row, whose `count` bounds have been written."""
    for row in range(thread_index() // WARP_THREADS, rows, thread_count() // WARP_THREADS):
        vector, own = _address(values, narrow, row * width), _bounds_of(bounds, row, count)
        own_found, own_gaps = _of_row(found, gaps, row * k)
        best = _least(own, count)
        _visit_by_bounds(
            vector,
            narrow,
            width,
            tiles,
            narrow_tiles,
            first_point,
            count,
            k,
            own_found,
            own_gaps,
            own,
            best,
            scale,
            squares[row],
        )


@kernel
def search_section_on_cpu(
    rows: int,
    width: int,
    values: Floats,
    narrow: int,
    k: int,
    found: Longs,
    gaps: Floats,
    tiles: Floats,
    narrow_tiles: int,
    first_point: int,
    scale: float,
    squares: Floats,
    bounds: Float32s,
    pairs: int,
    directions: Int32s,
    lengths: Float32s,
    count: int,
    points: Int32s,
    terms: Float32s,
    margin: int,
    room: Floats,
) -> None:
    """Bound and visit for a panel of rows at a time, so that its bounds never leave the cache.

    `room` is for `_visit_first`, and is given only with a set's first section, if that has `k` tiles.
    """
    for first in range(0, rows, _CPU_PANEL):
        panel = min(_CPU_PANEL, rows - first)
        own_directions, own_lengths = address_of(directions) + 4 * first * pairs, address_of(lengths) + 4 * first
        bound_tiles_on_cpu(panel, pairs, own_directions, own_lengths, count, points, terms, margin, bounds)
        following = _least(bounds, count)
        for row in range(first, first + panel):
            vector, own, best = _address(values, narrow, row * width), _bounds_of(bounds, row - first, count), following
            if row + 1 < first + panel:  # The next row's tile is fetched while this row's is visited.
                following = _least(_bounds_of(bounds, row + 1 - first, count), count)
                for at in range(0, _FETCHED_BYTES, 64):
                    fetch(_address(tiles, narrow_tiles, following * TILE * width) + at)
            own_found, own_gaps = _of_row(found, gaps, row * k)
            if address_of(room) != 0:
                best = _visit_first(
                    vector, narrow, width, tiles, narrow_tiles, count, k, own_found, own_gaps, own, best, room
                )
            _visit_by_bounds(
                vector,
                narrow,
                width,
                tiles,
                narrow_tiles,
                first_point,
                count,
                k,
                own_found,
                own_gaps,
                own,
                best,
                scale,
                squares[row],
            )


@inline
def _bounds_of(bounds: Float32s, row: int, count: int) -> Float32s:
    return float32s_at(address_of(bounds) + 4 * row * count)


@intrinsic("streamgpu.operators.ml.lowering")
def fetch(address: int) -> None:
    """`prefetch`, but for reading, so that other cores keep their copies."""


@kernel
def end_search(rows: int, cosine: int, k: int, found: Longs, gaps: Floats, valid: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        valid[row] = found[row * k + k - 1] >= 0
    for at in range(thread_index(), rows * k, thread_count()):
        gaps[at] = gaps[at] / 2 if cosine != 0 else math.sqrt(gaps[at])


def _is_screened(count: int, width: int) -> bool:
    return count > _FEW_POINTS and count * width > _FEW_COORDINATES and width <= screening.MAX_WIDTH


def operations(count: int, width: int, k: int = 1) -> float:
    """Return what a row's search costs a CPU, for `RowCost`. A visit takes about one operation for a coordinate."""
    if not _is_screened(count, width):
        return count * width
    return (count / _BOUNDED_PER_OPERATION + min(k * TILE, count)) * width


def kernels(count: int, width: int, on_gpu: bool) -> tuple[Kernel, ...]:
    """Return the kernels that search `count` points."""
    if not _is_screened(count, width):
        return begin_search, search_tiles, end_search
    own = (screening.bound_tiles_on_gpu, search_section_on_gpu) if on_gpu else (search_section_on_cpu,)
    return begin_search, screening.round_rows, *own, end_search


@dataclass(frozen=True)
class SearchResult:
    """The `k` indices and distances found for each row, nearest first. A row that is not finite is not `valid`."""

    indices: Buffer
    distances: Buffer
    valid: Buffer


@dataclass(frozen=True)
class _PointSection:
    """Some consecutive points of a set."""

    first: int
    count: int
    tiles: Buffer
    rounded: RoundedPoints | None


class PointSet:
    """A set of points on a device. It never changes, so once it is there any stream may search it."""

    def __init__(self, points: NDArray[np.floating], stream: DeviceStream, *, cosine: bool = False) -> None:
        self._cosine, self._narrow = cosine, points.dtype == np.float32 and not cosine
        self._screen = Screen(self._wide(Screen.sample_of(points)), stream) if _is_screened(*points.shape) else None
        size = _GPU_SECTION if stream.device.is_gpu else _CPU_SECTION
        self._sections = [self._section(points[at : at + size], at, stream) for at in range(0, len(points), size)]
        self.nbytes = sum(each.tiles.size + (each.rounded.nbytes if each.rounded else 0) for each in self._sections)

    @staticmethod
    def bytes_for(points: NDArray[np.floating], *, cosine: bool) -> int:
        """Return about how much of a device's memory the set would take."""
        return points.size * ((WORD_BYTES if cosine else points.itemsize) + 2 * _is_screened(*points.shape))

    def _wide(self, points: NDArray[np.floating]) -> NDArray[np.float64]:
        wide = points.astype(np.float64, copy=False)
        return wide / np.linalg.norm(wide, axis=1, keepdims=True) if self._cosine else wide

    def _section(self, points: NDArray[np.floating], first: int, stream: DeviceStream) -> _PointSection:
        (count, width), wide = points.shape, self._wide(points)
        padded = np.full((count + -count % TILE, width), np.nan, np.float32 if self._narrow else np.float64)
        padded[:count] = wide
        tiles = upload_aligned(padded.reshape(-1, TILE, width).transpose(0, 2, 1), stream)
        return _PointSection(
            first, len(padded), tiles, self._screen.round_points(wide, stream) if self._screen else None
        )

    def search(self, matrix: Matrix, k: int, stream: DeviceStream) -> SearchResult:
        """Return the `k` nearest points to each row. For the cosine, `matrix` must be float64s, and is overwritten."""
        rows, cosine = matrix.rows, int(self._cosine)
        best = stream.allocate(rows * k * WORD_BYTES), stream.allocate(rows * k * WORD_BYTES)
        valid = stream.allocate(rows)
        stream.launch(begin_search, rows, rows, matrix.width, matrix.values, cosine, k, *best)
        if self._screen is None:
            for each in self._sections:
                given = rows, matrix.width, matrix.values, matrix.narrow, k, *best
                stream.launch(search_tiles, rows, *given, each.tiles, int(self._narrow), each.first, each.count // TILE)
        else:
            # On a GPU, the bounds of so many rows take about as much memory as a batch.
            step = max(stream.batch_bytes // (4 * self._sections[0].count // TILE) if stream.device.is_gpu else rows, 1)
            for first in range(0, rows, step):
                count = min(step, rows - first)
                found, gaps = (each.slice(first * k * WORD_BYTES, count * k * WORD_BYTES) for each in best)
                self._search_screened(self._screen, matrix.slice(first, count), k, (found, gaps), stream)
        stream.launch(end_search, rows, rows, cosine, k, *best, valid)
        return SearchResult(*best, valid)

    def _search_screened(
        self, screen: Screen, matrix: Matrix, k: int, best: tuple[Buffer, Buffer], stream: DeviceStream
    ) -> None:
        rows, on_gpu, bounds = screen.round_rows(matrix, stream), stream.device.is_gpu, None
        for each in self._sections:
            assert each.rounded is not None
            if bounds is None:  # The first section is the largest.
                bounds = stream.allocate(4 * (rows.count if on_gpu else _CPU_PANEL) * each.rounded.tiles)
            given = matrix.rows, matrix.width, matrix.values, matrix.narrow, k, *best
            section = each.tiles, int(self._narrow), each.first, screen.scale, rows.squares, bounds
            if on_gpu:
                screen.bound_on_gpu(rows, each.rounded, bounds, stream)
                stream.launch(search_section_on_gpu, matrix.rows * WARP_THREADS, *given, *section, each.rounded.tiles)
            else:
                together = not each.first and 1 < k <= each.count // TILE
                room = stream.allocate(k * (TILE + 1) * WORD_BYTES) if together else None
                product = screen.product(rows, each.rounded)
                stream.launch(search_section_on_cpu, matrix.rows, *given, *section, *product, room)
