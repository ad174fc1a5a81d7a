"""Matches a checkpoint to a topology, by name, and refuses a change that would lose or miscount rows.

A run and `streamgpu checkpoints check` both call `plan_restore`. Each refusal offers a way on that keeps the state of
the other steps.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from streamgpu.checkpoints.model import Provenance, SpoutState, StoredBolt
from streamgpu.checkpoints.reader import Checkpoint
from streamgpu.core.errors import TopologyError
from streamgpu.core.options import RunOptions
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, DAY_SECONDS, SECOND_US, format_time
from streamgpu.operators.spec import StatefulSpec, Use
from streamgpu.planner.graph import Graph, Node
from streamgpu.planner.logical import Operate, Process, Read, Write
from streamgpu.planner.plan import Plan, SpecExec
from streamgpu.runtime.recovery import upgrades
from streamgpu.runtime.recovery.edits import StateEdits, can_commit, role_of
from streamgpu.runtime.recovery.fingerprints import Steps, describe_steps, null_formulas
from streamgpu.runtime.recovery.origin import OwnStore, find_origin
from streamgpu.runtime.recovery.upgrades import Refusal

_MARGIN_US = DAY_SECONDS * SECOND_US
"""So that a machine whose clock is a little behind does not open closed windows again."""
_COMMITS_FIRST = "It first commits the output that the checkpoint has prepared."
_log = logging.getLogger("streamgpu")


@dataclass(frozen=True)
class Verdict:
    """What a restore does with one step, or with the topology as a whole."""

    name: str
    kind: str
    outcome: Literal["keep", "empty", "drop", "refuse"]
    notes: Sequence[str] = ()
    """For a refusal: each reason, with its way on."""


@dataclass(frozen=True)
class RestorePlan:
    """The state that an attempt starts with, and what becomes of each step's."""

    checkpoint: Checkpoint | None
    """Under the topology's names, and less what is dropped."""
    provenance: Provenance
    """For the checkpoints that the attempt writes."""
    notice: str | None = None
    """Only if `restore_from` is being carried out: from where, and what output that repeats."""
    verdicts: Sequence[Verdict] = ()

    @property
    def is_new_branch(self) -> bool:
        return self.notice is not None

    @property
    def is_unrecorded(self) -> bool:
        """Whether the options have changed the state in a way that no checkpoint has recorded yet."""
        return self.checkpoint is not None and self.checkpoint.header.provenance != self.provenance

    def accept(self) -> None:
        """Raise with every refusal, or else log what the user should know."""
        if refusals := [note for each in self.verdicts if each.outcome == "refuse" for note in each.notes]:
            raise TopologyError("\n".join(dict.fromkeys(refusals)))
        if self.notice:
            _log.warning("%s", self.notice)
        for each in self.verdicts:
            for note in each.notes:
                level = logging.DEBUG if note == _COMMITS_FIRST else logging.WARNING
                _log.log(level, '%s "%s": %s', each.kind.capitalize(), each.name, note)


def plan_restore(plan: Plan, steps: Steps, store: OwnStore | None, options: RunOptions, now_us: int) -> RestorePlan:
    """Decide what an attempt starts from. `steps` are the plan's fingerprints."""
    origin = find_origin(store, options.restore_from)
    renamed, dropped = options.rename_state or {}, tuple(options.drop_state or ())
    provenance = replace(origin.provenance, renamed=renamed, dropped=dropped)
    if origin.checkpoint is None:
        roles = ((node.name, role_of(node)) for node in plan.graph.used_nodes)
        return RestorePlan(None, provenance, None, [Verdict(name, role, "empty") for name, role in roles if role])
    edits = StateEdits(plan.graph, origin.checkpoint, renamed, dropped)
    checkpoint = rewound(edits.applied(), plan.graph, now_us)
    steps = describe_steps(plan, edits.old_names) if edits.renamed and steps else steps
    verdicts = _Comparison(plan, steps, origin.checkpoint, checkpoint, edits).verdicts()
    return RestorePlan(checkpoint, provenance, origin.notice, verdicts)


