"""Describes a topology's steps for its checkpoints, so that a later run can tell what an edit has changed.

docs/checkpoint-format.md gives the fields. The digests under `changes` must stay the same in every release, since a
job whose digests differ is refused. The other digests only measure how alike two bolts are.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.core.digests import code_digest, digest
from streamgpu.expr.identity import identity_over
from streamgpu.expr.resolve import Typed
from streamgpu.formats.checksums import RowChecksums
from streamgpu.formats.table import TableSpout
from streamgpu.operators.aggregate.spec import AggregateSpec
from streamgpu.operators.changes.default_row import DefaultRow
from streamgpu.operators.changes.settle import Settle
from streamgpu.operators.explode import Explode
from streamgpu.operators.join.base import SIDES
from streamgpu.operators.join.lookup import ChainedLookup, Lookup, StagedLookup
from streamgpu.operators.join.updating_join import ChangelogJoin
from streamgpu.operators.ml.nearest import Nearest
from streamgpu.operators.ml.reference import ReferenceSet
from streamgpu.operators.ranking.top_k import Top
from streamgpu.operators.spec import Use
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import Graph, Node, Port
from streamgpu.planner.logical import Operate, Process, Read, Select, Transform, Union, Where, Write
from streamgpu.planner.plan import Plan
from streamgpu.planner.rules.pruning import use_of

_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

Steps = Mapping[str, Mapping[str, Any]]
"""By name: each built-in bolt with state, and each bolt or sink that keeps the rows of an updating stream."""


def describe_steps(plan: Plan, old_names: Mapping[str, str] | None = None) -> Steps:
    """With `old_names`, the digests are those that the steps had before they were renamed."""
    old_names = old_names or {}
    nodes = plan.graph.used_nodes
    traits = {node: _traits(node) for node in nodes}
    changes: dict[Node, _Lineage] = {}
    steps: dict[str, dict[str, Any]] = {}
    for node in nodes:
        inputs = [changes[edge.source.node] for edge in node.inputs if edge.source.is_updating]
        if node.update_key is not None:
            changes[node] = _lineage_of(node, inputs, old_names.get(node.name, node.name))
        if node.is_stateful:
            steps[node.name] = _surroundings(plan.graph, node, traits)
        if inputs and isinstance(node.step, Operate | Process | Write):
            places = [place for place, edge in enumerate(node.inputs) if edge.source.is_updating]
            read = [each.as_read_by(node, place, old_names) for place, each in zip(places, inputs, strict=True)]
            steps.setdefault(node.name, {})["changes"] = read
    return steps


def null_formulas(graph: Graph, null_columns: Mapping[str, set[str]], old_names: Mapping[str, str]) -> set[str]:
    """Return the digests of updating bolts' new columns, which are null in every change to a stored row."""
    sources = (node for node in graph.used_nodes if node.update_key is not None and null_columns.get(node.name))
    return {
        formula
        for node in sources
        for name, formula in _lineage_of(node, [], old_names.get(node.name, node.name)).columns.items()
        if name in null_columns[node.name]
    }


def _surroundings(graph: Graph, node: Node, traits: Mapping[Node, set[str]]) -> dict[str, Any]:
    sides = [graph.upstream([edge.source.node]) for edge in node.inputs]
    after = {trait for each in graph.downstream(node) if not each.unused for trait in traits[each]}
    return {
        "spouts": sorted({each.name for side in sides for each in side if isinstance(each.step, Read)}),
        "before": sorted(
            {digest(at, trait) for at, side in enumerate(sides) for each in side for trait in traits[each]}
        ),
        "own": sorted(map(digest, traits[node])),
        "after": sorted(map(digest, after | set(Port(node).schema.names))),
    }


def _traits(node: Node) -> set[str]:
    """Say what a step does in small facts, so that an edit changes only some. No automatic name is among them."""
    step, traits = node.step, {f"reads {edge.source.name}" for edge in node.inputs if edge.source.name}
    if isinstance(step, Read | Process | Write):
        traits.add(str(node))
    elif isinstance(step, Where):
        traits.add(f"filter {step.predicate.identity}")
    elif isinstance(step, Select):
        traits |= {f"{name} = {typed.identity}" for name, typed in step.columns.items() if typed.path != (name,)}
    elif isinstance(step, BatchFunction):
        traits.add(code_digest(step.function))
    elif isinstance(step, Operate) and isinstance(step.spec, AggregateSpec):
        traits |= step.spec.traits()
    elif isinstance(step, Operate | Transform):
        traits.add(step.spec.describe(Use("", tuple(Port(node).schema.names)), False)[0])
    return traits


@dataclass(frozen=True)
class _Lineage:
    """The lineage of an updating stream's rows. While it stays the same, a retraction matches its insertion."""

    sources: frozenset[str]
    """The bolts from whose state the retractions come."""
    conditions: frozenset[str]
    """Digests of all that decides which of their rows are passed on."""
    columns: Mapping[str, str]
    """A digest of how each column is computed, in which names play no part."""
    through_python: bool = False

    def of(self, typed: Typed) -> str:
        if typed.path is not None and len(typed.path) == 1:
            return self.columns[typed.path[0]]
        starts = (path[:end] for path in typed.paths for end in range(1, len(path) + 1))  # For `.struct.field`.
        return identity_over(typed.node, {".".join(path): digest(self.columns[path[0]], path[1:]) for path in starts})

    def as_read_by(self, node: Node, input: int, old_names: Mapping[str, str]) -> dict[str, Any]:
        names = set(self.columns)
        if isinstance(node.step, Operate):
            # An aggregate's inputs are the same whatever is read of it. Other steps keep only the columns in use.
            input_spec = node.step.spec.input_specs(use_of(Port(node)))[input]
            names = {path[0] for typed in input_spec.columns.values() for path in typed.paths}
        return {
            "sources": sorted(self.sources),
            "rows": digest(sorted(old_names.get(name, name) for name in self.sources), sorted(self.conditions)),
            "columns": {name: self.columns[name] for name in sorted(names - {OP})},
            "python": "{}.{}".format(*sys.version_info) if self.through_python else None,
        }


