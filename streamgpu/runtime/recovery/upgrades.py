"""Refuses the edits to a topology that only a comparison of its steps with the checkpoint's can show.

An automatic name may have passed to another bolt, which would take the wrong state. And a reader of an updating stream
may get retractions of rows that it never had.
"""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamgpu.checkpoints.reader import Checkpoint
from streamgpu.operators.aggregate.spec import AggregateSpec
from streamgpu.operators.changes.default_row import DefaultRow
from streamgpu.planner.graph import Node
from streamgpu.planner.logical import Operate, Read, Write
from streamgpu.runtime.recovery.edits import StateEdits, role_of
from streamgpu.runtime.recovery.fingerprints import Steps

_AUTOMATIC = re.compile(r"[a-z_]+-\d+")


class Refusal(NamedTuple):
    """One reason why a restore cannot go ahead, with a way on."""

    name: str
    kind: str
    """One of "spout", "bolt", "sink", "topology" or "option"."""
    text: str


@dataclass(frozen=True)
class BoltSignature:
    """The traits that identify a built-in bolt with state, besides its name. Old checkpoints have only `sinks`."""

    kind: str
    sinks: frozenset[str]
    spouts: frozenset[str]
    before: frozenset[str]
    own: frozenset[str]
    after: frozenset[str]

    @staticmethod
    def of(kind: str, sinks: list[str], step: Mapping[str, Any]) -> "BoltSignature":
        traits = (frozenset(step.get(name, ())) for name in ("spouts", "before", "own", "after"))
        return BoltSignature(kind, frozenset(sinks), *traits)

    def computes_as(self, stored: "BoltSignature") -> bool:
        return (self.before, self.own) == (stored.before, stored.own)

    def closeness(self, stored: "BoltSignature") -> tuple[bool, int, bool]:
        """Sinks come first, since the user has named them."""
        shared = len(self.before & stored.before) + len(self.own & stored.own) + len(self.after & stored.after)
        return bool(self.sinks & stored.sinks), shared, self.computes_as(stored)

    def is_unrelated_to(self, stored: "BoltSignature") -> bool:
        if not stored.spouts:
            return False
        has_other_sinks = bool(stored.sinks) and not self.sinks & stored.sinks
        return not self.spouts & stored.spouts or (has_other_sinks and self.before != stored.before)


def check_names(
    bolts: Mapping[Node, BoltSignature],
    checkpoint: Checkpoint,
    explicit: Collection[str],
    can_take: Callable[[Node, str], bool],
) -> Iterator[Refusal]:
    """A bolt keeps the state under its automatic name unless another is more like the bolt that stored it.

    `explicit` are the names that the user has renamed or dropped, and so vouches for. `can_take` says whether a bolt
    could be restored from the state under a name.
    """
    stored = {
        name: BoltSignature.of(bolt.facts[0]["kind"], bolt.facts[0]["sinks"], checkpoint.header.steps.get(name, {}))
        for name, bolt in checkpoint.bolts.items()
        if "sinks" in bolt.facts[0] and name not in explicit
    }
    for node, now in bolts.items():
        was = stored.get(node.name)
        if was is not None and was.kind == now.kind and _AUTOMATIC.fullmatch(node.name):
            for doubt in itertools.islice(_doubts(node, bolts, stored, checkpoint, can_take), 1):
                yield Refusal(node.name, "bolt", doubt)


