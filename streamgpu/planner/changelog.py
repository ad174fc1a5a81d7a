"""Derives the key of each updating stream, and refuses a bolt or a sink that would apply the changes wrongly.

An updating stream inserts and retracts rows, as its `_op` column says. Its key is the columns that identify a row. A
stream that has no such columns has them all in that place, and its rows may repeat: `known_key` tells the two apart.
"""

from collections.abc import Iterator, Sequence

from streamgpu.columns.batch import OP
from streamgpu.core.errors import TopologyError
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.operators.ml.scoring import Score
from streamgpu.operators.python.collector import MAIN
from streamgpu.operators.stateless import BatchFunction
from streamgpu.operators.windows import END, START
from streamgpu.planner.graph import Edge, Node, Port
from streamgpu.planner.logical import (
    Aggregate,
    ApplyChanges,
    EquiJoin,
    LookupJoin,
    Operate,
    Process,
    Select,
    TopN,
    Transform,
    Union,
    UpdatingJoin,
    Where,
    Write,
)


def derive_update_key(node: Node) -> tuple[str, ...] | None:
    """Return the key of the node's main output, or None if that is append-only."""
    names = node.schemas[MAIN].names if MAIN in node.schemas else []
    match node.step:
        case Aggregate(trigger, keys) if trigger.updating:
            return (*((START, END) if trigger.window else ()), *keys)
        case TopN() as top if top.window is None or top.lateness_us is not None or node.inputs[0].source.is_updating:
            if not _has_distinct_ranks(top):
                return tuple(name for name in names if name != OP)
            return (*(START, END) * top.adds_bounds, *top.keys, *([top.rank] if top.rank and top.k > 1 else []))
        case ApplyChanges() as table:
            return None if table.versions else table.key or tuple(table.columns)
        case UpdatingJoin(key=join_key) | LookupJoin(key=join_key) if node.is_stateful and _joins_changes(node):
            return join_key.columns if join_key else tuple(name for name in names if name != OP)
        case Operate(spec):
            return spec.update_key
        case Union() if _merges(node) and any(edge.source.is_updating for edge in node.inputs):
            return tuple(name for name in names if name != OP)
    keys_in = [key for edge in node.inputs if (key := edge.source.update_key) is not None]
    if node.is_stateful or not keys_in or OP not in names:
        return None
    new_names = {old: new for new, old in _copied_columns(node).items()}
    if all(column in new_names for column in keys_in[0]):
        return tuple(new_names[column] for column in keys_in[0])
    # With its key gone, a row stands for itself. Rows may then repeat, so `give_key` refuses an upsert sink.
    return tuple(name for name in names if name != OP)


def _joins_changes(node: Node) -> bool:
    return isinstance(node.step, UpdatingJoin) or node.inputs[0].source.is_updating


def _merges(node: Node) -> bool:
    """A union of one stream only starts a stage, and passes its rows on in order."""
    return isinstance(node.step, Union) and len(node.inputs) > 1


def check_changelogs(node: Node) -> None:
    """Refuse a node that would count a retraction as one more row."""
    for edge in node.inputs:
        if edge.source.changelog == "updating" and (problem := _problem_with_updates(node, edge)):
            final = "\nFor final results alone, use a window with no emit= or allowed_lateness=."
            raise mistake(
                f'{edge.source} is an updating stream, whose "{OP}" column inserts and retracts rows, and {node} '
                f"{problem}.{'' if _follows_a_table(edge.source.node) else final}"
            )
    for edge in node.inputs:
        if _ignores_op(node) and edge.source.changelog == "undeclared":
            raise mistake(
                f'{edge.source} has an "{OP}" column, which marks rows as inserted or retracted, but it is not '
                f"declared a changelog. So {node} would take each retraction for one more row.\n"
                "If its rows are changes, say so with .as_changelog(). If every row is to count as it is, first drop "
                f'or rename that column with select(), as in select(..., op=sg.col("{OP}")).'
            )


