"""What NVIDIA's management library says of a GPU. It makes no CUDA context."""

import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamgpu.core.errors import DeviceError, missing_extra
from streamgpu.scheduler.model import Processor, Slot

# Hardware slowdown, the two thermal ones, and the power brake. A power cap is the normal state of a busy GPU.
_THROTTLED = 0x08 | 0x20 | 0x40 | 0x80
_MOST_LINKS = 36
_first_used_bytes: dict[str, int] = {}


@dataclass(frozen=True, kw_only=True)
class Reading:
    bus: str
    memory_bytes: int
    """All that other processes do not hold."""
    own_load: float
    """Of this process, from 0 to 1."""
    others_load: float
    temperature_c: float | None
    throttled: bool
    links: frozenset[str]
    """The buses at the far ends of its NVLinks: those of GPUs, or of switches."""


def gpu_processor(slot: Slot, node: str) -> Processor:
    """Describe a GPU of this process, such as "cuda:0"."""
    gpu = read_gpu(int(slot.device.removeprefix("cuda:")))
    return Processor(
        slot=slot,
        node=node,
        memory_bytes=gpu.memory_bytes,
        load=gpu.others_load,
        temperature_c=gpu.temperature_c,
        throttled=gpu.throttled,
    )


def read_gpu(ordinal: int) -> Reading:
    try:
        import pynvml
    except ImportError:
        raise DeviceError(missing_extra("Measuring a GPU", "gpu")) from None
    try:
        _start(pynvml)
        return _read(pynvml, _bus_of(ordinal))
    except pynvml.NVMLError as error:
        raise DeviceError(f'NVML cannot read "cuda:{ordinal}": {error}') from error


def _read(nvml: Any, bus: str) -> Reading:
    handle = nvml.nvmlDeviceGetHandleByPciBusId(bus)

    def optional(function: Callable[..., Any], *arguments: int) -> Any:
        """Many GPUs and containers do not tell everything."""
        try:
            return function(handle, *arguments)
        except nvml.NVMLError as error:
            untold = nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_INVALID_ARGUMENT
            if error.value in (*untold, nvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                return None
            raise

    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    processes = optional(nvml.nvmlDeviceGetComputeRunningProcesses) or []
    own_bytes = sum(each.usedGpuMemory or 0 for each in processes if each.pid == os.getpid())
    first = bus not in _first_used_bytes
    # In a container the ids of processes are not ours, so what was in use at first is taken to be the others'.
    used_at_first = _first_used_bytes.setdefault(bus, memory.used)
    own_bytes = own_bytes or max(memory.used - used_at_first, 0)
    rates = optional(nvml.nvmlDeviceGetUtilizationRates)
    load = rates.gpu / 100 if rates else 0.0
    own_load = load / max(len(processes), 1) if own_bytes and not first else 0.0
    active = [link for link in range(_MOST_LINKS) if optional(nvml.nvmlDeviceGetNvLinkState, link)]
    ends = [optional(nvml.nvmlDeviceGetNvLinkRemotePciInfo, link) for link in active]
    return Reading(
        bus=_plain_bus(bus),
        memory_bytes=memory.free + own_bytes,
        own_load=own_load,
        others_load=load - own_load,
        temperature_c=optional(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
        throttled=bool((optional(nvml.nvmlDeviceGetCurrentClocksEventReasons) or 0) & _THROTTLED),
        links=frozenset(_plain_bus(end.busId) for end in ends if end),
    )


@functools.cache
def _start(nvml: Any) -> None:
    nvml.nvmlInit()


@functools.cache
def _bus_of(ordinal: int) -> str:
    """CUDA and NVML number the GPUs differently, and only CUDA honours CUDA_VISIBLE_DEVICES."""
    driver, device, text = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(32)
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetPCIBusId(text, len(text), device)
    )
    if status:
        raise DeviceError(f'the NVIDIA driver cannot find "cuda:{ordinal}": error {status}')
    return text.value.decode()


def _plain_bus(bus: str | bytes) -> str:
    """CUDA writes the domain with four digits, and NVML with eight."""
    domain, _, rest = (bus.decode() if isinstance(bus, bytes) else bus).lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
