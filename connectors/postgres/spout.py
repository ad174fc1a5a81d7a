"""The spout that follows a PostgreSQL table's changes."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.connectors.postgres.catalog import SourceTable, arrow_type, log_name
from streamgpu.connectors.postgres.copy_reader import receive_copy_data
from streamgpu.connectors.postgres.database import Cursor, Database, connection_options
from streamgpu.connectors.postgres.partition import CdcPartition
from streamgpu.connectors.postgres.replication import Subscription, slot_name
from streamgpu.connectors.postgres.tables import check_name, quote, table_name
from streamgpu.core.connector import InputOrigin, SchedulingTraits, TopologyContext
from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.core.spout import OLD_KEY, UNCHANGED, Changelog, Partition, Position
from streamgpu.core.time import Duration, parse_duration
from streamgpu.devices.cpu import CPU
from streamgpu.formats.base import Decoder, DecodingSpout
from streamgpu.formats.pgoutput.decoder import HOST_KERNELS, PgoutputDecoder, changelog_schema
from streamgpu.formats.pgoutput.values import is_readable

_PARTITION = "changes"
_BUFFER_BYTES = 16 << 20


class PostgresCdcSpout(DecodingSpout):
    """An updating spout of the rows of `table`: "name", "schema.name", or a (schema, name) pair.

    It takes a snapshot and then follows a replication slot of its own, exactly once. With no checkpoints the slot is
    temporary. No checkpoint holds half a transaction, even one that changes the tables of several spouts.

    `columns` names those to read, and `types` gives some of them another Arrow type. `commit_time` names a column to
    add, with the time of each change. `publication` is one to use in place of its own. A server that is down is
    retried for `retry_for`.
    """

    partitioned_by_key = True
    scheduling_traits = SchedulingTraits(splittable=False)

    def __init__(
        self,
        dsn: str,
        table: str | tuple[str, str],
        *,
        columns: Sequence[str] | None = None,
        types: Mapping[str, pa.DataType] | None = None,
        commit_time: str | None = None,
        publication: str | None = None,
        retry_for: Duration = "1m",
    ) -> None:
        self._options, name = connection_options(dsn, "PostgresCdcSpout"), table_name(table)
        if columns is not None and not (isinstance(columns, list | tuple) and all(type(c) is str for c in columns)):
            raise mistake(f"columns={columns!r} must be a list of names.")
        if not isinstance(types or {}, Mapping):
            raise mistake(f"types={types!r} must map the names of columns to pyarrow types.")
        if publication is not None:
            check_name(publication, "publication")
        self._publication = publication
        self._retry_us = parse_duration(retry_for, "retry_for")
        with closing(Database(self._options, f"read Postgres table {quote(*name)}", self._retry_us)) as database:
            self.transaction_log = database.transact(log_name)
            self._table, self._columns = database.transact(lambda cursor: _describe(cursor, name, columns, types or {}))
        key = self._table.key
        if commit_time is not None:
            self._check_commit_time(commit_time)
        self.schema = changelog_schema(self._columns, key, commit_time)
        self.changelog = Changelog(key, truncates=True, partial=bool(key))
        self._context: TopologyContext | None = None
        self._partitions = weakref.WeakValueDictionary[str, CdcPartition]()
        """Those that have been opened, by their slots."""

    def __repr__(self) -> str:
        return f"PostgresCdcSpout({'.'.join(self._table.name)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_partitions"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _partitions=weakref.WeakValueDictionary())

    def partitions(self) -> Sequence[str]:
        return [_PARTITION]

    def set_topology_context(self, context: TopologyContext) -> None:
        self._context = context

    def open(self, partition: str, position: Position | None) -> Partition:
        CPU.prepare([receive_copy_data, *HOST_KERNELS])
        context, table, slot, place = self._context, self._table, None, 0
        if context is not None and context.checkpointed:
            slot = (position or {}).get("slot") or slot_name(context.topology, context.name)
            if position and (place := position.get("lsn", 0)):
                table = table.as_stored(position["table"])
        buffer_bytes = min(context.buffer_bytes, _BUFFER_BYTES) if context else _BUFFER_BYTES
        opened = CdcPartition(
            Subscription(self._options, table, slot, self._publication), place, buffer_bytes, self._retry_us
        )
        if slot is not None:
            self._partitions[slot] = opened
        return opened

    def committed(self, topology: str, positions: Mapping[str, Position]) -> None:
        for position in positions.values():
            if position.get("lsn") and (opened := self._partitions.get(position["slot"])) is not None:
                opened.acknowledge(position["lsn"])

    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        return PgoutputDecoder(str(self._table), self._columns, self._table.key, wanted)

    def input_origins(self, topology: str) -> Sequence[InputOrigin]:
        """One server has many addresses, so the table's name alone counts."""
        return [InputOrigin(("postgres", *self._table.name))]

    def _check_commit_time(self, name: Any) -> None:
        if not isinstance(name, str) or name in ("", OP, UNCHANGED, OLD_KEY, *self._columns.names):
            raise mistake(f"commit_time={name!r} must be the name of a new column.")
        if not self._table.key:
            raise mistake(
                f"commit_time= needs a primary key, which Postgres table {self._table} lacks. Without one, a deleted "
                "row is known by all its values, and Postgres does not log when it was written."
            )


def _describe(
    cursor: Cursor, name: Sequence[str], columns: Sequence[str] | None, types: Mapping[str, pa.DataType]
) -> tuple[SourceTable, pa.Schema]:
    """Return the table, with only the columns to read, and their schema. The key is always read."""
    table = SourceTable.read(cursor, name)
    for column in (*(columns or ()), *types):
        if column not in table.columns:
            raise mistake(
                f'Postgres table {table} has no column "{column}" that it logs. {suggest(str(column), table.columns)}'
                f"They are {', '.join(table.columns)}."
            )
    if columns is not None:
        table = table.only([*(column for column in table.key if column not in columns), *columns])
    if not table.columns:
        raise mistake(f"There is no column to read from Postgres table {table}.")
    for column in table.columns.keys() & {OP, UNCHANGED, OLD_KEY}:
        raise mistake(
            f'Postgres table {table} has a column "{column}", as a changelog does. Leave it out with columns=.'
        )
    for column, type in types.items():
        if not (isinstance(type, pa.DataType) and is_readable(type)):
            raise mistake(
                f'types= gives "{column}" the type {type}. It takes booleans, numbers, decimals, strings, binary, '
                'date32, time64("us"), timestamps, and lists of those.'
            )
    own = {name: arrow_type(cursor, column.type, column.modifier) for name, column in table.columns.items()}
    return table, pa.schema((name, types.get(name, type)) for name, type in own.items())