def _doubts(
    node: Node,
    bolts: Mapping[Node, BoltSignature],
    stored: Mapping[str, BoltSignature],
    checkpoint: Checkpoint,
    can_take: Callable[[Node, str], bool],
) -> Iterator[str]:
    now, was, names = bolts[node], stored[node.name], {each.name for each in bolts}
    closeness, is_edited, has_rows = now.closeness(was), not now.computes_as(was), _has_rows(checkpoint, node.name)
    for other, candidate in bolts.items():
        if other is node or candidate.kind != was.kind or not (has_rows or _has_rows(checkpoint, other.name)):
            continue
        fit = candidate.closeness(was)
        if other.name in stored:
            if fit > max(closeness, candidate.closeness(stored[other.name])):
                yield _shifted(node, other, was, candidate)
        elif fit > closeness or (
            fit == closeness and is_edited and _AUTOMATIC.fullmatch(other.name) and can_take(other, node.name)
        ):
            yield _shifted(node, other, was, candidate)
    for name, gone in stored.items() if has_rows else ():
        if name not in names and gone.kind == now.kind:
            fit = now.closeness(gone)
            if fit > closeness or (fit == closeness and is_edited and gone.own):
                way = f'run with rename_state={{"{name}": "{node.name}"}} and drop_state=["{node.name}"]'
                yield _replaced(node, f'may be the bolt that the checkpoint calls "{name}"', way)
    if has_rows and now.is_unrelated_to(was):
        way = f'run with drop_state=["{node.name}"]'
        yield _replaced(node, "reads other input than the bolt of that name in the checkpoint", way)


def _shifted(node: Node, other: Node, was: BoltSignature, candidate: BoltSignature) -> str:
    fed = sorted(was.sinks & candidate.sinks)
    sign = f'feeds sink "{fed[0]}", and {other}' if fed else f"has state, and {other}"
    return (
        f"in the checkpoint {node} {sign} may be that bolt now. Automatic names count bolts in the order of their "
        f'calls, so each could take the wrong state. If it is, run with rename_state={{"{node.name}": "{other.name}"}}'
        f", or give the new bolt a name of its own with .named(). If not, {_vouching_for(node)}."
    )


def _replaced(node: Node, sign: str, way: str) -> str:
    return (
        f"{node} {sign}, so it could take another bolt's state. If it is another bolt, {way}. If it is the same bolt, "
        f"{_vouching_for(node)}."
    )


def _vouching_for(node: Node) -> str:
    return f'say so with rename_state={{"{node.name}": "{node.name}"}}'


def advice_to_drop_all(names: Sequence[str]) -> str:
    return f"run with drop_state={json.dumps(names, ensure_ascii=False)}, which keeps the state of every other step"


def check_retractions(
    nodes: Mapping[str, Node], steps: Steps, checkpoint: Checkpoint, nulls: Collection[str]
) -> Iterator[Refusal]:
    """A bolt retracts rows that it emitted before the checkpoint. Each must reach its readers just as it did then.

    `nulls` are the formulas of the columns that are null in all such retractions.
    """
    if checkpoint.header.status == "finished":
        return
    for name, step in steps.items():
        now, was = step.get("changes", []), checkpoint.header.steps.get(name, {}).get("changes", [])
        # A source that is gone has a refusal of its own, which says how to rename it.
        for source in sorted(each for each in _sources([*now, *was]) & nodes.keys() if _has_rows(checkpoint, each)):
            if checkpoint.header.steps:
                before, after = ([each for each in side if source in each["sources"]] for side in (was, now))
                problem = _difference(before, after, nodes[name], nulls)
            else:
                problem = None if _was_after(checkpoint, nodes[name], source) else "did not read it"
            if problem:
                readers = _kept_readers(nodes, steps, checkpoint, source)
                yield Refusal(
                    name,
                    str(role_of(nodes[name])),
                    f'{nodes[name]} is after the updating stream of bolt "{source}", and in the checkpoint it '
                    f"{problem}. So retractions would not match the rows that it has had. Undo that change, and give "
                    f'new readers a copy of "{source}" under a new name, which starts empty. Or '
                    f"{advice_to_drop_all([source, *readers])}.",
                )


