"""`streamgpu sql`: a shell in which each query or INSERT runs as a job of its own."""

import contextlib
import glob
import itertools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from sqlglot import exp
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import TokenType

from streamgpu.cli.loading import read_script, split_params
from streamgpu.cli.logs import say, show
from streamgpu.cli.results import show_result, show_table
from streamgpu.cli.running import run_topology
from streamgpu.cli.sources import KAFKA, spout_at
from streamgpu.core.errors import StreamError, TopologyError
from streamgpu.core.location import attributed_to
from streamgpu.core.options import PREVIEW_SUFFIX, RunOptions
from streamgpu.runtime.control.signals import CutShort
from streamgpu.scripts.advice import advising_in_sql
from streamgpu.scripts.connectors.base import TableConnector, TableSource
from streamgpu.scripts.jobs import JobBuilder, writes
from streamgpu.scripts.session import DEFINITIONS, ScriptSession
from streamgpu.scripts.settings import JOB_IDENTITY
from streamgpu.scripts.statements import CreateView, Inspection, SetBoundary, SetOption
from streamgpu.scripts.tables import TableDefinition
from streamgpu.sql.dialect import Flink
from streamgpu.sql.errors import SqlText, error, location_of, pointing_at
from streamgpu.sql.functions import FUNCTIONS
from streamgpu.sql.relation import Relation
from streamgpu.sql.rewriting import identity_of
from streamgpu.sql.scope import Scope, lookup
from streamgpu.sql.types import sql_name

_NAME = "sql"
_GREETING = (
    "Statements end with ;. Try SHOW TABLES; or SELECT * FROM 'some.csv'; Ctrl-C stops a query, and Ctrl-D leaves."
)
_LEAVING = re.compile(r"\s*(exit|quit|\\q)\s*;?\s*", re.IGNORECASE)
_NAMED_SOURCE = re.compile(r"([A-Za-z_]\w*)=(.+)", re.DOTALL)


class SourceConnector(TableConnector):
    """A file or a topic that is named by its address alone. Its format and columns are inferred for each query."""

    def __init__(self, table: TableDefinition, address: str) -> None:
        super().__init__(table)
        self._address = address

    def source(self) -> TableSource:
        return TableSource(spout_at(self._address))


