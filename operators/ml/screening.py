# mypy: disable-error-code="empty-body"
"""Gives each row a proven lower bound on its squared distance to each tile of points, by a matrix product.

A row and a point are moved by the points' median and scaled, which gives vectors `a` and `b` of lengths `A` and `B`.
Each is then kept as its length and its direction, in 16-bit integers of length `R`. Rounding moves a direction by at
most `h R`, where `h = sqrt(width) / 2R`. So the integers' dot product is within `(2h + h²) R²` of `R² cos`, and summing
it in float32 adds at most `(width + 2) 2^-24 (1 + h)² R²`. With `margin` above both,

    |a - b|² = A² + B² - 2 A B cos  >=  A² + (B² - A (2B / R²) (dot + margin))

The product kernels compute the bracket in float32, and keep its least value in each tile. They round it fewer than 8
times, which `_SLACK` covers by shrinking `B²` and widening `margin`. `row_limit` covers the rounding of float64.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Argument, Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ALL_LANES,
    BLOCK_THREADS,
    Float32s,
    Floats,
    Int32s,
    Single,
    address_of,
    barrier,
    block_count,
    block_index,
    block_thread,
    float32s_at,
    float_bits,
    float_from_bits,
    inline,
    intrinsic,
    lane_index,
    load_singles,
    multiply_add,
    shared,
    shuffle,
    single,
    thread_count,
    thread_index,
)
from streamgpu.operators.ml.features import Matrix, number_at

TILE, GROUP, CPU_ROWS = 16, 256, 6
"""As in `lowering`. The CPU bounds a group of 16 tiles, one in each lane of a vector, for so many rows at once."""
MAX_WIDTH = 1 << 16
"""Up to this, the float64 distance is within 2^-36 of the true one, and `h` is small."""

_RADIUS = 32_000.0
_SLACK = 2.0**-20
_SHRINK = 1 - 2.0**-32
_SHORTEST, _LONGEST = 2.0**-40, 2.0**50
"""Lengths whose products a float32 holds. A shorter vector counts as 0, and a longer one is never ruled out."""
_UNDERFLOW = 2.0**-1000
"""More than the float64 distance can lose to squares that underflow."""
_SAMPLE = 1024

_SIDE, _DEPTH = 64, 32
"""A GPU's block takes `_SIDE` rows and as many points, `_DEPTH` coordinates at a time. A thread takes 4 by 8."""
_STAGED_BYTES = 4 * _SIDE * _DEPTH

_Four = tuple[Single, Single, Single, Single]


