"""Real Apache Kafka on loopback, for tests and benchmarks. Maven fetches it once into a cache folder.

with KafkaBroker() as broker:
    KafkaSpout(broker.create_topic(partitions=4), servers=broker.servers, ...)
"""

import atexit
import base64
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
import zlib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

VERSION = "4.4.0"
USER, PASSWORD = "reader", "correct-horse-battery"
GUEST = "guest"
"""Signs in by PLAIN with the same password, and may do nothing."""
SHORT_SESSION_MS = 1_000
"""How long a sign-in by SCRAM without TLS lasts."""

needs_broker = [pytest.mark.kafka, pytest.mark.slow, pytest.mark.xdist_group("kafka")]
"""The `pytestmark` of a module whose tests take `kafka`."""

_START_SECONDS = 180
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamgpu</groupId><artifactId>test-broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka-tools</artifactId><version>{VERSION}</version>
      <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""
_SECURITY = "org.apache.kafka.common.security"
# The quick compiler alone and the serial collector more than halve the CPU that a short-lived broker takes. The price
# is slow TLS, so this broker is no good for measuring that.
_JAVA = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Dfile.encoding=UTF-8"]
_LOGGING = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"


class BrokerUnavailable(Exception):
    """Java or Kafka's jars cannot be had on this machine."""


