"""Answers a verb of Polars, pandas or Spark that a stream lacks with the call that does that job here."""

from collections.abc import Iterable

from streamgpu.core.errors import suggest

_OURS = {
    "group_by groupby groupBy partition_by": 'key_by("column")',
    "group_by_dynamic resample": 'key_by(...).window(sg.tumbling("1h"))',
    "agg summarize describe": 'aggregate(total=sg.col("x").sum())',
    "count len height size shape value_counts": "aggregate(rows=sg.count()), after key_by(...) for each key",
    "sum mean min max median std var nunique n_unique": 'aggregate(total=sg.col("x").sum()), and the like',
    "rolling over shift diff ewm expanding cumsum": 'key_by(...).in_order().with_columns(sg.col("x").rolling_sum(10))',
    "where query loc remove": 'filter(sg.col("x") > 0)',
    "drop_nulls dropna": 'filter(sg.col("x").is_not_null())',
    "assign with_column withColumn mutate eval": 'with_columns(y=sg.col("x") + 1)',
    "fill_null fillna": 'with_columns(sg.col("x").fill_null(0))',
    "cast astype": 'with_columns(sg.col("x").cast(pa.float64()))',
    "json_normalize": 'unnest("column")',
    "withColumnRenamed": 'rename({"old": "new"})',
    "merge join_where": "join(other, on=...)",
    "merge_asof": "join_asof(other, by=...)",
    "concat vstack append extend unionAll": "union(other)",
    "distinct drop_duplicates dropDuplicates": "unique()",
    "sort sort_values sort_by order_by orderBy nlargest": "top_k(10, by=...), since a stream has no end to sort at",
    "bottom_k nsmallest": "top_k(10, by=..., reverse=True)",
    "map map_rows map_elements applymap transform flat_map": "with_columns(...) with a udf, or map_batches(function)",
    "limit take show glimpse fetch first sample": "head(10)",
    "to_arrow to_pandas toPandas to_polars to_dict to_dicts compute": "collect(), which gives a pyarrow table",
    "iter_rows iterrows itertuples iter_slices rows": "batches()",
    "columns dtypes collect_schema": "schema",
    "write_parquet write_csv write_ndjson sink_parquet sink_csv sink_ndjson to_parquet to_csv to_json write": (
        'sink("name", FileSink("folder/"))'
    ),
}
_BY_VERB = {verb: ours for verbs, ours in _OURS.items() for verb in verbs.split()}


def no_such_verb(owner: object, name: str, otherwise: str) -> AttributeError:
    """`otherwise` is the message for a name that is no known verb. A likely spelling is added to it."""
    if name in _BY_VERB:
        return AttributeError(f"{otherwise} Use .{_BY_VERB[name]}.")
    methods: Iterable[str] = (each for each in dir(type(owner)) if not each.startswith("_"))
    return AttributeError(f"{otherwise} {suggest(name, list(methods))}".rstrip())