def _problem_with_updates(node: Node, edge: Edge) -> str | None:
    match node.step:
        case Where(predicate) if (OP,) in predicate.paths:
            return f'filters on "{OP}", which would leave rows that are never retracted'
        case Select(columns) if columns[OP].path != (OP,) or sum((OP,) in each.paths for each in columns.values()) > 1:
            return f'computes with "{OP}", so a retraction would no longer match its row'
        case BatchFunction(schema=schema) if OP not in schema.names:
            return f'drops "{OP}". Add it to the schema'
        case Process(bolt) if not getattr(bolt, "accepts_updates", False):
            return f'may miscount them. If it heeds "{OP}", give its class `accepts_updates = True`'
        case Process() if (by := edge.grouping) and (by.kind not in ("fields", "global", "all") or (OP,) in by.keys):
            return "could get a row and its retraction in different tasks. Use fields_grouping() or global_grouping()"
        case Write(sink) if sink.changelog_mode == "append":
            return f"can only append rows, as this {type(sink).__name__} does"
        case Where() | Select() | BatchFunction() | Process() | Write() | Union() | TopN() | Aggregate():
            return None
        case LookupJoin() | UpdatingJoin():
            return None
        case Operate(Score()):
            return "may score a retraction differently from its row, in another batch. Score rows before they update"
        case Operate(spec) | Transform(spec) if spec.accepts_updates:
            return None
    return "would take each retraction for one more row"


def _ignores_op(node: Node) -> bool:
    """Whether it combines rows with no regard to `_op`. A user's bolt or sink sees the column, and may heed it."""
    match node.step:
        case Aggregate(keys=keys, functions=functions):
            read = [*keys.values(), *(typed for function in functions for typed in function.inputs.values())]
            return not any((OP,) in typed.paths for typed in read)
        case LookupJoin() | Operate(Score()) | ApplyChanges():
            return False
    return node.is_stateful


def known_key(port: Port) -> tuple[str, ...] | None:
    """Return the key of an updating stream, if no two of the rows that are left at a checkpoint can share it."""
    if not port.is_updating:
        return None
    try:
        source, key, _ = trace_key(port)
    except TopologyError:
        return None
    return None if _doubt_of_key(source) else tuple(START if START in part else min(part) for part in key)


def may_cancel(port: Port) -> bool:
    """Whether stateless steps may have made a retraction equal to an insertion, and no user's code has ordered them."""

    def is_built_in(node: Node) -> bool:
        if isinstance(node.step, Process | BatchFunction):
            return False
        return node.is_stateful or all(is_built_in(edge.source.node) for edge in node.inputs if edge.source.is_updating)

    return not port.node.is_stateful and is_built_in(port.node)


def keeps_keys_in_order(port: Port) -> bool:
    """Whether a key's old row is always retracted before its new row is inserted.

    That is not so where rows are shared out by other columns than the key. An order that moves to another customer is
    retracted by one task of a join, and inserted by another. It may move between the inputs of a union, the groups of
    a top-N or the lists of an `explode` in the same way. A user's code passes on whatever order it is given.
    """
    source = _key_source(port)[0]
    match source.step:
        case EquiJoin(key=key):
            return bool(key and key.in_order)
        case Union() | Transform():
            return False
        case ApplyChanges(key=columns):
            return bool(columns)
        case TopN() as top:
            return _has_distinct_ranks(top) or not source.inputs[0].source.is_updating
        case Process() | BatchFunction():
            edges = [edge for edge in source.inputs if edge.source.is_updating]
            return not _follows_a_table(source) and all(_passes_in_order(edge, source) for edge in edges)
    return True


def _passes_in_order(edge: Edge, reader: Node) -> bool:
    return keeps_keys_in_order(edge.source) and ((reader.parallelism or 1) == 1 or _is_grouped_within_key(edge))


def _is_grouped_within_key(edge: Edge) -> bool:
    return not edge.grouping or {path[0] for path in edge.grouping.keys} <= {*(known_key(edge.source) or ())}


def in_order_by_one_task(port: Port) -> Iterator[Node]:
    """Yield the users' bolts that `keeps_keys_in_order` trusts only because each has one task."""
    source = _key_source(port)[0]
    for edge in source.inputs if isinstance(source.step, Process | BatchFunction) else ():
        if edge.source.is_updating:
            if not _is_grouped_within_key(edge):
                yield source
            yield from in_order_by_one_task(edge.source)


def _follows_a_table(node: Node) -> bool:
    """Whether its changes come from those of a table, whose rows a sink may tell apart by any column."""
    sources = (edge.source.node for edge in node.inputs if edge.source.is_updating)
    return isinstance(node.step, ApplyChanges) or any(map(_follows_a_table, sources))


