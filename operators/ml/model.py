"""What scoring needs of a model, and a Python callable as one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamgpu.devices.base import DeviceStream
from streamgpu.operators.ml.features import Matrix
from streamgpu.operators.spec import RowCost

Predict = Callable[[Mapping[str, NDArray[Any]]], Any]
"""From a matrix for each input to a mapping of outputs by name, or to the one output."""
UNNAMED = ""


@dataclass(frozen=True)
class ModelInput:
    """The type and width of one input of a model."""

    dtype: np.dtype[Any]
    width: int | None
    """How many elements a row must have, if the model says."""


class BoundModel(ABC):
    """A loaded model that reads and writes a device's memory, in the order of one task's stream."""

    dtypes: Mapping[str, np.dtype[Any]]
    fixed_rows: int | None
    """How many rows a call must have, if the model says."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Matrix], outputs: Mapping[str, Matrix]) -> None:
        """Queue the model. `outputs` are by their columns' names, and get words, as a `WordColumn` has them."""


class Model(ABC):
    """A model that `Score` can run. It can be pickled by cloudpickle, and holds nothing that has been loaded."""

    name: str
    """As in `model "fraud.onnx"`."""
    inputs: Mapping[str, ModelInput]

    @abstractmethod
    def load(self, stream: DeviceStream) -> Predict | BoundModel:
        """Return a function that several threads may call at once, or where it `binds` a model for this stream."""

    def binds(self) -> bool:
        """Whether, on a GPU that it can use, its inputs and outputs stay there."""
        return False

    def revised(self, data: bytes) -> "Model":
        """Return the model in a file, if it can take this one's place. Only a model from a file has revisions."""
        raise NotImplementedError

    def can_use_gpu(self) -> bool:
        return False

    def work(self) -> RowCost:
        """Return the cost of a row on a GPU. The bolt adds the cost of copying inputs and outputs."""
        return RowCost()


class PythonModel(Model):
    """A model that is a Python function, or a class whose instances are callable."""

    def __init__(self, target: Callable[..., Any], inputs: Mapping[str, ModelInput]) -> None:
        self.name = f'model "{getattr(target, "__qualname__", type(target).__name__)}"'
        self.inputs = inputs
        self._target = target

    def load(self, stream: DeviceStream) -> Predict:
        function = self._target() if isinstance(self._target, type) else self._target
        return lambda matrices: function(matrices[UNNAMED]) if UNNAMED in matrices else function(**matrices)
