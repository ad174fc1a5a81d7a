"""Flink's dialect, for sqlglot's parser."""

import re
from typing import Any, ClassVar, TypeVar

from sqlglot import exp, tokens
from sqlglot.dialects.dialect import Dialect, NormalizationStrategy
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokenizer_core import Token, TokenType

from streamgpu.sql.errors import SqlText
from streamgpu.sql.grammar import ScalarParser

_Node = TypeVar("_Node", bound=exp.Expr)
_WINDOW_ARGUMENTS = {
    "TUMBLE": ("SIZE", "OFFSET"),
    "HOP": ("SLIDE", "SIZE", "OFFSET"),
    "CUMULATE": ("STEP", "SIZE", "OFFSET"),
    "SESSION": ("GAP",),
}
_ONE_TOKEN = exp.Star, exp.Null, exp.Boolean, exp.Placeholder
_TOKEN = re.compile(r"<Token token_type: [\w.]+, text: (.*?), line: .*>")


class WindowTable(exp.Expression):
    """A window table function. `kind` is its name, `this` its table, and `expressions` its intervals, in order."""

    arg_types: ClassVar = {
        **dict.fromkeys(("kind", "this", "time"), True),
        **dict.fromkeys(("expressions", "partition_by", "alias", "joins"), False),
    }


class FlinkTokenizer(tokens.Tokenizer):
    """The tokenizer of Flink's dialect, in which backticks quote a name."""

    IDENTIFIERS: ClassVar = ["`"]
    HEX_STRINGS: ClassVar = [("x'", "'"), ("X'", "'")]
    COMMANDS: ClassVar = set()  # sqlglot would take all that follows SHOW or EXECUTE as one string.
    KEYWORDS: ClassVar = {
        **{word: token for word, token in tokens.Tokenizer.KEYWORDS.items() if word != "SESSION"},
        "MATCH_RECOGNIZE": TokenType.MATCH_RECOGNIZE,
    }


