"""String functions, in the kernel and on the host, against Python's `str` and `re`."""

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext

import pyarrow as pa
import pytest

from streamgpu.expr.api import col, lit, when
from tests.expr.harness import INF, INT_MAX, INT_MIN, NAN, Fails, check, fit, or_null, pairs, run, sees_nulls

pytestmark = pytest.mark.slow

BOOL, INT, TEXT = pa.bool_(), pa.int64(), pa.string()
WORDS = [
    "",
    "a",
    "ab",
    "b",
    "é",
    "naïve café",
    "a\0b",
    "😀 a.b",
    "abcdefgh",
    "abcdefghi",
    "abcdefgz",
    " Ab ab\n",
    "aab$",
]
s, t = col("s"), col("t")


def sliced(text, offset, length):
    start = offset + len(text) if offset < 0 else offset
    return text[max(start, 0) : max(start + max(length, 0), 0)]


def test_views_in_the_kernel(stream):
    data = pairs(s=pa.array(WORDS), t=pa.array(WORDS, pa.large_string()), n=pa.array([0, 2, -3, -20, INT_MAX, INT_MIN]))
    data = data.append_column("d", data["s"].dictionary_encode()).append_column("raw", data["s"].cast(pa.binary()))
    many = {f"word {n}" for n in range(3000)} | {"", "é", "abcdefgz"}
    cases = [
        (s == t, BOOL, lambda s, t: s == t),
        (s < t, BOOL, lambda s, t: s < t),
        (col("d") != "ab", BOOL, lambda d: d != "ab"),
        (col("raw") >= b"b", BOOL, lambda raw: raw >= b"b"),
        (s.str.len_bytes(), INT, lambda s: len(s.encode())),
        (s.str.len_chars(), INT, lambda s: len(s)),
        (s.str.starts_with(t), BOOL, lambda s, t: s.startswith(t)),
        (s.str.ends_with(t), BOOL, lambda s, t: s.endswith(t)),
        (s.str.contains("a.b", literal=True), BOOL, lambda s: "a.b" in s),
        (s.str.contains("ab"), BOOL, lambda s: "ab" in s),
        (s.str.contains("é"), BOOL, lambda s: "é" in s),
        (s.str.contains(""), BOOL, lambda s: True),
        (s.str.slice(col("n")), TEXT, lambda s, n: s[n:]),
        (s.str.slice(col("n"), 12), TEXT, lambda s, n: sliced(s, n, 12)),
        (t.str.slice(-4, col("n")), pa.large_string(), lambda t, n: sliced(t, -4, n)),
        (s.is_in(many), BOOL, lambda s: s in many),
        (s.is_in([]), BOOL, lambda s: False),
        (col("d").fill_null("none"), TEXT, sees_nulls(lambda d: "none" if d is None else d)),
        (
            when(s > "b").then(lit("")).otherwise(t),
            pa.large_string(),
            sees_nulls(lambda s, t: "" if (s or "") > "b" else t),
        ),
    ]
    assert check(stream, data, cases).on_host == []


def group(pattern, text, number):
    found = re.search(pattern, text)
    return found and found[number]


def test_general_string_work_on_the_host(stream):
    data = pairs(s=pa.array(WORDS), t=pa.array(["", "É"]))
    data = data.append_column("view", data["s"].cast(pa.string_view())).append_column(
        "d", data["s"].dictionary_encode()
    )
    cases = [
        (s + "-" + t, TEXT, lambda s, t: f"{s}-{t}"),
        (col("view").str.to_uppercase(), TEXT, lambda view: view.upper()),
        ((col("d") + t).str.to_lowercase().str.strip_chars(), TEXT, lambda d, t: (d + t).lower().strip()),
        (s.str.slice(1).str.to_uppercase().str.slice(1) + "!", TEXT, lambda s: s[2:].upper() + "!"),
        (s.str.strip_chars("aé"), TEXT, lambda s: s.strip("aé")),
        (s.str.contains(r"^a.*[b-h]\z"), BOOL, lambda s: bool(re.search(r"^a.*[b-h]\Z", s))),
        (s.str.replace(r"\Bb", "_"), TEXT, lambda s: re.sub(r"\Bb", "_", s, count=1)),
        (
            s.str.replace("(a)(?P<next>.)", r"${next}$1$$\$0"),
            TEXT,
            lambda s: re.sub("(a)(.)", r"\2\1$\\\g<0>", s, count=1),
        ),
        (s.str.replace_all("^a|(b)", "<$1>"), TEXT, lambda s: re.sub("^a|(b)", r"<\1>", s)),
        (s.str.replace(".", "$1", literal=True), TEXT, lambda s: s.replace(".", "$1", 1)),
        (s.str.replace_all("a", "", literal=True), TEXT, lambda s: s.replace("a", "")),
        (s.str.replace_all("", "-", literal=True), TEXT, lambda s: s.replace("", "-")),
        (s.str.extract(r"[(]?(a)\(?(b)?(c*)", 2), TEXT, lambda s: group(r"(a)(b)?(c*)", s, 2)),
        (s.str.extract(r"(?P<first>a)(?:b)?(c*)", 2), TEXT, lambda s: group(r"(a)b?(c*)", s, 2)),
        (s.str.extract("(b)c?", 0), TEXT, lambda s: group("(b)c?", s, 0)),
        (s.str.split("a"), pa.list_(TEXT), lambda s: s.split("a")),
        (s.str.split("a").is_null(), BOOL, sees_nulls(lambda s: s is None)),
    ]
    assert "view.str.to_uppercase()" in check(stream, data, cases).on_host


