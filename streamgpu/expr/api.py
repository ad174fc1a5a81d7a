"""The expressions that users write. Names and arguments are Polars', and so is where a string means a column."""

import builtins
import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

import pyarrow as pa

from streamgpu.core.location import mistake
from streamgpu.core.time import Duration, format_duration, parse_duration
from streamgpu.core.verbs import EXPRESSION_VERBS, no_such_verb
from streamgpu.expr.arguments import check, check_choice
from streamgpu.expr.constants import constant_of
from streamgpu.expr.syntax import CALENDAR_PERIOD, Interpolation, SyntaxNode, describe

_PYTHON_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_()}
_MAX_ROWS = 1 << 30


class _Methods:
    """The base of an expression and of its namespaces, which names our method for one of another library."""

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_verb(self, name, f"an expression has no .{name} here.", EXPRESSION_VERBS)


class StringFunctions(_Methods):
    """The functions under an expression's `.str`. Regular expressions are in RE2's syntax."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def len_bytes(self) -> "Expr":
        return self._call("str.len_bytes")

    def len_chars(self) -> "Expr":
        """The number of code points."""
        return self._call("str.len_chars")

    def starts_with(self, prefix: "str | Expr") -> "Expr":
        return self._call("str.starts_with", prefix)

    def ends_with(self, suffix: "str | Expr") -> "Expr":
        return self._call("str.ends_with", suffix)

    def contains(self, pattern: str, *, literal: bool = False) -> "Expr":
        return self._call("str.contains", pattern=check("pattern", pattern, str), literal=literal)

    def slice(self, offset: "int | Expr", length: "int | Expr | None" = None) -> "Expr":
        """In code points. A negative offset counts from the end; with no length, the rest is taken."""
        if isinstance(length, int) and length < 0:
            raise mistake(f"length={length} must be zero or more.")
        return self._call("str.slice", offset) if length is None else self._call("str.slice", offset, length)

    def to_lowercase(self) -> "Expr":
        return self._call("str.to_lowercase")

    def to_uppercase(self) -> "Expr":
        return self._call("str.to_uppercase")

    def strip_chars(self, characters: str | None = None) -> "Expr":
        """Remove these characters, or else whitespace, from both ends."""
        if characters is None:
            return self._call("str.strip_chars")
        return self._call("str.strip_chars", characters=check("characters", characters, str))

    def replace(self, pattern: str, value: str, *, literal: bool = False) -> "Expr":
        """Replace the first match. In `value`, `$1` or `${name}` is a group and `$$` a dollar sign."""
        pattern, value = check("pattern", pattern, str), check("value", value, str)
        return self._call("str.replace", pattern=pattern, value=value, literal=literal)

    def replace_all(self, pattern: str, value: str, *, literal: bool = False) -> "Expr":
        pattern, value = check("pattern", pattern, str), check("value", value, str)
        return self._call("str.replace_all", pattern=pattern, value=value, literal=literal)

    def extract(self, pattern: str, group_index: int = 1) -> "Expr":
        """A group of the first match, or null. Group 0 is the whole match."""
        pattern, group_index = check("pattern", pattern, str), int(check("group_index", group_index, int))
        return self._call("str.extract", pattern=pattern, group_index=group_index)

    def extract_groups(self, pattern: str) -> "Expr":
        """A struct of the first match's groups, by their names or else their numbers. With no match they are null."""
        return self._call("str.extract_groups", pattern=check("pattern", pattern, str))

    def json_decode(self, dtype: Any, *, strict: bool = True) -> "Expr":
        """Read JSON as an Arrow type, or a schema as a struct. With `strict=False`, what cannot be read is null."""
        dtype = pa.struct(dtype) if isinstance(dtype, pa.Schema) else _type(dtype)
        return self._call("str.json_decode", dtype=dtype, strict=bool(strict))

    def split(self, by: str) -> "Expr":
        """A list of the parts between occurrences of `by`, which is not a regular expression."""
        if not check("by", by, str):
            raise mistake("split needs a separator that is not empty.")
        return self._call("str.split", by=by)

    def to_datetime(
        self,
        format: str | None = None,
        *,
        time_unit: Literal["s", "ms", "us", "ns"] = "us",
        time_zone: str | None = None,
        strict: bool = True,
    ) -> "Expr":
        """Read a known spelling, or `format`. Text with no offset is a wall-clock time in `time_zone`, or in UTC."""
        return self._call(
            "str.to_datetime",
            format=None if format is None else check("format", format, str),
            time_unit=check_choice("time_unit", time_unit, ("s", "ms", "us", "ns")),
            time_zone=None if time_zone is None else check("time_zone", time_zone, str),
            strict=strict,
        )


