"""Each instruction against Python's integers and exact fractions, by the definitions of the PTX manual.

The PTX is written here, since no kernel makes NVVM use them all. NVIDIA's assembler checks that it is real PTX.
"""

import itertools
import math
import operator
import random
import struct
from fractions import Fraction

import numpy as np
import pytest

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.emulated.translate import translate
from streamgpu.kernels.lang import signed
from streamgpu.kernels.native import ENTRY
from tests.devices.support import own_device

pytestmark = pytest.mark.slow

# Each thread has four words of input: in %d0 to %d3, in their low bits in %w and %h, and as floats in %f and %s.
PROLOGUE = """
.version 8.0
.target sm_80
.address_size 64
.const .align 8 .b8 table[8] = {1, 2, 255};
.global .align 4 .u32 words[2] = {7, 4000000000};
.visible .entry ENTRY(.param .u64 source, .param .u64 target)
{
    .local .align 16 .b8 room[32];
    .reg .pred %p<2>; .reg .b16 %h<6>; .reg .b32 %w<6>; .reg .b64 %d<6>; .reg .f32 %s<6>; .reg .f64 %f<6>;
    .reg .b64 %in, %out;
    mov.u32 %w0, %ctaid.x; mov.u32 %w1, %ntid.x; mov.u32 %w2, %tid.x; mad.lo.u32 %w0, %w0, %w1, %w2;
    ld.param.u64 %in, [source]; mad.wide.u32 %in, %w0, 32, %in;
    ld.param.u64 %out, [target]; mad.wide.u32 %out, %w0, STRIDE, %out;
""" + "".join(
    f"ld.u64 %d{n}, [%in+{8 * n}]; cvt.u32.u64 %w{n}, %d{n}; cvt.u16.u64 %h{n}, %d{n};"
    f"mov.b64 %f{n}, %d{n}; cvt.rn.f32.f64 %s{n}, %f{n};\n"
    for n in range(4)
)
REGISTERS = {"16": "%h", "32": "%w", "64": "%d", "f32": "%s", "f64": "%f"}
BLOCK = 128


def register(type):
    return REGISTERS.get(type) or REGISTERS[type[1:]]


def program(snippets):
    """A snippet leaves its result in the register numbered 4 of its type, or in %p0."""
    lines = []
    for at, (text, type) in enumerate(snippets):
        if type == "pred":
            text, type = f"{text}; selp.u32 %w4, 1, 0, %p0", "u32"
        lines.append(f"{text}; st.{type} [%out+{8 * at}], {register(type)}4;")
    return PROLOGUE.replace("ENTRY", ENTRY).replace("STRIDE", str(8 * len(snippets))) + "\n".join(lines) + "\nret;\n}\n"


