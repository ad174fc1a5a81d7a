"""The matcher's kernels. One thread takes each key.

A key has one attempt at a time: that which starts at its earliest pending row. No later match could be emitted before
that attempt is decided, since it might skip the later one. Once it is, the next attempt goes over the rows again. So a
key's state is just its pending rows, and all else is a cache.

An attempt follows every way in which the pattern can take its rows, in order of preference, and the first way to reach
the pattern's end is the match. A way is the variable that it is at, a count of rows for each variable, and the running
totals of the conditions.

A stretch is a run of rows in which a lone way stayed at one variable. A later attempt that comes to be in the same
state inside it jumps to its end, so the attempts that start in a long run do not each go over all of it.

Pending rows and ways lie in an arena that only grows. A key stops where the arena or the output is full, with nothing
half done, so the host can make room and launch again.
"""

from streamgpu.columns.column import WORD_BYTES
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    INT_MIN,
    Bytes,
    Longs,
    address_of,
    atomic_add,
    atomic_min,
    inline,
    longs_at,
    thread_count,
    thread_index,
)

NEVER = INT_MAX
MOST_WAYS = 1 << 10

# A table has these words, and then `VARIABLE_WORDS` for each variable.
VARIABLES, WAY_WORDS, ROW_WORDS, TIME_AT, SOURCE_AT, OFFSET_AT, SORTS_TIES = range(7)
WITHIN, FORGET, LATENESS, ROW_LIMIT, SKIP, SKIP_VARIABLE, HEADER_WORDS = range(7, 14)
KIND, LEAST, MOST, ENOUGH, SETTLED, WATCHED, TEST, STEADY, STRETCH, VARIABLE_WORDS = range(10)
"""A way is a match as soon as its count reaches `ENOUGH`, or if it has `SETTLED` when its time is up.

`WATCHED` has a bit for each variable whose rows this one's or a later one's condition reads. `TEST` is where a row's
record has the condition's result, or `ANY_ROW`, or the complement of where the generated test has its constants.

Once a way has been at the variable for `STEADY` rows, its future does not depend on where it started. `STRETCH` is
where a key's state has the variable's latest stretch.
"""
PLAIN, GREEDY, RELUCTANT, ABSENT = range(4)
PAST_LAST_ROW, TO_NEXT_ROW, TO_FIRST, TO_LAST = range(4)
ANY_ROW = 0

# A key's state. `HEAD`, `END` and `LIMIT` bound its pending rows and their room in the arena.
KNOWN, CLOCK, SOURCE, OFFSET, HEAD, END, LIMIT, DEADLINE, HAS_TIMER, _CAUSE = range(10)
"""`CLOCK` is the time of the key's latest row or timeout, and so of any match that is now decided."""
_CURSOR, _WAYS, _WAYS_AT, _ROOM, _HALF, _DROPPED, KEY_WORDS = range(10, 17)
"""The attempt has had `_CURSOR` rows. Its ways are in one of two halves of `_ROOM`, and the next go in the other."""
_FROM, _UNTIL, STRETCH_WORDS = range(3)
"""A stretch's bounds count all its key's rows, with the `_DROPPED` ones that are no longer pending."""

_AT, COUNTS = range(2)
"""A way's words. Its totals follow its counts."""
KEY, FIRST, TIME, CAUSE, ARRIVAL, MATCH_COUNTS = range(6)
"""A match's words. Its rows are in the arena from `FIRST`. `CAUSE` is the batch's row that decided it, or -1."""
USED, CAPACITY, MATCHES, MOST_MATCHES, UNFINISHED, ERROR = range(6)

# What a step gives, other than the address of the way that is a match.
_WAITS, _FAILS, _CRAMPED, TOO_MANY_WAYS, TOO_MANY_ROWS, SKIPS_NOWHERE, SKIPS_TO_START, FAULT = range(0, -8, -1)
"""A condition's fault is `FAULT` less its number, which is its variable above `FAULT_BITS` and a number from 1."""
FAULT_BITS, ERROR_BITS = 16, 24
"""`ERROR` has a row of the store, above the negated code."""