class TimeFunctions(_Methods):
    """The functions under an expression's `.dt`. Fields are those of the wall clock in the timestamp's own zone."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def year(self) -> "Expr":
        return self._call("dt.year")

    def month(self) -> "Expr":
        return self._call("dt.month")

    def day(self) -> "Expr":
        return self._call("dt.day")

    def hour(self) -> "Expr":
        return self._call("dt.hour")

    def minute(self) -> "Expr":
        return self._call("dt.minute")

    def second(self) -> "Expr":
        return self._call("dt.second")

    def weekday(self) -> "Expr":
        """Monday is 1 and Sunday 7."""
        return self._call("dt.weekday")

    def ordinal_day(self) -> "Expr":
        """The day of the year, from 1."""
        return self._call("dt.ordinal_day")

    def date(self) -> "Expr":
        return self._call("dt.date")

    def truncate(self, every: Duration) -> "Expr":
        """Round down to a duration, or to months ("1mo"), quarters ("1q") or years ("1y"). Weeks start on Monday."""
        if not (isinstance(every, str) and CALENDAR_PERIOD.fullmatch(every)):
            every_us = parse_duration(every, "every")
            every = every.strip() if isinstance(every, str) else format_duration(every_us)
        return self._call("dt.truncate", every=every)

    def epoch(self, time_unit: Literal["ns", "us", "ms", "s", "d"] = "us") -> "Expr":
        """Whole units since 1970, rounded down: "ns", "us", "ms", "s" or "d"."""
        return self._call("dt.epoch", time_unit=check_choice("time_unit", time_unit, ("ns", "us", "ms", "s", "d")))

    def convert_time_zone(self, time_zone: str) -> "Expr":
        """The same instant, on another zone's clock."""
        return self._call("dt.convert_time_zone", time_zone=check("time_zone", time_zone, str))

    def replace_time_zone(self, time_zone: str | None) -> "Expr":
        """The same reading of the clock, in another zone or in none. Of a time that comes twice, the earlier."""
        zone = None if time_zone is None else check("time_zone", time_zone, str)
        return self._call("dt.replace_time_zone", time_zone=zone)

    def combine(self, time: Any) -> "Expr":
        """This date at a time of day, as a timestamp in microseconds."""
        return self._call("dt.combine", as_expr(time))

    def strftime(self, format: str) -> "Expr":
        return self._call("dt.strftime", format=check("format", format, str))


