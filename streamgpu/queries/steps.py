"""Finds the step of a plan that a name means, and says what else can be read if it means none."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.core.errors import TopologyError, suggest
from streamgpu.operators.spec import StatefulSpec
from streamgpu.planner.logical import Process
from streamgpu.planner.plan import Plan, SpecExec, Stage
from streamgpu.queries.keys import key_batch
from streamgpu.queries.operators import OperatorView, operator_view
from streamgpu.queries.user_state import UnknownStateError, bolt_and_state
from streamgpu.state.user.keys import why_unkeyed
from streamgpu.state.user.types import stored_type

WHAT_IS_READ = (
    'Only aggregates, top_k(), unique(keep="last"), changelogs with a key and the keyed state of your own bolts can '
    "be read."
)


@dataclass(frozen=True)
class ReadableStep:
    """A step whose state can be read while its job runs."""

    stage: str
    keys: pa.Schema
    state: str | None = None
    """For a user's bolt: which of its keyed states, if that was said."""

    def checked_keys(self, keys: Any) -> pa.RecordBatch:
        if not self.keys:
            raise TopologyError(f'bolt "{self.stage}" has no keys to look up. Read its whole table.')
        return key_batch(keys, self.keys, f'bolt "{self.stage}"')


class ReadableSteps:
    """The steps of one plan that can be read."""

    def __init__(self, plan: Plan) -> None:
        self._graph = plan.graph
        self._built_in = {stage.name: view.keys for stage in plan.stages if (view := view_of(stage))}
        self._bolts = {stage.name: keys for stage in plan.stages if (keys := bolt_keys(stage))}

    def find(self, name: str) -> ReadableStep:
        if name in self._built_in:
            return ReadableStep(name, self._built_in[name])
        if found := bolt_and_state(name, self._bolts):
            return ReadableStep(found[0], self._bolts[found[0]], found[1])
        readable = [*self._built_in, *self._bolts]
        raise UnknownStateError(f"{self._why_not(name, readable)}{listed(readable)}")

    def _why_not(self, name: str, readable: Iterable[str]) -> str:
        node = next((node for node in self._graph.nodes if node.name == name), None)
        if node is None:
            return f'topology "{self._graph.name}" has no step "{name}". {suggest(name, readable)}'
        if node.unused:
            return f"{node} leads to no sink, so it does not run. Give its stream a sink. "
        before = node
        while len(before.inputs) == 1 and not before.is_stateful:
            before = before.inputs[0].source.node
        advice = f'The rows before it are kept by "{before.name}": a name goes on the call just before .named(). '
        return f"{node} cannot be read. {WHAT_IS_READ} {advice * (before.name in self._built_in)}"


def listed(readable: Iterable[str]) -> str:
    names = ", ".join(f'"{name}"' for name in readable)
    return f"The steps that can be read are {names}." if names else "It has no step that can be read."


def view_of(stage: Stage) -> OperatorView | None:
    for link in stage.links():
        if isinstance(link.operator, SpecExec) and isinstance(link.operator.spec, StatefulSpec):
            return operator_view(link.operator.spec, link.operator.use)
    return None


def bolt_keys(stage: Stage) -> pa.Schema | None:
    """Return the keys of a user's bolt that can have keyed state, named after those of its first input."""
    inputs = [(edge.source.label, edge.grouping) for edge in stage.head.inputs if edge.grouping]
    if not isinstance(stage.head.step, Process) or len(inputs) < len(stage.head.inputs) or why_unkeyed(inputs):
        return None
    first = inputs[0][1]
    return pa.schema(zip(map(".".join, first.keys), map(stored_type, first.key_types), strict=True))
