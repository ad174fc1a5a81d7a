"""The source of the kernels that add rows to a table on a GPU. `codegen` fills it in.

`claim_slots` finds each row's record, and `add_rows` then adds to it with atomics. It takes two launches, since a
record that is being written cannot be read before its launch ends. Between them each row has a place: -1 if it is
dropped; its record; `CLAIMED` and the row whose record it shares; or, if it made the record, that under its slot + 1.

Atomics on one address run one at a time. So where groups are few, `combine_rows` stands in for `add_rows`: a block adds
its rows to copies of their records in shared memory, and merges each copy once.
"""

from streamgpu.kernels.lang import BLOCK_THREADS, INT_MIN
from streamgpu.state.layout import RecordLayout

FEW_GROUPS = 256
_MOST_SHARED_WORDS = 3 << 10
_ROWS_PER_COPY = 32
_LEAST_SPAN, _MOST_SPAN = 512, 4096

# The row that brings a key is added here, to a draft of its record in shared memory if there is room for one. A warp
# takes its new records with one atomic, so they lie side by side, and it writes them together.
CLAIM = """
def claim_slots(rows: int, places: Longs, {table}, {rows}{key_parameters}{value_parameters}) -> None:
    drafts = longs_at(address_after(longs_at(shared({draft_bytes})), 8 * {draft_words} * WARP_THREADS * warp_index()))
    for first in range(thread_index() - lane_index(), rows, thread_count()):
        row, place, at, tag = first + lane_index(), -1, -1, 0
        kept = row < rows and is_set(keep, row)
        pane = pane_of(times[row], every, inverse, cut) if kept else 0
        if kept and pane & gaps == 0:
            if pane < sealed:
                atomic_add(control, ROWS_BEHIND, 1)
            key = read_key(row, True, pane{keys})
            tag = key_tag(key, seed)
            at = first_place(tag, shift)
            while True:
                at, slot = probe(slots, shift, tag, at, tag | CLAIMED | row)
                if slot == 0:
                    break
                index = slot & INDEX
                if slot & CLAIMED:
                    other = read_key(index, True, pane_of(times[index], every, inverse, cut){keys})
                else:
                    other = stored_key(aligned_record_at(records, index, {width}))
                if same_key(key, other):
                    place, at = slot & (CLAIMED | INDEX), -1
                    break
                at = next_place(at, shift)
        makers = ballot(ALL_LANES, at >= 0)
        if makers != 0:
            start = shuffle32(ALL_LANES, atomic_add(control, COUNT, count_ones(makers)) if lane_index() == 0 else 0, 0)
            if at >= 0:
                rank = rank_among(makers)
                record = {new_record}
                start_record(record, read_key(row, True, pane{keys}), tag, loans)
                accumulate(record, row, rows, loans{values})
                place = at + 1 << 32 | start + rank
            warp_barrier(ALL_LANES)
            for word in range(lane_index(), count_ones(makers) * {drafted_width}, WARP_THREADS):
                records[start * {width} + word] = drafts[word // {width} * {draft_words} + word % {width}]
            warp_barrier(ALL_LANES)
        if row < rows:
            places[row] = place
"""

_RECORD_OF = """
@inline
def record_of(row, places, slots):
    place = places[row]
    if below(place + 1, CLAIMED + 1):  # The last slot of the largest table also makes a place negative.
        return place
    if place & TAG == 0:
        return places[place & INDEX] & INDEX
    int32s_at(address_of(slots))[2 * shift_right(place, 32) - 2] = place & INDEX
    return -1
"""
"""The record that a row has yet to be added to, or -1. The row that made a record puts its index in its slot."""

_PARAMETERS = "rows: int, places: Longs, slots: Longs, records: Longs, loans: Longs{value_parameters}"

ADD = f"""{_RECORD_OF}
def add_rows({_PARAMETERS}) -> None:
    for row in range(thread_index(), rows, thread_count()):
        index = record_of(row, places, slots)
        if index >= 0:
            accumulate(record_at(records, index, {{width}}), row, rows, loans{{values}})
"""