class ListFunctions(_Methods):
    """The functions under an expression's `.list`, for lists of any length and for vectors."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def len(self) -> "Expr":
        return self._call("list.len")

    def get(self, index: "int | Expr", *, null_on_oob: bool = False) -> "Expr":
        """An element. A negative index counts from the end. A list too short is an error, or else gives null."""
        if isinstance(index, Expr):
            return self._call("list.get", index, null_on_oob=bool(null_on_oob))
        if abs(check("index", index, int)) >= 1 << 62:
            raise mistake(f"index={index} is beyond any list.")
        return self._call("list.get", index=int(index), null_on_oob=bool(null_on_oob))

    def first(self) -> "Expr":
        """The first element, or null for an empty list."""
        return self._call("list.first")

    def last(self) -> "Expr":
        return self._call("list.last")

    def slice(self, offset: "int | Expr", length: "int | Expr | None" = None) -> "Expr":
        """A negative offset counts from the end; with no length, the rest is taken."""
        if isinstance(length, int) and length < 0:
            raise mistake(f"length={length} must be zero or more.")
        return self._call("list.slice", offset) if length is None else self._call("list.slice", offset, length)

    def head(self, n: "int | Expr" = 5) -> "Expr":
        return self.slice(0, n)

    def tail(self, n: "int | Expr" = 5) -> "Expr":
        if isinstance(n, int) and n < 0:
            raise mistake(f"n={n} must be zero or more.")
        return self._call("list.tail", n)

    def contains(self, item: Any) -> "Expr":
        """Whether an element equals `item`. A null equals a null here. A string is text, not a column's name."""
        return self._call("list.contains", item)

    def sum(self) -> "Expr":
        """The sum of the elements that are not null, which is 0 if there are none."""
        return self._call("list.sum")

    def mean(self) -> "Expr":
        return self._call("list.mean")

    def min(self) -> "Expr":
        return self._call("list.min")

    def max(self) -> "Expr":
        return self._call("list.max")

    def any(self) -> "Expr":
        return self._call("list.any")

    def all(self) -> "Expr":
        return self._call("list.all")

    def sort(self, *, descending: bool = False, nulls_last: bool = False) -> "Expr":
        return self._call("list.sort", descending=bool(descending), nulls_last=bool(nulls_last))

    def unique(self, *, maintain_order: bool = False) -> "Expr":
        """The first of each value. The order is always maintained."""
        return self._call("list.unique")

    def n_unique(self) -> "Expr":
        """The number of distinct elements, where null counts as one."""
        return self.unique().list.len()

    def reverse(self) -> "Expr":
        return self._call("list.reverse")

    def drop_nulls(self) -> "Expr":
        return self._call("list.drop_nulls")

    def join(self, separator: str, *, ignore_nulls: bool = True) -> "Expr":
        """One text of all the elements. Unless nulls are ignored, a list with one gives null."""
        return self._call("list.join", separator=check("separator", separator, str), ignore_nulls=bool(ignore_nulls))


class MapFunctions(_Methods):
    """The functions under an expression's `.map`. A string as a key is text, not a column's name."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def get(self, key: Any) -> "Expr":
        """The key's value, or null if the map does not have it."""
        return self._call("map.get", key)

    def contains_key(self, key: Any) -> "Expr":
        return self._call("map.contains_key", key)

    def keys(self) -> "Expr":
        return self._call("map.keys")

    def values(self) -> "Expr":
        return self._call("map.values")

    def len(self) -> "Expr":
        return self._call("map.len")


