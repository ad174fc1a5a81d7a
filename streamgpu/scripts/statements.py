"""The syntax of a script's statements. Queries are left to the dialect's own parser."""

from collections.abc import Callable
from typing import Any, ClassVar

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from streamgpu.sql.dialect import FlinkParser

_QUERY_STARTS = "SELECT", "WITH", "VALUES", "TABLE", "("
_STATEMENTS = "CREATE, DROP, INSERT, SET, SHOW, DESCRIBE, EXPLAIN or a query"
_LIKE_PARTS = "ALL", "CONSTRAINTS", "GENERATED", "METADATA", "OPTIONS", "PARTITIONS", "WATERMARKS"


def _parts(*required: str, optional: str = "") -> dict[str, bool]:
    return dict.fromkeys(required, True) | dict.fromkeys(optional.split(), False)


class CreateTable(exp.Expression):
    """CREATE TABLE. `expressions` are its columns, `like` a table to copy, and `query` follows AS."""

    arg_types: ClassVar = _parts(
        "this", optional="expressions key watermark partitioned_by options like excluding query if_new"
    )


class ColumnSpec(exp.Expression):
    """A column in CREATE TABLE. A computed one has an `expression` and no `type`. `metadata` is its key there."""

    arg_types: ClassVar = _parts("this", optional="type expression metadata virtual not_null")


class WatermarkSpec(exp.Expression):
    """WATERMARK FOR `this` AS `expression`."""

    arg_types: ClassVar = _parts("this", "expression")


class CreateView(exp.Expression):
    """CREATE VIEW. `expressions` are new names for its columns."""

    arg_types: ClassVar = _parts("this", "query", optional="expressions if_new")


class CreateFunction(exp.Expression):
    """CREATE FUNCTION `this` AS `path` LANGUAGE `language`."""

    arg_types: ClassVar = _parts("this", "path", optional="language if_new")


class DropName(exp.Expression):
    """DROP, of a TABLE, a VIEW or a FUNCTION."""

    arg_types: ClassVar = _parts("this", "kind", optional="if_there")


class InsertInto(exp.Expression):
    """INSERT. `expressions` are the columns that it names."""

    arg_types: ClassVar = _parts("this", "query", optional="expressions overwrite")


class SetOption(exp.Expression):
    """A name and its `value`, both as text: a SET, or an option in WITH."""

    arg_types: ClassVar = _parts("this", "value")


class SetBoundary(exp.Expression):
    """The BEGIN or the END of a statement set."""

    arg_types: ClassVar = _parts("this")


class Inspection(exp.Expression):
    """SHOW, DESCRIBE or EXPLAIN, which is its `kind`."""

    arg_types: ClassVar = _parts("this", "kind")


