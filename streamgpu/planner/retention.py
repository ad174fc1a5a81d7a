"""Says which steps keep state that no watermark frees, so that it grows for as long as new keys or rows come."""

from streamgpu.operators.aggregate.spec import AggregateSpec
from streamgpu.operators.buffering.base import BufferingSpec
from streamgpu.operators.changes.retractions import Retractions
from streamgpu.operators.join.asof import AsOf
from streamgpu.operators.join.stream_join import Join
from streamgpu.operators.join.updating_join import ChangelogJoin
from streamgpu.operators.patterns.spec import Match
from streamgpu.operators.ranking.top_k import Top
from streamgpu.operators.ranking.updating import UpdatingTop
from streamgpu.operators.spec import OperatorSpec, Use


def kept_for_ever(spec: OperatorSpec, use: Use) -> str | None:
    """Return what the step keeps so, or None if that is nothing, or is of a fixed size."""
    if isinstance(spec, AggregateSpec):
        return _of_aggregate(spec)
    if isinstance(spec, AsOf):
        is_kept = spec.tolerance_us is None and not spec.forward and spec.right.keys
        return "the latest right row of every key" if is_kept else None
    if not isinstance(spec, BufferingSpec):
        return None
    if not (lasting := [table for table in spec.tables(use).values() if table.due is None]):
        return None
    match spec:
        case Join(right_is_table=True):
            return "every row of the right side"
        case Join():
            return "every row of both sides"
        case ChangelogJoin():
            return "every row of both sides that has not been retracted"
        case UpdatingTop() | Retractions():
            return "every row that has not been retracted"
        case Match():
            return "the partial match of every key" if spec.source.keys else None
        case Top():
            return f"the {'best rows' if spec.by else 'last row'} of every key" if spec.source.keys else None
    return "an entry for every key" if any(table.keys for table in lasting) else None


def _of_aggregate(spec: AggregateSpec) -> str | None:
    trigger, keys, functions, *_ = spec.definition
    if trigger.revised:
        return "every window that has a row"
    if trigger.window is not None or trigger.ttl_us is not None:
        return None
    if any(function.member_table for function in functions) and not keys:
        return "the values that its aggregates need"
    return "a result for every key" if keys else None
