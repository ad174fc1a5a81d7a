"""The tables that queries can name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlglot import exp

from streamgpu.dsl.changes import spout_before
from streamgpu.dsl.stream import Stream, StreamOwner
from streamgpu.planner.graph import Node, Port
from streamgpu.planner.logical import Write
from streamgpu.sql.errors import error
from streamgpu.sql.relation import LookupSource, Relation
from streamgpu.sql.scope import pick


class Catalog:
    """A topology's spouts and named streams, and the tables and views that a script defines."""

    def __init__(self, topology: StreamOwner, *, streams: bool = True) -> None:
        """Without `streams`, only what is defined has a name."""
        self.topology, self._has_streams = topology, streams
        self._defined: dict[str, Relation | Callable[[], Relation]] = {}
        self._lookups: dict[str, Callable[[], LookupSource] | None] = {}
        self._results: dict[Node, Relation] = {}
        self._built: list[Node] = []
        self._being_built: set[str] = set()

    def define(
        self, name: str, table: Relation | Callable[[], Relation], lookup: Callable[[], LookupSource] | None = None
    ) -> None:
        """Add a table or a view. A function is called once, when a query first reads it.

        `lookup` is called in its place by each join FOR SYSTEM_TIME AS OF processing time.
        """
        self._defined[name], self._lookups[name] = table, lookup

    def forget(self, name: str) -> None:
        del self._defined[name], self._lookups[name]

    def remember(self, result: Relation) -> None:
        """Keep what a query knows of its stream, such as its windows, for the queries that read it by a name."""
        self._results[result.stream._port.node] = result

    def has(self, name: str) -> bool:
        return name in self._defined or name in self._streams()

    def find(self, name: exp.Expr) -> Relation:
        streams = self._streams()
        found = pick(name, "table", {each: each for each in (*self._defined, *streams)})
        if found not in self._defined:
            return self._results.get(streams[found]) or Relation.of(Stream(self.topology, Port(streams[found])))
        if isinstance(table := self._defined[found], Relation):
            return table
        if found in self._being_built:
            raise error(name, f'The view "{found}" reads itself.')
        self._being_built.add(found)
        try:
            with named_steps(self.topology, found):
                first = len(nodes := self.topology._graph.nodes)
                self._defined[found] = built = table()
                self._built += nodes[first:]
        finally:
            self._being_built.remove(found)
        return built

    def built_nodes(self) -> list[Node]:
        """Return the steps that were added for its tables and views."""
        return self._built

    def find_lookup(self, name: exp.Expr) -> LookupSource | None:
        found = pick(name, "table", {each: each for each in (*self._defined, *self._streams())})
        return lookup() if (lookup := self._lookups.get(found)) else None

    def _streams(self) -> dict[str, Node]:
        """An updating spout's name means its table."""
        nodes = [node for node in self.topology._graph.nodes if self._has_streams and not isinstance(node.step, Write)]
        tables = {spout.node.name: node for node in nodes if (spout := spout_before(Port(node)))}
        return {node.name: node for node in nodes} | tables


@contextmanager
def named_steps(topology: StreamOwner, name: str | None) -> Iterator[None]:
    """Name the steps that are added meanwhile like `name-aggregate-1`, so that no other query can renumber them."""
    graph, before = topology._graph, topology._graph.step_prefix
    graph.step_prefix = before if name is None else f"{name}-"
    try:
        yield
    finally:
        graph.step_prefix = before
