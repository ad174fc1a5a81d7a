"""Reads the checkpoints in which a running aggregate of updating input was stored as sums of signs.

There a row's sign is 1 or -1, by its `_op`. A count is the sum of its rows' signs, and a sum is that of its values
times their signs. Those are the same numbers as weights give, under other names. The digests of such results' formulas
are in the checkpoints of later steps too, so they stay as they were.
"""

from collections.abc import Iterable

import pyarrow as pa

from streamgpu.columns.batch import INSERT, OP
from streamgpu.expr.api import Expr, col, when
from streamgpu.expr.identity import identity, stable_name
from streamgpu.expr.syntax import SyntaxNode, describe
from streamgpu.operators.aggregate.functions import AggregateFunction
from streamgpu.operators.aggregate.stored_form import column_identity

_SIGN = when(col(OP) == INSERT).then(1).otherwise(-1)


class SignedSums:
    """The columns of signed sums from which an aggregation's accumulators can be restored."""

    def __init__(self, functions: Iterable[AggregateFunction]) -> None:
        self._names: dict[str, str] = {}
        """By the identity of a signed sum's column: the name that it has with weights."""
        for function in filter(_was_signed, functions):
            subject = function.read[0].stable_name if function.read else ""
            signs, products = (identity(stable_name(each._node)) for each in _terms(function))
            self._names[f"sum_low({signs})"] = f"count({subject})"
            if function.read:
                self._names |= {f"{word}({products})": f"{word}({subject})" for word in ("sum_low", "sum_high")}

    def names(self, stored: pa.Schema) -> list[str]:
        return [self._names.get(column_identity(name), name) for name in stored.names]

    def converted(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return stored groups with their signed sums renamed. Any other groups are returned as they are."""
        if (names := self.names(rows.schema)) == rows.schema.names:
            return rows
        columns = zip(names, rows.columns, strict=True)
        return pa.record_batch({name: c.view(pa.int64()) if name.startswith("count(") else c for name, c in columns})


def formula_of(function: AggregateFunction) -> SyntaxNode | None:
    """Return a function's result in terms of signed sums, each named as `AggregateSpec.formulas` names a function."""
    if function.call is None or not _was_signed(function):
        return None
    signs, products = (col(f"{describe(x.sum()._node)} {identity(stable_name(x._node))}") for x in _terms(function))
    count = signs.fill_null(0)
    total = when(count > 0).then(products)
    return {"count": count, "sum": total, "mean": total / count}[function.call.function]._node


def _was_signed(function: AggregateFunction) -> bool:
    call = function.call
    return call is not None and call.weighted and call.is_plain and function.member_table is None


def _terms(function: AggregateFunction) -> tuple[Expr, Expr]:
    """Return what was summed for the function's count, and for its total."""
    if not function.read:
        return _SIGN, _SIGN
    values = Expr(function.read[0].node)
    return when(values.is_not_null()).then(_SIGN), values.cast(int) * _SIGN