class StructFunctions(_Methods):
    """The functions under an expression's `.struct`."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def field(self, name: str) -> "Expr":
        """One field, under its own name. It is null where the struct is."""
        return self._call("struct.field", name=check("name", name, str))

    def __getitem__(self, name: str) -> "Expr":
        return self.field(name)


class Expr(_Methods):
    """An expression: a value for each row. Start with `col`, `lit`, `when`, `coalesce` or `count`."""

    __array_ufunc__ = None  # So that `np.float64(2) * expr` comes to `__rmul__`.

    def __init__(self, node: SyntaxNode) -> None:
        self._node = node

    def __repr__(self) -> builtins.str:
        return describe(self._node)

    def __bool__(self) -> NoReturn:
        raise mistake(
            f"`{self}` has a value for each row, so Python cannot take it as true or false. For `and`, `or` and `not`, "
            "use &, | and ~, with parentheses round each comparison: (a > 1) & (b < 2). For `1 < a < 2`, use "
            "a.is_between(1, 2); for `in`, a.is_in([...]); for `if`, sg.when(...).then(...)."
        )

    def _call(self, op: builtins.str, *others: Any, **options: Any) -> "Expr":
        return Expr(SyntaxNode(op, (self._node, *(lit(other)._node for other in others)), options))

    def _compare(self, op: builtins.str, other: Any) -> "Expr":
        if other is None:
            raise mistake(f"`{self} {op} None` would be null in every row. Use .is_null() or .is_not_null().")
        return self._call(op, other)

    def __add__(self, other: Any) -> "Expr":
        return self._call("+", other)

    def __radd__(self, other: Any) -> "Expr":
        return lit(other) + self

    def __sub__(self, other: Any) -> "Expr":
        return self._call("-", other)

    def __rsub__(self, other: Any) -> "Expr":
        return lit(other) - self

    def __mul__(self, other: Any) -> "Expr":
        return self._call("*", other)

    def __rmul__(self, other: Any) -> "Expr":
        return lit(other) * self

    def __truediv__(self, other: Any) -> "Expr":
        return self._call("/", other)

    def __rtruediv__(self, other: Any) -> "Expr":
        return lit(other) / self

    def __floordiv__(self, other: Any) -> "Expr":
        return self._call("//", other)

    def __rfloordiv__(self, other: Any) -> "Expr":
        return lit(other) // self

    def __mod__(self, other: Any) -> "Expr":
        return self._call("%", other)

    def __rmod__(self, other: Any) -> "Expr":
        return lit(other) % self

    def __pow__(self, other: Any) -> "Expr":
        return self.pow(other)

    def __rpow__(self, other: Any) -> "Expr":
        return as_expr(other).pow(self)

    def __and__(self, other: Any) -> "Expr":
        return self._call("&", other)

    def __rand__(self, other: Any) -> "Expr":
        return lit(other) & self

    def __or__(self, other: Any) -> "Expr":
        return self._call("|", other)

    def __ror__(self, other: Any) -> "Expr":
        return lit(other) | self

    def __xor__(self, other: Any) -> "Expr":
        return self._call("^", other)

    def __rxor__(self, other: Any) -> "Expr":
        return lit(other) ^ self

    def __neg__(self) -> "Expr":
        return self._call("negate")

    def __invert__(self) -> "Expr":
        return self._call("invert")

    def __abs__(self) -> "Expr":
        return self.abs()

    def __eq__(self, other: object) -> "Expr":  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: object) -> "Expr":  # type: ignore[override]
        return self._compare("!=", other)

    def __lt__(self, other: Any) -> "Expr":
        return self._compare("<", other)

    def __le__(self, other: Any) -> "Expr":
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> "Expr":
        return self._compare(">", other)

    def __ge__(self, other: Any) -> "Expr":
        return self._compare(">=", other)

    def alias(self, name: builtins.str) -> "Expr":
        """Name the output column."""
        return self._call("alias", name=check("name", name, str))

    def is_null(self) -> "Expr":
        return self._call("is_null")

    def is_not_null(self) -> "Expr":
        return self._call("is_not_null")

    def fill_null(self, value: Any) -> "Expr":
        return self._call("fill_null", value)

    def is_nan(self) -> "Expr":
        return self._call("is_nan")

    def is_in(self, other: Iterable[Any]) -> "Expr":
        """Whether it equals one of these plain values. Null gives null, and a None among them matches nothing."""
        if isinstance(other, str | bytes) or not isinstance(other, Iterable):
            raise mistake(f"is_in takes a collection of plain values, such as a list or a set, not {other!r}.")
        return self._call("is_in", values=tuple(map(constant_of, other)))

    def is_between(
        self, lower_bound: Any, upper_bound: Any, closed: Literal["both", "left", "right", "none"] = "both"
    ) -> "Expr":
        """`closed` is "both", "left", "right" or "none". A string as a bound is a column's name."""
        check_choice("closed", closed, ("both", "left", "right", "none"))
        low, high = as_expr(lower_bound), as_expr(upper_bound)
        above = self >= low if closed in ("both", "left") else self > low
        return above & (self <= high if closed in ("both", "right") else self < high)

    def cast(self, dtype: Any, *, strict: bool = True) -> "Expr":
        """Convert to an Arrow type, or to int, float, str or bool. With `strict=False`, what cannot be is null."""
        target = _type(dtype)
        return self._call("cast", dtype=target) if strict else self._call("cast", dtype=target, strict=False)

    def abs(self) -> "Expr":
        return self._call("abs")

    def sign(self) -> "Expr":
        return self._call("sign")

    def floor(self) -> "Expr":
        return self._call("floor")

    def ceil(self) -> "Expr":
        return self._call("ceil")

    def round(self, decimals: int = 0, mode: Literal["half_to_even", "half_away_from_zero"] = "half_to_even") -> "Expr":
        """`mode` is "half_to_even" or "half_away_from_zero"."""
        check_choice("mode", mode, ("half_to_even", "half_away_from_zero"))
        if check("decimals", decimals, int) < 0:
            raise mistake(f"decimals={decimals} must be zero or more.")
        return self._call("round", decimals=int(decimals), mode=mode)

    def clip(self, lower_bound: Any = None, upper_bound: Any = None) -> "Expr":
        """A bound that is None or null does not limit. A string as a bound is a column's name."""
        return self._call("clip", as_expr(lower_bound), as_expr(upper_bound))

    def pow(self, exponent: Any) -> "Expr":
        return self._call("**", as_expr(exponent))

    def sqrt(self) -> "Expr":
        return self._call("sqrt")

    def exp(self) -> "Expr":
        return self._call("exp")

    def log(self, base: Any = math.e) -> "Expr":
        return self._call("log") if isinstance(base, float) and base == math.e else self._call("log", as_expr(base))

    def log10(self) -> "Expr":
        return self._call("log10")

    def sin(self) -> "Expr":
        return self._call("sin")

    def cos(self) -> "Expr":
        return self._call("cos")

    def tan(self) -> "Expr":
        return self._call("tan")

    def sum(self) -> "Expr":
        return self._call("sum")

    def min(self) -> "Expr":
        return self._call("min")

    def max(self) -> "Expr":
        return self._call("max")

    def mean(self) -> "Expr":
        return self._call("mean")

    def count(self) -> "Expr":
        """The number of values that are not null."""
        return self._call("count")

    def var(self, ddof: int = 1) -> "Expr":
        """The variance, with the count less `ddof` as its divisor."""
        if check("ddof", ddof, int) < 0:
            raise mistake(f"ddof={ddof} must be zero or more.")
        return self._call("var", ddof=int(ddof))

    def std(self, ddof: int = 1) -> "Expr":
        """The standard deviation: the square root of `var`."""
        return self.var(ddof).sqrt()

    def first(self) -> "Expr":
        """The earliest value that is not null: by event time, and then by spout, partition and offset."""
        return self._call("first")

    def last(self) -> "Expr":
        """The latest value that is not null."""
        return self._call("last")

    def min_by(self, by: Any) -> "Expr":
        """The value in the row where `by` is least, or in the first such row. A string is a column's name."""
        return self._call("min_by", as_expr(by))

    def max_by(self, by: Any) -> "Expr":
        """The value in the row where `by` is largest, or in the first such row. A string is a column's name."""
        return self._call("max_by", as_expr(by))

    def n_unique(self) -> "Expr":
        """The number of distinct values that are not null. It keeps each of them."""
        return self._call("n_unique")

    def approx_n_unique(self) -> "Expr":
        """`n_unique` with a standard error of 0.8%, in bounded memory."""
        return self._call("approx_n_unique")

    def approx_quantile(self, quantile: float) -> "Expr":
        """The least value that has this share of the values at or below it, to within 1/128 of that value."""
        return self._call("approx_quantile", quantile=_share(quantile))

    def quantile(self, quantile: float, interpolation: Interpolation = "nearest") -> "Expr":
        """The value that is this share of the way through the sorted values, exactly. It keeps each distinct value.

        `interpolation` says what to give where that falls between two values.
        """
        check_choice("interpolation", interpolation, get_args(Interpolation))
        return self._call("quantile", quantile=_share(quantile), interpolation=interpolation)

    def median(self) -> "Expr":
        """The middle value, or the mean of the two in the middle, exactly. It keeps each distinct value."""
        return self._call("median")

    def any(self) -> "Expr":
        """Whether any of the booleans is true. Of no values it is false."""
        return self._call("any")

    def all(self) -> "Expr":
        """Whether none of the booleans is false. Of no values it is true."""
        return self._call("all")

    def implode(self) -> "Expr":
        """A list of the values in event order, nulls included."""
        return self._call("implode")

    def filter(self, predicate: Any) -> "Expr":
        """Give the aggregate that follows only the rows where `predicate` is true: `x.filter(x > 0).sum()`.

        After `count()`, it counts those rows.
        """
        return self._call("filter", as_expr(predicate))

    # The next methods look back over a key's earlier rows. They belong in `key_by(...).in_order().with_columns(...)`.

    def shift(self, n: int = 1) -> "Expr":
        """The value `n` rows earlier, or null."""
        return self._call("shift", n=_rows("n", n, 1))

    def rolling_sum(self, window_size: int | Duration, *, min_samples: int | None = None) -> "Expr":
        """The sum over a window of rows that ends with this row. The other `rolling_` methods take the same window.

        `window_size` is a number of rows or a duration. The result is null until the window has `min_samples` values
        that are not null: by default all its rows, or one in a duration.
        """
        return self._rolling("sum", window_size, min_samples)

    def rolling_count(self, window_size: int | Duration, *, min_samples: int = 1) -> "Expr":
        """How many values in the window are not null. It is itself null only until there are `min_samples` rows."""
        return self._rolling("count", window_size, min_samples)

    def rolling_n_unique(self, window_size: int | Duration, *, min_samples: int = 1) -> "Expr":
        """How many distinct values the window has, of any type, leaving out null. `min_samples` counts rows."""
        return self._rolling("n_unique", window_size, min_samples)

    def rolling_mean(self, window_size: int | Duration, *, min_samples: int | None = None) -> "Expr":
        return self._rolling("mean", window_size, min_samples)

    def rolling_min(self, window_size: int | Duration, *, min_samples: int | None = None) -> "Expr":
        return self._rolling("min", window_size, min_samples)

    def rolling_max(self, window_size: int | Duration, *, min_samples: int | None = None) -> "Expr":
        return self._rolling("max", window_size, min_samples)

    def rolling_var(self, window_size: int | Duration, *, min_samples: int | None = None, ddof: int = 1) -> "Expr":
        return self._rolling("var", window_size, min_samples, ddof=_rows("ddof", ddof, 0))

    def rolling_std(self, window_size: int | Duration, *, min_samples: int | None = None, ddof: int = 1) -> "Expr":
        return self._rolling("std", window_size, min_samples, ddof=_rows("ddof", ddof, 0))

    def ewm_mean(
        self,
        *,
        com: float | None = None,
        span: float | None = None,
        half_life: float | None = None,
        alpha: float | None = None,
        adjust: bool = True,
    ) -> "Expr":
        """The exponentially weighted mean. Give one of the four measures of its decay, which is by row."""
        options = {"com": com, "span": span, "half_life": half_life, "alpha": alpha}
        given = [(name, value) for name, value in options.items() if value is not None]
        if len(given) != 1:
            raise mistake("ewm_mean() needs exactly one of com=, span=, half_life= and alpha=.")
        return self._call("ewm_mean", alpha=_alpha(*given[0]), adjust=check("adjust", adjust, bool))

    def _rolling(
        self, function: builtins.str, window_size: int | Duration, min_samples: int | None, **options: int
    ) -> "Expr":
        size: int | str
        if isinstance(window_size, str | timedelta):
            size, most, least = format_duration(parse_duration(window_size, "window_size")), _MAX_ROWS, 1
        else:
            size = most = least = _rows("window_size", window_size, 1)
        least = least if min_samples is None else _rows("min_samples", min_samples, 1, most)
        return self._call(f"rolling_{function}", window_size=size, min_samples=least, **options)

    @property
    def list(self) -> ListFunctions:
        return ListFunctions(self)

    @property
    def map(self) -> MapFunctions:
        return MapFunctions(self)

    @property
    def struct(self) -> StructFunctions:
        return StructFunctions(self)

    @property
    def str(self) -> StringFunctions:
        return StringFunctions(self)

    @property
    def dt(self) -> TimeFunctions:
        return TimeFunctions(self)


