"""Derives a node's `TimeAttribute` from those of its inputs, and refuses a stream that lacks the time a bolt needs."""

from streamgpu.columns.batch import Path
from streamgpu.core.location import mistake
from streamgpu.operators.patterns.references import MATCH_TIME
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import Node, Port, TimeAttribute
from streamgpu.planner.logical import (
    Aggregate,
    ApplyChanges,
    AsOfJoin,
    Deduplicate,
    EquiJoin,
    LookupJoin,
    PatternMatch,
    Process,
    Read,
    RegularJoin,
    RollingFeatures,
    Select,
    TopN,
    Union,
    UpdatingJoin,
    Where,
)


def derive_time(node: Node) -> TimeAttribute:
    step = node.step
    if isinstance(step, Read):
        time, bounded = step.time, step.spout.bounded
        is_lost = time is None or (time.max_delay_us is None and not bounded)
        columns = frozenset([time.source.path] if time and time.source.path else [])
        return TimeAttribute(Port(node) if is_lost else None, columns, bounded, bounded and not time, bool(time))
    lost_at = next(filter(None, (edge.source.time.lost_at for edge in reversed(node.timed_inputs))), None)
    inputs = [edge.source.time for edge in node.inputs]
    updating, stamped = Port(node).is_updating, _is_stamped(node)
    # These give each change the time at which it happens. Other steps have no time to give, if they keep none.
    gives_time = isinstance(step, Aggregate) or (isinstance(step, TopN) and step.ttl_us is not None)
    keeps_no_time = updating and node.is_stateful and not stamped and not gives_time
    drops_time = (isinstance(step, BatchFunction) and not step.one_to_one) or (keeps_no_time and lost_at is None)
    return TimeAttribute(
        Port(node) if drops_time else lost_at,
        _time_columns(node),
        bounded=all(each.bounded for each in inputs),
        is_table=bool(node.timed_inputs) and all(each.is_table for each in inputs),
        stamped=stamped,
        revised=updating and (_revises(node) or any(each.revised for each in inputs)),
    )


def _is_stamped(node: Node) -> bool:
    inputs = [edge.source.time for edge in node.timed_inputs]
    match node.step:
        case BatchFunction(one_to_one=False) | ApplyChanges(timed=False):
            return False
        case Aggregate(trigger) if trigger.window is None:
            return False
        case TopN(ttl_us=ttl_us) if ttl_us is not None:  # A key that is forgotten is retracted at the time of that.
            return False
        case TopN() if not node.inputs[0].source.is_updating:  # With no watermark, it goes by the order read.
            return inputs[0].stamped and inputs[0].lost_at is None
        case Process() if Port(node).is_updating:  # A bolt is given a revised row at the time of its watermark.
            return all(each.stamped and not each.revised for each in inputs)
        case Process():
            return all(each.stamped or each.lost_at is None for each in inputs)
    return all(each.stamped for each in inputs)


def _revises(node: Node) -> bool:
    """Whether an updating step may change a row that its watermark has passed. Windows hold their watermark back."""
    match node.step:
        case Aggregate(trigger):
            return trigger.window is None
        case TopN(window=window):
            return window is None
        case UpdatingJoin(closes=closes):
            return not closes
        case LookupJoin():
            return False
    return node.is_stateful


def _time_columns(node: Node) -> frozenset[Path]:
    known = [edge.source.time.columns for edge in node.inputs]
    match node.step:
        case Union():
            return frozenset.intersection(*known)
        case Where() | Deduplicate() | LookupJoin() | RegularJoin(right_is_table=True) | AsOfJoin(forward=False):
            return known[0]
        case EquiJoin(how="semi" | "anti") | UpdatingJoin(time_from=(0,)):
            return known[0]
        case PatternMatch(measures=measures):
            return frozenset((name,) for name, typed in measures.results.items() if typed.path == (MATCH_TIME,))
        case RollingFeatures(order=order) if order.processing:
            return frozenset()
        case Select(columns=columns) | RollingFeatures(results=columns) | ApplyChanges(columns, timed=True):
            copied = [(name, typed.path) for name, typed in columns.items() if typed.path]
            return frozenset(
                (name, *path[len(start) :])
                for name, start in copied
                for path in known[0]
                if path[: len(start)] == start
            )
    return frozenset()


def require_time(source: Port, what: str = "a window", stuck: str = "would never close") -> None:
    """Every path into `what` must carry event time, and unless it is `revised` a watermark that will move."""
    time = source.time
    if (time.revised and time.stamped) or (time.lost_at is None and (time.stamped or not source.is_updating)):
        return
    port = time.lost_at or _first_unstamped(source)
    node = port.node
    if port.is_set_aside:
        why = f"{port.name} rows have none"
    elif port.is_updating and not isinstance(node.step, BatchFunction):
        why = (
            f"the rows of {node} keep changing, and have no time of their own. To group them by a column of times, "
            'put it in the key, as in key_by(sg.col("ts").dt.truncate("1h"))'
        )
    elif not isinstance(node.step, Read):
        why = f"{node} drops it with one_to_one=False. A Bolt can keep it, with emit(..., parents=)"
    elif node.step.time is None:
        why = f"{node} has none. Give it event_time="
    else:
        raise mistake(
            f"{what} on {source} {stuck}: {node} is unbounded and has no max_delay. "
            'Say how far out of order its rows may be, as in max_delay="2s".'
        )
    raise mistake(f"{what} on {source} needs event time, but {why}.")


def _first_unstamped(port: Port) -> Port:
    earlier = (edge.source for edge in port.node.timed_inputs if not edge.source.time.stamped)
    return _first_unstamped(source) if (source := next(earlier, None)) else port