@inline
def _at(words: Longs, first: int) -> Longs:
    return longs_at(address_of(words) + WORD_BYTES * first)


@inline
def _variable(table: Longs, index: int) -> Longs:
    return _at(table, HEADER_WORDS + index * VARIABLE_WORDS)


@inline
def _rows_before(counts: Longs, variable: int) -> int:
    rows = 0
    for earlier in range(variable):
        rows += counts[earlier]
    return rows


@inline
def position_of(counts: Longs, variables: int, variable: int, from_first: int, offset: int) -> int:
    """Return which of a match's rows a `RowPlace` names, or -1 if it has none there."""
    start = _rows_before(counts, variable)
    rows = counts[variable] if variable >= 0 else _rows_before(counts, variables)
    if offset >= rows:
        return -1
    return start + offset if from_first else start + rows - 1 - offset


def test_row(variable: int, way: Longs, taken: Longs, rows: Longs, row: int, records: Longs, constants: Longs) -> int:
    """`conditions.py` puts generated code in its place, unless every condition's result is in the rows' records.

    That gives 1, 0 or a negated fault. `taken` has the counts with the row, and gets the totals with it.
    """
    return 1


@inline
def _allocate(control: Longs, words: int) -> int:
    at = atomic_add(control, USED, words)
    return at if at + words <= control[CAPACITY] else -1


@inline
def _copy(target: Longs, source: Longs, words: int) -> None:
    for word in range(words):
        target[word] = source[word]


def _is_repeat(way: Longs, ways: Longs, count: int, table: Longs) -> bool:
    """Whether a way that is preferred to this one has the same future."""
    index = way[_AT]
    variable = _variable(table, index)
    enough = variable[LEAST] if variable[MOST] == INT_MAX else INT_MAX
    for earlier in range(count):
        other, lead = _at(ways, earlier * table[WAY_WORDS]), 0
        same = other[_AT] == index and min(other[COUNTS + index], enough) == min(way[COUNTS + index], enough)
        for each in range(index + 1 if same else 0):
            if variable[WATCHED] >> each & 1 and (lead != 0 or way[COUNTS + each] != other[COUNTS + each]):
                same = False
            lead += way[COUNTS + each] - other[COUNTS + each]
        if same:
            return True
    return False


@inline
def _follow_stretch(key: Longs, way: Longs, table: Longs) -> None:
    """Take the attempt's only way to the end of the stretch that it is in, or note the stretch that it has made."""
    variable = _variable(table, way[_AT])
    steady_rows = key[_CURSOR] - _rows_before(_at(way, COUNTS), way[_AT]) - variable[STEADY]
    if steady_rows >= 0:
        stretch, at = _at(key, variable[STRETCH]), key[_DROPPED] + key[_CURSOR]
        if at > stretch[_UNTIL]:
            stretch[_FROM], stretch[_UNTIL] = at - steady_rows, at
        elif at >= stretch[_FROM]:
            key[_CURSOR] += stretch[_UNTIL] - at
            way[COUNTS + way[_AT]] += 0 if variable[KIND] == ABSENT else stretch[_UNTIL] - at


