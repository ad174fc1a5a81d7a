"""Makes a topology of a script's queries.

A table that is read is a spout of its name, and one that is written is a sink of its name. The steps of a view or an
INSERT are named after that view or table, so that an edit to one query leaves the others' state as it is.
"""

import itertools
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from sqlglot import exp

from streamgpu.core.errors import TopologyError
from streamgpu.core.location import attributed_to
from streamgpu.dsl.builder import BoltBuilder
from streamgpu.dsl.sequences import one_row_per_key
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, col
from streamgpu.expr.syntax import SQL
from streamgpu.expr.types import INSTANTS, NUMBERS, Family, family_of
from streamgpu.planner.changelog import known_key
from streamgpu.scripts.connectors.base import TableConnector, TableSource
from streamgpu.scripts.connectors.simple import PrintConnector
from streamgpu.scripts.session import DEFINITIONS, ScriptSession
from streamgpu.scripts.settings import ZONE, ScriptTopology
from streamgpu.scripts.statements import CreateTable, InsertInto, Inspection, SetBoundary, SetOption
from streamgpu.scripts.tables import TableDefinition
from streamgpu.sql.catalog import Catalog, named_steps
from streamgpu.sql.errors import error, location_of, pointing_at, unsupported
from streamgpu.sql.operands import Operand, null, operation
from streamgpu.sql.query import build
from streamgpu.sql.relation import LookupSource, Relation
from streamgpu.sql.rewriting import column_of
from streamgpu.sql.scope import Field, Scope, lookup, pick
from streamgpu.sql.types import sql_name

_log = logging.getLogger("streamgpu")


def topology_of(statements: Sequence[exp.Expr], session: ScriptSession, name: str) -> ScriptTopology:
    """Make one job of a whole script, whose SETs hold for all of it. `name` is its name by default."""
    settings = [each for each in statements if isinstance(each, SetOption)]
    zones = [each for each in settings if each.name == ZONE]
    if other := next((each for each in zones if each.args["value"] != zones[0].args["value"]), None):
        raise error(other.this, "A script is one job, so it has one time zone.")
    if (bounds := [each for each in statements if isinstance(each, SetBoundary)]) and bounds[-1].name != "END":
        raise error(bounds[-1], "The statement set has no END.")
    for setting in settings:
        session.define(setting)
    written = [each.name for each in statements if writes(each)]
    job = JobBuilder(session, session.settings.topology(name), written)
    for statement in statements:
        if isinstance(statement, Inspection):
            instead = "Use `streamgpu explain`, or the shell, `streamgpu sql`."
            raise unsupported(statement, f"{statement.text('kind')} in a script", instead)
        if not isinstance(statement, SetOption | SetBoundary):
            job.add(statement)
    if not job.topology._graph.nodes:
        raise TopologyError("The script has no INSERT and no query, so it has nothing to run.")
    return job.topology


def writes(statement: exp.Expr) -> bool:
    return isinstance(statement, InsertInto) or (isinstance(statement, CreateTable) and "query" in statement.args)