# Records are numbered as they come, so the low bits of a few indices seldom meet. A row that loses goes to the table.
COMBINE = f"""{_RECORD_OF}
def combine_rows(span: int, {_PARAMETERS}) -> None:
    owners, copies = longs_at(shared({{owner_bytes}})), longs_at(shared({{copy_bytes}}))
    for first in range(block_index() * span, rows, block_count() * span):
        for entry in range(block_thread(), {{copies}}, BLOCK_THREADS):
            owners[entry] = -1
            start_copy(copy_at(copies, entry))
        barrier()
        for row in range(first + block_thread(), min(first + span, rows), BLOCK_THREADS):
            index = record_of(row, places, slots)
            if index >= 0:
                entry = index & {{copies}} - 1
                owner = atomic_load(owners, entry)
                if owner < 0:
                    owner = atomic_swap_if(owners, entry, -1, index)
                if (owner < 0) | (owner == index):
                    accumulate(copy_at(copies, entry), row, rows, loans{{values}})
                else:
                    accumulate(record_at(records, index, {{width}}), row, rows, loans{{values}})
        barrier()
        for entry in range(block_thread(), {{copies}}, BLOCK_THREADS):
            if owners[entry] >= 0:
                merge_copy(copy_at(copies, entry), record_at(records, owners[entry], {{width}}), loans)
"""


def claim_blanks(layout: RecordLayout) -> dict[str, object]:
    """A draft has an odd number of words, so that lanes use different banks. A loan needs its cell's true address."""
    words = layout.width | 1
    is_drafted = not layout.string_cells and words * BLOCK_THREADS <= _MOST_SHARED_WORDS
    draft, record = (
        f"longs_at(address_after(drafts, 8 * {words} * rank))",
        f"record_at(records, start + rank, {layout.width})",
    )
    return {
        "draft_words": words * is_drafted,
        "draft_bytes": 8 * words * BLOCK_THREADS if is_drafted else 8,
        "drafted_width": layout.width * is_drafted,
        "new_record": draft if is_drafted else record,
    }


def _copy_words(layout: RecordLayout) -> int:
    """A copy has only the accumulators."""
    return layout.spare.start - layout.key_end | 1


def copies(layout: RecordLayout) -> int:
    """Return how many records a block of `combine_rows` has room for: 0 if they cannot be combined."""
    accumulators = [each for placed in layout.inputs.values() for each in placed]
    if not accumulators or any(each.holds_string for each in accumulators):
        return 0
    return min(FEW_GROUPS, 1 << (_MOST_SHARED_WORDS // (_copy_words(layout) + 1)).bit_length() >> 1)


def combine_blanks(layout: RecordLayout) -> dict[str, object]:
    count = copies(layout)
    return {"copies": count, "owner_bytes": 8 * count, "copy_bytes": 8 * count * _copy_words(layout)}


def copy_functions(layout: RecordLayout) -> dict[str, tuple[list[str], list[str]]]:
    """Return the parameters and lines of the functions on copies. `merge_parts` adds one row of the partial form."""
    start = [
        f"record[{word}] = {'INT_MIN' if initial == INT_MIN else initial}"
        for placed in layout.inputs.values()
        for accumulator, at in placed.items()
        for word, initial in enumerate(accumulator.initial, at)
    ]
    parts = [f"part{at}" for at in range(len(layout.parts))]
    merge = [f"{name} = {part.read}" for name, part in zip(parts, layout.parts, strict=True)]
    merge.append(f"merge_parts(target, 0, 1, loans, {', '.join(f'({name},)' for name in parts)})")
    address = f"address_after(copies, 8 * ({_copy_words(layout)} * entry - {layout.key_end}))"
    return {
        "copy_at": (["copies", "entry"], [f"return longs_at({address})"]),
        "start_copy": (["record"], start),
        "merge_copy": (["record", "target", "loans"], merge),
    }


def combining_span(layout: RecordLayout, groups: int) -> int:
    """Return how many rows a block should combine, or 0. Longer spans need fewer atomics, but use fewer blocks."""
    if not 0 < groups <= copies(layout):
        return 0
    return min(max(_ROWS_PER_COPY * groups, _LEAST_SPAN), _MOST_SPAN)