@inline
def step(key: Longs, arena: Longs, records: Longs, table: Longs, constants: Longs) -> int:
    """Give the attempt its next row."""
    if key[_ROOM] == 0:
        return _CRAMPED
    words, last, rows = table[WAY_WORDS], table[VARIABLES] - 1, _at(arena, key[HEAD])
    old = _at(arena, key[_WAYS_AT] + key[_HALF] * key[_ROOM] * words)
    new = _at(arena, key[_WAYS_AT] + (1 - key[_HALF]) * key[_ROOM] * words)
    if key[_CURSOR] == 0:
        key[_WAYS] = 1
        for word in range(words):
            old[word] = 0
    row, made = rows[key[_CURSOR]], 0
    for each in range(key[_WAYS]):
        way = _at(old, each * words)
        # Outwards go the variables that would rather take the row than pass it on, and on the way back the others.
        index, direction = way[_AT], 1
        while index >= way[_AT]:
            variable, count = _variable(table, index), way[COUNTS + index]
            kind, has_room = variable[KIND], count < variable[MOST]
            turns = direction > 0 and (count < variable[LEAST] or index == last)
            if (kind == RELUCTANT) == (direction < 0) and (has_room or kind == GREEDY):
                if made == key[_ROOM]:
                    return _CRAMPED
                taken, test, holds = _at(new, made * words), variable[TEST], 1
                if test > 0:
                    holds = records[row * table[ROW_WORDS] + test]
                if holds or kind == ABSENT:
                    _copy(taken, way, words)
                    taken[_AT], taken[COUNTS + index] = index, count + (kind != ABSENT)
                if test < 0:
                    holds = test_row(index, way, taken, rows, row, records, _at(constants, ~test))
                if holds < 0:
                    return FAULT - (index << FAULT_BITS | -holds)
                if (holds == 0 if kind == ABSENT else holds != 0) and has_room:
                    if count + 1 >= variable[ENOUGH]:
                        return address_of(taken)
                    if made == 0 or not _is_repeat(taken, new, made, table):
                        made += 1
                if kind == GREEDY and holds:
                    turns = True
                elif kind == GREEDY and index == last and count >= variable[LEAST]:
                    return address_of(way)
            if turns:
                direction = -1
            else:
                index += direction
    key[_WAYS], key[_HALF], key[_CURSOR] = made, 1 - key[_HALF], key[_CURSOR] + 1
    if made == 1:
        _follow_stretch(key, new, table)
    return _WAITS if made else _FAILS


@inline
def _settle(key: Longs, arena: Longs, table: Longs) -> int:
    """End the attempt, since its time is up."""
    for each in range(key[_WAYS]):
        way = _at(arena, key[_WAYS_AT] + (key[_HALF] * key[_ROOM] + each) * table[WAY_WORDS])
        if way[COUNTS + way[_AT]] >= _variable(table, way[_AT])[SETTLED]:
            return address_of(way)
    return _FAILS


def _widen(key: Longs, arena: Longs, table: Longs, control: Longs) -> bool:
    """Give the key room for more ways, if the arena has it."""
    words, room = table[WAY_WORDS], max(2 * key[_ROOM], 1)
    at = _allocate(control, 2 * room * words)
    if at >= 0:
        _copy(_at(arena, at), _at(arena, key[_WAYS_AT] + key[_HALF] * key[_ROOM] * words), key[_ROOM] * words)
        key[_WAYS_AT], key[_ROOM], key[_HALF] = at, room, 0
    return at >= 0


def _make_room(key: Longs, coming: int, arena: Longs, control: Longs) -> bool:
    """Move the key's pending rows to where more fit, if the arena has room. Matches may point to the old place."""
    pending = key[END] - key[HEAD]
    at = _allocate(control, 2 * pending + coming)
    if at >= 0:
        _copy(_at(arena, at), _at(arena, key[HEAD]), pending)
        key[HEAD], key[END], key[LIMIT] = at, at + pending, at + 2 * pending + coming
    return at >= 0


@inline
def _deadline(key: Longs, arena: Longs, records: Longs, table: Longs) -> int:
    deadline = NEVER
    if table[WITHIN] != NEVER:
        deadline = records[arena[key[HEAD]] * table[ROW_WORDS] + table[TIME_AT]] + table[WITHIN]
    if table[FORGET] != NEVER:
        deadline = min(deadline, records[arena[key[END] - 1] * table[ROW_WORDS] + table[TIME_AT]] + table[FORGET])
    return deadline


