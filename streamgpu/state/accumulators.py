"""What each aggregate keeps in a record, as fragments of kernel source that call `arithmetic` and `strings`.

In a fragment, `record` is the group's record, `{at}` the accumulator's first word, and `{count}` the number of
values that are not null. `{values}` is the input column, and `{0}`, `{1}` are the columns of the partial form. `weight`
is the row's `WEIGHT`.

Checkpoints hold the partial form, so the names, types and meanings of its parts must never change.
"""

from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.columns.column import Kind, kind_of
from streamgpu.core.errors import EngineError
from streamgpu.expr.terms import host_type
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.state.arithmetic import NO_PIVOT


@dataclass(frozen=True)
class AccumulatorWord:
    """One column of an accumulator's partial form, and the kernel source that reads it from a record."""

    name: str
    type: pa.DataType
    read: str = "record[{at}]"


@dataclass(frozen=True)
class Accumulator:
    """The words that an aggregate keeps in a record, and the kernel source that updates and merges them."""

    initial: tuple[int, ...]
    update: str
    """Adds one value that is not null."""
    parts: tuple[AccumulatorWord, ...]
    merge: str
    """Adds one row of the partial form whose count is not 0."""
    weighted: str | None = None
    """If it can take a row back exactly: adds a value `weight` times. Then `merge` must allow any count."""

    @property
    def holds_string(self) -> bool:
        return kind_of(self.parts[0].type) is Kind.STRING


@dataclass(frozen=True)
class AggregateFormula:
    """An aggregate's accumulator, and the kernel source that computes the result from it."""

    accumulator: Accumulator
    type: pa.DataType
    read: str
    valid: str | None = "{count} > 0"
    overflow: str | None = None


COUNT = Accumulator(
    (0,),
    "atomic_add(record, {at}, 1)",
    (AccumulatorWord("count", pa.int64(), "{count}"),),
    "atomic_add(record, {at}, {0}[row])",
    "atomic_add(record, {at}, weight)",
)


def flag(bit: int) -> Accumulator:
    """Return what takes the place of `COUNT` where only a count's being 0 matters. It is one bit of a shared word."""
    raise_flag = f"set_bits(record, {{at}}, 1 << {bit})"
    return Accumulator((0,), raise_flag, (replace(COUNT.parts[0], read=f"record[{{at}}] >> {bit} & 1"),), raise_flag)


def aggregate_of(function: str, type: pa.DataType | None, ddof: int) -> AggregateFormula:
    """`type` is the input's, and None for a count of rows."""
    if function == "count":
        return AggregateFormula(COUNT, pa.int64(), "record[{at}]", valid=None)
    kind = None if type is None else kind_of(type)
    unsigned = kind is Kind.INT and pa.types.is_uint64(getattr(type, "value_type", type))
    if kind is not None and function in ("min", "max"):
        return _string_extreme(function, type) if kind is Kind.STRING else _extreme(function, type, kind, unsigned)
    if kind is Kind.INT and function in ("sum", "mean", "sum_low", "sum_high"):
        return _integer_sum(function, unsigned)
    if kind is Kind.FLOAT and function in ("sum", "mean"):
        return _float_sum(function)
    if kind in (Kind.INT, Kind.FLOAT) and function in ("var", "steady_var"):
        return _variance(kind is Kind.FLOAT, unsigned, ddof, function == "steady_var")
    raise EngineError(f"there is no {function} of {type}")


def _integer_sum(function: str, unsigned: bool) -> AggregateFormula:
    high = "0" if unsigned else "{values}[row] >> 63"
    total = Accumulator(
        (0, 0),
        f"add_wide(record, {{at}}, {{values}}[row], {high})",
        (AccumulatorWord("sum_low", pa.uint64()), AccumulatorWord("sum_high", pa.int64(), "record[{at} + 1]")),
        "add_wide(record, {at}, {0}[row], {1}[row])",
        f"add_wide_times(record, {{at}}, {{values}}[row], {high}, weight)",
    )
    if function == "mean":
        return AggregateFormula(total, pa.float64(), "wide_mean(record, {at}, {count})")
    if function != "sum":
        return AggregateFormula(total, pa.int64(), "record[{at}]" if function == "sum_low" else "record[{at} + 1]")
    return AggregateFormula(total, pa.int64(), "record[{at}]", overflow="overflows(record, {at})")


