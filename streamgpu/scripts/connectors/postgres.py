"""The connectors 'jdbc', which reads and writes a table in Postgres, and 'postgres-cdc', which follows one."""

from collections.abc import Mapping
from datetime import timedelta
from urllib.parse import parse_qsl, unquote, urlsplit

import pyarrow as pa

from streamgpu import connectors
from streamgpu.core.masking import remember_secret
from streamgpu.core.sink import Sink
from streamgpu.expr.api import col, lit
from streamgpu.expr.types import TEMPORAL, Family, family_of
from streamgpu.scripts.connectors.base import TableConnector, TableSource, metadata_column
from streamgpu.scripts.options import KnownOptions

_KEPT_FOR = "lookup.partial-cache.expire-after-write", "lookup.cache.ttl"
_JDBC = KnownOptions(
    used=("url", "table-name", "username", "password", "sink.create-table", *_KEPT_FOR),
    tuning=(
        "driver",
        "sink.buffer-flush.*",
        "sink.max-retries",
        "connection.max-retry-timeout",
        "lookup.*",
        "scan.fetch-size",
        "scan.auto-commit",
    ),
    refused={"scan.partition.*": "One query reads the whole table. Put its bounds in WHERE."},
)
_IN_URL = {
    **{
        name: name
        for name in ("user", "password", "sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "options")
    },
    "ApplicationName": "application_name",
    "connectTimeout": "connect_timeout",
}
"""The parameters of a JDBC URL, by libpq's names."""
_TUNING_IN_URL = "reWriteBatchedInserts", "stringtype", "tcpKeepAlive", "prepareThreshold", "socketTimeout"
_IN_CDC = {
    "hostname": "host",
    "port": "port",
    "username": "user",
    "password": "password",
    "database-name": "dbname",
    **{f"debezium.database.{name}": name for name in ("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword")},
}
_CDC = KnownOptions(
    used=(*_IN_CDC, "schema-name", "table-name", "scan.startup.mode", "debezium.publication.name"),
    tuning=(
        *("slot.name", "decoding.plugin.name", "changelog-mode", "heartbeat.interval.ms", "scan.incremental.*"),
        *("scan.snapshot.fetch.size", "scan.lsn-commit.*", "chunk-*", "connect.*", "connection.pool.size"),
    ),
    refused={"debezium.*": "Changes are read with no Debezium."},
)


def _dsn(settings: Mapping[str, str | None]) -> str:
    """Quote each value, so that nothing in a password can pass for another setting."""
    for name in "password", "sslpassword":
        remember_secret(settings.get(name) or "")
    quoted = {name: value.replace("\\", "\\\\").replace("'", "\\'") for name, value in settings.items() if value}
    return " ".join(f"{name}='{value}'" for name, value in quoted.items())


class JdbcConnector(TableConnector):
    """A `PostgresScanSpout`, and a `PostgresSink`, which upserts if the table has a primary key."""

    can_be_looked_up = True

    def known_options(self) -> KnownOptions:
        return _JDBC

    def source(self) -> TableSource:
        from streamgpu.connectors.postgres.scan import PostgresScanSpout

        # A decimal is read as text and then cast, since the spout refuses to round one.
        as_read = {Family.TEXT: pa.string(), Family.DECIMAL: pa.string(), Family.FLOAT: pa.float64()}
        columns = {each.name: as_read.get(family_of(each.type)) for each in self.table.schema or ()}
        kept_for = next(filter(None, map(self.options.duration, _KEPT_FOR)), timedelta())
        return TableSource(PostgresScanSpout(self._dsn(), self._name(), columns or None, kept_for.total_seconds()))

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        create = self.options.flag("sink.create-table")
        return connectors.PostgresSink(".".join(self._name()), dsn=self._dsn(), key=self.table.key, create=create)

    def _dsn(self) -> str:
        login = {"user": self.options.text("username"), "password": self.options.text("password")}
        return _dsn({**self._in_url(), **{name: value for name, value in login.items() if value is not None}})

    def _name(self) -> tuple[str, ...]:
        """JDBC puts the name into its statements as it is, where Postgres folds a part that has no quotes."""
        parts = self.options.required("table-name").split(".")
        name = tuple(part[1:-1] if part[:1] == part[-1:] == '"' else part.lower() for part in parts)
        own_schema = self._parameters().get("currentSchema")
        return (own_schema, *name) if own_schema and len(name) == 1 else name

    def _parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.options.required("url").partition("?")[2]))

    def _in_url(self) -> dict[str, str]:
        url, parameters = self.options.required("url"), self._parameters()
        try:
            address = urlsplit(url.removeprefix("jdbc:"))
            places = [urlsplit(f"//{place}") for place in address.netloc.split(",")]
            hosts, ports = [each.hostname or "" for each in places], [str(each.port or 5432) for each in places]
        except ValueError:
            hosts = []
        if not (url.startswith("jdbc:postgresql://") and hosts and all(hosts)) or "@" in address.netloc:
            raise self.options.error("url", "Only Postgres is supported, as in 'jdbc:postgresql://host:5432/database'.")
        if parameters.keys() - {*_IN_URL, *_TUNING_IN_URL, "currentSchema", "ssl"}:
            raise self.options.error(
                "url", f"A URL can have these parameters: {', '.join(_IN_URL)}, currentSchema, ssl."
            )
        secure = {"sslmode": "verify-full"} if parameters.get("ssl") == "true" else {}
        given = {ours: parameters[theirs] for theirs, ours in _IN_URL.items() if theirs in parameters}
        return {"host": ",".join(hosts), "port": ",".join(ports), "dbname": unquote(address.path[1:])} | secure | given


class PostgresCdcConnector(TableConnector):
    """A `PostgresCdcSpout`."""

    metadata_keys = "op_ts", "database_name", "schema_name", "table_name"

    def known_options(self) -> KnownOptions:
        self.options.choice("scan.startup.mode", {"initial": True}, "initial")
        return _CDC

    def source(self) -> TableSource:
        options, schema = self.options, self.table.schema
        options.required("hostname")
        names = {f"{part}_name": options.required(f"{part}-name") for part in ("database", "schema", "table")}
        spout = connectors.PostgresCdcSpout(
            _dsn({ours: options.text(theirs) for theirs, ours in _IN_CDC.items()}),
            (names["schema_name"], names["table_name"]),
            columns=None if schema is None else schema.names,
            # A time is read in full and then cast, since the spout refuses to round one.
            types={each.name: each.type for each in schema or () if family_of(each.type) not in TEMPORAL},
            commit_time=metadata_column("op_ts") if self.uses("op_ts") else None,
            publication=options.text("debezium.publication.name"),
        )
        return TableSource(
            spout, {"op_ts": col(metadata_column("op_ts"))} | {k: lit(name) for k, name in names.items()}
        )
