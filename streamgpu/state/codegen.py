"""Writes the kernels of a table's layout. They depend on kinds and functions, never on names, widths or durations.

A key is a tuple like the start of a record: the pane, the null marks, then a word for each value (0 for null).
Both machines call the same functions on keys and records. Only the loops around them differ.
"""

import functools
from collections.abc import Iterable, Sequence

from streamgpu.columns.column import Kind, flag_at, is_set
from streamgpu.core.time import MILLISECOND_US
from streamgpu.kernels.kernel import Kernel, generate
from streamgpu.kernels.lang import INT_MIN
from streamgpu.state import arithmetic, hashing, panes, records, slots, strings
from streamgpu.state.layout import NULL_BITS, OutputColumn, RecordLayout
from streamgpu.state.records import HEADER, KEYS

_MODULES = arithmetic, hashing, panes, records, slots, strings
_NAMES = {name: value for module in _MODULES for name, value in vars(module).items()}
_NAMES |= {"flag_at": flag_at, "is_set": is_set, "MILLISECOND_US": MILLISECOND_US}

_TABLE = "control: Longs, slots: Longs, shift: int, records: Longs, loans: Longs"
_ROWS = "seed: int, every: int, inverse: int, cut: int, gaps: int, sealed: int, keep: Bytes, times: Longs"

# Separate passes over a block let the hashing vectorise and the cache misses overlap, with no branch on `keep`.
_INSERT = """
def insert_rows(first: int, rows: int, capacity: int, {table}, {rows}{key_parameters}{value_parameters}) -> None:
    picked = longs_at(address_of(scratch()))
    panes = longs_at(address_of(scratch()))
    tags = longs_at(address_of(scratch()))
    count, behind = control[COUNT], 0
    while first < rows and count + BLOCK_ROWS <= capacity:
        size = min(BLOCK_ROWS, rows - first)
        panes_of(times, first, size, every, inverse, cut, panes)
        for item in range(size):
            row, pane = first + item, panes[item]
            kept = flag_at(keep, row, times) & (pane & gaps == 0)
            behind += kept & (pane < sealed)
            tags[item] = key_tag(read_key(row, kept, pane{keys}), seed) * kept
        taken = 0
        for item in range(size):
            prefetch(address_of(record_at(records, slots[first_place(tags[item], shift)] & INDEX, {width})))
            picked[taken] = item
            taken += tags[item] != 0
        for pick in range(taken):
            item = picked[pick]
            row, tag = first + item, tags[item]
            key = read_key(row, True, panes[item]{keys})
            at = first_place(tag, shift)
            while True:
                at, slot = probe(slots, shift, tag, at, 0)
                record = record_at(records, slot & INDEX, {width})
                if slot != 0 and same_key(key, stored_key(record)):
                    break
                if slot == 0:
                    slots[at] = tag | count
                    record = record_at(records, count, {width})
                    start_record(record, key, tag, loans)
                    count += 1
                    break
                at = next_place(at, shift)
            accumulate(record, row, rows, loans{values})
        first += BLOCK_ROWS
    control[COUNT], control[NEXT_ROW], control[ROWS_BEHIND] = count, first, behind
"""

# A place is -1 for a dropped row, CLAIMED and the row to follow, or a record: under its slot + 1 if it is new.
_CLAIM = """
def claim_slots(rows: int, replicas: int, places: Longs, {table}, {rows}{key_parameters}) -> None:
    for row in range(thread_index(), rows, thread_count()):
        place = -1
        pane = pane_of(times[row], every, inverse, cut) if is_set(keep, row) else 0
        if is_set(keep, row) and pane & gaps == 0:
            if pane < sealed:
                atomic_add(control, ROWS_BEHIND, 1)
            key = read_key(row, True, pane{keys})
            tag = key_tag(key, seed + (row & replicas - 1) * GOLDEN)
            at = first_place(tag, shift)
            while place < 0:
                at, slot = probe(slots, shift, tag, at, tag | CLAIMED | row)
                index = slot & INDEX
                if slot == 0:
                    index = atomic_add(control, COUNT, 1)
                    start_record(record_at(records, index, {width}), key, tag, loans)
                    place = at + 1 << 32 | index
                else:
                    if slot & CLAIMED:
                        other = read_key(index, True, pane_of(times[index], every, inverse, cut){keys})
                    else:
                        other = stored_key(record_at(records, index, {width}))
                    if same_key(key, other):
                        place = slot & (CLAIMED | INDEX)
                at = next_place(at, shift)
        places[row] = place
"""