def _float_sum(function: str) -> AggregateFormula:
    total = Accumulator(
        (0,),
        "add_float(record, {at}, {values}[row])",
        (AccumulatorWord("sum", pa.float64()),),
        "add_float(record, {at}, {0}[row])",
    )
    read = "quotient(record[{at}], {count})" if function == "mean" else "one_nan(record[{at}])"
    return AggregateFormula(total, pa.float64(), read)


def _extreme(function: str, type: pa.DataType, kind: Kind, unsigned: bool) -> AggregateFormula:
    """Keeps a rank: an int64 in the order of the values."""
    rank, value = "{}[row]", "record[{at}]"
    if kind is Kind.FLOAT:
        rank, value = f"float_rank(one_nan({rank}))", f"float_rank({value})"
    elif unsigned:
        rank, value = f"{rank} ^ INT_MIN", f"{value} ^ INT_MIN"
    extreme = Accumulator(
        (INT_MAX if function == "min" else INT_MIN,),
        f"keep_{function}(record, {{at}}, {rank.format('{values}')})",
        (AccumulatorWord(function, host_type(type), f"{value} if {{count}} else 0"),),
        f"keep_{function}(record, {{at}}, {rank.format('{0}')})",
    )
    return AggregateFormula(extreme, type, value)


def _string_extreme(function: str, type: pa.DataType) -> AggregateFormula:
    sign = -1 if function == "min" else 1
    extreme = Accumulator(
        (0,),
        f"keep_string(record, {{at}}, {sign}, {{values}}, row, rows, loans)",
        (AccumulatorWord(function, host_type(type)),),
        f"keep_string(record, {{at}}, {sign}, {{0}}, row, rows, loans)",
    )
    return AggregateFormula(extreme, type, "record[{at}]")


def _variance(floats: bool, unsigned: bool, ddof: int, steady: bool) -> AggregateFormula:
    """The partial form gives the mean as a pivot and a distance, which together are more exact than one float.

    If `steady`, it gives the sums themselves. A result then keeps its bits through a restore, as a retraction must.
    """
    distance = "float_distance" if floats else "int_distance"
    flip = " ^ INT_MIN" if unsigned else ""
    pivot_type = pa.float64() if floats else pa.uint64() if unsigned else pa.int64()
    moments = Accumulator(
        (NO_PIVOT, 0, 0, 0, 0),
        f"add_moments(record, {{at}}, 1, {distance}(record, {{at}}, {{values}}[row]{flip}), 0.0)",
        (
            AccumulatorWord("pivot", pivot_type, f"record[{{at}}]{flip} if {{count}} else 0"),
            AccumulatorWord("mean_distance", pa.float64(), "float_bits(mean_distance(record, {at}, {count}))"),
            AccumulatorWord("spread", pa.float64(), "spread_of(record, {at}, {count})"),
        ),
        f"add_moments(record, {{at}}, {{count}}, {distance}(record, {{at}}, {{0}}[row]{flip}) "
        "+ float_from_bits({1}[row]), float_from_bits({2}[row]))",
    )
    if steady:
        sums = (
            AccumulatorWord("distances", pa.float64(), "distances_of(record, {at})"),
            AccumulatorWord("squares", pa.float64(), "squares_of(record, {at})"),
        )
        merge = (
            f"add_sums(record, {{at}}, {{count}}, {distance}(record, {{at}}, {{0}}[row]{flip}), {{1}}[row], {{2}}[row])"
        )
        moments = replace(moments, parts=(moments.parts[0], *sums), merge=merge)
    read = f"quotient(spread_of(record, {{at}}, {{count}}), {{count}} - {ddof})"
    return AggregateFormula(moments, pa.float64(), read, valid=f"{{count}} > {max(ddof, 0)}")