class Shell:
    """Carries out statements as they come."""

    def __init__(self, params: Sequence[str], options: RunOptions, format: str, most_rows: int) -> None:
        self._session = ScriptSession(split_params(params))
        self._options, self._format, self._most_rows = options, format, most_rows
        self._set: list[exp.Expr] | None = None
        """The INSERTs of a statement set that has not ended."""
        self._is_interactive = False
        sys.path.insert(0, os.getcwd())

    def attach(self, source: str) -> None:
        """Make a table of an argument, or take the definitions in a script.

        The script's name and checkpoints stay its own, or an INSERT here would resume that job and fence its sinks.
        """
        if source.lower().endswith(".sql"):
            for statement in self._session.parse(SqlText(read_script(Path(source)), source)):
                is_its_own = isinstance(statement, SetOption) and statement.name in JOB_IDENTITY
                if isinstance(statement, DEFINITIONS) and not (writes(statement) or is_its_own):
                    self._session.define(statement)
            return
        named = None if os.path.exists(source) else _NAMED_SOURCE.fullmatch(source)
        name, address = named.groups() if named else (_name_for(source), source)
        if name in self._session.relations:
            raise TopologyError(f'Two tables would be named "{name}". Give one a name, as in other={address}')
        if not _is_address(address):
            raise TopologyError(f"There is no file or folder {address}. A topic is {KAFKA}HOST:PORT/TOPIC.")
        self._add_source(name, address)

    def _add_source(self, name: str, address: str) -> None:
        quoted = name.replace("`", "``")
        [node] = self._session.parse(SqlText(f"CREATE TABLE `{quoted}` WITH ('connector' = 'source')", "the shell"))
        self._session.relations[name] = SourceConnector(TableDefinition(node, self._session.bindings, {}), address)

    def converse(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and history, which is never saved, for its secrets)
        self._is_interactive, text = True, ""
        say(_GREETING)
        while True:
            try:
                line = input("  -> " if text else "sql> ")
                if not text and _LEAVING.fullmatch(line):
                    return None
                text += f"{line}\n" if text or line.strip() else ""
                if _is_complete(text):
                    whole, text = text, ""
                    self.execute(whole)
            except EOFError:
                return print()
            except KeyboardInterrupt:
                text, self._set = "", None
                print()
            except CutShort:
                pass  # Its summary has said so.
            except StreamError as problem:
                self._set = None
                show(problem)

    def execute(self, text: str) -> None:
        for statement in self._session.parse(SqlText(text, "input")):
            with attributed_to(location_of(statement)), advising_in_sql():
                self._find_sources(statement)
                self._carry_out(statement)
        if self._set and not self._is_interactive:
            raise error(self._set[-1], "The statement set has no END.")

    def _find_sources(self, statement: exp.Expr) -> None:
        """A quoted name that is no table's may be an address."""
        for table in statement.find_all(exp.Table):
            is_quoted = isinstance(table.this, exp.Identifier) and table.this.quoted
            if is_quoted and lookup(table.name, self._session.relations) is None and _is_address(table.name):
                self._add_source(table.name, table.name)

    def _carry_out(self, statement: exp.Expr) -> None:
        if isinstance(statement, SetBoundary):
            inserts, self._set = self._set, [] if statement.name == "BEGIN" else None
            if inserts and self._set is None:
                self._run(inserts)
        elif writes(statement):
            self._run([statement]) if self._set is None else self._set.append(statement)
        elif isinstance(statement, DEFINITIONS):
            if isinstance(statement, CreateView):  # Its mistakes show now, and not when it is first read.
                self._preview().query(statement.args["query"], statement.name)
            self._session.define(statement)
        elif isinstance(statement, Inspection):
            self._inspect(statement)
        else:
            self._show(statement)

    def _preview(self) -> JobBuilder:
        """Its topology has a name that moves no consumer group's offsets."""
        return JobBuilder(self._session, self._session.settings.topology(_NAME, PREVIEW_SUFFIX))

    def _job(self, statements: Sequence[exp.Expr], session: ScriptSession) -> JobBuilder:
        job = JobBuilder(session, session.settings.topology(_NAME), [each.name for each in statements if writes(each)])
        for statement in statements:
            job.add(statement)
        return job

    def _run(self, inserts: Sequence[exp.Expr]) -> None:
        session = self._session.copy()  # A CREATE TABLE AS that is refused defines nothing.
        topology = self._job(inserts, session).topology
        self._session = session
        run_topology(topology, topology._completed(self._options))

    def _show(self, query: exp.Expr) -> None:
        job = self._preview()
        relation = job.query(query, "select")
        with pointing_at(query):
            stream = relation.to_stream()
        threads = self._options.threads or job.topology.run_options.get("threads")
        batches = stream.batches(threads=threads, device=self._options.device)
        show_result(batches, stream, _order_of(relation), self._format, self._most_rows)

    def _inspect(self, statement: exp.Expr) -> None:
        kind, subject, session = statement.text("kind"), statement.this, self._session
        if kind == "EXPLAIN":
            topology = self._job([subject], session.copy()).topology
            return print(topology._explain(topology._completed(self._options), kernels=False))
        if kind == "DESCRIBE":
            return show_table(self._description(subject), self._format)
        views = [name for name, each in session.relations.items() if isinstance(each, CreateView)]
        names = {"TABLES": session.relations, "VIEWS": views, "FUNCTIONS": [*session.functions, *FUNCTIONS]}
        if subject.name.upper() not in names:
            raise error(subject, "SHOW takes TABLES, VIEWS or FUNCTIONS.")
        return show_table(pa.table({"name": pa.array(sorted(names[subject.name.upper()]), pa.string())}), self._format)

    def _description(self, name: exp.Expr) -> pa.Table:
        if lookup(name.name, self._session.relations) is None and _is_address(name.name):
            self._add_source(name.name, name.name)
        defined = lookup(name.name, self._session.relations)
        table = defined.table if isinstance(defined, TableConnector) else None
        if table is not None and table.schema is not None:  # It need not be one that can be read.
            fields, schema = table.declared_fields()
        else:
            relation = self._preview().table(name)
            fields, schema = list(relation.fields), relation.schema
        scope, key = Scope(fields, schema), table.key if table else ()
        notes = [["primary key"] * (each.name in key) + ["event time"] * each.is_time for each in fields]
        types = [sql_name(scope.type_of(each.expr)) for each in fields]
        return pa.table({"name": [each.name for each in fields], "type": types, "notes": list(map(", ".join, notes))})


def _order_of(relation: Relation) -> list[tuple[str, bool, bool]]:
    """Return the leading items of an ORDER BY that are in the result: a name, descending, and nulls first."""
    names = {identity_of(each.expr): name for each, name in zip(relation.fields, relation.output_names(), strict=True)}
    shown = itertools.takewhile(lambda item: identity_of(item.expr) in names, relation.order)
    return [(names[identity_of(item.expr)], item.descending, item.nulls_first) for item in shown]


def _is_address(text: str) -> bool:
    return "://" in text or os.path.exists(path := os.path.expanduser(text)) or any(glob.iglob(path, recursive=True))


def _name_for(address: str) -> str:
    """The last part that has no wildcard, up to its first dot. All of a topic's name counts."""
    parts = [part for part in address.partition("?")[0].split("/") if part.strip(".") and not re.search(r"[*\[]", part)]
    last = parts[-1] if parts else "files"
    return re.sub(r"\W", "_", last if address.startswith(KAFKA) else last.lstrip(".").split(".")[0])


def _is_complete(text: str) -> bool:
    """Whether it ends with a semicolon that is in no quotes and no comment."""
    try:
        tokens = Flink().tokenize(text)
    except TokenError:
        return False
    return bool(tokens) and tokens[-1].token_type == TokenType.SEMICOLON
