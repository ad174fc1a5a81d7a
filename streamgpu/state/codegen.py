"""Writes the kernels of a table's layout. They depend on kinds and functions, never on names, widths or durations.

A key is a tuple like the start of a record: the pane, the null marks, then a word for each value (0 for null).
Both machines call the same functions on keys and records. Only the loops around them differ.
"""

import functools
from collections.abc import Iterable, Sequence

from streamgpu.columns.column import WORD_BYTES, Kind, flag_at, is_set
from streamgpu.core.time import MILLISECOND_US
from streamgpu.kernels.kernel import Kernel, generate
from streamgpu.kernels.lang import INT_MIN
from streamgpu.primitives import block
from streamgpu.state import arithmetic, gpu_insert, hashing, panes, records, slots, strings
from streamgpu.state.accumulators import COUNT
from streamgpu.state.layout import NULL_BITS, OutputColumn, RecordLayout
from streamgpu.state.records import HEADER, KEYS

_MODULES = arithmetic, block, hashing, panes, records, slots, strings
_NAMES = {name: value for module in _MODULES for name, value in vars(module).items()}
_NAMES |= {"flag_at": flag_at, "is_set": is_set, "MILLISECOND_US": MILLISECOND_US}

_TABLE = "control: Longs, slots: Longs, shift: int, records: Longs, loans: Longs"
_ROWS = "seed: int, every: int, inverse: int, cut: int, gaps: int, sealed: int, keep: Bytes, times: Longs"

