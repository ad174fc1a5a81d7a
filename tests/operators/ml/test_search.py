"""The bounds only save time: the search must give the bits of a plain scan in float64, whatever the data."""

import os

import numpy as np
import pytest

from streamgpu.devices.cpu import HOST
from streamgpu.devices.emulated.costs import counted
from streamgpu.devices.registry import get_device
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, address_of, intrinsic
from streamgpu.operators.ml import search
from streamgpu.operators.ml.features import Matrix
from streamgpu.operators.ml.screening import Screen

SEEDS = int(os.environ.get("STREAMGPU_SEARCH_SEEDS", 1))


def squared_distances(rows, points):
    """Each sum is in the order of the coordinates, and each operation is rounded."""
    gaps = np.zeros((len(rows), len(points)))
    for column in range(points.shape[1]):
        difference = rows[:, column, None] - points[:, column]
        gaps += difference * difference
    return gaps


def plain_scan(rows, points, k, cosine):
    rows, points = rows.astype(np.float64), points.astype(np.float64)
    with np.errstate(all="ignore"):
        if cosine:
            lengths = np.sqrt(squared_distances(rows, np.zeros((1, rows.shape[1]))))
            rows = rows / np.where((lengths > 0) & (lengths < np.inf), lengths, np.nan)
            points = points / np.linalg.norm(points, axis=1, keepdims=True)
        gaps = squared_distances(rows, points)
    indices = np.argsort(gaps, axis=1, kind="stable")[:, :k]
    gaps = np.take_along_axis(gaps, indices, axis=1)
    valid = np.isfinite(gaps).all(axis=1)
    return valid.tolist(), indices[valid].tolist(), (gaps / 2 if cosine else np.sqrt(gaps))[valid].tolist()


def matrix_of(rows, stream):
    return Matrix(stream.upload(rows.copy()), *rows.shape, rows.dtype)


def searched(rows, points, k, cosine, stream):
    matrix = matrix_of(rows.astype(np.float64) if cosine else rows, stream)
    point_set = search.PointSet(points, stream, cosine=cosine)
    found = point_set.search(matrix, k, stream)
    valid = stream.download_array(found.valid, np.uint8) == 1
    indices, distances = stream.download_array(found.indices), stream.download_array(found.distances, np.float64)
    return valid.tolist(), indices.reshape(-1, k)[valid].tolist(), distances.reshape(-1, k)[valid].tolist()


def with_outliers(random, vectors):
    return vectors * np.where(
        random.random((len(vectors), 1)) < 0.2, 10.0 ** random.integers(-200, 200, (len(vectors), 1)), 1
    )


def on_a_sphere(random, vectors):
    """From near the centre, all are equally far but for the last bits."""
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.concatenate([unit[:-10], unit[-10:] * 10.0 ** -random.integers(3, 18, (10, 1))])


DATA = {
    "normal": lambda random, v: v,
    "float32": lambda random, v: v.astype(np.float32),
    "ties": lambda random, v: np.sign(v).astype(np.float32),
    "duplicates": lambda random, v: v[random.integers(0, 7, len(v))],
    "near duplicates": lambda random, v: v[random.integers(0, 7, len(v))] + v * 10.0 ** -random.integers(2, 16),
    "all the same": lambda random, v: np.ones_like(v),
    "far from the origin": lambda random, v: v + 1e12,
    "two far clusters": lambda random, v: v + 1e7 * random.integers(0, 2, (len(v), 1)),
    "one wide column": lambda random, v: v * np.where(np.arange(v.shape[1]), 1, 1e6),
    "huge": lambda random, v: v * 1e150,
    "overflowing": lambda random, v: v * 4e153 / np.sqrt(v.shape[1]) * 2.5,
    "the largest floats": lambda random, v: np.sign(v[random.integers(0, 9, len(v))]) * 1.7e308,
    "tiny": lambda random, v: v * 1e-150,
    "underflowing": lambda random, v: v * 2e-162,
    "subnormal": lambda random, v: v * 1e-320,
    "extreme float32s": lambda random, v: (v * 10.0 ** random.choice([-42, 37], (len(v), 1))).astype(np.float32),
    "outliers": with_outliers,
    "a sphere": on_a_sphere,
}
UNUSUAL_ROWS = [np.nan, np.inf, -np.inf, 1e30, 0]


def check(name, seed, count, width, k, stream, cosine=False, queries=30):
    random = np.random.default_rng([seed, count, width])
    vectors = DATA[name](random, random.standard_normal((count + queries, width)))
    points, rows = vectors[:count], np.concatenate([vectors[: len(UNUSUAL_ROWS) + 2], vectors[count:]])
    rows[: len(UNUSUAL_ROWS), -1] = UNUSUAL_ROWS
    assert searched(rows, points, k, cosine, stream) == plain_scan(rows, points, k, cosine), (seed, count, width, k)