def _lineage_of(node: Node, inputs: list[_Lineage], stored_name: str) -> _Lineage:
    step, names = node.step, Port(node).schema.names
    if isinstance(step, Operate) and isinstance(step.spec, StagedLookup):  # It checks its table itself, as it reads it.
        return _looked_up(step.spec.lookup, inputs[0], {name: name for name in step.spec.lookup.spout.schema.names})
    if isinstance(step, Operate) and isinstance(step.spec, DefaultRow | Settle) and inputs:  # They pass rows on.
        return replace(inputs[0], sources=inputs[0].sources | {node.name})
    if isinstance(step, Operate):
        formulas = step.spec.formulas() if isinstance(step.spec, AggregateSpec) else {}
        if isinstance(step.spec, Top) and step.spec.rank:
            formulas = {step.spec.rank: "its rank"}
        if isinstance(step.spec, ChangelogJoin):  # A name passes to the right side's column if the left loses its own.
            sides = zip(SIDES, (step.spec.left, step.spec.right), strict=True)
            formulas = {name: f"{side} {each.identity}" for side, rows in sides for name, each in rows.columns.items()}
        columns = {name: digest(stored_name, formulas.get(name, name)) for name in names}
        return _Lineage(frozenset([node.name]), frozenset(), columns)
    given = inputs[0]
    if isinstance(step, Union):
        sources = frozenset(name for each in inputs for name in each.sources)
        conditions = frozenset(digest(place, sorted(each.conditions)) for place, each in enumerate(inputs))
        columns = {name: digest([each.columns[name] for each in inputs]) for name in names}
        return _Lineage(sources, conditions, columns, any(each.through_python for each in inputs))
    if isinstance(step, Where):
        return replace(given, conditions=given.conditions | {given.of(step.predicate)})
    if isinstance(step, Select):
        return replace(given, columns={name: given.of(typed) for name, typed in step.columns.items()})
    if isinstance(step, Transform) and isinstance(step.spec, ChainedLookup):
        return _looked_up(step.spec.lookup, given, _table_checksums(step.spec.lookup))
    if isinstance(step, Transform) and isinstance(spec := step.spec, Nearest):
        assert isinstance(spec.reference, ReferenceSet)  # One that reloads takes no updating stream.
        vector, ids = list(map(given.of, spec.features.pieces.values())), spec.reference.ids
        sums = _checksums(pa.table({"": spec.reference.points.astype("f8", copy=False).ravel()}))
        search = digest(vector, sums if ids is None else sums | _checksums(pa.table({"ids": ids})), spec.k, spec.metric)
        return replace(given, columns={**given.columns, **{name: digest(search, name) for name in spec.added.names}})
    if isinstance(step, Transform) and isinstance(spec := step.spec, Explode):
        lists = [given.columns[name] for name in spec.columns]
        if spec.place:
            given = replace(given, columns={**given.columns, spec.place: digest("place", lists)})
        return replace(
            given, conditions=given.conditions | {digest("explode", lists, spec.empty_as_null, spec.keep_nulls)}
        )
    assert isinstance(step, BatchFunction | Process | Transform)
    # Code that is not known here may do anything with any column.
    code = code_digest(
        step.function if isinstance(step, BatchFunction) else step.bolt if isinstance(step, Process) else step.spec
    )
    whole = digest(code, [(sorted(each.conditions), each.columns) for each in inputs])
    sources = frozenset(name for each in inputs for name in each.sources)
    return _Lineage(sources, frozenset([whole]), {name: digest(whole, name) for name in names}, through_python=True)


def _checksums(table: pa.Table) -> dict[str, int]:
    checksums = RowChecksums()
    for batch in table.to_batches():
        checksums.add(batch)
    return dict.fromkeys(table.schema.names, 0) | checksums.by_column()


def _table_checksums(lookup: Lookup) -> dict[str, int]:
    assert isinstance(lookup.spout, TableSpout)
    table = lookup.spout.table
    keys = sorted({path[0] for typed in lookup.table.keys for path in typed.paths})
    # A query may give the same table in another order. Arrow cannot sort or take views.
    table = table.cast(pa.schema(each.with_type(_WITHOUT_VIEWS.get(each.type, each.type)) for each in table.schema))
    return _checksums(table.sort_by([(key, "ascending") for key in keys]))


def _looked_up(lookup: Lookup, given: _Lineage, checksums: Mapping[str, int | str]) -> _Lineage:
    def of(typed: Typed) -> str:
        return digest([(checksums[path[0]], path[1:]) for path in sorted(typed.paths)])

    pairing = digest(list(map(given.of, lookup.stream.keys)), list(map(of, lookup.table.keys)))
    if condition := lookup.condition:
        ours, theirs = condition.columns
        read = {name: given.of(typed) for name, typed in ours.items()} | {n: of(typed) for n, typed in theirs.items()}
        pairing = digest(pairing, replace(given, columns=read).of(condition.predicate))
    columns = {name: digest(pairing, of(typed)) for name, typed in lookup.table.columns.items()}
    chooses = {"inner": {pairing}, "left": set()}.get(lookup.how, {digest(lookup.how, pairing)})
    conditions = given.conditions | chooses
    return replace(given, conditions=conditions, columns={**given.columns, **columns})