@kernel
def round_rows(
    rows: int,
    padded: int,
    width: int,
    values: Floats,
    narrow: int,
    center: Floats,
    scale: float,
    directions: Int32s,
    row_step: int,
    pair_step: int,
    lengths: Float32s,
    squares: Floats,
) -> None:
    """Two coordinates share an int32. `squares` gets `A²`: NaN if the row is not finite, and -inf if it is too long."""
    for row in range(thread_index(), padded, thread_count()):
        first, columns = row * width, width if row < rows else 0
        square = 0.0
        for column in range(columns):
            moved = (number_at(values, narrow, first + column) - center[column]) * scale
            square += moved * moved
        length = math.sqrt(square)
        if not _SHORTEST <= length <= _LONGEST:
            if not length <= _LONGEST:
                square = -math.inf
                for column in range(columns):
                    if not math.isfinite(number_at(values, narrow, first + column)):
                        square = math.nan
            length, columns = 0.0, 0
        lengths[row], squares[row] = length, square
        factor = _RADIUS / length if columns else 0.0
        for pair in range(columns // 2):
            low = _rounded(values, narrow, first, 2 * pair, center, scale, factor)
            high = _rounded(values, narrow, first, 2 * pair + 1, center, scale, factor)
            directions[row * row_step + pair * pair_step] = low | high << 16
        for pair in range(columns // 2, (width + 1) // 2):
            last = _rounded(values, narrow, first, 2 * pair, center, scale, factor) if columns else 0
            directions[row * row_step + pair * pair_step] = last


@inline
def _rounded(values: Floats, narrow: int, first: int, column: int, center: Floats, scale: float, factor: float) -> int:
    """Adding 1.5 * 2^52 leaves the nearest integer in a float's lowest bits."""
    value = (number_at(values, narrow, first + column) - center[column]) * scale * factor
    return float_bits(value + 6755399441055744.0) & 0xFFFF


@inline
def row_limit(worst: float, scale: float, square: float) -> float:
    """A tile whose bound is above this has no point within the squared distance `worst`, as float64 computes that."""
    return (worst + _UNDERFLOW) * scale * scale - square * _SHRINK + _SHORTEST


@intrinsic("streamgpu.operators.ml.lowering")
def bound_group(rows: int, lengths: int, pairs: int, group: int, terms: int, margin: int, out: int, tiles: int) -> None:
    """Write the bounds of `CPU_ROWS` rows for a group's tiles. It is in IR so that the sums stay in vector registers.

    `pairs` and `margin` are numbers, `tiles` is the length of a row of `out`, and the rest are addresses.
    """


@inline
def bound_tiles_on_cpu(
    rows: int,
    pairs: int,
    directions: int,
    lengths: int,
    tiles: int,
    points: Int32s,
    terms: Float32s,
    margin: int,
    bounds: Float32s,
) -> None:
    """Write a bound for each tile and each of a few rows, whose `directions` and `lengths` are at these addresses."""
    for first in range(0, tiles * TILE, GROUP):
        group, group_terms = address_of(points) + 4 * first * pairs, address_of(terms) + 8 * first
        for row in range(0, rows, CPU_ROWS):
            out = address_of(bounds) + 4 * (row * tiles + first // TILE)
            bound_group(directions + 4 * row * pairs, lengths + 4 * row, pairs, group, group_terms, margin, out, tiles)


@inline
def _stage(
    staged: Float32s, place: int, directions: Int32s, step: int, first: int, first_pair: int, pairs: int
) -> None:
    """Copy `_SIDE` vectors' coordinates to shared memory, as float32s. This thread's vector goes to `place`."""
    vector = block_thread() % _SIDE
    for pair in range(block_thread() // _SIDE, pairs, BLOCK_THREADS // _SIDE):
        both = directions[(first_pair + pair) * step + first + vector]
        staged[2 * pair * _SIDE + place] = float(both << 48 >> 48)
        staged[(2 * pair + 1) * _SIDE + place] = float(both >> 16)


@inline
def _add_products(sums: _Four, points: _Four, row: Single) -> _Four:
    return (
        multiply_add(points[0], row, sums[0]),
        multiply_add(points[1], row, sums[1]),
        multiply_add(points[2], row, sums[2]),
        multiply_add(points[3], row, sums[3]),
    )


@inline
def _least_of_four(sums: _Four, length: Single, terms: Float32s, point: int) -> float:
    left, right = load_singles(terms, 2 * point), load_singles(terms, 2 * point + 4)
    return min(
        min(left[0] - length * (left[1] * sums[0]), left[2] - length * (left[3] * sums[1])),
        min(right[0] - length * (right[1] * sums[2]), right[2] - length * (right[3] * sums[3])),
    )


@inline
def _write_bound(
    low: _Four, high: _Four, row: int, lengths: Float32s, terms: Float32s, point: int, tiles: int, bounds: Float32s
) -> None:
    """Two neighbouring lanes have the halves of a tile."""
    length = single(lengths[row])
    least = min(_least_of_four(low, length, terms, point), _least_of_four(high, length, terms, point + 4))
    other = float_from_bits(shuffle(ALL_LANES, float_bits(least), lane_index() ^ 1))
    if lane_index() & 1 == 0:
        bounds[row * tiles + point // TILE] = min(least, other)


@kernel
def bound_tiles_on_gpu(
    rows: int,
    pairs: int,
    directions: Int32s,
    lengths: Float32s,
    tiles: int,
    points: Int32s,
    terms: Float32s,
    margin: int,
    bounds: Float32s,
) -> None:
    staged_rows, staged_points = float32s_at(shared(_STAGED_BYTES)), float32s_at(shared(_STAGED_BYTES))
    vector, own_rows, own_place = block_thread() % _SIDE, block_thread() // 8 * 4, block_thread() % 8 * 4
    # Every thread's first four points are staged before any's last four, so that no two lanes read from one bank.
    point_place = vector // 4 % 2 * (_SIDE // 2) + vector // 8 * 4 + vector % 4
    across, start = tiles * TILE // _SIDE, single(float(margin))
    for piece in range(block_index(), rows // _SIDE * across, block_count()):
        first_row, first_point = piece // across * _SIDE, piece % across * _SIDE
        low0 = high0 = low1 = high1 = low2 = high2 = low3 = high3 = start, start, start, start
        for first_pair in range(0, pairs, _DEPTH // 2):
            count = min(_DEPTH // 2, pairs - first_pair)
            _stage(staged_rows, vector, directions, rows, first_row, first_pair, count)
            _stage(staged_points, point_place, points, tiles * TILE, first_point, first_pair, count)
            barrier()
            for at in range(0, 2 * count * _SIDE, _SIDE):
                row = load_singles(staged_rows, at + own_rows)
                low = load_singles(staged_points, at + own_place)
                high = load_singles(staged_points, at + own_place + _SIDE // 2)
                low0, high0 = _add_products(low0, low, row[0]), _add_products(high0, high, row[0])
                low1, high1 = _add_products(low1, low, row[1]), _add_products(high1, high, row[1])
                low2, high2 = _add_products(low2, low, row[2]), _add_products(high2, high, row[2])
                low3, high3 = _add_products(low3, low, row[3]), _add_products(high3, high, row[3])
            barrier()
        first, point = first_row + own_rows, first_point + 2 * own_place
        _write_bound(low0, high0, first, lengths, terms, point, tiles, bounds)
        _write_bound(low1, high1, first + 1, lengths, terms, point, tiles, bounds)
        _write_bound(low2, high2, first + 2, lengths, terms, point, tiles, bounds)
        _write_bound(low3, high3, first + 3, lengths, terms, point, tiles, bounds)


@dataclass(frozen=True)
class RoundedRows:
    """Rows as the product takes them. `count` includes the rows of zeros that fill up its last step."""

    count: int
    directions: Buffer
    lengths: Buffer
    squares: Buffer


@dataclass(frozen=True)
class RoundedPoints:
    """Points as the product takes them. `tiles` includes those that fill up the last group, with infinite bounds."""

    tiles: int
    directions: Buffer
    terms: Buffer
    """`B²` and `2B / R²` for each point."""

    @property
    def nbytes(self) -> int:
        return self.directions.size + self.terms.size


class Screen:
    """The origin and the unit of length in which one set of points, and the rows that search it, are rounded.

    Any would be right. With the median, data that is far from 0, or huge or tiny, has bounds as tight as any other.
    """

    def __init__(self, sample: NDArray[np.float64], stream: DeviceStream) -> None:
        middle, width = len(sample) // 2, sample.shape[1]
        self._center = np.partition(sample, middle, axis=0)[middle].copy()
        with np.errstate(over="ignore"):
            extents = np.sort(np.abs(sample - self._center).max(axis=1))
        extents = extents[(extents > 0) & (extents < math.inf)]
        exponent = math.frexp(extents[len(extents) // 2])[1] if len(extents) else 0
        self.scale = 2.0 ** -max(-500, min(exponent, 500))
        self._device_center = stream.upload(self._center)
        self._pairs = (width + 1) // 2
        h = math.sqrt(width) / (2 * _RADIUS)
        self._margin = math.ceil((2 * h + h * h + (width + 2) * 2.0**-23 + 2 * _SLACK) * _RADIUS**2)

    @staticmethod
    def sample_of(points: NDArray[np.floating]) -> NDArray[np.floating]:
        return points[:: -(-len(points) // _SAMPLE)]

    def round_points(self, points: NDArray[np.float64], stream: DeviceStream) -> RoundedPoints:
        count, width = points.shape
        padded = count + -count % GROUP
        directions, terms = np.zeros((padded, 2 * self._pairs), np.int16), np.zeros((padded, 2), np.float32)
        with np.errstate(all="ignore"):
            moved = (points - self._center) * self.scale
            lengths = np.sqrt(np.einsum("ij,ij->i", moved, moved))
            fits = (lengths >= _SHORTEST) & (lengths <= _LONGEST)
            directions[:count, :width] = np.where(fits[:, None], np.rint(moved * (_RADIUS / lengths)[:, None]), 0)
            terms[:count, 0] = np.where(fits, lengths**2 * (1 - _SLACK), np.where(lengths < _SHORTEST, 0, -math.inf))
            terms[:count, 1] = np.where(fits, 2 * lengths / _RADIUS**2, 0)
        terms[count:, 0] = math.inf
        pairs = directions.view(np.int32)
        if stream.device.is_gpu:
            laid = pairs.T, terms
        else:  # A vector's lanes have one point of each of a group's tiles, so a tile's least takes no shuffling.
            laid = (
                pairs.reshape(-1, GROUP // TILE, TILE, self._pairs).transpose(0, 2, 3, 1),
                terms.reshape(-1, GROUP // TILE, TILE, 2).transpose(0, 2, 3, 1),
            )
        return RoundedPoints(padded // TILE, *(upload_aligned(each, stream) for each in laid))

    def round_rows(self, matrix: Matrix, stream: DeviceStream) -> RoundedRows:
        on_gpu = stream.device.is_gpu
        count = matrix.rows + -matrix.rows % (_SIDE if on_gpu else CPU_ROWS)
        rounded = RoundedRows(count, *(stream.allocate(count * each) for each in (4 * self._pairs, 4, WORD_BYTES)))
        given = matrix.rows, count, matrix.width, matrix.values, matrix.narrow, self._device_center, self.scale
        steps = (1, count) if on_gpu else (self._pairs, 1)
        stream.launch(round_rows, count, *given, rounded.directions, *steps, rounded.lengths, rounded.squares)
        return rounded

    def product(self, rows: RoundedRows, points: RoundedPoints) -> tuple[Argument, ...]:
        """Return the arguments of a product, from `pairs` to `margin`."""
        return self._pairs, rows.directions, rows.lengths, points.tiles, points.directions, points.terms, self._margin

    def bound_on_gpu(self, rows: RoundedRows, points: RoundedPoints, bounds: Buffer, stream: DeviceStream) -> None:
        """Write a float32 to `bounds` for each row and each tile."""
        threads = rows.count * points.tiles * TILE // (_SIDE * _SIDE) * BLOCK_THREADS
        stream.launch(bound_tiles_on_gpu, threads, rows.count, *self.product(rows, points), bounds)


def upload_aligned(array: NDArray[np.generic], stream: DeviceStream) -> Buffer:
    """On the CPU an upload keeps NumPy's memory, in which every vector load would cross a cache line."""
    if stream.device.is_gpu:
        return stream.upload(np.ascontiguousarray(array))
    host = stream.staging(array.nbytes)
    np.frombuffer(host, array.dtype).reshape(array.shape)[...] = array
    return stream.upload(host)
