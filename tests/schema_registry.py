"""Schema registries on loopback: Apicurio's real one, and a small one of our own for sign-ins and faults."""

import fcntl
import json
import os
import re
import shutil
import ssl
import subprocess
import tarfile
import tempfile
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.kafka_broker import _JAVA, BrokerUnavailable, _run, _wait_for, free_ports

APICURIO = "2.3.1.Final"


def _apicurio_jar():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamgpu-tests"
    folder = home / f"apicurio-{APICURIO}"
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "apicurio.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=home) as work:
                artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO}:tar.gz:all"
                _run(["mvn", "--batch-mode", "--quiet", "dependency:copy", artifact, "-DoutputDirectory=."], work)
                with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                    members = [each for each in archive if each.isfile() and re.fullmatch(r"(lib/)?[^/]+", each.name)]
                    archive.extractall(Path(work, "app"), members)
                Path(work, "app").rename(folder)
    return next(folder.glob("*-runner.jar"))


@contextmanager
def apicurio():
    """Yield the address of its Confluent-compatible API. It keeps schemas in memory."""
    if not shutil.which("java"):
        raise BrokerUnavailable("java is not installed")
    (port,) = free_ports(1)
    settings = {"quarkus.http.host": "127.0.0.1", "quarkus.http.port": port, "quarkus.datasource.jdbc.initial-size": 1}
    settings |= {"registry.enable.sentry": "false", "registry.auth.enabled": "false"}
    command = [*_JAVA, *(f"-D{name}={value}" for name, value in settings.items()), "-jar", str(_apicurio_jar())]
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def serving():
            if process.poll() is not None:
                raise BrokerUnavailable(f"Apicurio did not start: {Path(folder, 'log').read_text()[-1000:]}")
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/subjects", timeout=5):
                    return True
            except OSError:
                return False

        try:
            _wait_for(serving, "Apicurio")
            yield url
        finally:
            process.kill()
            process.wait()


class SmallRegistry(ThreadingHTTPServer):
    """It checks nothing of a schema. `faults` are the statuses and bodies of its next replies; None hangs up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.authorization = None
        self.schemas, self.subjects, self.requests, self.faults = [], {}, [], []

    def use_tls(self, folder):
        """Return the certificate that a client must trust."""
        key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=registry"]
        _run([*request, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate], folder)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket, self.url = context.wrap_socket(self.socket, server_side=True), self.url.replace("http", "https")
        return certificate

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def add(self, subject, schema, kind="AVRO", references=()):
        text = schema if isinstance(schema, str) else json.dumps(schema)
        entry = {"schema": text, "schemaType": kind, "references": list(references)}
        if entry not in self.schemas:
            self.schemas.append(entry)
        number = self.schemas.index(entry) + 1
        if number not in self.subjects.setdefault(subject, []):
            self.subjects[subject].append(number)
        return number

    def answer(self, path, body):
        match [unquote(part) for part in urlsplit(path).path.split("/")[1:]]:
            case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[int(number) - 1]
            case ["schemas", "ids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions"]:
                kind, references = body.get("schemaType", "AVRO"), body.get("references") or ()
                return 200, {"id": self.add(subject, body["schema"], kind, references)}
            case ["subjects", subject, *rest]:
                versions = [
                    self.schemas[number - 1] | {"id": number, "subject": subject, "version": version}
                    for version, number in enumerate(self.subjects.get(subject, ()), 1)
                ]
                for each in reversed(versions):
                    if rest[1] in ("latest", str(each["version"])) if rest else each["schema"] == body["schema"]:
                        return 200, each
                return 404, {"error_code": 40401, "message": "Subject not found"}
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, data = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(f"{self.command} {self.path}")
        if server.faults:
            reply = server.faults.pop(0)
        elif server.authorization not in (None, self.headers["Authorization"]):
            reply = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            reply = server.answer(self.path, json.loads(data) if data else None)
        if reply is not None:
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(text := json.dumps(reply[1]).encode())))
            self.end_headers()
            self.wfile.write(text)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
