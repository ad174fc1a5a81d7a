"""The oracle of a udf is the same function, run by Python."""

import linecache
import math
import subprocess
import sys

import cloudpickle
import pyarrow as pa
import pytest

from streamgpu.core.errors import DataError, TopologyError
from streamgpu.devices.cpu import HOST
from streamgpu.expr.api import col, when
from streamgpu.expr.resolve import resolve
from streamgpu.expr.udf.api import udf
from tests.expr.harness import INF, INT_MAX, INT_MIN, NAN, Fails, check, fit, pairs, program_of, run, sees_nulls

INT, FLOAT, BOOL, TEXT = pa.int64(), pa.float64(), pa.bool_(), pa.string()
WEIGHTS = (0.5, -2, 4.25)
LABELS = ["low", "médium", ""]


def python(function, *errors):
    """What the function gives in Python, where a zero divisor is null and these errors fail the row."""

    def call(*args):
        try:
            result = function(*args)
        except ZeroDivisionError:
            return None
        except errors:
            raise Fails from None
        return fit(result) if type(result) is int else result

    return call


@udf
def product(a: int, b: int) -> int:
    return a * b


@udf
def quotient(a: int, b: int) -> int:
    return a // b


@udf
def shifted(a: int, b: int) -> int:
    if b > 70:
        raise ValueError("too far")
    return a << b if a % 2 else ~a >> b


@udf
def divisor(a: int, b: int) -> int:
    """Euclid's."""
    while b:
        a, b = b, a % b
    return abs(a)


@udf
def first_known(a: int | None, b: int | None = None) -> int | None:
    best = a
    if best is None or best == b:
        best = b or None
    return best


@udf
def nested(a: int, b: int) -> bool:
    result = quotient(b=b, a=a)
    return result is not None and -3 <= result < 3 and a not in (0, 7)