@pytest.mark.parametrize("name", DATA)
def test_it_has_the_bits_of_a_plain_scan(name, stream):
    for seed in range(SEEDS):
        check(name, seed, 250, 9, 3, stream, queries=12)
        # With 19 tiles, a `k` of 19 visits them all together, and one of 40 visits them one by one.
        shapes = (2100, 1, 1), (900, 3, 1), (700, 64, 1), (700, 64, 10), (300, 33, 40), (289, 8, 19), (40, 5, 2)
        for count, width, k in () if stream.device.is_gpu else shapes:
            check(name, seed, count, width, k, stream)


@pytest.mark.parametrize("name", ["float32", "ties", "near duplicates", "far from the origin", "a sphere"])
def test_so_has_the_cosine(name, stream):
    check(name, 0, 70, 35, 2, stream, cosine=True, queries=12)


def test_so_have_many_sections_and_many_rows(stream, monkeypatch):
    monkeypatch.setattr(search, "_CPU_SECTION", 512)
    monkeypatch.setattr(search, "_GPU_SECTION", 512)
    monkeypatch.setattr(stream.device, "batch_bytes", 70 * 128)
    check("ties", 0, 1100, 5, 4, stream, queries=100)
    check("normal", 0, 1030, 2, 1030, stream, queries=1)


def test_float32_rows_and_float64_points_may_meet_either_way(stream):
    rows, points = np.random.default_rng(0).standard_normal((2, 80, 30))
    for own, theirs in (
        (rows[:5].astype("f4"), points),
        (rows[:5], points.astype("f4")),
        (rows[:5], points[:9].astype("f4")),
    ):
        assert searched(own, theirs, 2, False, stream) == plain_scan(own, theirs, 2, False)


def test_the_bound_holds_where_every_coordinate_is_rounded_the_wrong_way(stream):
    """The row's twin has a bound that is nearly as high as the proof allows. Its rival is visited first."""
    twin, rival = np.full((2, 64), [[3999.499], [3999.501]])
    twin[0], rival[0] = (np.sqrt(32_000**2 - (each[1:] ** 2).sum()) for each in (twin, rival))
    points = np.zeros((100, 64))
    points[0], points[16] = rival, twin
    assert searched(twin[None], points, 1, False, stream) == ([True], [[16]], [[0.0]])


@intrinsic("tests.operators.ml.narrow_cpus")
def in_avx2(rows: int, lengths: int, pairs: int, group: int, terms: int, margin: int, out: int, tiles: int) -> None: ...


@intrinsic("tests.operators.ml.narrow_cpus")
def in_any(rows: int, lengths: int, pairs: int, group: int, terms: int, margin: int, out: int, tiles: int) -> None: ...


@kernel
def bound_twice(
    pairs: int, rows: int, lengths: int, tiles: int, group: int, terms: int, margin: int, out: Longs
) -> None:
    in_avx2(rows, lengths, pairs, group, terms, margin, address_of(out), tiles)
    in_any(rows, lengths, pairs, group, terms, margin, address_of(out) + 6 * 16 * 4, tiles)


def test_the_bounds_are_tight_in_the_vectors_of_other_cpus():
    points, rows = np.split(np.random.default_rng(0).standard_normal((262, 21)), [256])
    screen, out = Screen(points, HOST), HOST.allocate(2 * 6 * 16 * 4)
    rounded, rounded_points = screen.round_rows(matrix_of(rows, HOST), HOST), screen.round_points(points, HOST)
    HOST.launch(bound_twice, 1, *screen.product(rounded, rounded_points), out)
    bounds = np.frombuffer(out, "f4").reshape(2, 6, 16) + np.frombuffer(rounded.squares, "f8")[:, None]
    least = squared_distances(rows, points).reshape(6, 16, 16).min(axis=2) * screen.scale**2
    assert ((0.999 * least < bounds) & (bounds < least)).all()


@pytest.mark.slow
def test_a_gpu_has_100_000_threads_at_work_for_1000_rows(monkeypatch):
    """A launch has the threads that it asks for, up to all that the card holds, which on an H100 is 270,336."""
    stream, asked = get_device("emulated").stream(), {}
    launch = stream.launch
    monkeypatch.setattr(stream, "launch", lambda *given: asked.update({given[0].name: given[1]}) or launch(*given))
    rows, points = np.split(np.random.default_rng(0).standard_normal((5096, 2), np.float32), [1000])
    with counted() as costs:
        found = searched(rows, points, 1, False, stream)
    assert found == plain_scan(rows, points, 1, False)
    # Each of them has a piece of the product, of 4 rows by 8 points, and only the last 24 rows are padding.
    assert 100_000 <= asked["bound_tiles_on_gpu"] == 1024 * len(points) // (4 * 8)
    assert asked["search_section_on_gpu"] == 1000 * 32
    assert costs["bound_tiles_on_gpu"].atomics == costs["search_section_on_gpu"].atomics == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "far from the origin", "huge", "tiny"])
def test_the_bounds_rule_out_nearly_every_tile(name):
    def instructions(data):
        random = np.random.default_rng(0)
        rows, points = np.split(DATA[data](random, random.standard_normal((516, 16))), [4])
        with counted() as costs:
            searched(rows, points, 1, False, get_device("emulated").stream())
        return costs["search_section_on_gpu"].instructions

    assert instructions(name) < instructions("all the same") / 10
