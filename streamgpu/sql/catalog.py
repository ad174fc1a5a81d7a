"""The tables that queries can name."""

from collections.abc import Callable

from sqlglot import exp

from streamgpu.dsl.stream import Stream, StreamOwner
from streamgpu.planner.graph import Port
from streamgpu.planner.logical import Write
from streamgpu.sql.relation import Relation
from streamgpu.sql.scope import pick


class Catalog:
    """A topology's spouts and named streams, and the tables and views that a script defines."""

    def __init__(self, topology: StreamOwner) -> None:
        self.topology = topology
        self._defined: dict[str, Relation | Callable[[], Relation]] = {}

    def define(self, name: str, table: Relation | Callable[[], Relation]) -> None:
        """Add a table or a view. A function is called once, when a query first reads it."""
        self._defined[name] = table

    def find(self, name: exp.Expr) -> Relation:
        nodes = {node.name: node for node in self.topology._graph.nodes if not isinstance(node.step, Write)}
        found = pick(name, "table", {each: each for each in (*self._defined, *nodes)})
        if found not in self._defined:
            return Relation.of(Stream(self.topology, Port(nodes[found])))
        if not isinstance(table := self._defined[found], Relation):
            table = self._defined[found] = table()
        return table