class FlinkParser(ScalarParser):
    """The parser of Flink's queries."""

    _within: exp.Expr | None = None

    def expression(self, instance: _Node, token: Token | None = None, comments: list[str] | None = None) -> _Node:
        """sqlglot gives a place only to names, literals and calls. Other nodes get that of their last token."""
        node = super().expression(instance, token, comments)
        if "start" not in node.meta and self._prev:
            node.update_positions(self._prev).meta["guessed"] = not isinstance(node, _ONE_TOKEN)
        return node

    def _parse_function_call(self, *arguments: Any, **options: Any) -> exp.Expr | None:
        name, call = self._curr, super()._parse_function_call(*arguments, **options)
        predicate = self.SUBQUERY_PREDICATES.get(name.token_type)
        if predicate and isinstance(call, exp.Anonymous) and len(call.expressions) == 1:
            # sqlglot takes EXISTS or ALL for a function if its query starts with a parenthesis.
            call = self.expression(predicate(this=call.expressions[0]))
        inner = call
        while isinstance(inner, exp.Window | exp.Filter):
            inner = inner.this
        if inner is not None:
            inner.update_positions(name).meta["guessed"] = False
        return call

    def _warn_unsupported(self) -> None:
        """sqlglot would log a warning, and keep the statement as text."""
        self.raise_error("This statement is not supported", self._tokens[0])

    # Tables

    def _parse_table(self, schema: bool = False, joins: bool = False, *arguments: Any, **options: Any) -> Any:
        start = self._index
        wrapped = self._match_pair(TokenType.TABLE, TokenType.L_PAREN)
        if schema or self._curr.text.upper() not in _WINDOW_ARGUMENTS or self._next.token_type != TokenType.L_PAREN:
            self._retreat(start)
            return super()._parse_table(schema, joins, *arguments, **options)
        table = self._parse_window_table()
        if wrapped:
            self._match_r_paren()
        table.set("alias", self._parse_table_alias())
        return self._parse_table_joins(table) if joins else table

    def _parse_window_table(self) -> WindowTable:
        name, kind = self._curr, self._curr.text.upper()
        self._advance(2)
        self._match_argument_name("DATA")
        self._match(TokenType.TABLE)
        is_query = self._match(TokenType.L_PAREN, advance=False)
        table = self._parse_select(table=True) if is_query else self._parse_table_parts()
        keys: list[Any] = []
        if self._match(TokenType.PARTITION_BY):
            several = self._match(TokenType.L_PAREN, advance=False)
            keys = self._parse_wrapped_csv(self._parse_column) if several else [self._parse_column()]
        has_comma = self._match(TokenType.COMMA)
        self._match_argument_name("TIMECOL")
        if not (has_comma and self._match_text_seq("DESCRIPTOR")):
            self.raise_error(f"{kind} takes a table, and then DESCRIPTOR with its time column")
        time, sizes = self._parse_wrapped(self._parse_column), []
        for argument in _WINDOW_ARGUMENTS[kind]:
            if self._match(TokenType.COMMA):
                self._match_argument_name(argument)
                sizes.append(self._parse_bitwise())
        self._match_r_paren()
        return self.expression(
            WindowTable(kind=kind, this=table, time=time, expressions=sizes, partition_by=keys), name
        )

    def _match_argument_name(self, expected: str) -> None:
        if self._next.token_type == TokenType.FARROW:
            if self._curr.text.upper() != expected:
                self.raise_error(f"Give the arguments in their order: {expected} comes here")
            self._advance(2)

    # MATCH_RECOGNIZE

    def _parse_match_recognize(self, this: exp.Expr) -> exp.Expr:
        self._within = None
        node = super()._parse_match_recognize(this)
        if self._within:
            node.set("within", self._within)
        return node

    def _match_text_seq(self, *texts: str, advance: bool = True) -> bool:
        """WITHIN comes just after PATTERN, which is where sqlglot looks for SUBSET. SKIP TO needs no LAST."""
        if texts == ("TO", "LAST") and self._prev.text.upper() == "SKIP" and self._next.text.upper() != "LAST":
            texts = ("TO",)
        if texts == ("SUBSET",) and super()._match_text_seq("WITHIN"):
            self._within = self._parse_interval()
        return bool(super()._match_text_seq(*texts, advance=advance))


class Flink(Dialect):
    """The dialect, which minds the letter case of names."""

    NORMALIZATION_STRATEGY = NormalizationStrategy.CASE_SENSITIVE
    Tokenizer = FlinkTokenizer
    Parser = FlinkParser


def parse(text: SqlText, parser: type[FlinkParser] = FlinkParser) -> list[exp.Expr]:
    """Return the statements of a text. Each of their nodes can then be given to `errors.error`."""
    tokenizer = Flink().tokenizer()
    try:
        parsed = parser(dialect=Flink()).parse(tokenizer.tokenize(text.text), text.text)
    except TokenError:
        read = tokenizer.tokens[-1].end + 1 if tokenizer.tokens else 0
        start = len(text.text) - len(text.text[read:].lstrip())
        raise text.error("This quote or comment is never closed, or its text is malformed.", start) from None
    except ParseError as problem:
        found = problem.errors[0] if problem.errors else {}
        before = text.text.split("\n")[: (found.get("line") or 1) - 1]
        end = sum(len(line) + 1 for line in before) + (found.get("col") or 1) - 1
        start = max(0, end - len(found.get("highlight") or " ") + 1)
        raise text.error(_syntax_error(found.get("description") or str(problem)), start, end) from None
    except RecursionError:
        raise text.error("This SQL is nested too deeply.", 0) from None
    statements = [each for each in parsed if each is not None and not isinstance(each, exp.Semicolon)]
    for statement in statements:
        for node in statement.walk():
            node.meta["text"] = text
    return statements


def _syntax_error(description: str) -> str:
    """sqlglot's own words may name its classes and tokens."""
    if description.startswith("Required keyword"):
        return "Syntax error: something is missing here."
    said = _TOKEN.sub(r'"\1"', description).replace("Invalid expression / Unexpected token", "This was not expected")
    return f"Syntax error. {said.rstrip('.')}."
