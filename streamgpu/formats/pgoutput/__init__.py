"""A PostgreSQL table's rows and changes, as `COPY` and the `pgoutput` plug-in send them.

Values come as Postgres's own text, which every type has. So a type that Arrow lacks is still read exactly, as a string.

- `log.py` finds transactions and changes among the messages of a replication stream. Only this happens in order.
- `cells.py` finds each value in a change or a copied row.
- `values.py` converts a column's text to its type.
- `decoder.py` makes a batch of a changelog from those.
"""
