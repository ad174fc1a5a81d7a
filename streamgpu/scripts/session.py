"""The tables, views, functions and settings that statements have defined so far."""

import copy
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlglot import exp

from streamgpu.core.errors import TopologyError
from streamgpu.core.location import attributed_to
from streamgpu.scripts.connectors import CONNECTORS
from streamgpu.scripts.connectors.base import TableConnector
from streamgpu.scripts.options import remember_secrets_in, variables_in
from streamgpu.scripts.settings import Settings
from streamgpu.scripts.statements import CreateFunction, CreateTable, CreateView, DropName, ScriptParser, SetOption
from streamgpu.scripts.tables import TableDefinition
from streamgpu.sql.dialect import parse
from streamgpu.sql.errors import SqlText, error, location_of, unknown, unsupported
from streamgpu.sql.scope import Bindings, lookup, pick

DEFINITIONS = CreateTable, CreateView, CreateFunction, DropName, SetOption


class ScriptSession:
    """What a script, or the shell, has defined. It belongs to no topology."""

    def __init__(
        self,
        parameters: Mapping[str, str] | None = None,
        *,
        connectors: Mapping[str, type[TableConnector]] | None = None,
        classes: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        """`parameters` are the values of `:name` and of `${name}`.

        `connectors` are more than the built-in ones, and `classes` has a function for each of some Java classes.
        """
        self.parameters = parameters or {}
        self.relations: dict[str, TableConnector | exp.Expr] = {}
        """Each table's connector, and each view's `CreateView`."""
        self.functions: dict[str, Callable[..., Any]] = {}
        self.settings = Settings([], self.parameters)
        self._set: list[exp.Expr] = []
        self._connectors, self._classes = {**CONNECTORS, **(connectors or {})}, classes or {}

    @property
    def bindings(self) -> Bindings:
        return Bindings(self.parameters, dict(self.functions), self.settings.time_zone)

    def copy(self) -> "ScriptSession":
        other = copy.copy(self)
        other.relations, other.functions, other._set = dict(self.relations), dict(self.functions), list(self._set)
        return other

    def parse(self, text: SqlText) -> list[exp.Expr]:
        remember_secrets_in(text.text)
        statements = parse(text, ScriptParser)
        for statement in statements:
            for node in statement.find_all(exp.Placeholder):
                if not node.this or node.name not in self.parameters:
                    name = node.name if node.this else "name"
                    raise error(node, f"This parameter has no value. Write :{name}, and give --param {name}=VALUE.")
                node.meta["parameter"] = node.name
        return statements

    def define(self, statement: exp.Expr) -> None:
        """Carry out one of `DEFINITIONS`."""
        name, defined = statement.name, self._namespace(statement)
        if isinstance(statement, SetOption):
            self.settings = Settings([*self._set, statement], self.parameters)
            self._set.append(statement)
        elif isinstance(statement, DropName):
            self._drop(statement)
        elif name in defined:
            if not statement.args.get("if_new"):
                raise error(statement.this, f'"{name}" is defined already. DROP it first, or choose another name.')
        elif isinstance(statement, CreateTable):
            with attributed_to(location_of(statement)):
                self.relations[name] = self._connector(statement)
        elif isinstance(statement, CreateView):
            self.relations[name] = statement
        else:
            self.functions[name] = self._function(statement)

    def table(self, name: exp.Expr) -> TableConnector:
        if not isinstance(found := pick(name, "table", self.relations), TableConnector):
            raise error(name, f'"{name.name}" is a view, and only a table will do here.')
        return found

    def _namespace(self, statement: exp.Expr) -> dict[str, Any]:
        is_function = isinstance(statement, CreateFunction) or statement.text("kind") == "FUNCTION"
        return self.functions if is_function else self.relations

    def _drop(self, statement: exp.Expr) -> None:
        defined, kind = self._namespace(statement), statement.text("kind").lower()
        names = [name for name, each in defined.items() if isinstance(each, CreateView) == (kind == "view")]
        if (name := lookup(statement.name, {name: name for name in names})) is not None:
            del defined[name]
        elif not statement.args.get("if_there"):
            raise unknown(statement.this, kind, statement.name, names)

    def _connector(self, statement: exp.Expr) -> TableConnector:
        like = self.table(statement.args["like"]).table if statement.args.get("like") else None
        table = TableDefinition(statement, self.bindings, self.parameters, like)
        return table.options.choice("connector", self._connectors)(table)

    def _function(self, statement: exp.Expr) -> Callable[..., Any]:
        path = statement.args["path"]
        if path.name in self._classes:
            return self._classes[path.name]
        module, _, name = path.name.rpartition(".")
        if statement.text("language") != "PYTHON" or not all(
            part.isidentifier() for part in (*module.split("."), name)
        ):
            instead = "Write it with @sg.udf, and name it AS 'module.function' LANGUAGE PYTHON."
            raise unsupported(path, "A function that is not in a module of Python", instead)
        try:
            names = vars(importlib.import_module(module))
        except TopologyError:
            raise
        except Exception as problem:
            is_missing = isinstance(problem, ModuleNotFoundError) and f"{module}.".startswith(f"{problem.name}.")
            failure = error(path, f"{module} cannot be imported: {type(problem).__name__}: {problem}")
            raise failure from None if is_missing else problem
        if not callable(names.get(name)):
            raise unknown(path, "function", name, (each for each, value in names.items() if callable(value)))
        function: Callable[..., Any] = names[name]
        return function


def parameters_of(statements: Sequence[exp.Expr]) -> set[str]:
    """Return the names of the parameters and variables that the statements mention."""
    nodes = [node for statement in statements for node in statement.find_all(exp.Placeholder, SetOption)]
    variables = (name for node in nodes if isinstance(node, SetOption) for name in variables_in(node.args["value"]))
    return {*(node.name for node in nodes if isinstance(node, exp.Placeholder)), *variables}