def read(convert, pattern, text):
    if not re.fullmatch(pattern, text, re.IGNORECASE):
        raise Fails
    return convert(text)


def decoded(raw):
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise Fails from None


def cents(value):
    with localcontext(prec=100):
        return fit(Decimal(value).quantize(Decimal("0.01"), ROUND_HALF_UP), Decimal("-999.99"), Decimal("999.99"))


def test_casts_from_and_to_text(stream):
    texts = ["0", "-12", "+007", "300", "1.5", "1.005", "-.5e1", "", "x", " 1", "0x10", "True", "nan", "-inf", "1000"]
    texts += [str(INT_MIN), str(2**63), str(2**64), "0" * 30 + "1", "9" * 50]
    floats = [1.0, -0.0, 0.1, 1e100, NAN, INF] * 4
    data = pa.record_batch(
        {
            "s": [*texts, None],
            "x": floats[:21],
            "raw": ["é€😀".encode(), b"\xff", None, b"\xed\xa0\x80", b"\xc0\x80", b"\xe2\x82", b""] * 3,
        }
    )
    integer, real = r"[+-]?\d+", r"[+-]?(\d+\.?\d*|\.\d+)(e\d+)?"
    cases = [
        (s.cast(int), INT, lambda s: fit(read(int, integer, s))),
        (
            s.cast(pa.uint64(), strict=False),
            pa.uint64(),
            lambda s: or_null(lambda: fit(read(int, integer, s), 0, 2**64 - 1)),
        ),
        (s.cast(float), pa.float64(), lambda s: read(float, f"{real}|nan|-inf", s)),
        (s.cast(bool), BOOL, lambda s: read(lambda s: s != "0", "true|0| 1", s)),
        (s.cast(pa.decimal128(5, 2)), pa.decimal128(5, 2), lambda s: read(cents, real, s)),
        (s.cast(int, strict=False).cast(str), TEXT, lambda s: or_null(lambda: str(fit(read(int, integer, s))))),
        (col("x").cast(str), TEXT, lambda x: str(x)),
        (col("raw").cast(str), TEXT, lambda raw: decoded(raw)),
    ]
    check(stream, data, cases)


def test_patterns_give_the_same_on_values_that_repeat(stream):
    data, s = pa.record_batch({"s": ["a=1", None, "b=", "none", "c=é"] * 300}), col("s")
    cases = [
        (s.str.extract("=(.*)"), TEXT, lambda s: s.partition("=")[2] if "=" in s else None),
        (s.str.replace("[ab]", "$0$0"), TEXT, lambda s: re.sub("[ab]", r"\g<0>\g<0>", s, count=1)),
    ]
    check(stream, data, cases)


def test_decimals_are_exact_on_the_host(stream):
    money, big = pa.decimal128(5, 2), pa.decimal128(38, 0)
    data = pairs(
        m=pa.array(map(Decimal, ["0.10", "-2.50", "999.99", "1.25"]), money),
        big=pa.array(map(Decimal, [3, -(10**37), 10**38 - 1]), big),
        n=pa.array([3, INT_MIN]),
    )
    m, n, most = col("m"), col("n"), 10**38 - 1
    wider = pa.decimal128(money.precision + 1, money.scale)
    cases = [
        (m * n + Decimal("0.005"), pa.decimal128(26, 3), lambda m, n: m * n + Decimal("0.005")),
        (col("big") * col("big"), big, lambda big: fit(big * big, -most, most)),
        (col("big") - n, big, lambda big, n: fit(big - n, -most, most)),
        (m / 2, pa.float64(), lambda m: float(m) / 2),
        (m == 0.1, BOOL, lambda m: m == Decimal("0.1")),
        (m < n, BOOL, lambda m, n: m < n),
        (m < col("big"), BOOL, lambda m, big: m < big),
        (m.is_in([1.25, Decimal("-2.5"), 10**9]), BOOL, lambda m: m in (1.25, -2.5)),
        (-m.abs(), money, lambda m: -abs(m)),
        (m.round(1), wider, lambda m: round(m, 1)),
        (m.floor(), wider, lambda m: Decimal(m.__floor__())),
        (m.cast(pa.int8()), pa.int8(), lambda m: fit(int(m), -128, 127)),
        (m.fill_null(0), money, sees_nulls(lambda m: m or Decimal(0))),
        (n.cast(money), money, lambda n: cents(n)),
    ]
    with localcontext(prec=100):
        check(stream, data, cases)


def test_lists_and_structs_can_be_chosen(stream):
    data = {"tags": [[1], None, []], "other": [[2], [3], None], "p": [{"x": 1}, None, {"x": 3}], "q": [{"x": 9}] * 3}
    chosen = {"tags": col("tags").fill_null(col("other")), "p": col("p").fill_null(col("q")), "no": col("p").is_null()}

    result = run(stream, data, chosen, {"tags": col("tags"), "x": col("p.x"), "no": col("no")})

    assert result.to_pydict() == {"tags": [[1], [3], []], "x": [1, 9, 3], "no": [False, True, False]}
