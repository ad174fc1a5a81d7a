"""Binary search in a constant set, which comes as the view of a table that is aligned to 8 bytes."""

from streamgpu.expr.rows.intrinsics import choose
from streamgpu.expr.rows.text import View, compare_text
from streamgpu.kernels.lang import longs_at


def is_in_words(value: int, table: View) -> bool:
    """The table is ascending int64s."""
    words, first, count = longs_at(table[0]), 0, table[1] >> 3
    while count > 1:
        half = count >> 1
        first += choose(words[first + half] <= value, half, 0)
        count -= half
    return count > 0 and words[first] == value


def is_in_texts(value: View, table: View) -> bool:
    """The table is a count, that many offsets and one more, and then the strings, by length and then by bytes."""
    words = longs_at(table[0])
    low, high = 0, words[0]
    while low < high:
        middle = (low + high) >> 1
        start, end = words[middle + 1], words[middle + 2]
        order = value[1] - (end - start)
        if order == 0:
            order = compare_text(value, (table[0] + start, end - start))
            if order == 0:
                return True
        low, high = choose(order > 0, middle + 1, low), choose(order > 0, high, middle)
    return False