class When:
    """A condition that waits for its `then`."""

    def __init__(self, earlier: tuple[SyntaxNode, ...], predicates: tuple[Any, ...]) -> None:
        if not predicates:
            raise mistake("when() needs a condition.")
        condition = as_expr(predicates[0])
        for predicate in predicates[1:]:
            condition &= as_expr(predicate)
        self._args = (*earlier, condition._node)

    def then(self, statement: Any) -> "Then":
        """The value where the condition is true. A string is a column's name: use `lit` for text."""
        return Then(SyntaxNode("when", (*self._args, _branch(statement), lit(None)._node)))


class Then(Expr):
    """A choice that may be continued. It is null where no condition is true, unless `otherwise` follows."""

    def when(self, *predicates: Any) -> When:
        return When(self._node.args[:-1], predicates)

    def otherwise(self, statement: Any) -> Expr:
        """The value where no condition is true. A string is a column's name: use `lit` for text."""
        return Expr(SyntaxNode("when", (*self._node.args[:-1], _branch(statement))))


def _branch(statement: Any) -> SyntaxNode:
    """A string is marked, since if it names no column then text was probably meant."""
    if isinstance(statement, str):
        return SyntaxNode("col", options={"name": statement, "bare": True})
    return lit(statement)._node


def col(name: str) -> Expr:
    """A column. "a.b" is field b of struct a, unless a column has that very name."""
    return Expr(SyntaxNode("col", options={"name": check("name", name, str)}))