@inline
def _is_too_late(key: Longs, record: Longs, arrival: int, table: Longs) -> bool:
    time, source = record[table[TIME_AT]], record[table[SOURCE_AT]]
    if arrival - time >= table[LATENESS] or time != key[CLOCK]:
        return arrival - time >= table[LATENESS] or time < key[CLOCK]
    return source < key[SOURCE] if source != key[SOURCE] else record[table[OFFSET_AT]] < key[OFFSET]


@inline
def _rows_to_skip(counts: Longs, table: Longs) -> int:
    """Return how far after a match's first row the next attempt starts, or an error."""
    if table[SKIP] == PAST_LAST_ROW or table[SKIP] == TO_NEXT_ROW:
        return 1 if table[SKIP] == TO_NEXT_ROW else _rows_before(counts, table[VARIABLES])
    position = position_of(counts, table[VARIABLES], table[SKIP_VARIABLE], table[SKIP] == TO_FIRST, 0)
    return SKIPS_NOWHERE if position < 0 else SKIPS_TO_START if position == 0 else position


def match_rows(
    keys: int,
    ids: Longs,
    state: Longs,
    key_width: int,
    nexts: Longs,
    stops: Longs,
    order: Longs,
    first: int,
    arrivals: Longs,
    left_out: Bytes,
    horizon: int,
    latest: int,
    records: Longs,
    table: Longs,
    constants: Longs,
    arena: Longs,
    control: Longs,
    matches: Longs,
    timers: Longs,
) -> None:
    """Give each key its rows, from `nexts` up to `stops` in `order`, and then let time pass until `horizon`.

    The batch is in the store from `first`. An attempt with no deadline ends at `latest`, once the horizon is `NEVER`.
    `timers` gets the deadline of each key that needs a timer and has none. A deadline never gets earlier.
    """
    for segment in range(thread_index(), keys, thread_count()):
        key = _at(state, ids[segment] * key_width)
        at, stop, outcome, row = nexts[segment], stops[segment], _WAITS, 0
        if key[KNOWN] == 0:
            key[KNOWN], key[CLOCK] = 1, INT_MIN
        while outcome == _WAITS:
            pending = key[END] - key[HEAD]
            if key[_CURSOR] < pending:
                row, outcome = arena[key[HEAD] + key[_CURSOR]], step(key, arena, records, table, constants)
            else:
                now = arrivals[order[at]] if at < stop else horizon
                key[DEADLINE] = _deadline(key, arena, records, table) if pending else NEVER
                if pending and key[DEADLINE] <= now:
                    key[CLOCK] = max(key[CLOCK], latest if key[DEADLINE] == NEVER else key[DEADLINE])
                    key[SOURCE], key[_CAUSE] = INT_MIN, -1
                    row, outcome = arena[key[HEAD]], _settle(key, arena, table)
                elif at == stop:
                    break
                else:
                    row = first + order[at]
                    record = _at(records, row * table[ROW_WORDS])
                    time = record[table[TIME_AT]]
                    if time != now and _is_too_late(key, record, now, table):
                        left_out[order[at]] = 1
                    elif pending == table[ROW_LIMIT]:
                        outcome = TOO_MANY_ROWS
                    elif key[END] == key[LIMIT] and not _make_room(key, stop - at, arena, control):
                        outcome = _CRAMPED
                        break
                    else:
                        arena[key[END]] = row
                        key[END] += 1
                        key[_CAUSE] = order[at]
                        if time >= key[CLOCK]:  # A row that is loaded may be from before its key's last timeout.
                            key[CLOCK], key[OFFSET] = time, record[table[OFFSET_AT]]
                            key[SOURCE] = INT_MAX if table[SORTS_TIES] else record[table[SOURCE_AT]]
                    at += 1
            skipped = 1 if outcome == _FAILS else 0
            if outcome == _CRAMPED and key[_ROOM] >= MOST_WAYS:
                outcome = TOO_MANY_WAYS
            elif outcome == _CRAMPED and _widen(key, arena, table, control):
                outcome = _WAITS
            elif outcome > 0:
                counts = _at(longs_at(outcome), COUNTS)
                outcome = skipped = _rows_to_skip(counts, table)
                place = atomic_add(control, MATCHES, 1) if skipped > 0 else 0
                if place >= control[MOST_MATCHES]:
                    outcome, skipped = _CRAMPED, 0
                elif skipped > 0:
                    match, cause = _at(matches, place * (MATCH_COUNTS + table[VARIABLES])), key[_CAUSE]
                    match[KEY], match[FIRST], match[TIME], match[CAUSE] = ids[segment], key[HEAD], key[CLOCK], cause
                    match[ARRIVAL] = arrivals[cause] if cause >= 0 else key[CLOCK]
                    _copy(_at(match, MATCH_COUNTS), counts, table[VARIABLES])
            if skipped > 0:
                key[HEAD], key[_CURSOR], outcome = key[HEAD] + skipped, 0, _WAITS
                key[_DROPPED] += skipped
        nexts[segment] = at
        if outcome == _CRAMPED:
            atomic_add(control, UNFINISHED, 1)
        elif outcome != _WAITS:
            atomic_min(control, ERROR, (row << ERROR_BITS) - outcome)
        elif key[DEADLINE] != NEVER and key[HAS_TIMER] == 0:
            key[HAS_TIMER], timers[segment] = 1, key[DEADLINE]


