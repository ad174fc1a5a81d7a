"""Scripts of Flink SQL, which define tables and views and insert into them.

`statements` parses a script. A `ScriptSession` keeps what has been defined, and a `JobBuilder` makes a topology of the
queries. `connectors/` maps Flink's options onto our spouts and sinks.
"""
