"""The parts of a time as text, which a pattern has found already."""

from streamgpu.expr.rows.text import View
from streamgpu.kernels.lang import bytes_at

_ZERO, _LOWER_CASE = ord("0"), 0x20


def whole_number(digits: View, places: int) -> int:
    """Read so many digits, with zeros for any that are missing at the end."""
    data, number = bytes_at(digits[0]), 0
    for at in range(places):
        number = 10 * number + (data[at] - _ZERO if at < digits[1] else 0)
    return number


def month_number(name: View, names: View) -> int:
    """`names` has the first three letters of each month. Return 0 for any other name."""
    given, known, month = bytes_at(name[0]), bytes_at(names[0]), 0
    for at in range(0, names[1] if name[1] == 3 else 0, 3):
        differs = (given[0] ^ known[at]) | (given[1] ^ known[at + 1]) | (given[2] ^ known[at + 2])
        month += (differs & ~_LOWER_CASE == 0) * (at // 3 + 1)
    return month
