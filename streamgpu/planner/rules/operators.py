"""Chooses the operator that runs each relational step of `logical.py`."""

from dataclasses import replace

from streamgpu.expr.resolve import columns_of
from streamgpu.operators.aggregate.spec import AggregateSpec
from streamgpu.operators.buffering.columns import OperatorInput
from streamgpu.operators.changes.retractions import Retractions
from streamgpu.operators.changes.upserts import Upserts
from streamgpu.operators.join.asof import AsOf
from streamgpu.operators.join.lookup import ChainedLookup, Lookup, StagedLookup
from streamgpu.operators.join.stream_join import Join
from streamgpu.operators.join.updating_join import ChangelogJoin
from streamgpu.operators.patterns.spec import Match
from streamgpu.operators.ranking.top_k import Top
from streamgpu.operators.ranking.updating import UpdatingTop
from streamgpu.operators.sequence.rolling import Rolling
from streamgpu.operators.sequence.unique import Unique
from streamgpu.planner import logical
from streamgpu.planner.graph import Graph, Node
from streamgpu.planner.logical import Operate, Transform


def choose_operators(graph: Graph) -> Graph:
    """Replace every relational step. Earlier rules see those steps, and later rules see operators."""
    return graph.map_nodes(_choose)


def _choose(node: Node) -> Node:
    match step := node.step:
        case logical.LookupJoin():
            return _choose_lookup(node, step)
        case logical.EquiJoin():
            return _choose_join(node, step)
        case logical.Aggregate():
            spec = AggregateSpec(step.trigger, step.keys, step.functions, step.row_count, step.results)
            return replace(node, step=Operate(spec))
        case logical.TopN() | logical.Deduplicate() | logical.RollingFeatures() | logical.PatternMatch():
            return _choose_sequence(node, step)
        case logical.ApplyChanges():
            return replace(node, step=Operate(_choose_changelog(step, node.time.bounded)))
    return node


def _choose_changelog(step: logical.ApplyChanges, bounded: bool) -> Upserts | Retractions:
    keys = {typed.identity: typed for typed in map(step.columns.__getitem__, step.key or step.columns)}
    rows = OperatorInput(step.columns, list(keys.values()), step.timed)
    if not step.key:
        return Retractions(rows, step.action, step.truncates, bounded, step.is_log)
    return Upserts(rows, step.action, step.truncates, step.by_time, step.by_offset, step.partial, step.versions)


def _choose_lookup(node: Node, join: logical.LookupJoin) -> Node:
    """A lookup is chained in its input's stage if no batch can grow, and the user has not asked for tasks or a device.

    Any other lookup gets a stage of its own, where it can pause in the middle of a hot key's matches.
    """
    stream = OperatorInput(join.left_columns, join.left_keys, timed=False)
    table = OperatorInput(join.right_columns, join.right_keys, timed=False)
    retracts = node.inputs[0].source.is_updating
    lookup = Lookup(stream, table, join.table, join.primary_key, join.how, join.condition, retracts)
    if join.is_row_wise(node.parallelism, node.device):
        return replace(node, step=Transform(ChainedLookup(lookup)))
    # Each task would read the whole of a changing table, so it gets one task by default.
    tasks = 1 if node.parallelism is None and not join.table.bounded else node.parallelism
    return replace(node, step=Operate(StagedLookup(lookup)), parallelism=tasks)


def _choose_join(node: Node, join: logical.EquiJoin) -> Node:
    first, second = (edge.source for edge in node.inputs)
    left = OperatorInput(join.left_columns, join.left_keys, first.has_time)
    right = OperatorInput(join.right_columns, join.right_keys, second.has_time)
    spec: AsOf | Join | ChangelogJoin
    match join:
        case logical.AsOfJoin():
            spec = AsOf(left, right, join.how == "inner", join.forward, join.tolerance_us, join.condition)
        case logical.IntervalJoin():
            spec = Join(left, right, join.how, join.condition, between_us=join.between_us)
        case logical.WindowJoin():
            spec = Join(left, right, join.how, join.condition, window=join.window, adds_bounds=join.adds_bounds)
        case logical.RegularJoin():
            spec = Join(left, right, join.how, join.condition, right_is_table=join.right_is_table)
        case logical.UpdatingJoin():
            left, right = replace(left, timed=first.time.stamped), replace(right, timed=second.time.stamped)
            bound, retracts = (join.between_us, join.window, join.adds_bounds), (first.is_updating, second.is_updating)
            spec = ChangelogJoin(left, right, join.how, join.condition, *bound, retracts, join.time_from, join.closes)
    return replace(node, step=Operate(spec))


def _choose_sequence(
    node: Node, step: logical.TopN | logical.Deduplicate | logical.RollingFeatures | logical.PatternMatch
) -> Node:
    port = node.inputs[0].source
    distinct_keys = list({typed.identity: typed for typed in step.keys.values()}.values())
    columns = step.columns if isinstance(step, logical.TopN) else columns_of(port.schema)
    rows = OperatorInput(columns, distinct_keys, port.time.stamped if port.is_updating else port.has_time)
    if isinstance(step, logical.Deduplicate):
        return replace(node, step=Operate(Unique(rows, step.within_us)))
    if isinstance(step, logical.RollingFeatures | logical.PatternMatch):
        rows = replace(rows, timed=rows.timed or step.order.processing, row_order=step.order)
        if isinstance(step, logical.RollingFeatures):
            return replace(node, step=Operate(Rolling(rows, step.features, step.results, step.forget_us)))
        spec = Match(replace(rows, columns=step.keys), step.pattern, step.conditions, step.measures)
        return replace(node, step=Operate(spec))
    top = rows, step.k, step.by, step.reverse, step.ties, step.rank, step.window, step.adds_bounds
    if not port.is_updating and step.lateness_us is None:
        return replace(node, step=Operate(Top(*top, step.ttl_us)))
    lateness_us = (step.lateness_us or 0) if step.window and not port.time.revised else None
    return replace(node, step=Operate(UpdatingTop(*top, keeps_first=step.keeps_first, lateness_us=lateness_us)))
