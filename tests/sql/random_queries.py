"""Makes random queries that mean the same in Flink's SQL and in DuckDB's.

Scalar expressions are few and alike, since each new one compiles a kernel, and they have tests of their own.
"""

import itertools
from decimal import Decimal

import pyarrow as pa

SCHEMAS = {
    "r": pa.schema({"a": pa.int64(), "b": pa.int64(), "s": pa.string()}),
    "t": pa.schema({"a": pa.int64(), "c": pa.int32(), "s": pa.string()}),
    "u": pa.schema({"b": pa.int64(), "c": pa.int64(), "d": pa.decimal128(6, 1)}),
}
_COMPARISONS = "=", "<>", "<", "<=", ">", ">="


def random_row(rng, schema):
    values = {pa.string(): ["", "x", "y"], pa.decimal128(6, 1): list(map(Decimal, ["-1.5", "0", "1", "2.5"]))}
    return {
        each.name: None if rng.random() < 0.2 else rng.choice(values.get(each.type, range(-2, 3))) for each in schema
    }


class QueryMaker:
    """A column is its text and its kind, "number" or "text". `outer` has the columns of the queries around."""

    def __init__(self, rng):
        self.rng, self.numbers, self.views = rng, itertools.count(), {}

    def statement(self):
        prefix = ""
        if self.chance(0.15):
            text, self.views["w"] = self.query(1)
            prefix = f"WITH w AS ({text}) "
        return prefix + self.query(2)[0]

    def chance(self, share):
        return self.rng.random() < share

    def query(self, depth, kinds=None, outer=()):
        """Return its text, and the kinds of its columns by name."""
        kinds = kinds or ["number", *self.rng.choices(["number", "number", "text"], k=self.rng.randrange(3))]
        if depth and not outer and self.chance(0.15):
            sides = [self.query(depth - 1, kinds)[0] for _ in range(2)]
            op = self.rng.choice(["UNION", "INTERSECT", "EXCEPT"]) + self.rng.choice(["", " ALL"])
            text = f"({sides[0]}) {op} ({sides[1]})"
        else:
            text = self.select(depth, kinds, outer)
        if self.chance(0.12):  # By every column, so that rows which tie are equal.
            ways = "", " DESC", " NULLS LAST", " DESC NULLS FIRST"
            text += " ORDER BY " + ", ".join(f"{place + 1}{self.rng.choice(ways)}" for place in range(len(kinds)))
            text += f" LIMIT {self.rng.randrange(5)}" + self.rng.choice(["", "", " OFFSET 1"])
        return text, {f"c{place}": kind for place, kind in enumerate(kinds)}

    def select(self, depth, kinds, outer, *, whole=False):
        tables, columns = self.tables(depth)
        conditions = [self.condition(depth, columns, outer) for _ in range(self.rng.choice([0, 0, 1, 1, 2]))]
        for _ in range(self.rng.choice([0, 1, 1, 1, 2]) if outer else 0):
            conditions.append(self.comparison(columns, outer, "=" if self.chance(0.7) else None))
        text = f" FROM {tables}" + (f" WHERE {' AND '.join(conditions)}" if conditions else "")
        if whole or self.chance(0.3):
            keys = [] if whole else self.rng.sample(columns, min(len(columns), self.rng.randrange(3)))
            items = [
                self.aggregate(columns, kind) if self.chance(0.6) or not keys else self.value(0, keys, kind)
                for kind in kinds
            ]
            if outer and kinds[0] == "number" and self.chance(0.2):
                items[0] += f" + {self.column(outer, 'number')}"
            forms = "ROLLUP ({})", "CUBE ({})", "GROUPING SETS ({})"
            form = "{}" if outer or self.chance(0.75) else self.rng.choice(forms)
            text += f" GROUP BY {form.format(', '.join(name for name, _ in keys))}" if keys else ""
            if self.chance(0.25):
                bound = self.scalar(depth, keys) if depth and self.chance(0.3) else self.rng.randrange(3)
                text += f" HAVING {self.aggregate(columns, 'number')} {self.rng.choice(_COMPARISONS)} {bound}"
        else:
            items = [self.value(depth, [*columns, *outer[:1]], kind) for kind in kinds]
        listed = ", ".join(f"{item} AS c{place}" for place, item in enumerate(items))
        return f"SELECT {'DISTINCT ' * self.chance(0.12)}{listed}{text}"

    def tables(self, depth):
        text, columns = self.table(depth)
        joins = ["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN", "CROSS JOIN"]
        for _ in range(self.rng.choice([0, 0, 0, 1, 1, 2]) if depth else int(self.chance(0.15))):
            (other, theirs), join = self.table(depth), self.rng.choice(joins)
            on = [self.comparison(columns, theirs, "=" if self.chance(0.85) else None)]
            on += [self.condition(0, [*columns, *theirs], ())] * self.chance(0.35)
            text += f" {join} {other}" + f" ON {' AND '.join(on)}" * (join != "CROSS JOIN")
            columns = [*columns, *theirs]
        if depth and self.chance(0.1):
            other, theirs = self.table(0)
            text, columns = f"{text}, {other}", [*columns, *theirs]
        return text, columns

    def table(self, depth):
        alias, choice = f"x{next(self.numbers)}", self.rng.random()
        if depth and choice < 0.15:
            text, kinds = self.query(depth - 1)
            text = f"({text}) {alias}"
        elif depth and choice < 0.25:
            text, kinds = self.ranked(depth - 1)
            text = f"({text}) {alias}"
        elif choice > 0.96:
            text, kinds = (
                f"(VALUES (1, 'x'), (-1, NULL), (NULL, 'y'), (1, 'x')) {alias}(a, s)",
                {"a": "number", "s": "text"},
            )
        else:
            name = self.rng.choice([*SCHEMAS, *self.views])
            text = f"{name} {alias}"
            kinds = self.views.get(name) or {each: "text" if each == "s" else "number" for each in SCHEMAS[name].names}
        return text, [(f"{alias}.{name}", kind) for name, kind in kinds.items()]

    def ranked(self, depth):
        table, columns = self.table(depth)
        function, keys = self.rng.choice(["ROW_NUMBER", "RANK"]), self.rng.sample(columns, self.rng.randrange(2))
        by = self.rng.sample(columns, len(columns) if function == "ROW_NUMBER" else 1)
        partition = "".join(f"PARTITION BY {name} " for name, _ in keys)
        order = ", ".join(name + self.rng.choice(["", " DESC"]) for name, _ in by)
        kinds = {f"c{place}": kind for place, (_, kind) in enumerate(columns)}
        items = ", ".join(f"{name} AS {new}" for (name, _), new in zip(columns, kinds, strict=True))
        kinds |= {"place": "number"} if self.chance(0.5) else {}
        inner = f"SELECT {items}, {function}() OVER ({partition}ORDER BY {order}) AS place FROM {table}"
        limit = self.rng.choice(
            ["place = 1", "place <= 2", "place < 4", "3 >= place", "place = 2", "place BETWEEN 2 AND 3"]
        )
        is_short = self.chance(0.3) and not any(name.endswith(".place") for name, _ in columns)
        chosen = f"({inner} QUALIFY {limit})" if is_short else f"({inner}) WHERE {limit}"
        return f"SELECT {', '.join(kinds)} FROM {chosen}", kinds

    def column(self, columns, kind):
        names = [name for name, own in columns if own == kind]
        return self.rng.choice(names) if names else "1" if kind == "number" else "'x'"

    def value(self, depth, columns, kind):
        column, choice = self.column(columns, kind), self.rng.random()
        if kind == "number" and choice < 0.2:
            return self.rng.choice([f"{column} + 1", f"COALESCE({column}, 0)", "2"])
        if kind == "number" and depth and choice < 0.28:
            return self.scalar(depth, columns)
        if kind == "number" and depth and choice < 0.36:
            return f"CASE ({self.test(depth, columns)}) WHEN TRUE THEN 1 WHEN FALSE THEN 0 END"
        return column

    def aggregate(self, columns, kind):
        value = self.column(columns, kind)
        calls = [f"MIN({value})", f"MAX({value})"]
        calls += ["COUNT(*)", f"COUNT({value})", f"SUM({value})", f"COUNT(DISTINCT {value})"] * (kind == "number")
        return self.rng.choice(calls) + f" FILTER (WHERE {self.column(columns, 'number')} > 0)" * self.chance(0.15)

    def comparison(self, columns, others, op=None):
        kind = "text" if self.chance(0.2) else "number"
        op = "IS NOT DISTINCT FROM" if op and self.chance(0.1) else op or self.rng.choice(_COMPARISONS)
        sides = self.rng.sample([self.column(columns, kind), self.column(others, kind)], 2)
        return f"({sides[0]} {op} {sides[1]})"

    def condition(self, depth, columns, outer):
        choice = self.rng.random()
        if depth and choice < 0.45:
            return self.test(depth, [*columns, *outer[:1]])
        if 0.45 <= choice < 0.55:
            shared = f"{self.comparison(columns, columns, '=')} AND " * self.chance(0.4)
            return f"({' OR '.join(shared + self.condition(depth, columns, outer) for _ in range(2))})"
        if 0.55 <= choice < 0.7:
            return f"{self.rng.choice(columns)[0]} IS {self.rng.choice(['', 'NOT '])}NULL"
        return self.comparison(columns, columns if self.chance(0.4) else [])

    def test(self, depth, columns):
        outer = self.rng.sample(columns, len(columns)) if self.chance(0.65) else ()
        kind, choice = "text" if self.chance(0.15) else "number", self.rng.random()
        value, query = self.column(columns, kind), self.query(depth - 1, [kind], outer)[0]
        if choice < 0.3:
            return f"{self.rng.choice(['', 'NOT '])}EXISTS ({query})"
        if choice < 0.65:
            return f"{value} {self.rng.choice(['', 'NOT '])}IN ({query})"
        if choice < 0.8:
            return f"{value} {self.rng.choice(_COMPARISONS)} {self.rng.choice(['ANY', 'ALL'])} ({query})"
        return f"{self.column(columns, 'number')} {self.rng.choice(_COMPARISONS)} {self.scalar(depth, columns)}"

    def scalar(self, depth, columns):
        outer = columns if self.chance(0.7) else ()
        if self.chance(0.75):
            return f"({self.select(depth - 1, ['number'], outer, whole=True)})"
        return f"({self.select(depth - 1, ['number'], outer)} ORDER BY 1 DESC LIMIT 1)"
