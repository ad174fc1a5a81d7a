"""Counts what kernels cost on the emulated device: PTX instructions, sectors of global memory, and global atomics.

```python
with counted() as costs:
    topology.run(device="emulated")
print(costs["decode_json_lines"].sectors, total(costs).instructions)
```

These are counts and not times. sectors.c says how accesses are grouped by warp.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class KernelCosts(NamedTuple):
    """Sums over a kernel's launches. Instructions and atomics count once for each thread that runs them."""

    launches: int
    instructions: int
    sectors: int
    atomics: int


_Counters = ctypes.c_uint64 * (1 + len(KernelCosts._fields))
"""`Costs` in machine.h: a switch, and then the counts."""

_lock = threading.Lock()
_kernels: list[tuple[str, "ctypes.Array[ctypes.c_uint64]"]] = []
_watchers = 0


def register(name: str, library: ctypes.CDLL) -> None:
    """Note a kernel that has been loaded."""
    with _lock:
        _kernels.append((name, _Counters.in_dll(library, "streamgpu_costs")))
        _switch(0)


@contextlib.contextmanager
def counted() -> Iterator[dict[str, KernelCosts]]:
    """Yield a dict that, on exit, has the costs by name of the kernels that ran meanwhile anywhere in the process.

    Work runs only when it is waited for, so wait before and at the end. Counting slows the device.
    """
    costs: dict[str, KernelCosts] = {}
    with _lock:
        before = [counters[1:] for _, counters in _kernels]
        _switch(1)
    try:
        yield costs
    finally:
        with _lock:
            _switch(-1)
            before += [[0] * len(KernelCosts._fields)] * (len(_kernels) - len(before))
            for (name, counters), earlier in zip(_kernels, before, strict=True):
                spent = KernelCosts(*(now - then for now, then in zip(counters[1:], earlier, strict=True)))
                if spent.launches:
                    costs[name] = total({"": spent, name: costs[name]}) if name in costs else spent


def total(costs: Mapping[str, KernelCosts]) -> KernelCosts:
    return KernelCosts(*(sum(each[at] for each in costs.values()) for at in range(len(KernelCosts._fields))))


def _switch(change: int) -> None:
    global _watchers
    _watchers += change
    for _, counters in _kernels:
        counters[0] = _watchers > 0
