"""The syntax of Flink's types, literals and functions. `dialect` adds that of queries.

A function with a syntax of its own becomes an `Anonymous` call like any other, with its keywords as text:
`EXTRACT(YEAR FROM t)` is `EXTRACT('YEAR', t)`.
"""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from sqlglot import exp, parser
from sqlglot.tokenizer_core import TokenType

_OPTIONS_HINT = re.compile(r"\s*/\*\+[^*]*?\bOPTIONS\s*\(", re.IGNORECASE)
_TYPED_LITERALS = "DATE", "TIME", "TIMESTAMP"
_SIDES = {"BOTH": "BTRIM", "LEADING": "LTRIM", "TRAILING": "RTRIM"}
UNITS = ("YEAR", "QUARTER", "MONTH", "WEEK", "DAY", "HOUR", "MINUTE", "SECOND", "MILLISECOND", "MICROSECOND")
_INTERVAL_UNITS = {unit + plural: unit for unit in UNITS[:-2] for plural in ("", "S")}


class SqlType(exp.Expression):
    """A type. `this` is its name, `sizes` the numbers after that, and `expressions` and `names` its parts."""

    arg_types: ClassVar = {"this": True, "sizes": False, "expressions": False, "names": False}


class TypedLiteral(exp.Expression):
    """`DATE '2024-02-29'` and the like. `this` is its text."""

    arg_types: ClassVar = {"this": True, "kind": True}


class AnyOf(exp.Expression):
    """The values of one WHEN, in a CASE that has an operand."""

    arg_types: ClassVar = {"expressions": True}


