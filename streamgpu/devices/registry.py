"""Finds a device by the name that users write."""

import ctypes
import functools
import importlib.util
import re
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamgpu.core.errors import DeviceError, missing_extra, suggest
from streamgpu.core.location import mistake
from streamgpu.core.sizes import format_size
from streamgpu.devices.base import Device
from streamgpu.devices.cpu import CPU

if TYPE_CHECKING:
    from streamgpu.devices.cuda.api import Api
    from streamgpu.devices.cuda.device import CudaDevice
    from streamgpu.devices.emulated.stand_in import EmulatedGpu

_NAMES = ("auto", "cpu", "cuda", "emulated")
_NUMBERED = re.compile(r"cuda:(0|[1-9][0-9]{0,3})")
_DRIVER_LIBRARY = "libcuda.so.1"
CUDA_BATCH_BYTES = 16 << 20
_EMULATED_BATCH_BYTES = 1 << 20
_LEAST_FREE_BYTES = 16 * CUDA_BATCH_BYTES
"""With less, `auto` leaves a GPU alone: a few batches in flight, with their columns, would fill it."""
_NO_DEVICE, _STUB_LIBRARY = 100, 34
_NO_DRIVER, _NONE_SHOWN = "this machine has no NVIDIA driver", "the NVIDIA driver shows no GPU"

_devices: dict[str, "CudaDevice"] = {}
_wrong_answers: dict[int, str] = {}
"""A GPU that has once been wrong gets no second try, which it might pass by chance."""
_lock = threading.Lock()


def check_device_name(name: object) -> None:
    """Refuse a name that no machine has. Whether this one has the device is for `get_device` to say."""
    if not isinstance(name, str) or (name not in _NAMES and not _NUMBERED.fullmatch(name)):
        shown = f'"{name}"' if isinstance(name, str) else repr(name)
        near = suggest(re.sub(r"(?i)^gpu", "cuda", str(name)), _NAMES)
        raise mistake(f'there is no device {shown}. {near}Use "auto", "cpu", "cuda", "cuda:N" or "emulated".')


def get_device(name: str) -> Device:
    """Return the process's one object for a device. "cuda" is "cuda:0", and "auto" is the planner's to resolve."""
    check_device_name(name)
    if name == "cpu":
        return CPU
    if name == "auto":
        raise DeviceError('"auto" is a choice between devices, and not itself one')
    return _gpu("cuda:0" if name == "cuda" else name)


@dataclass(frozen=True)
class UsableGpus:
    """The GPUs that `device="auto"` may choose."""

    names: tuple[str, ...]
    """Such as "cuda:0". The emulated device is never one."""
    reason: str = ""
    """If there are none, why, in one line."""
    present: bool = True
    """Whether the machine seems to have a GPU, so that its user would want to hear the reason."""


def usable_gpus() -> UsableGpus:
    """Check each GPU's driver, card, packages, known answers and free memory. It never raises.

    It starts CUDA and makes a context on each GPU, so call it only for work that a GPU would speed up.
    """
    count, reason = _probe()
    if count == 0:
        return UsableGpus((), reason, present=reason not in (_NO_DRIVER, _NONE_SHOWN))
    problems = {name: _problem(name) for name in (f"cuda:{ordinal}" for ordinal in range(count))}
    names = tuple(name for name, problem in problems.items() if not problem)
    return UsableGpus(names, "" if names else problems["cuda:0"])


def cuda_api(ordinal: int) -> "Api":
    """Return the driver API for a real GPU, which can describe the card without making a context."""
    name, (count, reason) = f"cuda:{ordinal}", _probe()
    if count == 0:
        raise DeviceError(f'device "{name}" needs an NVIDIA GPU, and {reason}. Use "cpu", or "auto".')
    if ordinal >= count:
        raise DeviceError(f'there is no device "{name}": the last GPU that this process can see is "cuda:{count - 1}"')
    if not has_gpu_extra():
        raise DeviceError(missing_extra(f'device "{name}"', "gpu"))
    from streamgpu.devices.cuda.api import Api, bindings

    return Api(bindings(), name, ordinal)


