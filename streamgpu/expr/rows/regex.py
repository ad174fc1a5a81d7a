"""Runs a program of `expr.regex` on each row's text, by backtracking, so that it finds the match that RE2 would.

Backtracking can take very long, so each row has a budget that is linear in its length. RE2 decides the rest.
"""

from streamgpu.columns.column import is_set
from streamgpu.expr.rows.text import starts_char
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    SCRATCH_BYTES,
    Bytes,
    Longs,
    address_of,
    atomic_add,
    bytes_at,
    inline,
    longs_at,
    scratch,
    thread_count,
    thread_index,
)

# A step is one of these, and then its operands.
CHAR, GREEDY, LAZY, SAVE, BRANCH, JUMP, START, END, MATCH = range(9)
"""CHAR: a byte. GREEDY, LAZY: where its class is, and the least and the most characters. SAVE: a slot, which for group
n is 2n at its start and 2n + 1 at its end. BRANCH: how far ahead the second choice is. JUMP: how far ahead to go.
The first step also says where the class is of the bytes with which a match can begin, after the text's start."""
STEP_WORDS = 4
_CHOICE_WORDS = 2
MOST_CHOICES = SCRATCH_BYTES // (8 * _CHOICE_WORDS)
_NO_MATCH, _MATCHED, _UNDECIDED = range(3)
_BUDGET, _BUDGET_PER_BYTE = 512, 16
_PLACE_BITS = 48
_PLACE = (1 << _PLACE_BITS) - 1


@inline
def _skip(text: Bytes, at: int, end: int, members: Bytes, count: int) -> tuple[int, int]:
    """Pass over at most `count` characters of a class. Return where that ends, and how many are wanting."""
    while count > 0 and at < end and members[text[at]] != 0:
        at, count = at + 1, count - 1
        while at < end and not starts_char(text, at):
            at += 1
    return at, count


@inline
def _search(program: Longs, anchored: int, text: Bytes, end: int, spans: Longs, stride: int, choices: Longs) -> int:
    """Each choice is its step above the place that it reached, and the least place that it can go back to."""
    step, at, start, depth, budget = 0, 0, 0, 0, _BUDGET + _BUDGET_PER_BYTE * end
    while True:
        op, operand, passes = program[step], program[step + 1], True
        if op == CHAR:
            passes = at < end and text[at] == operand
            at += 1
        elif op == SAVE:
            spans[(operand >> 1) * stride + (operand & 1)] = at
        elif op <= LAZY:
            members, least, most = bytes_at(address_of(program) + operand), program[step + 2], program[step + 3]
            at, wanting = _skip(text, at, end, members, least)
            passes, floor = wanting == 0, at
            if passes and op == GREEDY and most == INT_MAX:
                while at < end and members[text[at]] != 0:
                    at += 1
            elif passes and op == GREEDY:
                at = _skip(text, at, end, members, most - least)[0]
            budget -= at - floor + least
            if passes and (op == LAZY or at > floor):
                choices[depth], choices[depth + 1], depth = step << _PLACE_BITS | at, floor, depth + _CHOICE_WORDS
        elif op == BRANCH:
            choices[depth], depth = step << _PLACE_BITS | at, depth + _CHOICE_WORDS
        elif op == JUMP:
            step += STEP_WORDS * (operand - 1)
        elif op == MATCH:
            return _MATCHED
        else:
            passes = at == (0 if op == START else end)
        while not passes:
            failed = step
            if depth == 0:
                if anchored or start == end:
                    return _NO_MATCH
                start, firsts = start + 1, bytes_at(address_of(program) + program[2])
                while start < end and firsts[text[start]] == 0:
                    start += 1
                step, at, passes = -STEP_WORDS, start, True
            else:
                depth -= _CHOICE_WORDS
                step, at = choices[depth] >> _PLACE_BITS, choices[depth] & _PLACE
                op, operand = program[step], program[step + 1]
                if op == BRANCH:
                    passes = True
                elif op == LAZY:
                    at, wanting = _skip(text, at, end, bytes_at(address_of(program) + operand), 1)
                    passes = wanting == 0
                elif at > choices[depth + 1]:
                    at, passes = at - 1, True
                    while at > choices[depth + 1] and not starts_char(text, at):
                        at -= 1
                if passes and op != BRANCH:
                    choices[depth], depth = step << _PLACE_BITS | at, depth + _CHOICE_WORDS
            for undone in range(step + STEP_WORDS, failed, STEP_WORDS):  # Steps only go forward.
                if program[undone] == SAVE:
                    spans[(program[undone + 1] >> 1) * stride + (program[undone + 1] & 1)] = -1
            budget -= 1 + (failed - step >> 2)
            if budget < 0:
                return _UNDECIDED
            if step >= 0 and program[step] == BRANCH:
                step += STEP_WORDS * (program[step + 1] - 1)
        step += STEP_WORDS


@inline
def _is_ascii(text: Bytes, length: int) -> bool:
    bits = 0
    for at in range(length):
        bits |= text[at]
    return bits < 128


@kernel
def find_groups(
    rows: int,
    keep: Bytes,
    texts: Longs,
    valid: Bytes,
    program: Longs,
    anchored: int,
    ascii_only: int,
    groups: int,
    views: Longs,
    found: Bytes,
    undecided: Longs,
) -> None:
    """`views` and `found` have a column for each group. `undecided` is a count, then the rows that are left to RE2."""
    choices = longs_at(address_of(scratch()))
    for row in range(thread_index(), rows, thread_count()):
        spans, stride, result = longs_at(address_of(views) + 16 * row), 2 * rows, _NO_MATCH
        for group in range(groups):
            spans[group * stride] = spans[group * stride + 1] = -1
        if is_set(keep, row) and is_set(valid, row):
            text, length, result = bytes_at(texts[2 * row]), texts[2 * row + 1], _UNDECIDED
            if not ascii_only or _is_ascii(text, length):
                result = _search(program, anchored, text, length, spans, stride, choices)
        if result == _UNDECIDED:
            undecided[1 + atomic_add(undecided, 0, 1)] = row
        for group in range(groups):
            first, last = spans[group * stride], spans[group * stride + 1]
            found[group * rows + row] = (result == _MATCHED) & (last >= 0)
            spans[group * stride], spans[group * stride + 1] = texts[2 * row] + first, last - first


@kernel
def put_groups(
    count: int, chosen: Longs, groups: int, spans: Longs, rows: int, texts: Longs, views: Longs, found: Bytes
) -> None:
    """`spans` has an offset and a length, or -1 for null, for each group of each chosen row."""
    for at in range(thread_index(), count * groups, thread_count()):
        row = chosen[at % count]
        place = at // count * rows + row
        found[place] = spans[2 * at + 1] >= 0
        views[2 * place], views[2 * place + 1] = texts[2 * row] + spans[2 * at], spans[2 * at + 1]