def test_integers_follow_python_with_the_rules_for_overflow_null_and_division(stream):
    values = pa.array([INT_MIN, -7, -1, 0, 1, 2, 7, 63, 64, 1 << 32, INT_MAX])
    a, b = col("a"), col("b")

    def checked_nested(a, b):
        return b != 0 and -3 <= fit(a // b) < 3 and a not in (0, 7)

    check(
        stream,
        pairs(a=values, b=values),
        [
            (product(a, b), INT, lambda a, b: python(product)(a, b)),
            (quotient("a", "b"), INT, lambda a, b: python(quotient)(a, b)),
            (shifted(a, b), INT, lambda a, b: python(shifted, ValueError)(a, b)),
            (divisor(a, b), INT, lambda a, b: python(divisor)(a, b)),
            (first_known(a, b), INT, sees_nulls(lambda a, b: first_known(a, b))),
            (nested(a, b), BOOL, checked_nested),
        ],
    )


@udf
def series(x: float, n: int) -> float:
    total = 0
    for i in range(n % 5, -1, -1):
        if i == 3:
            continue
        total += max(x, -1) * i
    for weight in WEIGHTS:
        total = total * weight + WEIGHTS[n % len(WEIGHTS) - 1]
    return total


@udf
def ordered(x: float, n: int) -> int:
    return (n < x) + 2 * (x <= n) + 4 * (n != x) + 8 * math.isnan(x) + 16 * (x == float("inf"))


@udf
def whole(x: float) -> int:
    return round(x) - math.floor(x) + (math.ceil(x) > int(x))


@udf
def waves(x: float) -> float:
    if not math.isfinite(x) or abs(x) > 10:
        return math.copysign(1, x)
    small = x / 20
    total = math.sin(x) + math.cos(x) + math.tan(small) + math.asin(small) + math.acos(small) + math.atan(x)
    total += math.sinh(small) + math.cosh(small) + math.tanh(x) + math.erf(x) + math.expm1(small) + math.log1p(small)
    total += math.atan2(x, 2) + math.hypot(x, 3) + math.log(x * x + 2, 3) + math.log2(11 + x) + math.log10(11 + x)
    return total + math.sqrt(x**2) + 2**x + math.exp(x) + math.radians(x) + math.fmod(x, 2) + x // 2 + x % math.pi


def test_floats_follow_python(stream):
    data = pairs(x=pa.array([-INF, -2.5, -0.0, 0.5, 1.5, 3.0, 2.0**53, 1e30, INF, NAN]), n=pa.array([3, 4, 2**53 + 1]))
    x, n = col("x"), col("n")

    def checked_whole(x):
        if not abs(x) < 2.0**63:
            raise Fails
        return whole(x)

    check(
        stream,
        data,
        [
            (series(x, n), FLOAT, lambda x, n: series(x, n)),
            (ordered(x, n), INT, lambda x, n: ordered(x, n)),
            (whole(x), INT, checked_whole),
            (waves(x), FLOAT, lambda x: waves(x)),
        ],
        rel=1e-14,
    )


@udf
def label(s: str, n: int) -> str | None:
    if s.startswith("né") or s > "z":
        return s[n:-1]
    if "b" in s:
        return s[n]
    if s:
        return LABELS[n]
    return None


@udf
def measure(s: str, part: str) -> int:
    total = 0
    for char in s:
        if char == " ":
            break
        total += ord(char)
    return total + 1_000_000 * s.count(part) + 10_000_000 * s.find(part) + 100_000_000 * len(s)


def test_strings_follow_python(stream):
    data = pairs(s=pa.array(["", "aaa b", "né€😀aa", "€x", "abc"]), n=pa.array([-9, -2, 0, 1, 2, 3]))
    check(
        stream,
        data,
        [
            (label(col("s"), col("n")), TEXT, lambda s, n: python(label, IndexError)(s, n)),
            (measure(col("s"), "aa"), INT, lambda s: measure(s, "aa")),
        ],
    )


@udf
def steps(n: int) -> int:
    count = 0
    while True:
        if n == 1:
            return count
        n = 3 * n + 1 if n % 2 else n // 2
        count += 1


@pytest.mark.slow
def test_a_loop_runs_only_in_rows_that_need_it_and_never_for_ever():
    data = {"n": [27, None] + [0] * 100_000}
    guarded = when(col("n") > 0).then(steps(col("n"))).otherwise(-1)
    assert run(HOST, data, {"steps": guarded})["steps"].to_pylist()[:3] == [111, -1, -1]
    with pytest.raises(
        DataError, match=r"`steps\(n\)` has looped 10,000,000 times in one row at test_udf.py:\d+.* n = 0"
    ):
        run(HOST, data, {"steps": steps(col("n"))})


def test_it_is_fused_with_its_neighbours_and_an_error_names_column_line_and_row():
    data = pa.record_batch({"a": [3, INT_MAX, INT_MAX - 1]})
    steps = col("a") != INT_MAX, {"twice": product(col("a"), 2) + 1}
    program = program_of(data.schema, *steps)
    assert (len(program.kernels()), program.on_host) == (1, [])
    line = product.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(DataError) as caught:
        run(HOST, data, *steps)
    assert str(caught.value).endswith(
        f'column "twice": `product(a, 2)` overflows 64 bits at test_udf.py:{line}. The row has a = {INT_MAX - 1}.'
    )


def cell(source, name="<cell-1>"):
    """Run source as a notebook does: it is in no file, but in `linecache`."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"udf": udf, "math": math, "__name__": "__main__"}
    exec(compile(source, name, "exec"), scope)
    return scope["f"]


DOUBLE = "@udf\ndef f(a: int) -> int:\n    return a * FACTOR\n\nFACTOR = 2\n"


def test_it_works_from_a_cell_and_after_cloudpickle_with_no_source_at_hand():
    function = cell(DOUBLE)
    typed = resolve(function(col("a")), pa.schema({"a": INT}))
    shipped = cloudpickle.dumps((function, function(col("a")), typed))
    del linecache.cache["<cell-1>"]
    function, expr, typed_again = cloudpickle.loads(shipped)
    for each in (function(col("a")), expr):
        assert run(HOST, {"a": [21]}, {"b": each})["b"].to_pylist() == [42]
    assert typed_again.stable_name == typed.stable_name


@pytest.mark.slow
def test_it_works_from_a_command_line():
    script = f"import streamgpu as sg\nfrom streamgpu.expr.udf.api import udf\n{DOUBLE}print(f(sg.col('a')))"
    assert subprocess.run([sys.executable, "-c", script, "x"], capture_output=True, text=True).stdout == "f(a)\n"


def test_a_checkpoint_knows_it_by_its_code_and_constants():
    def name(source):
        return resolve(cell(source)(col("a")), pa.schema({"a": INT})).stable_name

    assert name(DOUBLE) == name("\n\n" + DOUBLE.replace("    return", '    """Twice."""\n    return'))
    assert len({name(DOUBLE), name(DOUBLE.replace("= 2", "= 3")), name(DOUBLE.replace("*", "+"))}) == 3


def test_two_closures_of_one_name_share_a_kernel():
    def adding(amount):
        @udf
        def add(a: int) -> int:
            return a + amount

        return add(col("a"))

    assert run(HOST, {"a": [1]}, {"x": adding(1), "y": adding(2)}).to_pylist() == [{"x": 2, "y": 3}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("print(a)", "it calls `print`, which a kernel cannot run"),
        ("return [a][0]", r"`\[a\]` is not an int"),
        ("return a / 2", "it returns float here, but is declared to return int"),
        ("return f(a - 1)", "`f` calls itself"),
        ("return b", "`b` is not defined"),
        ("a = 'x'", "`a` would be both int and str"),
        ("return len('x' + 'y')", "A udf makes no new strings"),
        ("return a.bit_length()", r"it calls .bit_length\(\)"),
        ("return math.sqrt(a, a)", "`math.sqrt` does not take these arguments"),
        ("return math.sqr(a)", "`math.sqr` is not defined"),
        ("return a * 99999999999999999999", "does not fit in 64 bits"),
        ("import os", "a kernel has no `import` statement"),
        ("c += 1", "`c` may have no value here"),
        ("for c in a: pass", "`for` goes over a range"),
    ],
)
def test_code_that_cannot_be_compiled_is_refused_at_its_line(line, message):
    function = cell(f"@udf\ndef f(a: int) -> int:\n    {line}\n")
    with pytest.raises(TopologyError, match=f'udf "f" cannot be compiled: .*{message}') as caught:
        function(col("a"))
    assert str(caught.value).endswith(f"\n  <cell-1>:3  {line}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@udf\ndef f(a) -> int: return a", 'parameter "a" of udf "f" has no type'),
        ("@udf\ndef f(a: int): return a", 'the result of udf "f" has no type'),
        ("@udf\ndef f(a: list[int]) -> int: return 1", r"has the type list\[int\]"),
        ("@udf\ndef f(*a: int) -> int: return 1", "must have a name and a type"),
        ("@udf\ndef f(a: int) -> int: yield a", "cannot yield"),
        ("f = udf(lambda a: a)", "needs a function written with `def`"),
        ("exec('@udf\\ndef f(a: int) -> int: return a')", "Define it in a file or in a notebook's cell"),
    ],
)
def test_a_bad_definition_is_refused(source, message):
    with pytest.raises(TopologyError, match=message):
        cell(source)


def test_arguments_of_the_wrong_type_or_number_are_refused():
    with pytest.raises(TopologyError, match='parameter "b" is int, but is given double'):
        resolve(product(1, col("x")), pa.schema({"x": FLOAT}))
    with pytest.raises(TopologyError, match="missing a required argument: 'b'"):
        product(col("x"))


MANY_LABELS = (*map(str, range(10_000)), "x" * 300)


@udf
def label_of(n: int) -> str:
    return MANY_LABELS[n]


def test_a_batch_is_bounded_by_a_udfs_longest_string_and_not_by_its_whole_table():
    assert program_of(pa.schema({"n": INT}), {"label": label_of(col("n"))}).added_bytes == 300