_ADD = """
def add_rows(rows: int, places: Longs, slots: Longs, records: Longs, loans: Longs{value_parameters}) -> None:
    for row in range(thread_index(), rows, thread_count()):
        place = places[row]
        if place >= 0:
            if place & TAG:
                at = (place >> 32) - 1
                slots[at] = slots[at] & TAG | place & INDEX
            elif place & CLAIMED:
                place = places[place & INDEX]
            accumulate(record_at(records, place & INDEX, {width}), row, rows, loans{values})
"""

_FIND = """
def find_rows(
    rows: int, found: Longs, slots: Longs, shift: int, records: Longs, width: int, ahead: int, {rows}{key_parameters}
) -> None:
    for row in range(thread_index(), rows, thread_count()):
        index = -1
        if is_set(keep, row):
            key = read_key(row, True, pane_of(times[row] + ahead, every, inverse, cut){keys})
            tag = key_tag(key, seed)
            at, slot = probe(slots, shift, tag, first_place(tag, shift), 0)
            while slot != 0 and not same_key(key, stored_key(record_at(records, slot & INDEX, width))):
                at, slot = probe(slots, shift, tag, next_place(at, shift), 0)
            index = slot & INDEX if slot != 0 else -1
        found[row] = index
"""

_by_layout = functools.lru_cache(maxsize=256)
"""A lookup makes new tables of one layout, and to write their kernels' source would be much of its time."""


@_by_layout
def insert_kernels(layout: RecordLayout, merging: bool, on_gpu: bool) -> list[Kernel]:
    """Return `insert_rows` for the CPU, or `claim_slots` and `add_rows`. They take the partial form if `merging`."""
    keys = _key_columns(layout)
    values, body = _merge_body(layout) if merging else _update_body(layout)
    blanks = {
        "table": _TABLE,
        "rows": _ROWS,
        "width": layout.width,
        "keys": _more(keys),
        "values": _more(values),
        "key_parameters": _more(map(_parameter, keys)),
        "value_parameters": _more(map(_parameter, values)),
    }
    on_keys = _key_functions(layout, keys)
    accumulate = _function("accumulate", ["record", "row", "rows", "loans", *values], body or ["pass"])
    if on_gpu:
        claim, add = on_keys + _CLAIM.format(**blanks), accumulate + _ADD.format(**blanks)
        return [_kernel("claim_slots", claim), _kernel("add_rows", add)]
    return [_kernel("insert_rows", on_keys + accumulate + _INSERT.format(**blanks))]


@_by_layout
def find_kernel(layout: RecordLayout) -> Kernel:
    """Return the kernel that looks up keys. It depends only on the kinds of the keys."""
    keys = _key_columns(layout)
    find = _FIND.format(rows=_ROWS, keys=_more(keys), key_parameters=_more(map(_parameter, keys)))
    return _kernel("find_rows", _key_functions(RecordLayout(layout.keys, []), keys) + find)


@_by_layout
def partial_kernel(layout: RecordLayout) -> Kernel:
    return _reader("read_partials", "every: int, cut: int", layout.partial, layout.width)


@_by_layout
def result_kernel(layout: RecordLayout) -> Kernel:
    """`overflow` gets the least of `row * outputs + output` among the values that do not fit."""
    return _reader("read_results", "every_ms: int, size_ms: int, overflow: Longs", layout.results, layout.width)


def _key_columns(layout: RecordLayout) -> list[str]:
    return [name for index in range(len(layout.keys)) for name in (f"key{index}", f"key{index}_valid")]


