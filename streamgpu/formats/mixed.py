"""Decodes a chunk in which messages of several writers' schemas are mixed, and keeps them in order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Rows
from streamgpu.formats.messages import ABSENT, MessageDecoder, Messages, Values, spread
from streamgpu.formats.rejects import Rejects


def decode_by_writer(
    messages: Messages,
    parts: Sequence[tuple[Rows, MessageDecoder]],
    wanted: pa.Schema,
    rejects: Rejects,
    stream: DeviceStream,
    if_blank: str | None = None,
) -> Values:
    """`parts` has the good rows of each writer, and its decoder. Several parts are merged on the host.

    A message that its decoder skips is skipped, or else rejected for the reason `if_blank`.
    """

    def take_over(values: Values, rows: Rows) -> None:
        rejects.add(rows[values.bad_rows], values.reasons)
        dropped = np.delete(rows, values.kept_rows(stream))
        if if_blank is None:
            rejects.skip(dropped)
        else:
            rejects.add(dropped[rejects.good[dropped]], if_blank)

    if len(parts) == 1:
        values = parts[0][1].decode(replace(messages, lengths=np.where(rejects.good, messages.lengths, ABSENT)), stream)
        if values.batch.keep is not None:
            take_over(values, np.arange(len(messages)))
        return Values.of(values.batch.columns, rejects, stream)
    kept, batches = [np.empty(0, np.int64)], []
    for rows, decoder in parts:
        take_over(values := decoder.decode(messages.take(rows), stream), rows)
        kept.append(rows[rejects.good[rows]])
        batches.append(values.batch.to_arrow(stream))
    places = np.concatenate(kept)
    order = np.argsort(places, kind="stable")
    columns: dict[str, Column] = {}
    for field in wanted:
        array = pa.chunked_array([batch[field.name] for batch in batches], field.type).combine_chunks()
        columns[field.name] = ArrowColumn(spread(array.take(order), places[order], len(messages)))
    return Values.of(columns, rejects, stream)
