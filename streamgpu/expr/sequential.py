"""Expressions that look back over a key's earlier rows. They belong in `key_by(...).in_order().with_columns(...)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn, cast

from streamgpu.core.location import mistake
from streamgpu.core.time import Duration, format_duration, parse_duration
from streamgpu.expr.arguments import check
from streamgpu.expr.errors import ExpressionError

if TYPE_CHECKING:
    from streamgpu.expr.api import Expr

SEQUENTIAL = ("shift", "ewm_mean", *(f"rolling_{name}" for name in ("sum", "mean", "min", "max", "var", "std")))
_MAX_ROWS = 1 << 30


def _out_of_place(*_args: Any, **_options: Any) -> NoReturn:
    raise ExpressionError("it looks at earlier rows, so it belongs in key_by(...).in_order().with_columns(...)")


FUNCTIONS: dict[str, Callable[..., Any]] = dict.fromkeys(SEQUENTIAL, _out_of_place)


class Sequential:
    """Methods of `Expr`.

    A `window_size` is a number of rows or a duration, and ends with the row itself. A result is null until the window
    has `min_samples` values that are not null: by default all its rows, or one in a duration.
    """

    def shift(self, n: int = 1) -> Expr:
        """The value `n` rows earlier, or null."""
        return cast("Expr", self)._call("shift", n=_rows("n", n, 1))

    def rolling_sum(self, window_size: int | Duration, *, min_samples: int | None = None) -> Expr:
        return self._rolling("sum", window_size, min_samples)

    def rolling_mean(self, window_size: int | Duration, *, min_samples: int | None = None) -> Expr:
        return self._rolling("mean", window_size, min_samples)

    def rolling_min(self, window_size: int | Duration, *, min_samples: int | None = None) -> Expr:
        return self._rolling("min", window_size, min_samples)

    def rolling_max(self, window_size: int | Duration, *, min_samples: int | None = None) -> Expr:
        return self._rolling("max", window_size, min_samples)

    def rolling_var(self, window_size: int | Duration, *, min_samples: int | None = None, ddof: int = 1) -> Expr:
        return self._rolling("var", window_size, min_samples, ddof=_rows("ddof", ddof, 0))

    def rolling_std(self, window_size: int | Duration, *, min_samples: int | None = None, ddof: int = 1) -> Expr:
        return self._rolling("std", window_size, min_samples, ddof=_rows("ddof", ddof, 0))

    def ewm_mean(
        self,
        *,
        com: float | None = None,
        span: float | None = None,
        half_life: float | None = None,
        alpha: float | None = None,
        adjust: bool = True,
    ) -> Expr:
        """The exponentially weighted mean. Give one of the four measures of its decay, which is by row."""
        options = {"com": com, "span": span, "half_life": half_life, "alpha": alpha}
        given = [(name, value) for name, value in options.items() if value is not None]
        if len(given) != 1:
            raise mistake("ewm_mean() needs exactly one of com=, span=, half_life= and alpha=.")
        return cast("Expr", self)._call("ewm_mean", alpha=_alpha(*given[0]), adjust=check("adjust", adjust, bool))

    def _rolling(self, function: str, window_size: int | Duration, min_samples: int | None, **options: int) -> Expr:
        size: int | str
        if isinstance(window_size, str | timedelta):
            size, most, least = format_duration(parse_duration(window_size, "window_size")), _MAX_ROWS, 1
        else:
            size = most = least = _rows("window_size", window_size, 1)
        least = least if min_samples is None else _rows("min_samples", min_samples, 1, most)
        return cast("Expr", self)._call(f"rolling_{function}", window_size=size, min_samples=least, **options)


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