def emulated_device(gpu: "EmulatedGpu", batch_bytes: int = _EMULATED_BATCH_BYTES) -> "CudaDevice":
    """Return a new device over a GPU of the stand-in. Its allocations are not rounded, so that bounds are exact."""
    from streamgpu.devices.cuda.api import Api
    from streamgpu.devices.cuda.device import CudaDevice
    from streamgpu.devices.cuda.driver import Driver

    return CudaDevice("emulated", Driver(Api(gpu.bindings, "emulated", gpu.ordinal), granule_bytes=1), batch_bytes)


def gpu_count() -> int:
    """How many NVIDIA GPUs the driver shows this process. It needs no extra, and makes no context."""
    return _probe()[0]


def has_gpu_extra() -> bool:
    """Whether the packages that a real GPU needs are installed. None is imported."""
    return all(importlib.util.find_spec(module) for module in ("numba_cuda", "cuda"))


@functools.cache
def _probe() -> tuple[int, str]:
    """Return the count, and what to say if it is 0."""
    count, text = ctypes.c_int(0), ctypes.c_char_p()
    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY)
        status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        if status in (0, _NO_DEVICE, _STUB_LIBRARY):
            return count.value, _NONE_SHOWN
        driver.cuGetErrorString(status, ctypes.byref(text))
    except (OSError, AttributeError):
        return 0, _NO_DRIVER
    return 0, f"the NVIDIA driver says: {(text.value or b'error %d' % status).decode()}"


def _problem(name: str) -> str:
    """Return, in one line, why `auto` should not use a GPU, or nothing."""
    try:
        free_bytes = _gpu(name).driver.read_memory()  # This also fails once a fault has ended the context.
    except DeviceError as error:
        return " ".join(str(error).split())
    except Exception as error:  # Such as a compiler that does not load, which the CPU does not need.
        last_line = str(error).strip().rpartition("\n")[2]
        return f"{name} could not be set up: {type(error).__name__}: {last_line}"
    if free_bytes < _LEAST_FREE_BYTES:
        free, least = format_size(free_bytes), format_size(_LEAST_FREE_BYTES)
        return f"{name} has only {free} of memory free, and {least} is needed"
    return ""


def _gpu(name: str) -> "CudaDevice":
    with _lock:
        if name not in _devices:
            _devices[name] = _emulated() if name == "emulated" else _cuda(int(name.removeprefix("cuda:")))
        return _devices[name]


def _cuda(ordinal: int) -> "CudaDevice":
    from streamgpu.devices.known_answer import WrongAnswerError, check_known_answers, check_replayed_answers

    if ordinal in _wrong_answers:
        raise WrongAnswerError(_wrong_answers[ordinal])
    device = _unchecked_cuda(ordinal)
    try:
        check_known_answers(device)
        check_replayed_answers(device)  # A driver that refuses graphs is warned of, and runs separate launches.
    except WrongAnswerError as error:
        _wrong_answers[ordinal] = str(error)
        raise
    return device


@functools.cache
def _unchecked_cuda(ordinal: int) -> "CudaDevice":
    """A GPU that is too full for its check is checked again by each job, which must not make another pool each time."""
    from streamgpu.devices.cuda.device import CudaDevice
    from streamgpu.devices.cuda.driver import Driver
    from streamgpu.devices.known_answer import check_known_answers

    api = cuda_api(ordinal)
    return CudaDevice(api.name, Driver(api), CUDA_BATCH_BYTES, check_known_answers)


def _emulated() -> "CudaDevice":
    if not has_gpu_extra():
        raise DeviceError(missing_extra('device "emulated"', "gpu"))
    from streamgpu.devices.emulated import stand_in, toolchain

    toolchain.compiler()  # Now, and not at the first kernel that the cache lacks.
    return emulated_device(stand_in.EmulatedGpu())