def jars(name=f"kafka-{VERSION}", pom=_POM):
    """Return the folder of a pom's jars. It appears whole or not at all, and processes take turns to fetch it."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamgpu-tests"
    folder = home / f"{name}-{zlib.crc32(pom.encode()):08x}"
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "kafka.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=home) as work:
                Path(work, "pom.xml").write_text(pom)
                goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
                _run(["mvn", "--batch-mode", "--quiet", *goal], work)
                Path(work, "jars").rename(folder)
    return folder


def _run(command, folder):
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BrokerUnavailable(f"{command[0]} cannot be run: {error}") from None
    if done.returncode:
        raise BrokerUnavailable(f"{command[0]} failed: {(done.stdout + done.stderr)[-1000:]}")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class KafkaBroker:
    """One broker. `stop` and `start` keep its data and ports; leaving the `with` block removes all.

    `secure` adds listeners for TLS and SASL, and an authoriser. `join` makes it a further broker of a running one's
    cluster. `settings` override lines of its server.properties.
    """

    def __init__(self, *, secure=False, join=None, settings=None):
        self._first = join or self
        self._members = 0
        self._first._members += 1
        self.node = self._first._members
        self._cluster_id = join._cluster_id if join else base64.b64encode(uuid.uuid4().bytes, b"AB").decode()[:22]
        protocols = ["PLAINTEXT", *(["SSL", "SASL_PLAINTEXT", "SASL_SSL"] if secure else [])]
        *ports, self._controller_port = free_ports(len(protocols) + 1)
        self.listeners = {name: f"127.0.0.1:{port}" for name, port in zip(protocols, ports, strict=True)}
        self.servers = self.listeners["PLAINTEXT"]
        self._secure = secure
        self._settings = settings or {}
        self._folder = self._process = self._admin = None

    def __enter__(self):
        if not shutil.which("java"):
            raise BrokerUnavailable("java is not installed")
        self._java = [*_JAVA, _LOGGING, "-cp", f"{jars()}/*"]
        self._folder = Path(tempfile.mkdtemp(prefix="streamgpu-kafka-"))
        atexit.register(self.__exit__)
        try:
            if self._first is not self and "offsets.topic.replication.factor" not in self._settings:
                self._first._create_internal_topics()
            self._format()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        atexit.unregister(self.__exit__)
        self.stop(kill=True)
        shutil.rmtree(self._folder)

    @property
    def certificate(self):
        """The PEM file that a client must trust."""
        return str(self._folder / "broker.pem")

    def segment(self, topic, partition=0):
        """The file that holds a partition's first messages."""
        return self._folder / "data" / f"{topic}-{partition}" / f"{0:020}.log"

    @property
    def admin(self):
        from confluent_kafka.admin import AdminClient

        if self._admin is None:
            self._admin = AdminClient({"bootstrap.servers": self.servers, "log_level": 0})
        return self._admin

    def start(self):
        log = self._folder / "broker.log"
        with open(log, "ab") as output:
            command = [*self._java, "kafka.Kafka", "server.properties"]
            self._process = subprocess.Popen(
                command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

        def serving():
            if self._process.poll() is not None:
                raise RuntimeError(f"the broker ended:\n{log.read_text()[-3000:]}")
            return self.node in self.admin.list_topics(timeout=1).brokers

        _wait_for(serving, "the broker to start")

    def stop(self, *, kill=False):
        """Without `kill`, it first hands its partitions to other brokers."""
        self._admin = self._first._admin = None  # A client may take this broker for the controller.
        if self._process is not None:
            (self._process.kill if kill else self._process.terminate)()
            self._process.wait()
            self._process = None

    def freeze(self):
        """Its connections stay open, and it answers none."""
        self._process.send_signal(signal.SIGSTOP)

    @contextmanager
    def stalled(self):
        self.freeze()
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def tool(self, name, *arguments, input=""):
        """Run one of Kafka's own commands against it, such as "ConsoleProducer", and return what that prints."""
        command = [*self._java, f"org.apache.kafka.tools.{name}", "--bootstrap-server", self.servers, *arguments]
        done = subprocess.run(command, input=input.encode(), capture_output=True, timeout=_START_SECONDS)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.decode()

    def create_topic(self, name=None, *, partitions=1, replicas=None, settings=None):
        """Return its name once it can be written. `replicas` lists the nodes of each partition, the leader first."""
        from confluent_kafka import TopicPartition
        from confluent_kafka.admin import NewTopic, OffsetSpec

        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        assignment = [replicas or [self.node]] * partitions
        topic = NewTopic(name, partitions, replica_assignment=assignment, config=settings or {})
        self.admin.create_topics([topic])[name].result()

        def led():
            if name not in self.admin.list_topics(timeout=5).topics:  # Asked by name too soon, it would cache "no".
                return False
            ends = {TopicPartition(name, number): OffsetSpec.latest() for number in range(partitions)}
            return all(end.result().offset == 0 for end in self.admin.list_offsets(ends, request_timeout=5).values())

        _wait_for(led, f"the leaders of {name}")
        return name

    def _create_internal_topics(self):
        """Kafka makes each on first use, on any broker. One that then left would take the only replica with it."""
        from confluent_kafka import Consumer, Producer, TopicPartition

        producer = Producer({"bootstrap.servers": self.servers, "transactional.id": "first-use", "log_level": 0})
        producer.init_transactions(_START_SECONDS)
        # The admin client's call for a group's offsets can crash the process while the coordinator is still loading.
        consumer = Consumer({"bootstrap.servers": self.servers, "group.id": "first-use", "log_level": 0})
        _wait_for(lambda: consumer.committed([TopicPartition("__consumer_offsets", 0)], timeout=30), "a coordinator")
        consumer.close()

    def _format(self):
        lines = self._properties() | (self._security() if self._secure else {}) | self._settings
        (self._folder / "server.properties").write_text("".join(f"{name}={value}\n" for name, value in lines.items()))
        if self._first is not self and not self._secure:  # It needs only this file, which saves starting a JVM.
            (self._folder / "data").mkdir()
            identity = f"version=1\ncluster.id={self._cluster_id}\nnode.id={self.node}\n"
            (self._folder / "data" / "meta.properties").write_text(identity)
            return
        options = ["--standalone"] if self._first is self else ["--no-initial-controllers"]
        if self._secure:
            options += ["--add-scram", f"SCRAM-SHA-256=[name={USER},password={PASSWORD}]"]
            store = ["-keystore", "broker.p12", "-storepass", PASSWORD, "-alias", "broker"]
            identity = ["-dname", "CN=broker", "-ext", "SAN=ip:127.0.0.1", "-keyalg", "EC"]
            _run(["keytool", "-genkeypair", *store, *identity], self._folder)
            _run(["keytool", "-exportcert", *store, "-rfc", "-file", self.certificate], self._folder)
        tool = ["kafka.tools.StorageTool", "format", "-t", self._cluster_id, "-c", "server.properties"]
        _run([*self._java, *tool, *options], self._folder)

    def _properties(self):
        controller = f"127.0.0.1:{self._first._controller_port}"
        listeners = self.listeners | ({"CONTROLLER": controller} if self._first is self else {})
        addresses = ",".join(f"{name}://{address}" for name, address in listeners.items())
        protocols = [f"{name}:{name}" for name in self.listeners]
        return {
            "process.roles": "broker,controller" if self._first is self else "broker",
            "node.id": self.node,
            "controller.quorum.bootstrap.servers": controller,
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listeners": addresses,
            "advertised.listeners": addresses,
            "listener.security.protocol.map": ",".join([*protocols, "CONTROLLER:PLAINTEXT"]),
            "log.dirs": self._folder / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 200,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.backoff.ms": 200,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "log.retention.ms": -1,  # Tests write old timestamps.
            "broker.session.timeout.ms": 60_000,  # A busy machine must not get the broker fenced.
        }

    def _security(self):
        lines = {
            "ssl.keystore.location": self._folder / "broker.p12",
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.password": PASSWORD,
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "listener.name.sasl_plaintext.scram-sha-256.connections.max.reauth.ms": SHORT_SESSION_MS,
            "super.users": f"User:ANONYMOUS;User:{USER}",
        }
        users = f'user_{USER}="{PASSWORD}" user_{GUEST}="{PASSWORD}"'
        for listener in ("listener.name.sasl_plaintext", "listener.name.sasl_ssl"):
            lines[f"{listener}.plain.sasl.jaas.config"] = f"{_SECURITY}.plain.PlainLoginModule required {users};"
            lines[f"{listener}.scram-sha-256.sasl.jaas.config"] = f"{_SECURITY}.scram.ScramLoginModule required;"
        # It takes any unsigned token that has not expired.
        tokens = f'{_SECURITY}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="{USER}";'
        lines["listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config"] = tokens
        lines["listener.name.sasl_plaintext.sasl.enabled.mechanisms"] = "PLAIN,SCRAM-SHA-256,OAUTHBEARER"
        return lines


def _wait_for(ready, what):
    from confluent_kafka import KafkaException

    deadline, last = time.monotonic() + _START_SECONDS, None
    while time.monotonic() < deadline:
        try:
            if ready():
                return
        except KafkaException as error:
            last = error
        time.sleep(0.02)
    raise TimeoutError(f"gave up waiting for {what}: {last}")


@pytest.fixture(scope="session")
def kafka():
    """A running broker with every listener."""
    with ExitStack() as stack:
        try:
            import aiokafka  # noqa: F401
            import confluent_kafka  # noqa: F401

            broker = stack.enter_context(KafkaBroker(secure=True))
        except (BrokerUnavailable, ImportError) as error:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no Kafka broker: {error}")
        yield broker