class _Comparison:
    """The comparison of a topology with a checkpoint, `before` and after the renames and drops."""

    def __init__(self, plan: Plan, steps: Steps, before: Checkpoint, checkpoint: Checkpoint, edits: StateEdits) -> None:
        self._plan, self._steps, self._before, self._checkpoint, self._edits = plan, steps, before, checkpoint, edits
        self._nodes = {node.name: node for node in plan.graph.used_nodes}
        self._specs: dict[str | None, tuple[StatefulSpec, Use]] = {
            link.stateful_bolt: (each.spec, each.use)
            for stage in plan.stages
            for link in stage.links()
            if isinstance(each := link.operator, SpecExec) and isinstance(each.spec, StatefulSpec)
            if not link.is_partial
        }
        self._null_columns: dict[str, set[str]] = {}

    def verdicts(self) -> list[Verdict]:
        refusals: dict[tuple[str, str], list[str]] = {}
        for name, kind, text in self._refusals():
            node = self._nodes.get(name)
            text = f"{text}\n  {node.where}" if node is not None and role_of(node) == kind else text
            refusals.setdefault((name, kind), []).append(text)
        found = {(each.name, each.kind): each for each in self._outcomes()}
        return list((found | {key: Verdict(*key, "refuse", texts) for key, texts in refusals.items()}).values())

    def _outcomes(self) -> Iterator[Verdict]:
        checkpoint, edits = self._checkpoint, self._edits
        stored = {"spout": checkpoint.header.spouts, "bolt": checkpoint.bolts, "sink": checkpoint.header.sinks}
        for name, node in self._nodes.items():
            if (role := role_of(node)) is None:
                continue
            if name in stored[role] and (name not in edits.dropped or name in edits.old_names):
                yield Verdict(name, role, "keep", list(self._notes(node)))
            else:
                notes = ["It is in drop_state, so it starts as a new step would."] * (name in edits.dropped)
                yield Verdict(name, role, "empty", notes)
        header = self._before.header
        for role, names in ("spout", header.spouts), ("bolt", self._before.bolts), ("sink", header.sinks):
            for name in names:
                if role_of(self._nodes.get(name)) != role and name not in edits.renamed:
                    notes = ["It is in drop_state, so its state is discarded."] * (name in edits.dropped)
                    if name in edits.dropped and not checkpoint.committed and any(header.sinks.get(name, ())):
                        notes.append("The output that it had yet to commit is lost.")
                    yield Verdict(name, role, "drop", notes)

    def _notes(self, node: Node) -> Iterator[str]:
        name, header = node.name, self._checkpoint.header
        if (old := self._edits.old_names.get(name, name)) != name:
            yield f'It takes the state of "{old}".'
        if columns := sorted(self._null_columns.get(name, ())):
            yield f"Its new columns are null for the groups or rows that it already has: {', '.join(columns)}."
        if not self._checkpoint.committed and any(header.sinks.get(name, ())):
            yield _COMMITS_FIRST
        for source in upgrades.dropped_sources(self._before, old, self._steps.get(name, {}), self._edits):
            upserts = isinstance(node.step, Write) and node.step.upserts
            yield f'The rows that "{source}" sent before the drop are never retracted. ' + (
                "Each stays until its key comes again." if upserts else "A key that comes again is inserted again."
            )

    def _refusals(self) -> Iterator[Refusal]:
        header, graph, edits = self._checkpoint.header, self._plan.graph, self._edits
        if header.topology != graph.name:
            yield Refusal(
                graph.name,
                "topology",
                f'the checkpoint is of topology "{header.topology}", not "{graph.name}". If they are different jobs, '
                "give each a checkpoint folder of its own. If it was renamed, run with "
                f'rename_state={{"{header.topology}": "{graph.name}"}}.',
            )
        if header.key_groups != graph.key_groups:
            yield Refusal(
                graph.name,
                "topology",
                f"the checkpoint has key_groups={header.key_groups}, and the topology {graph.key_groups}. State is "
                f"divided by that number, so give the Topology key_groups={header.key_groups}.",
            )
        yield from (Refusal(name, "option", text) for name, text in edits.mistakes.items())
        yield from self._of_spouts()
        yield from self._of_sinks()
        for name, stored in self._checkpoint.bolts.items():
            yield from (Refusal(name, "bolt", text) for text in self._of_bolt(name, stored))
        explicit = {*edits.old_names, *edits.dropped}
        bolts = {
            node: upgrades.BoltSignature.of(str(_kind(node)), sinks_after(graph, node), self._steps[name])
            for name, node in self._nodes.items()
            if node.is_stateful and name not in explicit
        }
        yield from upgrades.check_names(bolts, self._checkpoint, explicit, lambda *pair: not self._difference(*pair))
        nulls = null_formulas(graph, self._null_columns, edits.old_names)
        yield from upgrades.check_retractions(self._nodes, self._steps, self._checkpoint, nulls)
        yield from upgrades.check_dropped(self._nodes, self._steps, self._before, edits)

    def _of_spouts(self) -> Iterator[Refusal]:
        spouts = {name: node for name, node in self._nodes.items() if isinstance(node.step, Read)}
        stored = self._checkpoint.header.spouts.keys()
        gone, new = sorted(stored - spouts.keys()), sorted(spouts.keys() - stored - self._edits.dropped)
        for name in new if gone else ():
            yield Refusal(
                name,
                "spout",
                f'spout "{name}" is new and spout "{gone[0]}" is gone. If it was renamed it would read its input '
                f'again, so run with rename_state={{"{gone[0]}": "{name}"}}. If not, '
                f"{self._edits.advice_to_drop(gone[0])}.",
            )
        for name, node in spouts.items():
            state, watermark_us = _stored_spout(self._plan, node, self._checkpoint)
            assert isinstance(node.step, Read)
            time = node.step.time
            if BEFORE_ALL_US < watermark_us < AFTER_ALL_US and (time is None or time.max_delay_us is None):
                problem = "must have event_time and max_delay, as the checkpoint has a watermark. Give it those"
                names = [name] * (state.watermark_us > BEFORE_ALL_US) + self._timed_past(node, BEFORE_ALL_US)
            elif watermark_us == AFTER_ALL_US and state.watermark_us != AFTER_ALL_US:
                problem = "feeds a bolt whose input had ended in the checkpoint. Give it a bolt of its own"
                names = self._timed_past(node, AFTER_ALL_US - 1)
            else:
                continue
            yield Refusal(name, "spout", f"{node} {problem}, or {upgrades.advice_to_drop_all(names)}.")

    def _timed_past(self, spout: Node, time_us: int) -> list[str]:
        """Return the stored bolts that go by a spout's time, and whose watermark is later than this."""
        bolts = self._checkpoint.bolts
        names = (each.name for each in self._plan.graph.timed_by(spout) if each.name in bolts)
        return [name for name in names if any(facts["watermark_us"] > time_us for facts in bolts[name].facts)]

    def _of_sinks(self) -> Iterator[Refusal]:
        for name, prepared in self._checkpoint.header.sinks.items():
            if self._checkpoint.committed or not any(prepared):
                continue
            node = self._nodes.get(name)
            if node is None or not can_commit(node):
                yield Refusal(
                    name,
                    "sink",
                    f'sink "{name}" is gone or is of another kind, but has yet to commit the checkpoint. Run once more '
                    f"with it as it was, then change it. Or, to lose that output, {self._edits.advice_to_drop(name)}.",
                )
            elif any(prepared[1:]) and isinstance(node.step, Write) and not node.step.sink.parallel:
                yield Refusal(
                    name,
                    "sink",
                    f'sink "{name}" has yet to commit the checkpoint for {len(prepared)} tasks, and its class no '
                    "longer says parallel = True. Run once more with it as it was, then change it.",
                )

    def _of_bolt(self, name: str, stored: StoredBolt) -> Iterator[str]:
        node, kind, drop = self._nodes.get(name), stored.facts[0]["kind"], self._edits.advice_to_drop(name)
        if node is None or _kind(node) != kind:
            if any(part.rows for part in stored.parts.values()):
                new = (each for each in self._nodes.values() if each.name not in self._checkpoint.bolts)
                like = [each.name for each in new if _kind(each) == kind and each.name not in self._edits.dropped]
                yield (
                    f'the checkpoint has state for bolt "{name}", and the topology has no bolt of that name and kind. '
                    f'If it was renamed, run with rename_state={{"{name}": "{like[0] if len(like) == 1 else "NEW"}"}}. '
                    f"If not, {drop}."
                )
            elif node is not None and _kind(node) is not None:
                yield f'bolt "{name}" was of another kind in the checkpoint. Rename it, or {drop}.'
        elif isinstance(node.step, Process):
            tasks = next(each.tasks for each in self._plan.stages if each.name == name)
            problems = _other_keys(node, stored), _split_broadcast(node, tasks, stored)
            yield from (f"{problem}, or {drop}." for problem in problems if problem)
        elif difference := self._difference(node, name):
            way = f"Undo that change, or {drop}.{self._blame_inference(node)}"
            yield f"{node} cannot take its state from the checkpoint: {difference}. {way}"
        elif any(part.rows for part in stored.parts.values()):
            spec, use = self._specs[name]
            self._null_columns[name] = spec.null_columns(use, stored)

    def _blame_inference(self, node: Node) -> str:
        """A type can change though the topology's code has not."""
        upstream = self._plan.graph.upstream([node])
        for each in self._plan.graph.nodes:
            if each in upstream and isinstance(each.step, Read) and each.step.spout.schema_is_inferred:
                return (
                    f" The schema of {each} is inferred from its input, so new input can change a type by itself. If "
                    "it has, give schema= with the old types to go on, and read .rejected for values that do not fit."
                )
        return ""

    def _difference(self, node: Node, stored: str) -> str | None:
        """Return why a built-in bolt cannot take stored state of its own kind, or None if it can."""
        spec, use = self._specs[node.name]
        return spec.difference_from(use, self._checkpoint.bolts[stored])