class ScriptParser(FlinkParser):
    """The parser of a script's statements."""

    def _parse_batch_statements(self, parse_method: Callable[..., Any], sep_first_statement: bool = True) -> Any:
        """sqlglot's own loop knows other databases' blocks, and stops with no word at an ELSE."""
        statements: list[exp.Expr] = []
        while self._chunk_index < len(self._chunks):
            self._advance_chunk()
            if self._match_text_seq("EXECUTE", "STATEMENT", "SET", "BEGIN"):
                statements.append(self.expression(SetBoundary(this="BEGIN")))
            if self._curr and not self._match(TokenType.SEMICOLON):
                statements.append(self._parse_command_or_query())
            if self._curr:
                self.raise_error("This was not expected. Perhaps a ; is missing before it")
        return statements

    def _parse_command_or_query(self) -> exp.Expr:
        token = self._curr
        if self._match_text_seq("CREATE"):
            return self._parse_creation()
        if self._match_text_seq("DROP"):
            kind, if_there = self._parse_kind(), self._match_text_seq("IF", "EXISTS")
            return self.expression(DropName(this=self._parse_name(), kind=kind, if_there=if_there), token)
        if self._match_text_seq("INSERT") or self._match_text_seq("EXECUTE", "INSERT"):
            return self._parse_insertion()
        if self._match_text_seq("SET"):
            return self._parse_setting()
        if self._match_text_seq("BEGIN", "STATEMENT", "SET") or self._match_text_seq("END"):
            return self.expression(SetBoundary(this=token.text.upper()), token)
        if self._match_texts(("SHOW", "DESCRIBE", "DESC")):
            kind = "SHOW" if token.text.upper() == "SHOW" else "DESCRIBE"
            return self.expression(Inspection(this=self._required(self._parse_id_var, "a name"), kind=kind), token)
        if self._match_text_seq("EXPLAIN"):
            self._match_text_seq("PLAN", "FOR")
            return self.expression(Inspection(this=self._parse_command_or_query(), kind="EXPLAIN"), token)
        if self._word() not in _QUERY_STARTS:
            self.raise_error(f"This statement is not supported. Expected {_STATEMENTS}")
        return self._parse_whole_query()

    def _parse_whole_query(self) -> exp.Expr:
        if self._word() not in _QUERY_STARTS:
            self.raise_error("Expected a query")
        return self._required(self._parse_statement, "a query")

    def _parse_name(self) -> exp.Expr:
        if self._curr.token_type == TokenType.STRING:
            self.raise_error("Expected a name. Backticks quote one")
        name = self._required(self._parse_id_var, "a name")
        if self._match(TokenType.DOT, advance=False):
            self.raise_error("There are no catalogs or databases, so a name has one part")
        return name

    def _parse_names(self) -> list[exp.Expr]:
        return list(self._parse_wrapped_csv(self._parse_name))

    def _parse_text(self) -> exp.Expr:
        if not self._match(TokenType.STRING):
            self.raise_error("Expected text in single quotes")
        return self.expression(exp.Literal.string(self._prev.text), self._prev)

    def _parse_kind(self) -> str:
        if self._match_text_seq("TEMPORARY"):
            self._match_text_seq("SYSTEM")
        if not self._match_texts(("TABLE", "VIEW", "FUNCTION")):
            self.raise_error("This statement is not supported. Expected TABLE, VIEW or FUNCTION")
        return self._prev.text.upper()

    def _skip_comment(self) -> None:
        if self._match_text_seq("COMMENT"):
            self._parse_text()

    def _parse_creation(self) -> exp.Expr:
        token, kind, if_new = self._prev, self._parse_kind(), self._match_text_seq("IF", "NOT", "EXISTS")
        name = self._parse_name()
        if kind == "TABLE":
            return self._parse_table_definition(self.expression(CreateTable(this=name, if_new=if_new), token))
        columns = self._parse_names() if kind == "VIEW" and self._word() == "(" else []
        self._skip_comment()
        self._expect("AS")
        if kind == "VIEW":
            query = self._parse_whole_query()
            return self.expression(CreateView(this=name, expressions=columns, query=query, if_new=if_new), token)
        path = self._parse_text()
        language = self._parse_name().name.upper() if self._match_text_seq("LANGUAGE") else None
        return self.expression(CreateFunction(this=name, path=path, language=language, if_new=if_new), token)

    def _parse_table_definition(self, table: exp.Expr) -> exp.Expr:
        if self._match(TokenType.L_PAREN):
            self._parse_table_element(table)
            while self._match(TokenType.COMMA):
                self._parse_table_element(table)
            self._expect(")")
        self._skip_comment()
        if self._match(TokenType.PARTITION_BY):
            table.set("partitioned_by", self._parse_names())
        if self._match_text_seq("WITH"):
            table.set("options", self._parse_wrapped_csv(self._parse_option))
        if self._match_text_seq("LIKE"):
            table.set("like", self._parse_name())
            table.set("excluding", self._parse_exclusions())
        elif self._match_text_seq("AS"):
            table.set("query", self._parse_whole_query())
        return table

    def _parse_exclusions(self) -> list[str]:
        """Return what a table does not take from the one that it is LIKE."""
        excluded: set[str] = set()
        if self._match(TokenType.L_PAREN):
            while not self._match(TokenType.R_PAREN):
                way = self._word()
                if not (
                    self._match_texts(("INCLUDING", "EXCLUDING", "OVERWRITING")) and self._match_texts(_LIKE_PARTS)
                ):
                    self.raise_error(f"Expected INCLUDING, EXCLUDING or OVERWRITING, with {', '.join(_LIKE_PARTS)}")
                parts = set(_LIKE_PARTS) if (part := self._prev.text.upper()) == "ALL" else {part}
                excluded = excluded | parts if way == "EXCLUDING" else excluded - parts
        return sorted(excluded)

    def _parse_table_element(self, table: exp.Expr) -> None:
        if self._match_text_seq("WATERMARK", "FOR"):
            column = self._parse_name()
            self._expect("AS")
            watermark = WatermarkSpec(this=column, expression=self._required(self._parse_disjunction))
            return self._set_once(table, "watermark", self.expression(watermark))
        if self._match_key():
            self._set_once(table, "key", self._parse_names())
            self._match_text_seq("NOT", "ENFORCED")
            return None
        column = self.expression(ColumnSpec(this=self._parse_name()))
        table.append("expressions", column)
        if self._match_text_seq("AS"):
            column.set("expression", self._required(self._parse_disjunction))
            return self._skip_comment()
        column.set("type", self._parse_sql_type())
        column.set("not_null", self._match_text_seq("NOT", "NULL"))
        self._match(TokenType.NULL)
        if self._match_text_seq("METADATA"):
            column.set("metadata", self._parse_text() if self._match(TokenType.FROM) else column.this.copy())
            column.set("virtual", self._match_text_seq("VIRTUAL"))
        if self._match_key():
            self._set_once(table, "key", [column.this.copy()])
            self._match_text_seq("NOT", "ENFORCED")
        return self._skip_comment()

    def _match_key(self) -> bool:
        if self._match_text_seq("CONSTRAINT"):
            self._parse_name()
        return bool(self._match(TokenType.PRIMARY_KEY))

    def _set_once(self, table: exp.Expr, part: str, value: Any) -> None:
        if table.args.get(part):
            self.raise_error(f"A table has only one {part}", self._prev)
        table.set(part, value)

    def _parse_option(self) -> exp.Expr:
        name = self._parse_text()
        self._expect("=")
        return self.expression(SetOption(this=name, value=self._parse_text().name))

    def _parse_setting(self) -> exp.Expr:
        if self._curr.token_type == TokenType.STRING:
            return self._parse_option()
        first = self._curr  # Flink's client also takes `SET name=value`, with no quotes.
        name, equals, value = self.sql[first.start : self._tokens[-1].end + 1].partition("=") if first else ("",) * 3
        if not equals:
            self.raise_error("Expected 'name' = 'value'")
        self._advance(len(self._tokens) - self._index)
        return self.expression(
            SetOption(this=self.expression(exp.Literal.string(name.strip()), first), value=value.strip())
        )

    def _parse_insertion(self) -> exp.Expr:
        token, overwrite = self._prev, self._match_text_seq("OVERWRITE")
        if not overwrite:
            self._expect("INTO")
        name = self._parse_name()
        if self._word() == "PARTITION":
            self.raise_error("PARTITION is not supported here. Select the partition's columns with the others")
        has_names = self._word() == "(" and self._next.text.upper() not in ("SELECT", "WITH", "VALUES", "(")
        columns = self._parse_names() if has_names else []
        query = self._parse_whole_query()
        return self.expression(InsertInto(this=name, expressions=columns, query=query, overwrite=overwrite), token)