# Separate passes over a block let the hashing vectorise and the cache misses overlap, with no branch on `keep`. Blocks
# are hashed one ahead, so that the next block's slots are fetched while this one's rows are added. `found` may be None.
_INSERT = """
def insert_rows(
    first: int, rows: int, capacity: int, found: Longs, {table}, {rows}{key_parameters}{value_parameters}
) -> None:
    picked, likely = longs_at(address_of(scratch())), longs_at(address_of(scratch()))
    places = longs_at(address_of(scratch()))
    panes, next_panes = longs_at(address_of(scratch())), longs_at(address_of(scratch()))
    tags, next_tags = longs_at(address_of(scratch())), longs_at(address_of(scratch()))
    count, behind, size = control[COUNT], 0, 0
    while first < rows and count + BLOCK_ROWS <= capacity:
        taken = 0
        for item in range(size):
            picked[taken] = item
            taken += tags[item] != 0
        for pick in range(taken):
            places[pick] = likely_place(slots, shift, tags[picked[pick]])
            likely[pick] = address_of(record_at(records, slots[places[pick]] & INDEX, {width}))
            prefetch(likely[pick])
            prefetch(likely[pick] + 8 * {width} - 1)
        following, next_size = first + size, min(BLOCK_ROWS, rows - first - size)
        panes_of(times, following, next_size, every, inverse, cut, next_panes)
        for item in range(next_size):
            row, pane = following + item, next_panes[item]
            kept = flag_at(keep, row, times) & (pane & gaps == 0)
            behind += kept & (pane < sealed)
            fetch_texts(min(row + BLOCK_ROWS, rows - 1){keys})
            next_tags[item] = key_tag(read_key(row, kept, pane{keys}), seed) * kept
        if count > CACHED_RECORDS:
            fetch_strings(likely, taken, count > control[COUNT])
        for item in range(taken, next_size):
            prefetch(address_of(slots) + 8 * first_place(next_tags[item], shift))
        for pick in range(taken):
            if pick < next_size:
                prefetch(address_of(slots) + 8 * first_place(next_tags[pick], shift))
            item = picked[pick]
            row, tag = first + item, tags[item]
            fetch_inputs(row + 3 * BLOCK_ROWS, times{columns})
            key = read_key(row, True, panes[item]{keys})
            at = places[pick]
            while True:
                at, slot = probe(slots, shift, tag, at, 0)
                record = record_at(records, slot & INDEX, {width})
                if slot != 0 and same_key(key, stored_key(record)):
                    break
                if slot == 0:
                    slot = slots[at] = tag | count
                    record = record_at(records, count, {width})
                    start_record(record, key, tag, loans)
                    prefetch(address_of(record) + NEW_RECORD_BYTES_AHEAD)
                    count += 1
                    break
                at = next_place(at, shift)
            accumulate(record, row, rows, loans{values})
            if address_of(found) != 0:
                found[row] = slot & INDEX
        first, size = following, next_size
        panes, next_panes, tags, next_tags = next_panes, panes, next_tags, tags
    control[COUNT], control[NEXT_ROW], control[ROWS_BEHIND] = count, first, behind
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

_READS_AHEAD = 12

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
        claim = on_keys + accumulate
        claim += gpu_insert.CLAIM.format(**blanks, **gpu_insert.claim_blanks(layout))
        add = accumulate + gpu_insert.ADD.format(**blanks)
        return [_kernel("claim_slots", claim), _kernel("add_rows", add)]
    columns = [name for name in (*keys, *values) if not name.endswith("_valid")]
    blanks["columns"] = _more(columns)
    return [_kernel("insert_rows", on_keys + _fetches(layout, columns) + accumulate + _INSERT.format(**blanks))]


@_by_layout
def find_kernel(layout: RecordLayout) -> Kernel:
    """Return the kernel that looks up keys. It depends only on the kinds of the keys."""
    keys = _key_columns(layout)
    find = _FIND.format(rows=_ROWS, keys=_more(keys), key_parameters=_more(map(_parameter, keys)))
    return _kernel("find_rows", _key_functions(RecordLayout(layout.keys, []), keys) + find)


@_by_layout
def combine_kernel(layout: RecordLayout, merging: bool) -> Kernel:
    """Return what a GPU launches in place of `add_rows` where groups are few."""
    (parts, merge), (values, body) = _merge_body(layout), _merge_body(layout) if merging else _update_body(layout)
    functions = gpu_insert.copy_functions(layout) | {
        "accumulate": (["record", "row", "rows", "loans", *values], body),
        "merge_parts": (["record", "row", "rows", "loans", *parts], merge),
    }
    blanks = {"width": layout.width, "values": _more(values), "value_parameters": _more(map(_parameter, values))}
    source = gpu_insert.COMBINE.format(**blanks, **gpu_insert.combine_blanks(layout))
    return _kernel("combine_rows", "".join(_function(name, *each) for name, each in functions.items()) + source)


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


def _fetches(layout: RecordLayout, columns: list[str]) -> str:
    """Write the functions that prefetch a row's words, the bytes of its key's strings, and those of some records."""
    views = [f"key{index}" for index, kind in enumerate(layout.key_kinds) if kind is Kind.STRING]
    inputs = [
        f"prefetch(address_of({name}) + {strings.VIEW_BYTES if name in views else WORD_BYTES} * row)"
        for name in ("times", *columns)
    ]
    cells = [
        line
        for fetch, count in (("fetch_string", "count"), ("fetch_borrowed", "count * any_new"))
        for word in layout.string_cells
        if word < layout.key_end
        for line in (f"for at in range({count}):", f"    {fetch}(longs_at(records[at])[{word}])")
    ]
    texts = [f"prefetch({name}[2 * row]{end})" for name in views for end in ("", f" + {name}[2 * row + 1]")]
    return "".join(
        [
            _function("fetch_inputs", ["row", "times", *columns], inputs),
            _function("fetch_texts", ["row", *_key_columns(layout)], texts or ["pass"]),
            _function("fetch_strings", ["records", "count", "any_new"], cells or ["pass"]),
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
        elif column in layout.counts_nulls:
            columns += [values, f"{values}_valid"]
            body += [f"if is_set({values}_valid, row):", *_indented(lines[1:]), "else:", *_indented(lines[:1])]
        else:
            columns += [values, f"{values}_valid"]
            body += [f"if is_set({values}_valid, row):", *_indented(lines)]
    return columns, body


def _merge_body(layout: RecordLayout) -> tuple[list[str], list[str]]:
    """Weighted rows may change a sum and leave its count as it was, so there a count of 0 is no reason to skip."""
    columns: list[str] = []
    body = []
    for column, placed in layout.inputs.items():
        count = f"part{len(columns)}[row]"
        if column in layout.counts_nulls:
            nulls = f"part{layout.rows_part}[row] - {count}"
            body += [f"if {nulls} != 0:", f"    atomic_add(record, {placed[COUNT]}, {nulls})"]
        body += [] if layout.weighted else [f"if {count} != 0:"]
        for accumulator, at in placed.items():
            parts = [f"part{len(columns) + index}" for index in range(len(accumulator.parts))]
            columns += parts
            if column in layout.counts_nulls and accumulator is COUNT:
                continue
            line = accumulator.merge.format(*parts, at=at, count=count)
            body += [line] if layout.weighted else _indented([line])
    return columns, body


def _reader(name: str, parameters: str, outputs: Sequence[OutputColumn], width: int) -> Kernel:
    columns, body, writes = [], [f"record = aligned_record_at(records, indices[row], {width})"], []
    for index, output in enumerate(outputs):
        out = f"out{index}"
        columns.append(out)
        body.append(f"value{index} = {output.read}")
        writes.append(f"put_string({out}, row, value{index})" if output.is_string else f"{out}[row] = value{index}")
        if output.valid:
            columns.append(f"{out}_valid")
            body.append(f"has{index} = {output.valid}")
            writes.append(f"{out}_valid[row] = has{index}")
        if output.overflow:
            body.append(f"overflows{index} = {output.overflow}")
            writes += [f"if overflows{index}:", f"    atomic_min(overflow, 0, row * {len(outputs)} + {index})"]
        # After a write, the compiler must load the record's words again. Too many reads ahead would fill the registers.
        if (index + 1) % _READS_AHEAD == 0 or index + 1 == len(outputs):
            body, writes = body + writes, []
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
