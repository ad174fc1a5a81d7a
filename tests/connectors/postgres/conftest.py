import importlib.util
import os

import pytest

from tests.conftest import _unavailable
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
        with PostgresServer() as server:
            yield server


@pytest.fixture
def pg(postgres_server):
    postgres_server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres_server
