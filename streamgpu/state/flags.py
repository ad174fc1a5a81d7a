"""Reads `keep` and `valid` bytes in loops that the CPU vectorises."""

from streamgpu.columns.column import is_set
from streamgpu.kernels.lang import ON_GPU, Bytes, Longs, address_of, bytes_at, inline


@inline
def flag_at(flags: Bytes, row: int, column: Longs) -> bool:
    """`is_set`, which reads a byte of `column` in place of absent flags, and ignores it.

    Vectorised, `is_set` makes masked loads from address 0. Those do not fault, but take hundreds of cycles each.
    """
    if ON_GPU:
        return is_set(flags, row)
    absent = address_of(flags) == 0
    return absent | (bytes_at(address_of(column) if absent else address_of(flags))[row] != 0)
