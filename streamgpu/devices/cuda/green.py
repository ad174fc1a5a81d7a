"""Green contexts, which confine a stream's kernels to some of a GPU's multiprocessors. CuPy has no calls for them."""

import threading
from typing import Any

from streamgpu.core.errors import DeviceError


class GreenContexts:
    """The GPU is split once, into its smallest groups, since only the parts of one split can be joined again.

    A context is kept for good: a stream dies with its context, and streams live for as long as any of their buffers.
    """

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._groups: list[Any] = []
        self._contexts: dict[tuple[int, ...], Any] = {}
        self._lock = threading.Lock()

    def group_count(self) -> int:
        with self._lock:
            if not self._groups:
                (device,) = _call("cuDeviceGet", self._ordinal)
                (whole,) = _call("cuDeviceGetDevResource", device, _api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
                least = max(whole.sm.minSmPartitionSize, 1)  # An older driver leaves it 0, and rounds up itself.
                groups, count, _ = _call("cuDevSmResourceSplitByCount", whole.sm.smCount // least, whole, 0, least)
                self._groups = groups[:count]
            return len(self._groups)

    def stream(self, groups: tuple[int, ...], priority: int) -> int:
        """Return a handle that the runtime's calls take like any other stream's."""
        api = _api()
        with self._lock:
            if groups not in self._contexts:
                (device,) = _call("cuDeviceGet", self._ordinal)
                (wanted,) = _call("cuDevResourceGenerateDesc", [self._groups[at] for at in groups], len(groups))
                flags = api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
                (self._contexts[groups],) = _call("cuGreenCtxCreate", wanted, device, int(flags))
            flags = api.CUstream_flags.CU_STREAM_NON_BLOCKING
            return int(_call("cuGreenCtxStreamCreate", self._contexts[groups], int(flags), priority)[0])


def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"cuda-bindings did not load: {error}") from error
    return driver


def _call(name: str, *arguments: Any) -> list[Any]:
    try:
        status, *results = getattr(_api(), name)(*arguments)
    except RuntimeError as error:  # The driver has no such function.
        raise DeviceError(f"{name} is not available: {error}") from error
    if status:
        raise DeviceError(f"{name} gave {status.name}")
    return list(results)