@kernel
def list_pending(
    keys: int,
    ids: Longs,
    state: Longs,
    key_width: int,
    arena: Longs,
    least_clock: int,
    starts: Longs,
    counts: Longs,
    lives: Bytes,
) -> None:
    """Give the keys' pending rows as `Spans`. A key lives if it has any, or if its clock is not too old to matter."""
    for at in range(thread_index(), keys, thread_count()):
        key = _at(state, ids[at] * key_width)
        starts[at], counts[at] = address_of(_at(arena, key[HEAD])), key[END] - key[HEAD]
        lives[at] = (key[END] > key[HEAD]) | (key[CLOCK] >= least_clock)


@kernel
def move_pending(keys: int, state: Longs, key_width: int, offsets: Longs) -> None:
    """Point every key at its rows in a new arena. Its attempt starts over, and so comes to where it was."""
    for at in range(thread_index(), keys, thread_count()):
        key = _at(state, at * key_width)
        key[HEAD], key[END], key[LIMIT] = offsets[at], offsets[at + 1], offsets[at + 1]
        key[_CURSOR], key[_WAYS_AT], key[_ROOM], key[_HALF] = 0, 0, 0, 0


@kernel
def find_rows(
    count: int, matches: Longs, variables: int, arena: Longs, variable: int, from_first: int, offset: int, rows: Longs
) -> None:
    """Give the row that each match has at a `RowPlace`, or -1."""
    for at in range(thread_index(), count, thread_count()):
        match = _at(matches, at * (MATCH_COUNTS + variables))
        position = position_of(_at(match, MATCH_COUNTS), variables, variable, from_first, offset)
        rows[at] = arena[match[FIRST] + position] if position >= 0 else -1


@kernel
def measure_matches(count: int, matches: Longs, variables: int, lengths: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        lengths[at] = _rows_before(_at(matches, at * (MATCH_COUNTS + variables) + MATCH_COUNTS), variables)


@kernel
def classify_rows(
    count: int,
    owners: Longs,
    positions: Longs,
    matches: Longs,
    variables: int,
    arena: Longs,
    rows: Longs,
    takers: Longs,
) -> None:
    """For each pair of a match and a position in it, give the row and the variable that took it."""
    for at in range(thread_index(), count, thread_count()):
        match = _at(matches, owners[at] * (MATCH_COUNTS + variables))
        variable, end = 0, match[MATCH_COUNTS]
        while end <= positions[at]:
            variable += 1
            end += match[MATCH_COUNTS + variable]
        rows[at], takers[at] = arena[match[FIRST] + positions[at]], variable
