"""A model in ONNX's format, run by ONNX Runtime."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.elements.widen import Elements, can_widen, widen
from streamgpu.core.errors import BoltError, DeviceError, missing_extra
from streamgpu.core.location import mistake
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cuda.device import CudaStream
from streamgpu.operators.ml.features import DEVICE_DTYPES, Matrix
from streamgpu.operators.ml.model import BoundModel, Model, ModelInput, Predict
from streamgpu.operators.spec import RowCost

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {f"tensor({name})": pa.type_for_alias(name) for name in ("bool", "float16", "double", "string", *_INTEGERS)}
_TYPES["tensor(float)"] = pa.float32()
_WIDER = {"tensor(float)": pa.float64(), "tensor(int32)": pa.int64()}


@dataclass(frozen=True)
class _Tensor:
    """The type and shape of one input or output of an ONNX model."""

    type: str
    shape: tuple[int | None, ...]
    """None where it may vary. It is empty where the model does not say."""

    @property
    def width(self) -> int | None:
        sizes = [size for size in self.shape[1:] if size is not None]
        return math.prod(sizes) if len(sizes) + 1 == len(self.shape) else None

    @property
    def dtype(self) -> np.dtype[Any]:
        scalar: type[np.generic] = _TYPES[self.type].to_pandas_dtype()
        return np.dtype(scalar)

    def shape_for(self, rows: int, width: int) -> tuple[int, ...]:
        return (rows, width) if self.width is None else (rows, *filter(None, self.shape[1:]))

    def __str__(self) -> str:
        return f"{self.type} [{', '.join('?' if size is None else str(size) for size in self.shape)}]"


class OnnxModel(Model):
    """An ONNX model. It keeps the file's bytes, so every worker and every restart of a job has the same model."""

    def __init__(self, data: bytes, name: str) -> None:
        self.name, self._bytes = name, data
        runtime = _runtime()
        try:
            session = _session(runtime, self._bytes, [_CPU])
        except Exception as error:  # ONNX Runtime's errors have no base of their own.
            raise mistake(f"{self.name} cannot be loaded as ONNX: {error}") from None
        self._inputs, self._outputs = (
            {
                each.name: _Tensor(each.type, tuple(n if isinstance(n, int) else None for n in each.shape))
                for each in side
            }
            for side in (session.get_inputs(), session.get_outputs())
        )
        for name, tensor in self._inputs.items():
            if _TYPES.get(tensor.type, pa.string()) == pa.string() or (len(tensor.shape) > 2 and tensor.width is None):
                raise mistake(
                    f'input "{name}" of {self.name} is {tensor}, but only numbers of a fixed shape can be given. '
                    "Call the model from a function or a Bolt."
                )
        self.inputs = {name: ModelInput(tensor.dtype, tensor.width) for name, tensor in self._inputs.items()}
        self._fixed_rows = next((each.shape[0] for each in self._inputs.values() if each.shape and each.shape[0]), None)

    def choose_outputs(self, declared: pa.Schema | None, *, may_rename: bool = True) -> pa.Schema:
        """Return the columns that it adds: those declared, or else one for each output that is a tensor."""
        listed = _listed(self._outputs)
        tensors = {name: tensor for name, tensor in self._outputs.items() if tensor.type in _TYPES}
        if declared is None:
            if not tensors or any(tensor.width is None for tensor in tensors.values()):
                raise mistake(f"the outputs of {self.name} ({listed}) are not tensors of known shape. Pass schema=.")
            types = {name: (_TYPES[tensor.type], tensor.width) for name, tensor in tensors.items()}
            declared = pa.schema({name: t if width == 1 else pa.list_(t, width) for name, (t, width) in types.items()})
        self._renames = may_rename and len(declared) == len(tensors) == 1
        self._wanted = {each.name: next(iter(tensors)) if self._renames else each.name for each in declared}
        for each in declared:
            if (tensor := tensors.get(self._wanted[each.name])) is None:
                raise mistake(
                    f'schema= has "{each.name}", which is no tensor among the outputs of {self.name}: {listed}.'
                )
            if tensor.width not in (None, getattr(each.type, "list_size", 1)):
                raise mistake(f'schema= has "{each.name}" as {each.type}, but {self.name} gives {tensor}.')
        self._declared = declared
        return declared

    def revised(self, data: bytes) -> "OnnxModel":
        new = OnnxModel(data, self.name)
        if new.inputs != self.inputs:
            raise mistake(f"its inputs are {_listed(new._inputs)}, not {_listed(self._inputs)}.")
        # A column that was chosen by name among several outputs must not get whichever one is left.
        new.choose_outputs(self._declared, may_rename=self._renames)
        return new

    def binds(self) -> bool:
        """Kernels convert the usual types. Text, half floats and casts that can fail are left to Arrow."""
        for each in self._declared:
            tensor = self._outputs[self._wanted[each.name]]
            type = each.type.value_type if pa.types.is_fixed_size_list(each.type) else each.type
            if not can_widen(tensor.dtype) or type not in (_TYPES[tensor.type], _WIDER.get(tensor.type)):
                return False
        return all(each.dtype in DEVICE_DTYPES for each in self.inputs.values())

    def can_use_gpu(self) -> bool:
        return _CUDA in _runtime().get_available_providers()

    def work(self) -> RowCost:
        """A file is mostly weights, and each is taken to be a float32 that a row multiplies and adds once."""
        # A row visits few of a forest's nodes, and the CUDA provider leaves that operator to the host.
        if not self.can_use_gpu() or b"TreeEnsemble" in self._bytes:
            return RowCost()
        return RowCost(operations=2 * len(self._bytes) / 4, resident_bytes=len(self._bytes))

    def load(self, stream: DeviceStream) -> Predict | BoundModel:
        kind, _, ordinal = stream.device.name.partition(":")
        if kind != "cuda" or not self.can_use_gpu():
            return self._unbound(_session(_runtime(), self._bytes, [_CPU]))
        if not self.binds():
            return self._unbound(self._gpu_session(ordinal, {}))
        assert isinstance(stream, CudaStream)
        session = self._gpu_session(ordinal, {"user_compute_stream": str(int(stream.compute.handle))})
        return _BoundSession(self, session, stream, int(ordinal))

    def _unbound(self, session: Any) -> Predict:
        fixed = self._fixed_rows

        def run(matrices: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
            feed = {
                name: matrix.reshape(self._inputs[name].shape_for(*matrix.shape)) for name, matrix in matrices.items()
            }
            return list(session.run(list(self._wanted.values()), feed))

        def predict(matrices: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
            if fixed is None:
                return dict(zip(self._wanted, run(matrices), strict=True))
            # The model takes just so many rows at a time, so the last call is filled up with copies of the last row.
            rows = len(next(iter(matrices.values())))
            picks = np.minimum(np.arange(rows + -rows % fixed), rows - 1).reshape(-1, fixed)
            parts = [run({name: matrix[pick] for name, matrix in matrices.items()}) for pick in picks]
            return {name: np.concatenate([part[at] for part in parts])[:rows] for at, name in enumerate(self._wanted)}

        return predict

    def _gpu_session(self, ordinal: str, options: Mapping[str, str]) -> Any:
        """The provider may be installed and not start, as when it lacks cuDNN or was built for another CUDA."""
        problem = f"ONNX Runtime could not start on cuda:{ordinal}"
        # By default it rounds float32 products to 10 bits, and times every convolution anew for each count of rows.
        options = {"device_id": ordinal, "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", **options}
        try:
            _preload_cuda()
            session = _session(_runtime(), self._bytes, [(_CUDA, options), _CPU])
        except Exception as error:
            raise DeviceError(f"{problem}: {' '.join(str(error).split()).rstrip('.')}") from error
        if _CUDA not in session.get_providers():
            raise DeviceError(problem)
        return session


class _BoundSession(BoundModel):
    """A session whose kernels run on a task's CUDA stream. ONNX Runtime fixes the stream as a session is made."""

    def __init__(self, model: OnnxModel, session: Any, stream: CudaStream, ordinal: int) -> None:
        self.dtypes, self.fixed_rows = {name: each.dtype for name, each in model.inputs.items()}, model._fixed_rows
        self._model, self._session, self._stream, self._ordinal = model, session, stream, ordinal
        self._options = _runtime().RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run(self, inputs: Mapping[str, Matrix], outputs: Mapping[str, Matrix]) -> None:
        model, binding = self._model, self._session.io_binding()
        for name, matrix in inputs.items():
            shape = model._inputs[name].shape_for(matrix.rows, matrix.width)
            binding.bind_input(name, "cuda", self._ordinal, matrix.dtype.type, list(shape), matrix.values.address)
        # The runtime allocates the outputs, since a model need not declare their shapes, or declare them truly.
        for name in outputs:
            binding.bind_output(model._wanted[name], "cuda", self._ordinal)
        try:
            self._session.run_with_iobinding(binding, self._options)
            for (name, out), value in zip(outputs.items(), binding.get_outputs(), strict=True):
                shape, count = tuple(value.shape()), out.rows * out.width
                if shape[:1] != (out.rows,) or math.prod(shape) != count:
                    raise BoltError(
                        f'returned shape {shape} for "{name}", where {out.rows} rows of {out.width} were expected.'
                    )
                dtype = model._outputs[model._wanted[name]].dtype
                widen(Elements(value.data_ptr(), dtype, count), out.values, (1, 1), self._stream)
        finally:
            self._stream.hold((binding, self._session))


def _listed(tensors: Mapping[str, _Tensor]) -> str:
    return ", ".join(f"{name}: {tensor}" for name, tensor in tensors.items())


@functools.cache
def _preload_cuda() -> None:
    """The libraries that pip installs are not on the loader's path. Releases before 1.21 cannot look for them."""
    if preload := getattr(_runtime(), "preload_dlls", None):
        preload()


def _runtime() -> Any:
    # It is read as the library starts. The call below comes too late for the first event.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise mistake(missing_extra("An ONNX model", "onnx")) from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _session(runtime: Any, model: bytes, providers: list[Any]) -> Any:
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The job's other tasks need the cores.
    return runtime.InferenceSession(model, options, providers, enable_fallback=False)
