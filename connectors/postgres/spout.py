"""The spout that follows a PostgreSQL table's changes."""

import copy
import logging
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
from streamgpu.connectors.postgres.replication import Subscription, last_column_read, slot_name, slot_names
from streamgpu.connectors.postgres.tables import check_name, quote, table_name
from streamgpu.core.connector import InputOrigin, SchedulingTraits, TopologyContext
from streamgpu.core.errors import ConnectorError, suggest
from streamgpu.core.location import mistake
from streamgpu.core.spout import OLD_KEY, UNCHANGED, Changelog, Partition, Position
from streamgpu.core.time import Duration, parse_duration
from streamgpu.devices.cpu import CPU
from streamgpu.formats.base import Decoder, DecodingSpout
from streamgpu.formats.pgoutput.decoder import HOST_KERNELS, PgoutputDecoder, changelog_schema
from streamgpu.formats.pgoutput.values import is_readable

_PARTITION = "changes"
_BUFFER_BYTES = 16 << 20
_log = logging.getLogger("streamgpu")


class PostgresCdcSpout(DecodingSpout):
    """An updating spout of the rows of `table`: "name", "schema.name", or a (schema, name) pair.

    It takes a snapshot and then follows a replication slot of its own, exactly once. With no checkpoints the slot is
    temporary. No checkpoint holds half a transaction, even one that changes the tables of several spouts.

    `columns` names those to read: by default, all that the table had when the job first ran. `types` gives some of
    them another Arrow type. In those that `lossy` names, a value that its type cannot hold is rounded if it only has
    too many decimal places, and is otherwise null. `commit_time` names a column to add, with the time of each change.
    `publication` is one to use in place of its own. A server that is down is retried for `retry_for`.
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
        lossy: Sequence[str] = (),
        commit_time: str | None = None,
        publication: str | None = None,
        retry_for: Duration = "1m",
    ) -> None:
        self._options, name = connection_options(dsn, "PostgresCdcSpout"), table_name(table)
        for option, names in ("columns", () if columns is None else columns), ("lossy", lossy):
            if not (isinstance(names, list | tuple) and all(type(each) is str for each in names)):
                raise mistake(f"{option}={names!r} must be a list of names.")
        if not isinstance(types or {}, Mapping):
            raise mistake(f"types={types!r} must map the names of columns to pyarrow types.")
        if publication is not None:
            check_name(publication, "publication")
        self._publication = publication
        self._retry_us = parse_duration(retry_for, "retry_for")
        with closing(Database(self._options, f"read Postgres table {quote(*name)}", self._retry_us)) as database:
            self.transaction_log = database.transact(log_name)
            self._table, self._columns = database.transact(
                lambda cursor: _describe(cursor, name, columns, types or {}, lossy)
            )
            self._slots = database.transact(slot_names) if columns is None else []
        self._lossy, self._commit_time, key = frozenset(lossy), commit_time, self._table.key
        self._refusal_to_begin: str | None = None
        """Set if it leaves out columns for the sake of an earlier run, and so must go on from that run."""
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

    def for_topology(self, topology: str, name: str) -> "PostgresCdcSpout":
        """Leave out the columns that were added after the job's snapshot, so that a restart builds the same job."""
        if (earlier := last_column_read(self._slots, topology, name, self._table)) is None:
            return self
        (last, slot), table = earlier, self._table
        kept = [each for each, column in table.columns.items() if column.number <= last or each in table.key]
        if not (added := ", ".join(quote(each) for each in table.columns if each not in kept)):
            return self
        gained = f'Postgres table {table} has gained {added} since spout "{name}" of "{topology}" took its snapshot'
        _log.warning("%s. The spout keeps the columns that it had, unless columns= names others.", gained)
        spout = copy.copy(self)
        spout._table, spout._columns = table.only(kept), pa.schema(map(self._columns.field, kept))
        spout.schema = changelog_schema(spout._columns, table.key, self._commit_time)
        spout._refusal_to_begin = (
            f"{gained}, and this run is to take another. Say which columns it reads with columns=. Or, if the earlier "
            f'job will not run again, drop the replication slot and the publication that are named "{slot}".'
        )
        return spout

    def partitions(self) -> Sequence[str]:
        return [_PARTITION]

    def set_topology_context(self, context: TopologyContext) -> None:
        self._context = context

    def open(self, partition: str, position: Position | None) -> Partition:
        if position is None and self._refusal_to_begin is not None:
            raise ConnectorError(self._refusal_to_begin)
        CPU.prepare([receive_copy_data, *HOST_KERNELS])
        context, table, slot, place = self._context, self._table, None, 0
        if context is not None and context.checkpointed:
            slot = (position or {}).get("slot") or slot_name(context.topology, context.name, table)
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
        return PgoutputDecoder(str(self._table), self._columns, self._table.key, wanted, self._lossy)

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
    cursor: Cursor,
    name: Sequence[str],
    columns: Sequence[str] | None,
    types: Mapping[str, pa.DataType],
    lossy: Sequence[str],
) -> tuple[SourceTable, pa.Schema]:
    """Return the table, with only the columns to read, and their schema. The key is always read."""
    table = SourceTable.read(cursor, name)
    for column in (*(columns or ()), *types, *lossy):
        if column not in table.columns:
            raise mistake(
                f'Postgres table {table} has no column "{column}" that it logs. {suggest(str(column), table.columns)}'
                f"They are {', '.join(table.columns)}."
            )
    for column in set(lossy).intersection(table.key):
        raise mistake(f'lossy= has "{column}", which is in the key, so two rows could become one. Use types=.')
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