def give_key(sink: Sink, port: Port) -> Sequence[str]:
    """Offer an upsert sink the key of its stream, unless that may not tell rows apart. Return the key that it takes."""
    source, key, _ = trace_key(port)
    if doubt := _doubt_of_key(source):
        try:
            own = sink.check_update_key(())  # It is offered no key, so it must have been given its own.
        except TopologyError:
            own = ()
        if not own:
            raise mistake(f"{source} {doubt} Give the sink key=, with the columns that tell rows apart.")
    return sink.check_update_key(port.update_key or ()) if key or not doubt else own


def trace_key(port: Port) -> tuple[Node, list[set[str]], dict[Node, set[str]]]:
    """Follow a key to `port` from the last bolt that may add rows of its own, and refuse a step that loses the key.

    Return that bolt; for each part of the key, the columns of `port` that hold it; and the key's columns at each step.
    """
    source, steps = _key_source(port)
    key, on_the_way = _key_parts(source), {}
    for node in steps:
        copied = _copied_columns(node)
        after = [{new for new, old in copied.items() if old in part} for part in key]
        if lost := [part for part, left in zip(key, after, strict=True) if not left]:
            raise mistake(
                f'{node} drops or replaces "{min(lost[0])}", which is in the key of the updating stream of {source}. '
                "Rows that it told apart would overwrite one another. Keep it, and put computed values in new columns."
            )
        key, on_the_way[node] = after, set[str]().union(*after)
    return source, key, on_the_way


def _key_source(port: Port) -> tuple[Node, list[Node]]:
    """Return the last bolt that may add rows of its own, and the steps from there to `port`."""
    source, steps = port.node, list[Node]()
    while not (source.is_stateful or isinstance(source.step, Process) or _merges(source)):
        if not getattr(source.step, "one_to_one", True):
            break
        steps.insert(0, source)
        source = source.inputs[0].source.node
    return source, steps


def _key_parts(source: Node) -> list[set[str]]:
    key = source.update_key or ()
    if isinstance(source.step, Process | BatchFunction):
        key = key if any(edge.source.update_key == key for edge in source.inputs) else ()
    elif _doubt_of_key(source):
        key = ()
    if key[:2] == (START, END) and _has_one_window(source):  # Either bound tells a window from the others.
        return [{START, END}, *({column} for column in key[2:])]
    equal = _equal_columns(source.step) if isinstance(source.step, EquiJoin) else []
    return [{column}.union(*(pair for pair in equal if column in pair)) for column in key]


def _equal_columns(join: EquiJoin) -> list[set[str]]:
    """Return the pairs of an inner join's output columns that hold the same key, so that either can stand for it."""
    sides = (join.left_columns, join.left_keys), (join.right_columns, join.right_keys)
    shown = [
        [{name for name, each in side.items() if each.identity == key.identity} for key in keys] for side, keys in sides
    ]
    return [left | right for left, right in zip(*shown, strict=True)] if join.how == "inner" else []


def _has_one_window(source: Node) -> bool:
    """Bounds that a step only has as keys may be those of windows of several sizes."""
    match source.step:
        case Aggregate(trigger):
            return trigger.window is not None
        case TopN(adds_bounds=adds_bounds) | UpdatingJoin(adds_bounds=adds_bounds):
            return adds_bounds
    return not source.is_stateful


def _doubt_of_key(source: Node) -> str | None:
    """Say why two of the node's rows may have the same key, if they may."""
    if not source.is_stateful:
        return "may emit rows with any key, so two could overwrite one another."
    if isinstance(source.step, TopN) and not _has_distinct_ranks(source.step):
        way = "" if source.step.ties else " With rank= they would differ."
        return f"may keep two equal rows, which would overwrite one another.{way}"
    if isinstance(source.step, EquiJoin) and source.step.key is None:
        return "has no key that is sure to tell its rows apart, so two could overwrite one another."
    if isinstance(source.step, ApplyChanges) and not source.step.key:
        return "has no key, so it may have two equal rows, which would overwrite one another."
    return None


def _has_distinct_ranks(top: TopN) -> bool:
    return not top.ties and (top.k == 1 or bool(top.rank)) and (top.window is None or top.adds_bounds)


def _copied_columns(node: Node) -> dict[str, str]:
    """Return, by their names in the output, the input's columns that a stateless node passes on."""
    if isinstance(node.step, Select):
        return {new: typed.path[0] for new, typed in node.step.columns.items() if typed.path and len(typed.path) == 1}
    return {column: column for column in Port(node).schema.names}