def _kind(node: Node) -> str | None:
    """Return the "kind" that the node's facts record."""
    if isinstance(node.step, Operate):
        return node.step.spec.kind
    return "bolt" if isinstance(node.step, Process) else None


def _other_keys(node: Node, stored: StoredBolt) -> str | None:
    """Inputs may come and go, but one at least must still be grouped by columns that the state was kept by."""
    before, now = stored.facts[0]["keys"], key_names(node)
    if now and any(part.rows and part.keys for part in stored.parts.values()) and not any(k in before for k in now):
        return (
            f"{node} has state kept by {', '.join(before[0])}, and is now grouped by {', '.join(now[0])}. If that is "
            "the same key, give it its old name with select(). If not, undo that change"
        )
    return None


def _split_broadcast(node: Node, tasks: int, stored: StoredBolt) -> str | None:
    """Per-task state is redistributed at another parallelism, which would split or repeat broadcast rows."""
    is_broadcast = any(edge.grouping and edge.grouping.kind == "all" for edge in node.inputs)
    has_rows = any(part.rows and part.keys is None for part in stored.parts.values())
    if is_broadcast and has_rows and tasks != len(stored.facts):
        return (
            f"{node} reads an all_grouping and has per-task state for {len(stored.facts)} tasks. With {tasks}, each "
            f"would lack or repeat rows that were sent to all. Keep parallelism={len(stored.facts)}"
        )
    return None


