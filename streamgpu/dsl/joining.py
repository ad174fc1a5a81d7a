"""The fluent calls for joins. `self` is a `Stream`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, cast

import pyarrow as pa

from streamgpu.core.location import mistake
from streamgpu.core.spout import Spout
from streamgpu.core.time import Duration
from streamgpu.dsl.joins import Joiner, interval_us
from streamgpu.dsl.nodes import automatic_name
from streamgpu.dsl.sides import Columns, per_side
from streamgpu.expr.arguments import check_choice
from streamgpu.operators.windows import Window

if TYPE_CHECKING:
    from streamgpu.dsl.stream import Stream

_ON = "on", "left_on", "right_on"


class Joining:
    """Methods of `Stream`."""

    def join(
        self,
        other: Stream | pa.Table | pa.RecordBatch | Spout,
        on: Columns | None = None,
        how: Literal["inner", "left", "full"] = "inner",
        *,
        left_on: Columns | None = None,
        right_on: Columns | None = None,
        suffix: str = "_right",
        within: Duration | None = None,
        between: tuple[Duration, Duration] | None = None,
        window: Window | None = None,
        unbounded: bool = False,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> Stream:
        """Pair each row with those of `other` that have equal keys. A null key matches nothing.

        `other` may be a table to look rows up in: a pyarrow table or a data frame, a bounded spout, or a
        `KafkaSpout`, whose messages replace and delete one another by their key.

        Or it is a stream, and then two rows match only if they are at most `within` apart, or the right one is later
        by an amount `between` two durations (which may be negative), or they are in the same `window`. With none of
        these every row is kept, which on an unbounded stream needs `unbounded=True`; but a bounded stream with no event
        time serves as a table.
        """
        stream = cast("Stream", self)
        how_ = check_choice("how", how, ("inner", "left", "full"))
        joiner = Joiner(stream, automatic_name(stream._graph, "join"), how_, suffix, parallelism, device)
        keys = per_side(joiner.who, _ON, on, left_on, right_on)
        if keys[0] is None:
            raise mistake(f"{joiner.who} needs the keys to match: on=, or left_on= and right_on=.")
        options = {"within": within, "between": between, "window": window}
        bounds = [f"{name}=" for name, value in options.items() if value is not None]
        if len(bounds) > 1:
            raise mistake(f"{joiner.who} has {' and '.join(bounds)}. Give one.")
        if isinstance(other, Joining):
            return joiner.streams(cast("Stream", other), keys, interval_us(within, between), window, unbounded)
        if not isinstance(other, Spout) and not hasattr(other, "__arrow_c_stream__"):
            raise mistake(f"{joiner.who} joins a stream, a pyarrow table or a spout, not {type(other).__name__}.")
        if bounds:
            raise mistake(
                f"{joiner.who} has {bounds[0]}, but a table has no time. Make it a stream with topology.spout()."
            )
        return joiner.lookup(other if isinstance(other, Spout) else pa.table(other), keys)

    def join_asof(
        self,
        other: Stream,
        *,
        on: str | None = None,
        left_on: str | None = None,
        right_on: str | None = None,
        by: Columns | None = None,
        by_left: Columns | None = None,
        by_right: Columns | None = None,
        strategy: Literal["backward", "forward"] = "backward",
        tolerance: Duration | None = None,
        how: Literal["left", "inner"] = "left",
        suffix: str = "_right",
        unbounded: bool = False,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> Stream:
        """Give each row the last row of `other` that is no later, has equal keys `by`, and is within `tolerance`.

        With `strategy="forward"` it is the first that is no earlier. The search is by event time, so `on` may only
        name the column that holds it. With no `tolerance`, keys on an unbounded stream need `unbounded=True`.
        """
        stream = cast("Stream", self)
        how_ = check_choice("how", how, ("left", "inner"))
        joiner = Joiner(stream, automatic_name(stream._graph, "join_asof"), how_, suffix, parallelism, device)
        if not isinstance(other, Joining):
            raise mistake(
                f"{joiner.who} needs a stream with event time, not {type(other).__name__}. Make one with "
                "topology.spout(..., event_time=...)."
            )
        times = per_side(joiner.who, _ON, on, left_on, right_on)
        keys = per_side(joiner.who, ("by", "by_left", "by_right"), by, by_left, by_right)
        forward = check_choice("strategy", strategy, ("backward", "forward")) == "forward"
        return joiner.as_of(other, times, keys, forward, tolerance, unbounded)