def check_dropped(nodes: Mapping[str, Node], steps: Steps, before: Checkpoint, edits: StateEdits) -> Iterator[Refusal]:
    """A dropped bolt never retracts what it had emitted, and inserts its keys again.

    So a bolt that keeps those rows must go with it. A sink need not: what it has written is output, and not state.
    And an updating spout must go with the table that it has filled, or its later changes would meet no rows.
    """
    for name, node in nodes.items():
        old = edits.old_names.get(name, name)
        spout = _updating_spout_before(node) if old in edits.dropped and _has_rows(before, old) else None
        if spout and (stored := edits.old_names.get(spout.name, spout.name)) not in edits.dropped:
            yield Refusal(
                name,
                "bolt",
                f"{node} is in drop_state, and has the rows that {spout} has read. The spout would go on with changes "
                f'to rows that are gone. Add "{stored}" to drop_state, so that it reads them again.',
            )
        if old in edits.dropped or (name in edits.renamed and name not in edits.old_names):
            continue
        if _has_rows(before, old):
            for source in dropped_sources(before, old, steps.get(name, {}), edits):
                yield Refusal(
                    name,
                    str(role_of(node)),
                    f'{node} has rows from the updating stream of bolt "{source}", which is in drop_state. They would '
                    f'never be retracted, and their keys would count twice. Add "{old}" to drop_state.',
                )


def _updating_spout_before(node: Node) -> Node | None:
    sources = (edge.source.node for edge in node.inputs if not edge.source.is_set_aside)
    return next((each for each in sources if isinstance(each.step, Read) and each.step.spout.changelog), None)


def dropped_sources(before: Checkpoint, reader: str, step: Mapping[str, Any], edits: StateEdits) -> list[str]:
    """Return the dropped bolts whose rows a step has had. An old checkpoint does not say, so its `step` now does."""
    was = before.header.steps.get(reader, {}) if before.header.steps else step
    return sorted(name for name in _sources(was.get("changes", [])) & edits.dropped if _has_rows(before, name))


def _sources(changes: Sequence[Mapping[str, Any]]) -> set[str]:
    return {name for each in changes for name in each["sources"]}


def _kept_readers(nodes: Mapping[str, Node], steps: Steps, checkpoint: Checkpoint, source: str) -> list[str]:
    """Return the bolts that would have to be dropped with an updating bolt."""
    found = [source]
    for name in nodes:
        was = (checkpoint.header.steps or steps).get(name, {}).get("changes", [])
        if _sources(was).intersection(found) and _has_rows(checkpoint, name):
            found.append(name)
    return found[1:]


def _difference(
    before: list[Mapping[str, Any]], after: list[Mapping[str, Any]], reader: Node, nulls: Collection[str]
) -> str | None:
    """Columns may be dropped or renamed, since what is left of a retraction still matches.

    So may a new column that is null in every retraction of an earlier row. An upsert sink matches by the key alone, and
    an aggregate over a new column is itself null for its earlier groups, so those two may have any new column.
    """
    if len(before) != len(after):
        return "did not read it" if not before else "read it by other paths"
    upserts = isinstance(reader.step, Write) and reader.step.upserts
    takes_new = upserts or (isinstance(reader.step, Operate) and isinstance(reader.step.spec, AggregateSpec))
    for was, now in zip(before, after, strict=True):
        if was["python"] and now["python"] and was["python"] != now["python"]:
            continue  # Their bytecode differs even if their source does not.
        if was["rows"] != now["rows"]:
            return "got it through another filter, lookup table, function or bolt"
        for column, formula in now["columns"].items():
            if column in was["columns"]:
                if was["columns"][column] != formula and not (upserts and formula in nulls):
                    return f'got a column "{column}" that was computed in another way'
            elif not (takes_new or formula in nulls or formula in was["columns"].values()):
                return f'got no column "{column}"'
    return None


def _was_after(checkpoint: Checkpoint, node: Node, source: str) -> bool:
    """For a checkpoint that does not describe its steps."""
    sinks = set(checkpoint.bolts[source].facts[0]["sinks"])
    if isinstance(node.step, Write):
        return node.name in sinks
    return node.name in checkpoint.bolts and sinks.issuperset(checkpoint.bolts[node.name].facts[0].get("sinks", ()))


def _has_rows(checkpoint: Checkpoint, bolt: str) -> bool:
    if (stored := checkpoint.bolts.get(bolt)) is None:
        return False
    # A default row stores none, though its readers always have one.
    return stored.facts[0]["kind"] == DefaultRow.kind or any(part.rows for part in stored.parts.values())
