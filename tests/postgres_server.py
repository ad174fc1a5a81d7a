"""A real PostgreSQL with its default settings, on loopback, for tests and benchmarks."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PASSWORD = "hunter2-swordfish"
_START_SECONDS = 120


def find_programs():
    """Return the folder that has `initdb` and `postgres`, or None."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class PostgresServer:
    def __init__(self, standby_of=None, **settings):
        """`standby_of` is a running server, whose log this one then streams. `settings` replace Postgres's defaults."""
        self._settings = [f"--{name}={value}" for name, value in settings.items()]
        self._primary = standby_of

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="streamgpu-postgres-"))
        self._as = {"cwd": self._folder}
        (self._folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # The server refuses to run as root.
            self._as |= {"user": 65534, "group": 65534, "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                os.chown(path, 65534, 65534)
        command = "initdb -D data -U writer -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        if self._primary is not None:
            command = f"pg_basebackup -D data -d {self._primary.dsn} --write-recovery-conf --checkpoint fast --no-sync"
        program, *options = command.split()
        subprocess.run([find_programs() / program, *options], check=True, capture_output=True, **self._as)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.dsn = f"postgresql://writer:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        import psycopg

        command = [find_programs() / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command + self._settings, stdout=log, stderr=log, **self._as)
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                return psycopg.connect(self.dsn).close()
            except psycopg.OperationalError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.crash()
                    raise RuntimeError((self._folder / "log").read_text()) from None
                time.sleep(0.05)

    def crash(self):
        """Stop at once, so that the next start must recover from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def sql(self, statement):
        import psycopg

        with psycopg.connect(self.dsn, autocommit=True, options="-c TimeZone=UTC") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None