class ScalarParser(parser.Parser):
    """The part of the parser that reads types, literals and calls."""

    # sqlglot knows the functions of many databases, and merges their names and orders of arguments. With none known,
    # each call is an `Anonymous` node, just as it was written.
    FUNCTIONS: ClassVar = {}
    ARRAY_CONSTRUCTORS: ClassVar = {}
    FUNCTION_PARSERS: ClassVar = {
        "CAST": lambda self: self._parse_conversion(exp.Cast),
        "TRY_CAST": lambda self: self._parse_conversion(exp.TryCast),
        **dict.fromkeys(("FLOOR", "CEIL", "CEILING"), lambda self: self._parse_rounding()),
        **dict.fromkeys(("TIMESTAMPADD", "TIMESTAMPDIFF"), lambda self: self._parse_unit_first(",")),
        **dict.fromkeys(("JSON_OBJECT", "JSON_ARRAY"), lambda self: self._parse_json_constructor()),
        "EXTRACT": lambda self: self._parse_unit_first("FROM"),
        "OVERLAY": lambda self: self._parse_separated("PLACING", "FROM", "FOR"),
        "POSITION": lambda self: self._parse_separated("IN", "FROM"),
        "SUBSTRING": lambda self: self._parse_separated("FROM", "FOR"),
        "TRIM": lambda self: self._parse_trimming(),
        "JSON_VALUE": lambda self: self._parse_json_lookup(),
    }
    NO_PAREN_FUNCTION_PARSERS: ClassVar = {
        "ANY": parser.Parser.NO_PAREN_FUNCTION_PARSERS["ANY"],
        "CASE": lambda self: self._parse_choice(),
    }

    def _advance_chunk(self) -> None:
        """Begin a statement. After a table's name a hint is a comment to sqlglot, but OPTIONS changes what is read."""
        super()._advance_chunk()
        for token in self._tokens:
            if token.comments and _OPTIONS_HINT.match(self.sql, token.end + 1):
                self.raise_error("The hint OPTIONS is not supported. Use CREATE TABLE ... WITH (...) LIKE", token)

    def _expect(self, *words: str) -> None:
        if not self._match_text_seq(*words):
            self.raise_error(f"Expected {' '.join(words)}")

    def _required(self, parse: Callable[[], exp.Expr | None], what: str = "an expression") -> exp.Expr:
        node = parse()
        if node is None:
            self.raise_error(f"Expected {what}")
        assert node is not None
        return node

    def _word(self) -> str:
        """The next token in capitals, or nothing if it is quoted."""
        is_word = self._curr and self._curr.token_type not in (TokenType.STRING, TokenType.IDENTIFIER)
        return self._curr.text.upper() if is_word else ""

    def _call_of(self, name: str, arguments: list[exp.Expr]) -> exp.Expr:
        return self.expression(exp.Anonymous(this=name, expressions=arguments))

    def _name_of_call(self) -> str:
        """Just after a call's opening parenthesis."""
        return self._tokens[self._index - 2].text.upper()

    # Types

    def _parse_sql_type(self) -> exp.Expr:
        token, name = self._curr, self._word()
        if not name[:1].isalpha():
            self.raise_error("Expected a type")
        self._advance()
        type = self.expression(SqlType(this=name), token)
        if name in ("ARRAY", "MAP", "MULTISET", "ROW"):
            self._parse_parts(type)
        elif self._match(TokenType.L_PAREN, advance=False):
            type.set("sizes", self._parse_wrapped_csv(self._parse_size))
        if self._match_text_seq("WITH", "LOCAL", "TIME", "ZONE"):
            type.set("this", f"{name}_LTZ")
        elif self._match_text_seq("WITH", "TIME", "ZONE"):
            type.set("this", f"{name} WITH TIME ZONE")
        self._match_text_seq("WITHOUT", "TIME", "ZONE")
        while self._match_text_seq("ARRAY"):
            type = self.expression(SqlType(this="ARRAY", expressions=[type]), token)
        return type

    def _parse_size(self) -> int:
        if not (self._match(TokenType.NUMBER) and self._prev.text.isdecimal() and len(self._prev.text) <= 10):
            self.raise_error("Expected a whole number")
        return int(self._prev.text)

    def _parse_parts(self, type: exp.Expr) -> None:
        closing = ")" if type.name == "ROW" and self._match(TokenType.L_PAREN) else ">"
        if closing == ">":
            self._expect("<")
        while True:
            if type.name == "ROW":
                type.append("names", self._required(self._parse_id_var, "a field's name").name)
            type.append("expressions", self._parse_sql_type())
            _ = self._match_text_seq("NOT", "NULL") or self._match(TokenType.NULL)
            self._match(TokenType.STRING)  # A field's description.
            if not self._match(TokenType.COMMA):
                return self._expect(closing)

    # Literals

    def _parse_type(self, parse_interval: bool = True, fallback_to_identifier: bool = False) -> exp.Expr | None:
        """Parse an operand. sqlglot's own takes any database's types here, and makes casts of typed literals."""
        token, word, following = self._curr, self._word(), self._next.token_type if self._next else None
        if word in _TYPED_LITERALS and following == TokenType.STRING:
            self._advance(2)
            return self.expression(TypedLiteral(this=self._prev.text, kind=word), self._prev)
        if word in ("ARRAY", "MAP") and following == TokenType.L_BRACKET:
            self._advance(2)
            call = self._call_of(word, self._parse_csv(self._parse_disjunction)).update_positions(token)
            call.meta["guessed"] = False
            self._expect("]")
            return self._parse_column_ops(call)
        if word == "INTERVAL" and parse_interval:
            return self._parse_interval()
        return self._parse_id_var() if fallback_to_identifier else self._parse_atom() or self._parse_column()

    def _parse_interval(self, *arguments: Any, **options: Any) -> exp.Interval | None:
        """Its `unit` is one word, or two with TO between."""
        if not self._match(TokenType.INTERVAL):
            return None
        negated = self._match(TokenType.DASH)
        if not (self._match(TokenType.STRING) or self._match(TokenType.NUMBER)):
            self.raise_error("Write an interval as INTERVAL '5' MINUTE, and multiply that by any expression")
        token, units = self._prev, [self._parse_interval_unit()]
        if self._match_text_seq("TO"):
            units.append(self._parse_interval_unit())
        text = exp.Literal.string(f"-{token.text}".removeprefix("--") if negated else token.text)
        return self.expression(exp.Interval(this=text, unit=exp.var(" TO ".join(units))), token)

    def _parse_interval_unit(self) -> str:
        unit = _INTERVAL_UNITS.get(self._word(), "")
        if not unit:
            self.raise_error("Expected the interval's unit, as in INTERVAL '5' MINUTE")
        self._advance()
        if self._match(TokenType.L_PAREN, advance=False) and self._next.token_type == TokenType.NUMBER:
            self._parse_wrapped_csv(self._parse_size)
        return unit

    # Functions

    def _parse_choice(self) -> exp.Expr:
        token, operand, branches = self._prev, self._parse_disjunction(), list[exp.Expr]()
        while not branches or self._match(TokenType.WHEN, advance=False):
            self._expect("WHEN")
            test = self._required(self._parse_disjunction)
            if operand:
                others = self._parse_csv(self._parse_disjunction) if self._match(TokenType.COMMA) else []
                test = AnyOf(expressions=[test, *others])
            self._expect("THEN")
            branches.append(self.expression(exp.If(this=test, true=self._required(self._parse_disjunction))))
        default = self._required(self._parse_disjunction) if self._match(TokenType.ELSE) else None
        self._expect("END")
        return self.expression(exp.Case(this=operand, ifs=branches, default=default), token)

    def _parse_conversion(self, kind: type[exp.Cast]) -> exp.Expr:
        value = self._required(self._parse_disjunction)
        self._expect("AS")
        return self.expression(kind(this=value, to=self._parse_sql_type()))

    def _parse_time_unit(self) -> exp.Expr:
        if not self._word()[:1].isalpha():
            self.raise_error("Expected a unit of time, such as DAY")
        self._advance()
        return self.expression(exp.Literal.string(self._prev.text.upper().removeprefix("SQL_TSI_")), self._prev)

    def _parse_rounding(self) -> exp.Expr:
        name, arguments = self._name_of_call(), [self._required(self._parse_disjunction)]
        return self._call_of(name, [*arguments, self._parse_time_unit()] if self._match_text_seq("TO") else arguments)

    def _parse_unit_first(self, separator: str) -> exp.Expr:
        name, unit = self._name_of_call(), self._parse_time_unit()
        self._expect(separator)
        return self._call_of(name, [unit, *self._parse_csv(self._parse_disjunction)])

    def _parse_separated(self, *keywords: str) -> exp.Expr:
        name, arguments = self._name_of_call(), [self._required(self._parse_bitwise)]
        for keyword in keywords:
            if not (self._match_text_seq(keyword) or (name == "SUBSTRING" and self._match(TokenType.COMMA))):
                break
            arguments.append(self._required(self._parse_bitwise))
        return self._call_of(name, arguments)

    def _parse_trimming(self) -> exp.Expr:
        name = _SIDES[self._prev.text.upper() if self._match_texts(_SIDES) else "BOTH"]
        first = None if self._match(TokenType.FROM, advance=False) else self._required(self._parse_bitwise)
        arguments = [self._required(self._parse_bitwise)] if self._match(TokenType.FROM) else []
        return self._call_of(name, [*arguments, first] if first else arguments)

    def _parse_json_lookup(self) -> exp.Expr:
        """The arguments are the text, the path, a null of the result's type, and what to do if empty and on error."""
        text = self._required(self._parse_disjunction)
        self._expect(",")
        path = self._required(self._parse_bitwise)
        type = self._parse_sql_type() if self._match_text_seq("RETURNING") else SqlType(this="STRING")
        ways: dict[str, list[exp.Expr]] = {case: [exp.false(), exp.Null()] for case in ("EMPTY", "ERROR")}
        while self._match_texts(("NULL", "ERROR", "DEFAULT")):
            way = self._prev.text.upper()
            default = self._required(self._parse_bitwise) if way == "DEFAULT" else exp.Null()
            self._expect("ON")
            if not self._match_texts(ways):
                self.raise_error("Expected EMPTY or ERROR")
            ways[self._prev.text.upper()] = [exp.Boolean(this=way == "ERROR"), default]
        typed = exp.Cast(this=exp.Null(), to=type)
        return self._call_of("JSON_VALUE", [text, path, typed, *ways["EMPTY"], *ways["ERROR"]])

    def _parse_json_constructor(self) -> exp.Expr:
        """The first argument says whether nulls are kept. An object's keys and values follow by turns."""
        name, values = self._name_of_call(), list[exp.Expr]()
        while not self._match(TokenType.R_PAREN, advance=False) and (not values or self._match(TokenType.COMMA)):
            if name == "JSON_OBJECT":
                self._match_text_seq("KEY")
                values.append(self._required(self._parse_bitwise))
                self._expect("VALUE")
            values.append(self._required(self._parse_disjunction))
        keeps = self._match_text_seq("NULL", "ON", "NULL") or (
            not self._match_text_seq("ABSENT", "ON", "NULL") and name == "JSON_OBJECT"
        )
        return self._call_of(name, [exp.Boolean(this=bool(keeps)), *values])

    def _parse_function_call(self, *arguments: Any, **options: Any) -> exp.Expr | None:
        """sqlglot does not mind if a call that has a syntax of its own is never closed."""
        has_own = self._word() in self.FUNCTION_PARSERS and self._next and self._next.token_type == TokenType.L_PAREN
        start, call = self._index, super()._parse_function_call(*arguments, **options)
        read = [token.token_type for token in self._tokens[start : self._index]] if has_own else []
        if read.count(TokenType.L_PAREN) > read.count(TokenType.R_PAREN):
            self.raise_error("Expected )")
        return call
