"""Checks that a stream has the event time that a bolt needs."""

from streamgpu.core.location import mistake
from streamgpu.operators.collector import MAIN
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import Node, Port, Read


def require_time(source: Port, what: str = "a window") -> None:
    """Every path into `what` must carry event time, and a watermark that will move."""
    pending, seen = [source], set[Node]()
    while pending:
        port = pending.pop()
        node, step = port.node, port.node.step
        why = None
        if isinstance(step, BatchFunction) and not step.one_to_one:
            why = f"{node} drops it with one_to_one=False. A Bolt can keep it, with emit(..., parents=)"
        elif isinstance(step, Read) and port.name != MAIN:
            why = f"{port.name} rows have none"
        elif isinstance(step, Read) and step.time is None:
            why = f"{node} has none. Give it event_time="
        if why:
            raise mistake(f"{what} on {source} needs event time, but {why}.")
        if isinstance(step, Read) and step.time and step.time.max_delay_us is None and not step.spout.bounded:
            raise mistake(
                f"{what} on {source} would never close: {node} is unbounded and has no max_delay. "
                'Say how far out of order its rows may be, as in max_delay="2s".'
            )
        if node not in seen:
            seen.add(node)
            pending += [edge.source for edge in node.timed_inputs]


def is_bounded(source: Port) -> bool:
    """Whether every spout that leads to it ends."""
    pending, seen = [source.node], set[Node]()
    while pending:
        node = pending.pop()
        if isinstance(node.step, Read) and not node.step.spout.bounded:
            return False
        if node not in seen:
            seen.add(node)
            pending += [edge.source.node for edge in node.inputs]
    return True