class JobBuilder:
    """Adds statements to one topology. Its queries share the spouts and views that they read."""

    def __init__(self, session: ScriptSession, topology: ScriptTopology, written: Collection[str] = ()) -> None:
        """`written` are the tables that will have sinks, so that a spout of one takes another name."""
        self.topology = topology
        self._session, self._written = session, {name: name for name in written}
        self._catalog = Catalog(topology, streams=False)
        self._known: dict[str, object] = {}

    def add(self, statement: exp.Expr) -> None:
        """Carry out a definition, an INSERT, or a query, whose rows are printed."""
        is_new = statement.name not in self._session.relations
        if isinstance(statement, DEFINITIONS):
            self._session.define(statement)
        with attributed_to(location_of(statement)):
            if isinstance(statement, InsertInto) or (writes(statement) and is_new):
                self._insert(statement, self._session.table(statement.this))
            elif not isinstance(statement, DEFINITIONS):
                name = self._free("select")
                with named_steps(self.topology, name), pointing_at(statement):
                    self.query(statement, name).to_stream().sink(name, PrintConnector.console())

    def query(self, query: exp.Expr, name: str) -> Relation:
        """Add a query's steps, which are named after `name`."""
        return build(query, self._current_catalog(), self._session.bindings, name)

    def table(self, name: exp.Expr) -> Relation:
        return self._current_catalog().find(name)

    def _current_catalog(self) -> Catalog:
        dropped = [name for name, defined in self._known.items() if self._session.relations.get(name) is not defined]
        for name in dropped:
            self._catalog.forget(name)
        for each, defined in self._session.relations.items():
            # A view that has been built may read what was dropped, so it is built again.
            if self._known.get(each) is defined and (isinstance(defined, TableConnector) or not dropped):
                continue
            if isinstance(defined, TableConnector):
                fixed = partial(self._lookup_table, defined) if defined.can_be_looked_up else None
                self._catalog.define(each, partial(self._read, defined), fixed)
            else:
                self._catalog.define(each, partial(self._view, defined))
        self._known = dict(self._session.relations)
        return self._catalog

    def _free(self, name: str) -> str:
        taken = {node.name for node in self.topology._graph.nodes}
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in taken)

    # Reading

    def _view(self, view: exp.Expr) -> Relation:
        with attributed_to(location_of(view)):
            relation = build(view.args["query"], self._catalog, self._session.bindings, view.name)
        names = [each.name for each in view.expressions] or relation.output_names()
        if len(names) != len(relation.fields):
            raise error(view.this, f"The view names {len(names)} columns, and its query has {len(relation.fields)}.")
        return replace(relation, fields=[replace(f, name=name) for f, name in zip(relation.fields, names, strict=True)])

    def _fields(self, table: TableDefinition, source: TableSource) -> list[Field]:
        scope = Scope([], source.spout.schema, self._session.bindings)
        stored = {name: col(name) for name in source.inferred if table.schema is None}
        for column in table.columns:
            if column.type is not None:
                with pointing_at(column.node.this):
                    own = source.renamed.get(column.name, col(column.name))
                    given = source.metadata[column.metadata] if column.metadata else own
                    stored[column.name] = Operand(given, scope).cast(column.type)
        return table.fields(source.spout.schema, stored)

    def _lookup_table(self, connector: TableConnector) -> LookupSource:
        with attributed_to(location_of(connector.table.node)), pointing_at(connector.table.node.this):
            source = connector.lookup_source()
            return LookupSource(source.spout, self._fields(connector.table, source))

    def _read(self, connector: TableConnector) -> Relation:
        table = connector.table
        name = self._free(f"{table.name}-source" if lookup(table.name, self._written) else table.name)
        with attributed_to(location_of(table.node)), pointing_at(table.node.this):
            source = connector.source()
            fields = self._fields(table, source)
            time = next((source.event_time(each.expr) for each in fields if each.is_time), None)
            event_time, unit = (None, None) if time is None else _as_stored(time)
            idle = table.options.duration("scan.watermark.idle-timeout") or self._session.settings.idle_timeout
            rows = self.topology.spout(
                name,
                source.spout,
                event_time=event_time,
                time_unit=unit,
                max_delay=table.max_delay(),
                idle_timeout=None if time is None else idle,
                late=table.options.choice("scan.late-rows", {"stop": "stop", "drop": "drop"}, "stop"),
            )
            if (rejected := connector.sink_of_rejected()) is not None:
                rows.rejected.sink(f"{name}-rejected", rejected)
            return _with_time_stored(Relation(source.as_table(rows), fields))

    # Writing

    def _insert(self, statement: exp.Expr, connector: TableConnector) -> None:
        table, name = connector.table, self._free(connector.table.name)
        if statement.args.get("overwrite") and not connector.can_overwrite:
            raise unsupported(statement, "INSERT OVERWRITE of this connector")
        with named_steps(self.topology, name), pointing_at(statement.this):
            relation = self.query(statement.args["query"], name)
            rows = replace(relation, fields=self._assigned(statement, table, relation)).to_stream()
            for column in table.required:
                rows = rows.filter(operation("not_null", col(column)))  # As a filter it leaves a key as it is.
            sink = connector.sink(rows._port.row_schema, bool(statement.args.get("overwrite")))
            if rows._port.is_updating:
                rows = self._for_updates(rows, connector, name, sink.changelog_mode)
            rows.sink(name, sink, parallelism=table.options.integer("sink.parallelism") if sink.parallel else None)

    def _for_updates(self, rows: Stream, connector: TableConnector, name: str, mode: str) -> Stream:
        table, key = connector.table, known_key(rows._port)
        if mode != "upsert":
            if connector.stores_rows:
                _log.warning('The rows of "%s" change, so each change is written, with a column "_op".', name)
        elif not table.key:
            raise TopologyError(f'The rows of this query change, so table "{table.name}" needs a PRIMARY KEY.')
        elif key is None or not set(key) <= set(table.key):
            # The query has another key, or has lost its own. This step keeps each row, and shows one for each key.
            bolt = BoltBuilder(self.topology._graph, rows._port, f"{name}-by-key")
            return Stream(self.topology, one_row_per_key(bolt, table.key))
        return rows

    def _assigned(self, statement: exp.Expr, table: TableDefinition, relation: Relation) -> list[Field]:
        """Return the table's columns, made of the query's by their places."""
        if table.schema is None:
            return list(relation.fields)
        columns = {each.name: each for each in table.columns if each.is_written}
        named = statement.expressions if isinstance(statement, InsertInto) else []
        names = [pick(each, "column", columns).name for each in named] or list(columns)
        if len(set(names)) < len(names):
            raise error(statement.this, "A column is named twice.")
        if len(names) != len(relation.fields):
            raise error(
                statement.this,
                f'"{table.name}" takes {len(names)} columns ({", ".join(names)}), and the query gives '
                f"{len(relation.fields)} ({', '.join(each.name for each in relation.fields)}).",
            )
        scope, given = relation.scope(self._session.bindings), dict(zip(names, relation.fields, strict=True))
        fields = []
        for name, column in columns.items():
            value = Operand(given[name].expr if name in given else null(column.type), scope)
            if not _is_assignable(value.type, column.type):
                raise error(
                    statement.this,
                    f'Column "{name}" is {sql_name(column.type)}, and the query gives it "{given[name].name}", which '
                    f"is {value}. Columns go by their places. To convert one, use CAST.",
                )
            fields.append(Field(name, value.cast(column.type)))
        return fields


