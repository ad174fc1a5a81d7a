"""Splits expressions into features that look back over a key's rows, and what is then computed from those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.columns.column import Kind, kind_of
from streamgpu.core.time import parse_duration
from streamgpu.expr.api import Expr
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.identity import stable_name
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.expr.syntax import SEQUENTIAL, SyntaxNode, describe, walk
from streamgpu.expr.types import MAX_DECIMAL_DIGITS, NUMBERS, Family, family_of


@dataclass(frozen=True)
class Feature:
    """One rolling feature: a function of a key's earlier rows, such as `shift` or `rolling_mean`."""

    function: str
    """One of `SEQUENTIAL`."""
    stable_name: str
    input: Typed
    depth: int
    """How many features lie one inside another in `input`."""
    rows: int | None = None
    """The most rows that its window has, with the row itself."""
    span_us: int | None = None
    min_samples: int = 1
    ddof: int = 0
    alpha: float = 1.0
    adjust: bool = True
    with_peers: bool = False
    """Whether its window also has the later rows that tie with the row, as SQL's RANGE does."""

    @property
    def is_cumulative(self) -> bool:
        """Whether its window has all its key's rows so far."""
        return self.rows is None and self.span_us is None

    @property
    def picks_row(self) -> bool:
        """Whether its result is the value of one earlier row, which may then be of any type."""
        is_extreme = self.function in ("rolling_min", "rolling_max") and kind_of(self.type) is Kind.STRING
        return is_extreme or self.function in ("shift", "rolling_first", "rolling_last")

    @property
    def type(self) -> pa.DataType:
        return pa.int64() if self.function == "rolling_n_unique" else self.input.type


def split_features(exprs: Sequence[Expr], schema: pa.Schema) -> tuple[dict[str, Feature], pa.Schema, list[Expr]]:
    """Return the distinct features, named for their text; `schema` with them added; and the expressions over that."""
    features: dict[str, Feature] = {}
    names: dict[str, str] = {}
    rewritten: dict[SyntaxNode, SyntaxNode] = {}
    depths: dict[SyntaxNode, int] = {}
    for node in walk([expr._node for expr in exprs], lambda node: node.args):
        rewritten[node] = replace(node, args=tuple(rewritten[arg] for arg in node.args))
        depths[node] = max((depths[arg] for arg in node.args), default=0)
        if node.op not in SEQUENTIAL:
            continue
        stable, name = stable_name(node), describe(node)
        if stable not in names:
            while name in schema.names:
                name += "'"
            names[stable], features[name] = name, _feature(rewritten[node], stable, depths[node], schema)
            schema = schema.append(pa.field(name, features[name].type))
        rewritten[node] = SyntaxNode("col", options={"name": names[stable], "text": describe(node)})
        depths[node] += 1
    return features, schema, [Expr(rewritten[expr._node]) for expr in exprs]


def _feature(node: SyntaxNode, stable: str, depth: int, schema: pa.Schema) -> Feature:
    feature, options = Feature(node.op, stable, _values(node, schema), depth), node.options
    if node.op == "shift":
        return replace(feature, rows=options["n"] + 1)
    if node.op == "ewm_mean":
        return replace(feature, rows=1, alpha=options["alpha"], adjust=options["adjust"])
    size, ddof = options["window_size"], options.get("ddof", 0)  # SQL's UNBOUNDED PRECEDING has no size.
    feature = replace(feature, with_peers=options.get("with_peers", False))
    rows, span_us = (None, parse_duration(size, "window_size")) if isinstance(size, str) else (size, None)
    return replace(feature, rows=rows, span_us=span_us, min_samples=max(options["min_samples"], ddof + 1), ddof=ddof)


def _values(node: SyntaxNode, schema: pa.Schema) -> Typed:
    values = Expr(node.args[0])
    typed = resolve(values, schema)
    family = family_of(typed.type)
    if node.op in ("shift", "rolling_n_unique", "rolling_first", "rolling_last"):
        return typed
    if node.op == "rolling_count":
        return resolve(values.is_not_null().cast(pa.int64()), schema)
    if family is Family.DECIMAL and node.op in ("rolling_sum", "rolling_min", "rolling_max"):
        widest = pa.decimal128(MAX_DECIMAL_DIGITS, typed.type.scale)
        is_kept = node.op != "rolling_sum" and typed.type.precision <= MAX_DECIMAL_DIGITS
        return typed if is_kept else resolve(values.cast(widest), schema)
    if node.op in ("rolling_min", "rolling_max"):
        if kind_of(typed.type) is None:
            raise ExpressionError(f"`{describe(node)}` needs numbers, booleans, strings or times, not {typed.type}.")
        return resolve(values.cast(typed.type.value_type), schema) if pa.types.is_dictionary(typed.type) else typed
    if family not in (*NUMBERS, Family.BOOL):
        raise ExpressionError(f"`{describe(node)}` needs numbers or booleans, not {typed.type}.")
    type = pa.int64() if node.op == "rolling_sum" and family is not Family.FLOAT else pa.float64()
    return typed if typed.type == type else resolve(values.cast(type), schema)
