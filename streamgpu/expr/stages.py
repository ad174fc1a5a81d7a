"""The passes that a program makes over a batch: a generated kernel, calls on whole columns, and Arrow on the host."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, Column, Kind, WideColumn, WordColumn, is_wide, kind_of
from streamgpu.columns.convert import on_device
from streamgpu.core.errors import DataError
from streamgpu.devices.base import Argument, Buffer, DeviceStream
from streamgpu.expr.codegen import FAULT_BITS, ROW_SHIFT, Check, KernelSource, is_pair
from streamgpu.expr.syntax import describe, walk
from streamgpu.expr.terms import SAME, Call, ColumnCall, Form, HostCall, Literal, ReadColumn, Term, host_type, stored
from streamgpu.kernels.lang import INT_MAX

Made = dict[Any, Any]
"""What earlier stages made of a batch: a column under its term, and a byte a row under `(term, MASK)`."""
MASK = "mask"

_NO_ERROR = (INT_MAX,)
_MAX_SHOWN_COLUMNS = 6
_MAX_SHOWN_CHARS = 80


def column_of(term: Term, batch: Batch, made: Made) -> Column:
    if term in made:
        column: Column = made[term]
        return column
    if isinstance(term.op, ReadColumn):
        return batch.column(term.op.path)
    assert isinstance(term.op, Literal)
    return ArrowColumn(pa.repeat(pa.scalar(term.op.value, term.type), batch.rows))


class KernelStage:
    """A pass of a program that launches one generated kernel, and raises the first error that the kernel found."""

    def __init__(self, columns: Sequence[tuple[Term, str]], masks: Sequence[Term], checks: Sequence[Check]) -> None:
        self._source = source = KernelSource(columns, masks, checks)
        self.kernel = source.kernel()
        self._columns = [
            (
                term,
                WideColumn if is_wide(term.type) else WordColumn,
                WORD_BYTES * (1 + is_pair(term)),
                nullable,
                _viewed(term),
            )
            for (term, _), nullable in zip(columns, source.nullable, strict=True)
        ]
        self._masks = [(term, MASK) for term in masks]
        # For each stream, since to share one upload between streams would need a wait.
        self._pools: weakref.WeakKeyDictionary[DeviceStream, Buffer] = weakref.WeakKeyDictionary()

    def run(self, batch: Batch, stream: DeviceStream, made: Made) -> None:
        source, rows = self._source, batch.rows
        arguments: list[Argument] = [rows, batch.keep]
        owners = {}
        for term in source.inputs:
            words = on_device(column_of(term, batch, made), rows, batch.keep, stream)
            assert isinstance(words, WordColumn | WideColumn)
            arguments += words.values, words.valid
            owners[term] = words.owners if isinstance(words, WordColumn) else ()
        pool = self._pool(stream) if source.pool else None
        for term, form, row_bytes, nullable, viewed in self._columns:
            made[term] = column = form(term.type, stream.allocate(rows * row_bytes))
            arguments.append(column.values)
            if nullable:
                column.valid = stream.allocate(rows)
                arguments.append(column.valid)
            if viewed and isinstance(column, WordColumn):
                found = (owner for leaf in viewed for owner in owners.get(leaf, (pool,)) if owner is not None)
                column.owners = tuple({id(owner): owner for owner in found}.values())
        for key in self._masks:
            made[key] = mask = stream.allocate(rows)
            arguments.append(mask)
        errors = stream.write(_NO_ERROR) if source.checks else None
        stream.launch(self.kernel, rows, *arguments, errors, pool, *source.constants)
        if errors is not None and (word := stream.read(errors)[0]) != INT_MAX:
            raise self._error(word, batch, stream)

    def _pool(self, stream: DeviceStream) -> Buffer:
        pool = self._pools.get(stream.origin)
        if pool is None:
            pool = self._pools[stream.origin] = stream.upload(np.frombuffer(self._source.pool, np.int64).copy())
        return pool

    def _error(self, word: int, batch: Batch, stream: DeviceStream) -> DataError:
        row, place = divmod(word, 1 << ROW_SHIFT)
        check, fault = divmod(place, 1 << FAULT_BITS)
        term, reason = self._source.faults[fault - 1]
        assert term.source is not None
        message = f"{self._source.checks[check].context}: `{describe(term.source)}` {reason}."
        paths = [leaf.op.path for leaf in walk([term], lambda term: term.args) if isinstance(leaf.op, ReadColumn)]
        columns = {".".join(path): batch.column(path) for path in paths[:_MAX_SHOWN_COLUMNS]}
        if not columns:
            return DataError(message)
        values = Batch(batch.rows, columns).take(stream.write([row]), 1, stream).to_arrow(stream)
        return DataError(f"{message} The row has {', '.join(f'{name} = {_show(values[name])}' for name in columns)}.")


class ColumnStage:
    """A pass of a program that makes some `ColumnCall`s, in order, for the same rows."""

    def __init__(self, terms: Sequence[Term], keep: Term) -> None:
        self._terms, self._keep = terms, keep

    def run(self, batch: Batch, stream: DeviceStream, made: Made) -> None:
        keep = batch.keep if self._keep.op is Form.KEPT else made[self._keep, MASK]
        for term in self._terms:
            assert isinstance(term.op, ColumnCall)
            args = {str(place): column_of(arg, batch, made) for place, arg in enumerate(sources_of(term))}
            made[term] = term.op.function(Batch(batch.rows, args, keep), stream)


class HostStage:
    """A pass of a program that evaluates terms with Arrow on the host, in order, on the kept rows alone."""

    def __init__(self, terms: Sequence[Term], keep: Term, wanted: Collection[Term]) -> None:
        """`wanted` are the terms that something outside this stage reads."""
        self._terms, self._keep = terms, keep
        self._wanted = [term for term in terms if term in wanted]
        sources = dict.fromkeys(host_source(arg) for term in terms for arg in term.args)
        self._literals = {t: pa.scalar(t.op.value, t.type) for t in sources if isinstance(t.op, Literal)}
        self._inputs = [term for term in sources if term not in terms and term not in self._literals]
        self._types = {term: host_type(term.type) for term in sources}

    def run(self, batch: Batch, stream: DeviceStream, made: Made) -> None:
        keep = batch.keep if self._keep.op is Form.KEPT else made[self._keep, MASK]
        columns = {str(index): column_of(term, batch, made) for index, term in enumerate(self._inputs)}
        kept = Batch(batch.rows, columns, keep).to_arrow(stream)
        arrays = dict(zip(self._inputs, kept.columns, strict=True))
        arrays |= {term: pa.repeat(scalar, kept.num_rows) for term, scalar in self._literals.items()}
        for term in self._terms:
            assert isinstance(term.op, HostCall)
            args = (_as_type(arrays[source], self._types[source]) for source in map(host_source, term.args))
            arrays[term] = term.op.function(*args)
        places = None
        if keep is not None and kept.num_rows < batch.rows:
            flags = stream.download_array(keep.slice(0, batch.rows), np.uint8)
            places = pa.array(np.cumsum(flags, dtype=np.int64) - 1, mask=flags == 0)
        for term in self._wanted:
            array = arrays[term] if places is None else arrays[term].take(places)
            made[term] = ArrowColumn(_as_type(array, term.type))


def sources_of(call: Term) -> list[Term]:
    """Return the terms whose columns a call reads."""
    return list(map(host_source if isinstance(call.op, HostCall) else stored, call.args))


def host_source(term: Term) -> Term:
    """Return the term whose column the host reads for this one. The host decodes dictionaries for itself."""
    term = stored(term)
    return term.args[0] if term.op == SAME and pa.types.is_dictionary(term.args[0].type) else term


def _as_type(array: pa.Array, type: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array if array.type == type else array.cast(type)


def _is_string(term: Term) -> bool:
    return kind_of(term.type) is Kind.STRING


def _viewed(root: Term) -> list[Term]:
    """Return the columns and literals whose bytes a string term may point into."""
    if not _is_string(root):
        return []
    terms = walk([root], lambda term: () if isinstance(term.op, Call) else filter(_is_string, term.args))
    return [term for term in terms if isinstance(term.op, ReadColumn | Call | Literal)]


def _show(array: pa.Array) -> str:
    """Arrow prints any value, where Python has no object for some times."""
    text = " ".join(_as_type(array, host_type(array.type)).to_string(skip_new_lines=True).split())
    text = text.removeprefix("[").removesuffix("]")
    return text if len(text) <= _MAX_SHOWN_CHARS else text[:_MAX_SHOWN_CHARS] + "..."