def spout_state(plan: Plan, node: Node, checkpoint: Checkpoint) -> SpoutState | None:
    """A spout that is new starts from the watermark of the bolts that it feeds, so that earlier rows are late."""
    state, watermark_us = _stored_spout(plan, node, checkpoint)
    if node.name in checkpoint.header.spouts or watermark_us > BEFORE_ALL_US:
        return SpoutState(watermark_us, state.partitions)
    return None


def _stored_spout(plan: Plan, node: Node, checkpoint: Checkpoint) -> tuple[SpoutState, int]:
    """Return a spout's own state, and the latest watermark of it and the bolts that it feeds."""
    if node.name in checkpoint.header.spouts:
        state = checkpoint.header.spouts[node.name]
    else:
        state = SpoutState(AFTER_ALL_US if checkpoint.header.status == "finished" else BEFORE_ALL_US, {})
    stored = [checkpoint.bolts[each.name] for each in plan.graph.timed_by(node) if each.name in checkpoint.bolts]
    return state, max([state.watermark_us, *(facts["watermark_us"] for bolt in stored for facts in bolt.facts)])


def key_names(node: Node) -> list[list[str]]:
    """Return the columns by which a user's bolt is grouped, for each input that has any."""
    return [[".".join(path) for path in e.grouping.keys] for e in node.inputs if e.grouping and e.grouping.keys]


def sinks_after(graph: Graph, node: Node) -> list[str]:
    return sorted(each.name for each in graph.downstream(node) if isinstance(each.step, Write))


def rewound(checkpoint: Checkpoint, graph: Graph, now_us: int) -> Checkpoint:
    """Take back a stored watermark that a row from the future had moved, for a spout that has `max_ahead`.

    Such a spout rejects every row that could move a watermark that far, so the stored watermark must be from before the
    spout had that limit. This makes it safe to leave `max_ahead` in place. Positions and state are kept.
    """
    spouts, bolts = dict(checkpoint.header.spouts), dict(checkpoint.manifest.bolts)
    for node in graph.nodes:
        time = node.step.time if isinstance(node.step, Read) and node.name in spouts else None
        if time is None or time.max_ahead_us is None or spouts[node.name].watermark_us == AFTER_ALL_US:
            continue
        limit_us, state = now_us + time.max_ahead_us + _MARGIN_US, spouts[node.name]
        ahead = {name: each for name, each in state.partitions.items() if each.largest_us > limit_us}
        if not ahead and state.watermark_us <= limit_us:
            continue
        latest_us = max([state.watermark_us, *(each.largest_us for each in ahead.values())])
        _log.warning(
            "The checkpoint has %s at %s, which is in the future. Its watermark is taken back.",
            node,
            format_time(latest_us),
        )
        partitions = {
            **state.partitions,
            **{name: replace(each, largest_us=BEFORE_ALL_US) for name, each in ahead.items()},
        }
        spouts[node.name] = replace(
            state, watermark_us=_unless_past(state.watermark_us, limit_us), partitions=partitions
        )
        for name in {each.name for each in graph.timed_by(node)} & bolts.keys():
            facts = [
                {**each, "watermark_us": _unless_past(each["watermark_us"], limit_us)} for each in bolts[name].facts
            ]
            bolts[name] = replace(bolts[name], facts=facts)
    return checkpoint.edited(replace(checkpoint.header, spouts=spouts), bolts)


def _unless_past(watermark_us: int, limit_us: int) -> int:
    return BEFORE_ALL_US if limit_us < watermark_us < AFTER_ALL_US else watermark_us