def _is_assignable(source: pa.DataType, target: pa.DataType) -> bool:
    """Whether a value goes into a column with no CAST. An integer that does not fit is then an error in data."""
    given, wanted = family_of(source), family_of(target)
    return (
        given in (wanted, Family.NULL)
        or (given in NUMBERS and wanted is Family.FLOAT)
        or (given, wanted) == (Family.INTEGER, Family.DECIMAL)
        or (given in INSTANTS and wanted is Family.TIMESTAMP)
    )


def _with_time_stored(relation: Relation) -> Relation:
    """Give a computed event time a column. Computed after an updating step, it would cost a pass to cancel changes."""
    time = next((each for each in relation.fields if each.is_time), None)
    if time is None or column_of(time.expr) or relation.is_updating or time.name in relation.schema.names:
        return relation
    fields = [replace(each, expr=col(time.name)) if each is time else each for each in relation.fields]
    return Relation(relation.stream.with_columns(time.expr.alias(time.name)), fields)


def _as_stored(time: Expr) -> tuple[Expr, Any]:
    """Return an event time and its unit. A spout reads a column of numbers quicker than it computes a timestamp."""
    node = time._node
    if node.op == f"{SQL}from_epoch" and (number := node.args[0]).op == "col":
        return Expr(number), "ms" if node.options["unit_ms"] == 1 else "s"
    return time, None
