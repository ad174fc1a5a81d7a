"""Derives the key of a join's updating output from the keys of its inputs."""

from collections.abc import Mapping, Sequence

from streamgpu.expr.resolve import Typed
from streamgpu.operators.buffering.windowing import overlaps
from streamgpu.operators.join.base import makes_pairs
from streamgpu.operators.windows import END, START
from streamgpu.planner.changelog import keeps_keys_in_order, known_key
from streamgpu.planner.graph import Port
from streamgpu.planner.logical import EquiJoin, JoinKey, LookupJoin, UpdatingJoin


def derive_join_key(join: EquiJoin, inputs: Sequence[Port]) -> JoinKey | None:
    """Return None if two rows of the output may share every candidate for a key.

    A full join has none. Its two sides may each have a row whose key is null, and these would have the same nulls.
    """
    keys = [*map(known_key, inputs), None][:2]
    join_keys = [list(map(_column, side)) for side in (join.left_keys, join.right_keys)]
    is_unique = [key is not None and {*key} <= {*side} for key, side in zip(keys, join_keys, strict=True)]
    is_unique[1] |= isinstance(join, LookupJoin) and join.unique_keys
    if not makes_pairs(join.how) or (is_unique[1] and join.how in ("inner", "left")):
        sides = [0]
    else:
        sides = [1] if is_unique[0] and join.how in ("inner", "right") else [0, 1]
    if join.how == "full" or any(keys[side] is None for side in sides):
        return None
    repeats_rows = False
    if isinstance(join, UpdatingJoin) and (repeats_rows := overlaps(join.window)) and not join.adds_bounds:
        return None
    names = _output_names(join, join_keys)
    columns = [
        *(START, END) * repeats_rows,
        *(names[side].get(name, "") for side in sides for name in keys[side] or ()),
    ]
    if "" in columns:  # The join left it out, as equal to a field of the other side's.
        return None
    # All of a key's changes pass through one task if it includes the join keys, from a side that is never padded.
    whole = [side for side in (0, 1) if join.how != ("right", "left")[side]]
    pairs = zip(*join_keys, strict=True)
    has_one_task = all(any(names[side].get(pair[side] or "") in columns for side in whole) for pair in pairs)
    shown = inputs if makes_pairs(join.how) else inputs[:1]
    return JoinKey(tuple(dict.fromkeys(columns)), has_one_task and all(map(keeps_keys_in_order, shown)))


def _column(typed: Typed) -> str | None:
    return typed.path[0] if typed.path and len(typed.path) == 1 else None


def _output_names(join: EquiJoin, join_keys: Sequence[Sequence[str | None]]) -> list[dict[str, str]]:
    """Return, for each side, the output column that has each of its columns. A key may be there as its partner."""
    shown: Sequence[Mapping[str, Typed]] = join.left_columns, join.right_columns
    names = [{typed.path[0]: name for name, typed in side.items() if typed.path} for side in shown]
    for pair in zip(*join_keys, strict=True):
        for side in 0, 1:
            if (own := pair[side]) and (other := pair[1 - side]) in names[1 - side] and other:
                names[side].setdefault(own, names[1 - side][other])
    return names
