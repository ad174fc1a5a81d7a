"""Real Debezium, embedded in one JVM with no Kafka, on a Postgres of the test's own. Maven fetches it once."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.kafka_broker import _JAVA, _LOGGING, BrokerUnavailable, _wait_for, jars
from tests.postgres_server import PASSWORD

VERSION = "3.7.1.Final"
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamgpu</groupId><artifactId>test-debezium</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>io.debezium</groupId><artifactId>debezium-embedded</artifactId><version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>io.debezium</groupId><artifactId>debezium-connector-postgres</artifactId><version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""
_PROGRAM = """
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.*;
import java.util.Properties;

public class Engines {
  public static void main(String[] names) throws Exception {
    for (var name : names) {
      var settings = new Properties();
      settings.load(new FileReader(name + ".properties"));
      var out = new PrintStream(new FileOutputStream(name + ".events"), true, "UTF-8");
      new Thread(DebeziumEngine.create(Json.class).using(settings).notifying(
          event -> out.println(event.destination() + "\\t" + event.key() + "\\t" + event.value())).build()).start();
    }
  }
}
"""


@contextmanager
def debezium(server, **connectors):
    """Run a connector for each keyword, with those settings. Yield `events(connector, table)`.

    That waits for the connector to reach the table's first event, and returns the keys and values that it has so far.
    """
    if not shutil.which("java"):
        raise BrokerUnavailable("java is not installed")
    common = {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "bootstrap.servers": f"127.0.0.1:{server.port}",  # It must be set, and is never used.
        "database.hostname": "127.0.0.1",
        "database.port": server.port,
        "database.user": "writer",
        "database.password": PASSWORD,
        "database.dbname": "postgres",
        "plugin.name": "pgoutput",
        "skipped.operations": "none",
        "poll.interval.ms": 20,
        "openlineage.integration.enabled": "false",
    }
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        Path(folder, "Engines.java").write_text(_PROGRAM)
        for name, own in connectors.items():
            settings = common | dict.fromkeys(["name", "topic.prefix", "slot.name", "publication.name"], name) | own
            Path(folder, f"{name}.properties").write_text("".join(f"{key}={each}\n" for key, each in settings.items()))
            Path(folder, f"{name}.events").touch()
        command = [*_JAVA, _LOGGING, "-cp", f"{jars(f'debezium-{VERSION}', _POM)}/*", "Engines.java", *connectors]
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def so_far(connector, table):
            assert process.poll() is None, Path(folder, "log").read_text()[-2000:]
            lines = [line.split(b"\t") for line in Path(folder, f"{connector}.events").read_bytes().split(b"\n")[:-1]]
            ours = [parts[1:] for parts in lines if parts[0].decode() == f"{connector}.public.{table}"]
            return [tuple(None if part == b"null" else part for part in parts) for parts in ours]

        def events(connector, table):
            _wait_for(lambda: so_far(connector, table), f"Debezium's connector {connector}")
            return so_far(connector, table)

        try:
            yield events
        finally:
            process.kill()
            process.wait()
