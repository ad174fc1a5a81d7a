import importlib.util
import os

import pytest

from tests.conftest import _unavailable
from tests.harness import wait_until
from tests.postgres_server import PostgresServer, find_programs


@pytest.fixture(scope="session")
def postgres_server():
    if importlib.util.find_spec("psycopg") is None:
        _unavailable("psycopg is not installed")
    if find_programs() is None:
        _unavailable("PostgreSQL is not installed: no initdb on the path or in /usr/lib/postgresql")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)
        with PostgresServer(wal_level="logical") as server:
            yield server


@pytest.fixture
def pg(postgres_server):
    wait_until(lambda: not postgres_server.sql("SELECT 1 FROM pg_replication_slots WHERE active"))
    postgres_server.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    for (name,) in postgres_server.sql("SELECT quote_ident(pubname) FROM pg_publication"):
        postgres_server.sql(f"DROP PUBLICATION {name}")
    postgres_server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres_server
