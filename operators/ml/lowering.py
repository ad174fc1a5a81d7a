"""The intrinsics of `search` and `screening` in LLVM IR. Only the compiler process imports this."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import llvmlite.binding as llvm
from llvmlite import ir

from streamgpu.kernels.compiler.intrinsics import F64, I32, I64, Builder, Value, call, element

_TILE, _LANES, _ROWS = 16, 16, 6
_F32, _I16 = ir.FloatType(), ir.IntType(16)
_SUMS, _SINGLES, _INTS = ir.VectorType(F64, _TILE), ir.VectorType(_F32, _LANES), ir.VectorType(I32, _LANES)


def tile_gaps(
    b: Builder,
    on_gpu: bool,
    row: Value,
    narrow_row: Value,
    width: Value,
    tile: Value,
    narrow_tile: Value,
    k: Value,
    worst: Value,
    gaps: Value,
) -> Value:
    def sums_of(row_type: Value, tile_type: Value) -> Value:
        with _loop(b, width, [_SUMS([0.0] * _TILE)]) as (column, sums):
            value = b.fpext(b.load(element(b, row, column, row_type)), F64)
            # A GPU's memory is aligned, and it loads several coordinates at once if it is told so.
            points = b.load(element(b, tile, column, ir.VectorType(tile_type, _TILE)), align=16 if on_gpu else 4)
            difference = b.fsub(_spread(b, value, _SUMS), b.fpext(points, _SUMS))
            sums[0] = b.fadd(sums[0], b.fmul(difference, difference))
        return sums[0]

    sums = _by_type(b, narrow_row, lambda own: _by_type(b, narrow_tile, lambda theirs: sums_of(own, theirs)))
    limit = _spread(b, worst, _SUMS)
    if not on_gpu:  # Each offer is a branch that cannot be predicted, and for one neighbour only the least can win.
        limit = b.select(b.icmp_signed("==", k, I64(1)), _least_lane(b, _lesser(b, sums, limit)), limit)
    mask = ir.IntType(_TILE)
    nearer = b.zext(b.bitcast(b.fcmp_ordered("<=", sums, limit), mask), I64)
    with b.if_then(b.icmp_unsigned("!=", nearer, I64(0))):
        b.store(sums, element(b, gaps, I64(0), _SUMS), align=8)
    return nearer


def least_bound(b: Builder, on_gpu: bool, bounds: Value, count: Value) -> Value:
    vectors = b.udiv(count, I64(_LANES))
    with _loop(b, vectors, [_SINGLES([float("inf")] * _LANES)]) as (at, lanes):
        lanes[0] = _lesser(b, b.load(element(b, bounds, at, _SINGLES), align=4), lanes[0])
    least = _least_lane(b, lanes[0])
    with _loop(b, vectors, [_INTS([0] * _LANES), _INTS(list(range(_LANES)))]) as (at, places):
        is_least = b.fcmp_ordered("==", b.load(element(b, bounds, at, _SINGLES), align=4), least)
        places[:] = b.select(is_least, places[1], places[0]), b.add(places[1], _INTS([_LANES] * _LANES))
    return b.zext(call(b, "llvm.vector.reduce.umax.v16i32", I32, places[0]), I64)


def fetch(b: Builder, on_gpu: bool, address: Value) -> None:
    for_reading, keep_close, data_cache = I32(0), I32(3), I32(1)
    pointer = element(b, address, I64(0), ir.IntType(8))
    call(b, "llvm.prefetch.p0i8", ir.VoidType(), pointer, for_reading, keep_close, data_cache)


def bound_group(b: Builder, on_gpu: bool, *arguments: Value) -> None:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems.
        features = {}
    bound_group_in(b, 512 if features.get("avx512bw") else 256 if features.get("avx2") else 0, *arguments)


def bound_group_in(
    b: Builder,
    x86_bits: int,
    rows: Value,
    lengths: Value,
    pairs: Value,
    group: Value,
    terms: Value,
    margin: Value,
    out: Value,
    tiles: Value,
) -> None:
    """`x86_bits` is the width of the vectors to use, or 0 for those of any machine."""
    # AVX-512 has registers for 24 vectors of sums. With half as many, half as wide, 6 take 12 of them.
    together = 4 if x86_bits == 512 else 1
    starts = [_spread(b, b.trunc(margin, I32), _INTS)] * (_ROWS * together)
    outs = [b.ptrtoint(element(b, out, b.mul(tiles, I64(row)), _F32), I64) for row in range(_ROWS)]
    for each in outs:
        b.store(_SINGLES([float("inf")] * _LANES), element(b, each, I64(0), _SINGLES), align=4)
    with _loop(b, I64(_TILE // together), []) as (step, _):
        members = [b.add(b.mul(step, I64(together)), I64(at)) for at in range(together)]
        with _loop(b, pairs, starts) as (pair, sums):
            points = [b.load(element(b, group, b.add(b.mul(each, pairs), pair), _INTS), align=4) for each in members]
            for row in range(_ROWS):
                own = b.load(element(b, rows, b.add(b.mul(pairs, I64(row)), pair), I32))
                for at, each in enumerate(points, row * together):
                    sums[at] = b.add(sums[at], _pair_products(b, x86_bits, own, each))
        for row, address in enumerate(outs):
            length = _spread(b, b.load(element(b, lengths, I64(row), _F32)), _SINGLES)
            least = b.load(element(b, address, I64(0), _SINGLES), align=4)
            for at, member in enumerate(members, row * together):
                square, weight = (
                    b.load(element(b, terms, b.add(b.mul(member, I64(2)), I64(term)), _SINGLES), align=4)
                    for term in range(2)
                )
                product = b.fmul(length, b.fmul(weight, b.sitofp(sums[at], _SINGLES)), flags=["contract"])
                least = _lesser(b, b.fsub(square, product, flags=["contract"]), least)
            b.store(least, element(b, address, I64(0), _SINGLES), align=4)


def _pair_products(b: Builder, x86_bits: int, pair: Value, right: Value) -> Value:
    """Each lane gets the dot product of its two int16s with `pair`'s. With VNNI, LLVM fuses the next addition."""
    left = _spread(b, pair, _INTS)
    if x86_bits == 512:
        halves = (b.bitcast(each, ir.VectorType(_I16, 2 * _LANES)) for each in (left, right))
        return call(b, "llvm.x86.avx512.pmaddw.d.512", _INTS, *halves)
    if x86_bits == 256:
        parts = []
        for lanes in range(8), range(8, 16):
            halves = (b.bitcast(_lanes(b, each, each, lanes), ir.VectorType(_I16, 16)) for each in (left, right))
            parts.append(call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), *halves))
        return _lanes(b, parts[0], parts[1], range(_LANES))
    # In this form ARM gets its widening multiply-add, which is faster than that of 32 bits and needs fewer registers.
    own, theirs = b.bitcast(pair, ir.VectorType(_I16, 2)), b.bitcast(right, ir.VectorType(_I16, 2 * _LANES))
    lows, highs = (
        (_lanes(b, own, own, [at] * _LANES), _lanes(b, theirs, theirs, range(at, 2 * _LANES, 2))) for at in (0, 1)
    )
    return b.add(*(b.mul(*(b.sext(each, _INTS) for each in halves)) for halves in (lows, highs)))