def _key_functions(layout: RecordLayout, columns: list[str]) -> str:
    words = range(layout.key_end)
    cells = [word for word in words if word in layout.string_cells]

    key = ["pane", *["0"] * (layout.key_end - 1)]
    present = []
    for index, kind in enumerate(layout.key_kinds):
        # A dropped row's number does no harm, but its string may point anywhere.
        present.append(f"has{index} = {'kept and ' * (kind is Kind.STRING)}flag_at(key{index}_valid, row, key{index})")
        value = {Kind.STRING: "view_of({}, row)", Kind.FLOAT: "float_key({}[row])"}.get(kind or Kind.INT, "{}[row]")
        key[KEYS + index] = f"{value.format(f'key{index}')} if has{index} else 0"
        key[layout.null_word(index)] += f" | (0 if has{index} else {1 << index % NULL_BITS})"

    # Numba cannot build a long tuple across branches, so each word gets a name first.
    read = [*present, *(f"word{word} = {key[word]}" for word in words)]
    read.append(f"return {', '.join(f'word{word}' for word in words)}")

    hashed = ["hash = seed ^ key[PANE] ^ key[HEADER] << 32"]
    for word in words[KEYS:]:
        hashed.append(f"hash = fold(hash) ^ {f'hash_string(key[{word}], seed)' if word in cells else f'key[{word}]'}")

    differences = " | ".join(f"left[{word}] ^ right[{word}]" for word in words if word not in cells)
    same = " and ".join([f"{differences} == 0", *(f"same_string(left[{word}], right[{word}])" for word in cells)])
    stored = ", ".join(f"record[{word}]{' & NULLS' * (word == HEADER)}" for word in words)

    start = [f"record[{word}] = key[{word}]{' | tag' * (word == HEADER)}" for word in words]
    for placed in layout.inputs.values():
        for accumulator, at in placed.items():
            for word, initial in enumerate(accumulator.initial, at):
                start.append(f"record[{word}] = {'INT_MIN' if initial == INT_MIN else initial}")
    start += [f"record[{word}] = 0" for word in layout.spare]
    for word in cells:
        start += [f"if key[{word}] != 0:", f"    note_loan(loans, record, {word})"]

    return "".join(
        [
            _function("read_key", ["row", "kept", "pane", *columns], read),
            _function("key_tag", ["key", "seed"], [*hashed, "return tag_of(fold(fold(hash)))"]),
            _function("same_key", ["left", "right"], [f"return {same}"]),
            _function("stored_key", ["record"], [f"return {stored}"]),
            _function("start_record", ["record", "key", "tag", "loans"], start),
        ]
    )


def _update_body(layout: RecordLayout) -> tuple[list[str], list[str]]:
    columns = ["weights"] * layout.weighted
    body = ["weight = weights[row] if address_of(weights) != 0 else 1"] * layout.weighted
    for index, (column, placed) in enumerate(layout.inputs.items()):
        values = f"input{index}"
        updates = {at: (layout.weighted and each.weighted) or each.update for each, at in placed.items()}
        lines = [update.format(at=at, values=values) for at, update in updates.items()]
        if column is None:
            body += lines
        else:
            columns += [values, f"{values}_valid"]
            body += [f"if is_set({values}_valid, row):", *_indented(lines)]
    return columns, body


def _merge_body(layout: RecordLayout) -> tuple[list[str], list[str]]:
    """Weighted rows may change a sum and leave its count as it was, so there a count of 0 is no reason to skip."""
    columns: list[str] = []
    body = []
    for placed in layout.inputs.values():
        count = f"part{len(columns)}[row]"
        body += [] if layout.weighted else [f"if {count} != 0:"]
        for accumulator, at in placed.items():
            parts = [f"part{len(columns) + index}" for index in range(len(accumulator.parts))]
            columns += parts
            line = accumulator.merge.format(*parts, at=at, count=count)
            body += [line] if layout.weighted else _indented([line])
    return columns, body


def _reader(name: str, parameters: str, outputs: Sequence[OutputColumn], width: int) -> Kernel:
    columns, body = [], [f"record = record_at(records, indices[row], {width})"]
    for index, output in enumerate(outputs):
        out = f"out{index}"
        columns.append(out)
        body.append(f"put_string({out}, row, {output.read})" if output.is_string else f"{out}[row] = {output.read}")
        if output.valid:
            columns.append(f"{out}_valid")
            body.append(f"{out}_valid[row] = {output.valid}")
        if output.overflow:
            body += [f"if {output.overflow}:", f"    atomic_min(overflow, 0, row * {len(outputs)} + {index})"]
    head = (
        f"def {name}(rows: int, indices: Longs, records: Longs, {parameters}{_more(map(_parameter, columns))}) -> None:"
    )
    loop = ["for row in range(thread_index(), rows, thread_count()):", *_indented(body)]
    return _kernel(name, "\n".join([head, *_indented(loop), ""]))


@functools.lru_cache(maxsize=256)
def _kernel(name: str, source: str) -> Kernel:
    return generate(name, source, _NAMES)


def _function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n".join(["", "@inline", f"def {name}({', '.join(parameters)}):", *_indented(body), "", ""])


def _parameter(name: str) -> str:
    return f"{name}: {'Bytes' if name.endswith('_valid') else 'Longs'}"


def _more(items: Iterable[str]) -> str:
    return "".join(f", {item}" for item in items)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