def lit(value: Any, dtype: Any = None) -> Expr:
    """The same value in every row."""
    if isinstance(value, When):
        raise mistake("when(...) needs a .then(...) after it.")
    expr = value if isinstance(value, Expr) else Expr(SyntaxNode("lit", options={"constant": constant_of(value)}))
    return expr if dtype is None else expr.cast(dtype)


def when(*predicates: Any) -> When:
    """Start a choice: `when(a).then(x).when(b).then(y).otherwise(z)`. Several conditions must all be true."""
    return When((), predicates)


def coalesce(exprs: Any, *more_exprs: Any) -> Expr:
    """The first that is not null. A string is a column's name."""
    values = [*(exprs if isinstance(exprs, list | tuple) else [exprs]), *more_exprs]
    if not values:
        raise mistake("coalesce() needs at least one expression.")
    return Expr(SyntaxNode("coalesce", tuple(as_expr(value)._node for value in values)))


def struct(*exprs: Any, **named_exprs: Any) -> Expr:
    """A struct with a field for each expression. A string is a column's name."""
    given = [each for expr in exprs for each in (expr if isinstance(expr, list | tuple) else [expr])]
    fields = [*map(as_expr, given), *(as_expr(expr).alias(name) for name, expr in named_exprs.items())]
    if not fields:
        raise mistake("struct() needs at least one expression.")
    return Expr(SyntaxNode("struct", tuple(field._node for field in fields)))