@contextlib.contextmanager
def _loop(b: Builder, count: Value, starts: Sequence[Value]) -> Iterator[tuple[Value, list[Value]]]:
    """Run the block `count` times, which is 1 at least. It gets its index, and a list of values that it may replace."""
    before, loop = b.block, b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    index, phis = b.phi(I64), [b.phi(each.type) for each in starts]
    carried = list(phis)
    yield index, carried
    following, after = b.add(index, I64(1)), b.append_basic_block()
    for phi, first, later in zip([index, *phis], [I64(0), *starts], [following, *carried], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, b.block)
    b.cbranch(b.icmp_signed("<", following, count), loop, after)
    b.position_at_end(after)


def _by_type(b: Builder, narrow: Value, emit: Callable[[Value], Value]) -> Value:
    """Emit some code twice, for float32s and for float64s, and return the value of the one that `narrow` picks."""
    with b.if_else(b.icmp_signed("!=", narrow, I64(0))) as (if_narrow, if_wide):
        with if_narrow:
            first = emit(_F32), b.block
        with if_wide:
            second = emit(F64), b.block
    value = b.phi(first[0].type)
    value.add_incoming(*first)
    value.add_incoming(*second)
    return value


def _lesser(b: Builder, value: Value, least: Value) -> Value:
    """A NaN in `value` is passed over."""
    return b.select(b.fcmp_ordered("<", value, least), value, least)


def _least_lane(b: Builder, vector: Value) -> Value:
    """Return a vector with the least of 16 lanes in each."""
    for distance in 8, 4, 2, 1:
        vector = _lesser(b, _lanes(b, vector, vector, [lane ^ distance for lane in range(_LANES)]), vector)
    return vector


def _spread(b: Builder, value: Value, type: Value) -> Value:
    first = b.insert_element(type(ir.Undefined), value, I32(0))
    return _lanes(b, first, first, [0] * type.count)


def _lanes(b: Builder, left: Value, right: Value, lanes: Sequence[int]) -> Value:
    return b.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))
