"""Flink's SQL, translated to the logical plan that the DSL builds.

`dialect` parses with sqlglot. `query` turns each part of a query into a `Relation`, by the DSL's calls, and
`expressions` turns each scalar into an `Expr`, with the names of a `Scope`. sqlglot accepts far more than Flink does,
so every node is read through `errors.only`, which refuses what the translation would otherwise pass over.
"""
