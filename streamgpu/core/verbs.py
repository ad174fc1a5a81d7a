"""Answers a verb of Polars, pandas or Spark that we lack with the call that does that job here."""

from collections.abc import Mapping

from streamgpu.core.errors import suggest

_OF_STREAMS = {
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
    "melt unpivot stack": "select(...) for each column, and union(...) of those",
    "pivot pivot_table unstack": 'key_by(...).aggregate(a=sg.col("x").filter(sg.col("kind") == "a").sum())',
    "tail last": "top_k(10, by=...), by a time or a number that grows",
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
_OF_EXPRESSIONS = {
    "astype": "cast(type)",
    "isin": "is_in(values)",
    "between": "is_between(low, high)",
    "isna isnull isNull": "is_null()",
    "notna notnull isNotNull": "is_not_null()",
    "fillna": "fill_null(value)",
    "nunique count_distinct": "n_unique()",
    "avg": "mean()",
    "percentile": "quantile(0.95)",
    "len size": "count(), or .str.len_chars() for text",
    "rename name": "alias(name)",
    "diff pct_change": "shift(), as in x - x.shift(), after key_by(...).in_order()",
    "rolling expanding cum_sum cumsum over": "rolling_sum(10) and the like, after key_by(...).in_order()",
    "ewm": "ewm_mean(span=10)",
    "strptime to_date": "to_datetime(format)",
    "lower": "to_lowercase()",
    "upper": "to_uppercase()",
    "strip": "strip_chars()",
    "startswith": "starts_with(text)",
    "endswith": "ends_with(text)",
    "floor": 'truncate("1h")',
    "tz_convert": "convert_time_zone(zone)",
    "tz_localize": "replace_time_zone(zone)",
    "dayofweek day_of_week": "weekday(), which is 1 for Monday",
    "dayofyear day_of_year": "ordinal_day()",
    "timestamp": 'epoch("ms")',
}


def _by_verb(ours: Mapping[str, str]) -> dict[str, str]:
    return {verb: call for verbs, call in ours.items() for verb in verbs.split()}


STREAM_VERBS, EXPRESSION_VERBS = _by_verb(_OF_STREAMS), _by_verb(_OF_EXPRESSIONS)


def no_such_verb(owner: object, name: str, problem: str, verbs: Mapping[str, str] = STREAM_VERBS) -> AttributeError:
    """Return the error that says `problem`, and then our call for that verb or else the nearest spelling."""
    if name in verbs:
        return AttributeError(f"{problem} Use .{verbs[name]}.")
    if verbs is EXPRESSION_VERBS and name in ("apply", "map", "map_elements", "map_batches"):
        return AttributeError(f"{problem} Call a function that is an @sg.udf, or use the stream's .map_batches.")
    methods = (each for each in dir(type(owner)) if not each.startswith("_"))
    return AttributeError(f"{problem} {suggest(name, methods)}".rstrip())