def execute(snippets, rows):
    """Return a column of words for each snippet."""
    text = program(snippets)
    padded = np.resize(rows, (-(-len(rows) // BLOCK) * BLOCK, 4))
    stream = own_device().stream()
    source, target = stream.upload(padded), stream.filled(8 * len(snippets) * len(padded))
    parameters = struct.pack("qq", source.address, target.address)
    function = stream.device.driver.load_ptx("instructions", text)
    stream.compute.launch(function, len(padded) // BLOCK, BLOCK, parameters)
    return stream.download_array(target, np.uint64).reshape(len(padded), -1)[: len(rows)].T


def read(word, type):
    bits = int(type[1:])
    value = word % 2**bits
    return value - 2**bits if type[0] == "s" and value >> (bits - 1) else value


def bit_field(value, first, length, type):
    top, first, length = int(type[1:]) - 1, first & 255, length & 255
    sign = type[0] == "s" and length and value >> min(first + length - 1, top) & 1
    return sum((value >> (first + i) & 1 if i < length and first + i <= top else sign) << i for i in range(top + 1))


def with_field(field, value, first, length):
    for i in range(length & 255):
        at = (first & 255) + i
        value = value & ~(1 << at) | (field >> i & 1) << at
    return value


def permuted(low, high, selectors):
    source = (high << 32 | low).to_bytes(8, "little")
    picks = [selectors >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(255 * (source[p - 8] > 127) if p > 7 else source[p] for p in picks), "little")


def quotient(a, b):
    return math.trunc(Fraction(a, b))


def integer_cases():
    """Yield PTX, the type of its result, the types in which to read the inputs, and a function of those."""

    def case(name, type, function, sources=None, result=None):
        sources, result = sources or [type] * (function.__code__.co_argcount), result or type
        operands = ", ".join(f"{register(source)}{n}" for n, source in enumerate(sources))
        return (
            f"{name}.{type} {'%p0' if result == 'pred' else register(result) + '4'}, {operands}",
            result,
            sources,
            function,
        )

    for type in ("s16", "u16", "s32", "u32", "s64", "u64"):
        bits, two, r = int(type[1:]), [type] * 2, register(type)
        for name, function in {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul}.items():
            yield case(name, type, function, two)
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            yield case(f"setp.{name}", type, getattr(operator, name), two, "pred")
        yield case("min", type, min, two)
        yield case("max", type, max, two)
        yield case("mul.hi", type, lambda a, b, bits=bits: a * b >> bits, two)
        yield case("mad.lo", type, lambda a, b, c: a * b + c)
        yield case("mad.hi", type, lambda a, b, c, bits=bits: (a * b >> bits) + c, [type] * 3)
        yield case("shr", type, lambda a, n: a >> min(n, 99), [type, "u32"])
        odd = f"or.b{bits} {r}5, {r}1, 1;"
        yield f"{odd} div.{type} {r}4, {r}0, {r}5", type, two, lambda a, b: quotient(a, b | 1)
        yield f"{odd} rem.{type} {r}4, {r}0, {r}5", type, two, lambda a, b: a - (b | 1) * quotient(a, b | 1)
        for source in ("s8", "u8", "s16", "u32", "s32", "s64"):
            yield f"cvt.{type}.{source} {r}4, %d0", type, [source], int
        if type[0] == "s":
            yield case("neg", type, operator.neg, [type])
            yield case("abs", type, abs, [type])
        if bits < 64:
            wide = f"{type[0]}{2 * bits}"
            yield case("mul.wide", type, operator.mul, two, wide)
            yield case("mad.wide", type, lambda a, b, c: a * b + c, [*two, wide], wide)
        if bits > 16:
            yield case("bfe", type, lambda a, b, c, t=type: bit_field(a, b, c, t), [type, "u32", "u32"])
            yield case("bfind", type, lambda a: max(a, ~a).bit_length() - 1, result="u32")
    for type in ("b32", "b64"):
        bits, two = int(type[1:]), [type] * 2
        for name in ("and", "or", "xor"):
            yield case(name, type, getattr(operator, f"__{name}__"), two)
        yield case("not", type, lambda a: ~a)
        yield case("cnot", type, lambda a: a == 0)
        yield case("shl", type, lambda a, n: a << min(n, 99), [type, "u32"])
        yield case("popc", type, lambda a: a.bit_count(), result="u32")
        yield case("clz", type, lambda a, bits=bits: bits - a.bit_length(), [type], "u32")
        yield case("brev", type, lambda a, bits=bits: int(f"{a:0{bits}b}"[::-1], 2), [type])
        yield case("bfi", type, with_field, [*two, "u32", "u32"])
    yield case("bfind.shiftamt", "u64", lambda a: 64 - a.bit_length() if a else -1, result="u32")
    yield case("setp.lo", "u32", operator.lt, ["u32"] * 2, "pred")
    yield case("shf.l.wrap", "b32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32)
    yield case("shf.r.wrap", "b32", lambda a, b, n: (b << 32 | a) >> n % 32)
    yield case("shf.l.clamp", "b32", lambda a, b, n: (b << 32 | a) << min(n, 32) >> 32)
    yield case("shf.r.clamp", "b32", lambda a, b, n: (b << 32 | a) >> min(n, 32))
    yield case("prmt", "b32", permuted)
    yield "prmt.b32.f4e %w4, %w0, %w1, %w2", "b32", ["b32"] * 3, lambda a, b, c: (b << 32 | a) >> 8 * (c & 3)

    u32, u64 = ["u32"] * 4, ["u64"] * 4
    yield "lop3.b32 %w4, %w0, %w1, %w2, 0x1A", "u32", u32, lambda a, b, c, d: (a & b | c) ^ a
    yield "add.cc.u64 %d5, %d0, %d1; addc.u64 %d4, %d2, %d3", "u64", u64, lambda a, b, c, d: c + d + (a + b >> 64)
    yield "sub.cc.s64 %d5, %d0, %d1; subc.s64 %d4, %d2, %d3", "u64", u64, lambda a, b, c, d: c - d - (a < b)
    text = "add.cc.u32 %w5, %w0, %w1; addc.cc.u32 %w5, %w2, %w3; addc.u32 %w4, 0, 0"
    yield text, "u32", u32, lambda a, b, c, d: (c << 32 | a) + (d << 32 | b) >> 64
    text = "sub.cc.u32 %w5, %w0, %w1; subc.cc.u32 %w5, %w2, %w3; subc.u32 %w4, 0, 0"
    yield text, "u32", u32, lambda a, b, c, d: (c << 32 | a) - (d << 32 | b) >> 64
    text = "mad.lo.cc.u32 %w4, %w0, %w1, %w2; madc.hi.cc.u32 %w5, %w0, %w1, %w3; mov.b64 %d4, {%w4, %w5}"
    yield text, "u64", u32, lambda a, b, c, d: a * b + (d << 32 | c)
    yield "madc.lo.u32 %w4, %w0, 1, 0", "u32", u32, lambda a, b, c, d: a + (a * b + (d << 32 | c) >> 64)
    text = "{ .reg .b32 low; mov.b64 {low, %w5}, %d0; mov.b64 %d4, {%w5, low}; } mov.b64 {_, %w5}, %d0"
    yield text, "u64", u64, lambda a, b, c, d: a << 32 | a >> 32
    text = "setp.lt.u64 %p1, %d2, %d3; setp.lt.or.u64 %p0, %d0, %d1, !%p1"
    yield text, "pred", u64, lambda a, b, c, d: a < b or c >= d
    yield "not.pred %p0, %p1; @!%p1 mov.pred %p0, -1; xor.pred %p0, %p0, %p1", "pred", u64, lambda *_: True
    text = "st.local.v4.u16 [room+8], {%h0, %h1, %h2, %h3}; ld.local.v2.s32 {%d5, %d4}, [room+8]"
    yield text, "u64", ["u16"] * 3 + ["s16"], lambda a, b, c, d: d << 16 | c
    text = "cvta.local.u64 %d5, room; add.u64 %d5, %d5, 16; ld.s8 %d4, [%d5+-8]"
    yield text, "u64", ["s8"], int
    text = "and.b64 %d5, %d0, 3; mov.u64 %d4, table; add.u64 %d5, %d5, %d4; ld.const.u8 %w4, [%d5]"
    yield text, "u32", ["u2"], lambda a: [1, 2, 255, 0][a]
    yield "ld.global.nc.u32 %d4, [words+4]", "u64", [], lambda: 4000000000
    text = "and.b32 %w5, %w0, 1; jumps: .branchtargets even, odd; mov.u32 %w4, 5; brx.idx %w5, jumps;"
    yield f"{text} even: add.u32 %w4, %w4, 1; odd: add.u32 %w4, %w4, 2", "u32", ["u1"], lambda a: 8 - a


def test_integer_instructions():
    draw = random.Random(0)
    edges = [0, 1, 2, 7, 31, 32, 33, 63, 64, 255, 2**15, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
    rows = [[a, b, draw.choice(edges), draw.choice(edges)] for a, b in itertools.product(edges, edges)]
    rows += [[draw.getrandbits(draw.choice([5, 6, 64, 64])) for _ in range(4)] for _ in range(256)]
    cases = list(integer_cases())
    columns = execute([case[:2] for case in cases], np.array(rows, np.uint64))
    for (text, result, sources, function), found in zip(cases, columns, strict=True):
        modulus = 2 if result == "pred" else 2 ** int(result[1:])
        assert found.tolist() == [function(*map(read, row, sources)) % modulus for row in rows], text


def rounded(exact, mode, type=np.float64):
    """Step from the nearest float to its neighbour, if the mode is for the other side of the exact value."""
    near = type(float(exact))
    down, up = mode == "rm" or (mode == "rz" and exact > 0), mode == "rp" or (mode == "rz" and exact < 0)
    if (down and Fraction(float(near)) > exact) or (up and Fraction(float(near)) < exact):
        return np.nextafter(near, type(-math.inf if down else math.inf))
    return near


def check_floats(cases, rows):
    """Each function gets a row's floats. Its result is compared by repr, which tells -0.0 from 0.0."""
    columns = execute([case[:2] for case in cases], np.array(rows).view(np.uint64))
    for (text, type, function), words in zip(cases, columns, strict=True):
        if type[0] == "f":
            found = words.view(np.float64) if type == "f64" else words.astype(np.uint32).view(np.float32)
            assert [repr(float(value)) for value in found] == [repr(float(function(*row))) for row in rows], text
        else:
            modulus = 2 if type == "pred" else 2 ** int(type[1:])
            assert words.tolist() == [int(function(*row)) % modulus for row in rows], text


def test_float_instructions_round_as_they_say():
    draw = np.random.default_rng(0)
    rows = (draw.normal(size=(128, 4)) * 10.0 ** draw.integers(-6, 6, (128, 4))).tolist()
    exact = {
        "add": (2, operator.add), "sub": (2, operator.sub), "mul": (2, operator.mul), "div": (2, operator.truediv),
        "fma": (3, lambda a, b, c: a * b + c), "rcp": (1, lambda a: 1 / a),
    }  # fmt: skip

    def arithmetic(name, mode, type):
        (count, function), r, kind = exact[name], register(type), {"f32": np.float32, "f64": np.float64}[type]
        text = f"{name}.{mode}.{type} {r}4, " + ", ".join(f"{r}{n}" for n in range(count))
        return text, type, lambda *row: rounded(function(*(Fraction(float(kind(x))) for x in row[:count])), mode, kind)

    def conversions(mode):
        yield f"cvt.{mode}.f32.f64 %s4, %f0", "f32", lambda a, *_: rounded(Fraction(a), mode, np.float32)
        yield f"cvt.{mode}.f64.s64 %f4, %d0", "f64", lambda a, *_: rounded(signed(bits(a)), mode)
        yield f"cvt.{mode}.f64.u64 %f4, %d0", "f64", lambda a, *_: rounded(bits(a), mode)

    modes = "rn", "rz", "rm", "rp"
    cases = [arithmetic(*choice) for choice in itertools.product(exact, modes, ("f32", "f64"))]
    check_floats(cases + [case for mode in modes for case in conversions(mode)], rows)


def bits(value):
    return int.from_bytes(struct.pack("<d", value), "little")


def test_float_instructions_at_the_edges():
    edges = [0.0, -0.0, 0.5, 1.5, -2.5, 1e-40, 2.0**31, -(2.0**31) - 1, 2.0**63, -1e30, math.inf, -math.inf, math.nan]
    rows = [[a, b, 0.0, 0.0] for a, b in itertools.product(edges, edges)]
    wholes = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

    def comparisons(name):
        compare = getattr(operator, name)
        unordered = lambda a, b: math.isnan(a) or math.isnan(b)  # noqa: E731
        yield f"setp.{name}.f64 %p0, %f0, %f1", "pred", lambda a, b, *_: not unordered(a, b) and compare(a, b)
        yield f"setp.{name}u.f64 %p0, %f0, %f1", "pred", lambda a, b, *_: unordered(a, b) or compare(a, b)

    def to_integer(mode, type):
        limits = np.iinfo(f"{'i' if type[0] == 's' else 'u'}{int(type[1:]) // 8}")

        def convert(a, *_):
            return 1 << limits.bits - 1 if math.isnan(a) else min(max(float(wholes[mode](a)), limits.min), limits.max)

        return f"cvt.{mode}.{type}.f64 {register(type)}4, %f0", type, convert

    def pick(choose):
        ordered = lambda x: (x, math.copysign(1, x))  # noqa: E731
        return lambda a, b, *_: choose((x for x in (a, b) if not math.isnan(x)), key=ordered, default=math.nan)

    cases = [case for name in ("eq", "ne", "lt", "le", "gt", "ge") for case in comparisons(name)]
    cases += [to_integer(mode, type) for mode in wholes for type in ("s32", "u32", "s64", "u64")]
    cases += [(f"cvt.{mode}.f64.f64 %f4, %f0", "f64", lambda a, *_, f=f: f(a)) for mode, f in wholes.items()]
    cases += [
        ("min.f64 %f4, %f0, %f1", "f64", pick(min)),
        ("max.f64 %f4, %f0, %f1", "f64", pick(max)),
        ("neg.f64 %f4, %f0", "f64", lambda a, *_: -a),
        ("abs.f64 %f4, %f0", "f64", lambda a, *_: abs(a)),
        ("copysign.f64 %f4, %f0, %f1", "f64", lambda a, b, *_: math.copysign(b, a)),
        ("setp.nan.f64 %p0, %f0, %f1", "pred", lambda a, b, *_: math.isnan(a) or math.isnan(b)),
        ("testp.finite.f64 %p0, %f0", "pred", lambda a, *_: math.isfinite(a)),
        ("testp.infinite.f64 %p0, %f0", "pred", lambda a, *_: math.isinf(a)),
        ("cvt.sat.f32.f32 %s4, %s0", "f32", lambda a, *_: np.float32(min(a, 1)) if a > 0 else 0),
        ("mul.rn.ftz.f32 %s4, %s0, 0f40000000", "f32", lambda a, *_: 0 if a == 1e-40 else np.float32(2 * a)),
    ]
    check_floats(cases, rows)


@pytest.mark.parametrize(
    "text", ["bar.sync 1", "ld.acquire.gpu.u32 %w4, [%d0]", "add.sat.s32 %w4, %w0, %w1", "mul.f64 %f4, %f0, %f1",
             "mov.u32 %w4, %laneid", "add.u32 %w4, %w0", "atom.inc.u32 %w4, [%d0], 1", ".shared .b8 tile[]"],
)  # fmt: skip
def test_what_it_does_not_know_is_an_error(text):
    with pytest.raises(EngineError, match=r"does not know line \d+ of the PTX") as raised:
        translate(program([(text, "u32")]))
    assert text in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("div.u32 %w4, 1, %w0", "integer division by zero"),
        ("trap", "trap"),
        ("mov.u64 %d4, room; ld.global.u32 %w4, [%d4]", "illegal address"),
        ("ld.const.u32 %w4, [table+8]", "out of bounds"),
        ("ld.local.v4.u32 {%w1, %w2, %w3, %w4}, [room+4]", "misaligned"),
    ],
)
def test_an_instruction_faults_with_its_line(text, message):
    with pytest.raises(DeviceError, match=message) as raised:
        execute([(text, "u32")], np.zeros((1, 4), np.uint64))
    assert text in str(raised.value)
