"""Works out, from a program's terms, how many bytes it can make of a row."""

from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

from streamgpu.columns.batch import Path
from streamgpu.columns.sizes import plain_bytes, varies_in_size
from streamgpu.expr.terms import ColumnCall, HostCall, Literal, ReadColumn, Term

_CONSTANT: Path = ()


def growth_of(terms: Sequence[Term], outputs: Iterable[Term]) -> tuple[dict[Path, int], int]:
    """Return how many copies of each input column the terms can make, and how many bytes they can add to a row.

    `terms` has each term after its arguments. A column that is copied once at most is left out: it is small enough.
    """
    sizes: dict[Term, Counter[Path]] = {}
    made = Counter[Path]()
    for term in terms:
        sizes[term] = _size(term, [sizes[arg] for arg in term.args])
        if isinstance(term.op, HostCall):  # It gets a constant as a column, too.
            made += sizes[term]
            made[_CONSTANT] += sum(sizes[arg][_CONSTANT] for arg in term.args if not isinstance(arg.op, HostCall))
        elif isinstance(term.op, ColumnCall):
            made[_CONSTANT] += sum(sizes[arg][_CONSTANT] for arg in term.args if isinstance(arg.op, Literal))
    made[_CONSTANT] += sum(sizes[term][_CONSTANT] for term in outputs if not isinstance(term.op, HostCall))
    added_bytes = made.pop(_CONSTANT)
    return {path: copies for path, copies in made.items() if copies > 1}, added_bytes


def _size(term: Term, args: Sequence[Counter[Path]]) -> Counter[Path]:
    op, size = term.op, Counter[Path]()
    if not varies_in_size(term.type):
        return size
    if isinstance(op, ReadColumn):
        size[op.path] = 1
    elif isinstance(op, Literal) and op.longest_part is not None:
        size[_CONSTANT] = op.longest_part
    elif isinstance(op, Literal):
        size[_CONSTANT] = plain_bytes(pa.record_batch([pa.repeat(pa.scalar(op.value, term.type), 1)], [""]))
    elif isinstance(op, HostCall):
        size.update({path: op.copies * count for path, count in sum(args, Counter[Path]()).items()})
        size[_CONSTANT] += op.added_bytes
    else:
        for arg in args:  # A kernel's string is a view of one of its arguments.
            size |= arg
    return size
