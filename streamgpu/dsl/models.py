"""Checks the arguments of `nearest`, `kmeans`, `score` and `anomaly_score`, and builds their nodes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.core.errors import TransientError
from streamgpu.core.location import mistake
from streamgpu.core.time import Duration
from streamgpu.dsl import checks
from streamgpu.dsl.builder import BoltBuilder, automatic_name
from streamgpu.dsl.checks import CallScope, Columns
from streamgpu.expr.api import Expr, as_expr, when
from streamgpu.expr.arguments import check_choice
from streamgpu.expr.resolve import Typed, columns_of
from streamgpu.expr.types import NUMBERS, family_of
from streamgpu.operators.ml.features import element_type, features_of, points_of
from streamgpu.operators.ml.kmeans import ASSIGNED, KMeans, centers_schema
from streamgpu.operators.ml.model import UNNAMED, Model, ModelInput, PythonModel
from streamgpu.operators.ml.nearest import REFERENCE_VERSION, Nearest
from streamgpu.operators.ml.onnx import OnnxModel
from streamgpu.operators.ml.reference import read_reference, reference_of
from streamgpu.operators.ml.reloading import ModelFile, Reloading
from streamgpu.operators.ml.scoring import MODEL_VERSION, Score
from streamgpu.operators.ml.search import PointSet
from streamgpu.operators.windows import whole_milliseconds
from streamgpu.planner.event_time import require_time
from streamgpu.planner.graph import Port
from streamgpu.planner.logical import Operate, Transform, Union

Vector = Columns
"""A column of lists of numbers, or several columns of numbers or lists, which are put end to end."""

_MAX_NEIGHBORS = 1024
_MAX_BATCH_ROWS = 1 << 24


def nearest(
    bolt: BoltBuilder,
    vector: Vector,
    reference: Any,
    k: int | None,
    metric: str,
    ids: str | None,
    reload_every: Duration | None,
) -> Port:
    check_choice("metric", metric, ("euclidean", "cosine"))
    file = ModelFile(reference) if isinstance(reference, str | os.PathLike) else None
    reloading = _reloading(bolt, file, reload_every, "a .npy or Parquet file")
    if reloading and bolt.source.is_updating:
        raise mistake(
            f"{bolt.who} cannot reload on an updating stream, since a retraction must find the neighbours that its "
            "row had. Search before rows update, or leave out reload_every."
        )
    if file is None:
        found = reference_of(reference, ids, metric)
    else:
        found = read_reference(_read(file, reloading, "the reference set cannot be read"), ids, metric)
    count, width = found.points.shape
    features = features_of(_pieces(bolt.scope, vector), width, bolt.who, "the reference set")
    added = pa.schema({"neighbor": found.id_type, "distance": pa.float64()})
    if k is not None:
        k = checks.count(k, "k", min(count, _MAX_NEIGHBORS))
        added = pa.schema({f"{each.name}s": pa.list_(each.type, k) for each in added})
    added = added.append(REFERENCE_VERSION) if reloading else added
    resident_bytes = PointSet.bytes_for(found.points, cosine=metric == "cosine")
    spec = Nearest(features, reloading or found, count, resident_bytes, ids, k, metric, added)
    schema = _with(bolt.scope, added)
    if bolt.device is not None:  # It would be chained in its input's stage, so it is given an input that starts one.
        head = replace(bolt, name=automatic_name(bolt.graph, "nearest_input"))
        bolt = replace(bolt, source=head.add(Union(), bolt.source.schema), device=None)
    return bolt.add(Transform(spec), schema)


def kmeans(
    bolt: BoltBuilder, vector: Vector, centers: Any, every: Duration, half_life: Duration | None, output: str
) -> Port:
    who, points = bolt.who, points_of(centers, "centers").astype(np.float64)
    features = features_of(_pieces(bolt.scope, vector), points.shape[1], who, "each centre")
    require_time(bolt.source, "kmeans")
    times = whole_milliseconds(every, "every"), checks.optional_duration(half_life, "half_life")
    if check_choice("output", output, ("rows", "centers")) == "centers":
        passed, schema = None, centers_schema(features.width)
    else:
        passed, schema = columns_of(bolt.source.schema), _with(bolt.scope, ASSIGNED)
    return bolt.add(Operate(KMeans(features, points, *times, passed)), schema)


def score(
    bolt: BoltBuilder,
    model: Any,
    features: Any,
    schema: pa.Schema | None,
    batch_rows: int,
    max_wait: Duration | None,
    reload_every: Duration | None,
) -> Port:
    who = bolt.who
    vectors = features if isinstance(features, Mapping) else {UNNAMED: features}
    pieces = {each: _pieces(bolt.scope, vector) for each, vector in vectors.items()}
    added = None if schema is None else checks.schema(schema, f"the schema of {who}")
    if not pieces or (added is not None and not added.names):
        raise mistake(f"{who} needs at least one input in `features`, and one column in `schema`.")
    chosen: Model
    file = ModelFile(model) if isinstance(model, str | os.PathLike) else None
    reloading = _reloading(bolt, file, reload_every, "an ONNX file")
    if file or isinstance(model, bytes):
        name = f'model "{os.path.basename(file.label)}"' if file else "the model"
        chosen = OnnxModel(_read(file, reloading, f"{name} cannot be loaded as ONNX") if file else model, name)
        added, pieces = chosen.choose_outputs(added), _matched(pieces, chosen, who)
    elif callable(model) and (not isinstance(model, type) or any("__call__" in vars(c) for c in model.__mro__)):
        chosen = PythonModel(model, {each: ModelInput(_common_type(typed), None) for each, typed in pieces.items()})
        added = pa.schema({"score": pa.float64()}) if added is None else added
    else:
        raise mistake(f"{who} needs an ONNX file or something to call, such as model.predict, not {model!r}.")
    inputs = {}
    for at, (each, typed) in enumerate(pieces.items()):
        other = f'input "{each}" of {chosen.name}' if each else chosen.name
        inputs[each] = features_of(typed, chosen.inputs[each].width, who, other, f"input{at}")
    wait_us = checks.optional_duration(max_wait, "max_wait") or max(bolt.graph.latency_us // 4, 1000)
    rows = checks.count(batch_rows, "batch_rows", _MAX_BATCH_ROWS)
    spec = Score(chosen, inputs, columns_of(bolt.source.schema), added, rows, wait_us, reloading)
    return bolt.add(Operate(spec), _with(bolt.scope, added.append(MODEL_VERSION) if reloading else added))


def anomaly_score(port: Port, value: str | Expr, window_size: int | Duration, min_samples: int | None) -> Expr:
    scope = CallScope.of("anomaly_score", port)
    if family_of((typed := scope.expression(value)).type) not in NUMBERS:
        raise mistake(f"anomaly_score needs a number, but `{typed}` is {typed.type}.")
    _with(scope, pa.schema({"anomaly_score": pa.float64()}))
    values = as_expr(value).cast(float)
    # A row is left out of its own measure, or the larger its leap, the wider the deviation that it is judged by.
    gap = abs(values - values.rolling_mean(window_size, min_samples=min_samples).shift())
    spread = values.rolling_std(window_size, min_samples=min_samples).shift()
    return when((gap == 0) & spread.is_not_null()).then(0.0).otherwise(gap / spread)


def _reloading(bolt: BoltBuilder, file: ModelFile | None, every: Duration | None, wanted: str) -> Reloading | None:
    if (every_us := checks.optional_duration(every, "reload_every")) is None:
        return None
    if file is None:
        raise mistake(f"{bolt.who} has reload_every, so it needs the path of {wanted}.")
    return Reloading(file, every_us)


def _read(file: ModelFile, reloading: Reloading | None, failure: str) -> bytes:
    try:
        data = file.read()
    except (OSError, TransientError) as error:
        raise mistake(f"{failure}: {error}") from None
    if reloading:
        file.accepted = data
    return data


def _pieces(scope: CallScope, vector: Vector) -> list[Typed]:
    return list(map(scope.expression, checks.flat([vector])))


def _with(scope: CallScope, added: pa.Schema) -> pa.Schema:
    for name in added.names:
        if name in scope.schema.names:
            raise mistake(
                f'{scope.who} adds a column "{name}", which {scope.label} has already. Rename that one first.'
            )
    return pa.schema([*scope.schema, *added])


def _matched(pieces: dict[str, list[Typed]], model: Model, who: str) -> dict[str, list[Typed]]:
    if UNNAMED in pieces and len(model.inputs) == 1:
        pieces = dict.fromkeys(model.inputs, pieces[UNNAMED])
    if set(pieces) != set(model.inputs):
        given = "one with no name" if UNNAMED in pieces else ", ".join(map(str, pieces))
        raise mistake(
            f"{model.name} has the inputs {', '.join(model.inputs)}, but {who} gives it {given}. "
            "Pass a mapping from each input's name to its columns."
        )
    for name, typed in pieces.items():
        if _common_type(typed).kind == "f" and (dtype := model.inputs[name].dtype).kind != "f":
            shown = ", ".join(map(str, typed))
            raise mistake(f'input "{name}" of {model.name} is {dtype}, but `{shown}` has floats. Use .cast(int).')
    return pieces


def _common_type(pieces: Sequence[Typed]) -> np.dtype[Any]:
    """Float32 or int64 if that is what all of them are, and otherwise float64."""
    types = [element_type(typed.type) for typed in pieces]
    if all(type == pa.float32() for type in types):
        return np.dtype(np.float32)
    whole = all(pa.types.is_integer(type) or pa.types.is_boolean(type) for type in types)
    return np.dtype(np.int64 if whole else np.float64)