def count() -> Expr:
    """The number of rows, in `aggregate`."""
    return Expr(SyntaxNode("count"))


def as_expr(value: Any) -> Expr:
    """A string is a column, and any other plain value a literal."""
    return col(value) if isinstance(value, str) else lit(value)


def _share(quantile: float) -> float:
    if isinstance(quantile, bool) or not isinstance(quantile, Real) or not 0 <= quantile <= 1:
        raise mistake(f"quantile={quantile!r} must be a number from 0 to 1, such as 0.99.")
    return float(quantile)


def _type(dtype: Any) -> pa.DataType:
    target = _PYTHON_TYPES.get(dtype) if isinstance(dtype, type) else dtype
    if not isinstance(target, pa.DataType):
        raise mistake(f"{dtype!r} is not a type. Give one such as pa.int32(), or int, float, str or bool.")
    return target


def _rows(name: str, value: int, least: int, most: int = _MAX_ROWS) -> int:
    if isinstance(value, bool) or not least <= check(name, value, int) <= most:
        raise mistake(f"{name}={value!r} must be a whole number from {least} to {most:,}.")
    return int(value)


def _alpha(name: str, value: Any) -> float:
    decays: dict[str, tuple[str, Callable[[float], float]]] = {
        "com": ("0 or more", lambda com: 1 / (1 + com) if com >= 0 else 0),
        "span": ("1 or more", lambda span: 2 / (1 + span) if span >= 1 else 0),
        "half_life": ("more than 0", lambda rows: -math.expm1(-math.log(2) / rows) if rows > 0 else 0),
        "alpha": ("more than 0 and at most 1", float),
    }
    allowed, to_alpha = decays[name]
    if not isinstance(value, Real) or not 0 < (alpha := to_alpha(float(value))) <= 1:
        raise mistake(f"{name}={value!r} must be a number, {allowed}.")
    return alpha
