"""Sizes in bytes, as people write and read them."""

import re

from streamgpu.core.location import mistake

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*")


def parse_size(value: int | str, what: str) -> int:
    match = _SIZE.fullmatch(value.lower()) if isinstance(value, str) else None
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else value
    if type(size) is not int or size <= 0:
        raise mistake(f'{what}={value!r} is not a size. Give a number of bytes, or a string such as "512MB" or "2GiB".')
    return size


def format_size(nbytes: int) -> str:
    for unit in ("TB", "GB", "MB", "kB"):
        if nbytes >= _UNITS[unit.lower()]:
            return f"{nbytes / _UNITS[unit.lower()]:.1f} {unit}"
    return f"{nbytes} B"
