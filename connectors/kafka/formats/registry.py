"""A client of Confluent's schema registry API. No message here repeats a secret."""

import base64
import json
import re
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from streamgpu.connectors.kafka.settings import Tls, check_portable, tls_context
from streamgpu.core.errors import ConnectorError, TransientError
from streamgpu.core.location import mistake
from streamgpu.core.retry import Backoff

_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA = 40401, 40402, 40403
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_REQUEST_SECONDS = 10
_MAX_REPLY_BYTES = 16 << 20
_MAX_CACHED = _MAX_REFERENCES = 1000
_MAX_VERSIONS = 50


class SchemaRegistry:
    """The address and credentials of a schema registry. A bare URL will do if the registry needs no sign-in."""

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        username: str | None = None,
        password: str | None = None,
        token: str | None = None,
        ssl_context: Tls | None = None,
    ) -> None:
        entries = url.split(",") if isinstance(url, str) else url if isinstance(url, Sequence) else []
        self._urls = [str(entry).strip().rstrip("/") for entry in entries]
        if not self._urls or not all(map(_is_plain_url, self._urls)):
            raise mistake(
                'A schema registry\'s address must be like "https://host:8081". '
                "Give a sign-in as SchemaRegistry(url, username=, password=)."
            )
        if not all(each is None or isinstance(each, str) for each in (username, password, token)):
            raise mistake("username=, password= and token= must be strings.")
        if (username is None) != (password is None) or (token is not None and username is not None):
            raise mistake("A schema registry takes both username= and password=, or else token=.")
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise mistake("token= must be printable ASCII, with no spaces or line ending.")
        if ssl_context is not None and not (isinstance(ssl_context, ssl.SSLContext) or callable(ssl_context)):
            raise mistake("ssl_context= must be an ssl.SSLContext, or a function that makes one.")
        if ssl_context is not None and not all(each.startswith("https:") for each in self._urls):
            raise mistake('ssl_context= has no effect unless the address starts with "https://".')
        basic = username is not None and "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()
        self._authorization = basic or (token and f"Bearer {token}")
        self._ssl_context = ssl_context

    def __repr__(self) -> str:
        return f"SchemaRegistry({','.join(self._urls)!r})"

    def __getstate__(self) -> dict[str, Any]:
        check_portable(self._ssl_context)
        return self.__dict__

    def _send(self, url: str, path: str, body: object) -> tuple[int, bytes]:
        """It follows no redirect and uses no proxy, so the sign-in goes to this address alone."""
        from http.client import HTTPConnection, HTTPSConnection

        parts = urlsplit(url)
        connection = HTTPConnection(parts.netloc, timeout=_REQUEST_SECONDS)
        if parts.scheme == "https":
            connection = HTTPSConnection(parts.netloc, timeout=_REQUEST_SECONDS, context=tls_context(self._ssl_context))
        headers = {"Accept": f"{_MEDIA_TYPE}, application/json", "Content-Type": _MEDIA_TYPE}
        headers |= {"Authorization": self._authorization} if self._authorization else {}
        with closing(connection):
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, parts.path + path, data, headers)
            reply = connection.getresponse()
            return reply.status, reply.read(_MAX_REPLY_BYTES)


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(usable and re.fullmatch(r"[!-~]+", url) and not set(url) & set("@?#"))


@dataclass(frozen=True)
class RegisteredSchema:
    """A schema as a registry holds it."""

    kind: str
    """"AVRO", "PROTOBUF" or "JSON"."""
    text: str
    references: tuple[tuple[str, str], ...]
    """The name and the text of all that it refers to, however indirectly. Each comes after its own references."""


class RegistryClient:
    """A caching client of a schema registry. Threads may share it. It is seldom asked, so it keeps no connection."""

    def __init__(self, registry: SchemaRegistry, retry_us: int, subject: str) -> None:
        """`subject` says in which of the registry's contexts ids are looked up, since each has ids of its own."""
        self._registry, self._retry_us, self._subject = registry, retry_us, subject
        self._context = context[0] if (context := re.match(r":\.[^:]*:", subject)) else ""
        self._by_version: dict[int, RegisteredSchema | None] = {}
        self._where = f"schema registry at {','.join(registry._urls)}"
        self._by_id: dict[int, RegisteredSchema] = {}

    def by_id(self, number: int) -> RegisteredSchema | None:
        """None only if the registry itself has said that there is none. That is not cached, since it may change."""
        found = self._by_id.get(number)
        path = f"/schemas/ids/{number}?subject={quote(self._subject, safe='')}"
        if found is None and (reply := self._ask(path, "schema")) is not None:
            if len(self._by_id) >= _MAX_CACHED:
                self._by_id = {}
            found = self._by_id[number] = self._resolve(reply)
        return found

    def latest(self) -> RegisteredSchema | None:
        return next(self.versions(), None)

    def versions(self) -> Iterator[RegisteredSchema]:
        """Yield the subject's last versions, newest first, asking for each only when it is needed."""
        path = f"/subjects/{quote(self._subject, safe='')}/versions/"
        if (reply := self._ask(path + "latest", "schema")) is None:
            return
        yield self._resolve(reply)
        newest = int(reply["version"])
        for version in range(newest - 1, max(0, newest - _MAX_VERSIONS), -1):
            if version not in self._by_version:
                reply = self._ask(f"{path}{version}", "schema")
                self._by_version[version] = None if reply is None else self._resolve(reply)
            if (found := self._by_version[version]) is not None:
                yield found

    def for_subject(self, subject: str) -> "RegistryClient":
        return RegistryClient(self._registry, self._retry_us, subject)

    def register(self, subject: str, kind: str, text: str, references: Sequence[Mapping[str, Any]] = ()) -> int:
        """Return its id. It is looked for first, so one that is there already needs no right to write."""
        path = f"/subjects/{quote(subject, safe='')}"
        body = {"schemaType": kind, "schema": text, "references": list(references)}
        reply = self._ask(path, "id", body) or self._ask(f"{path}/versions", "id", body)
        if reply is None:
            raise ConnectorError(f'The {self._where} lacks a schema that the one for "{subject}" refers to.')
        return int(reply["id"])

    def reference(self, name: str, kind: str, text: str, references: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Register a file under its own name, and return what another schema refers to it by."""
        subject = self._in_context(name)
        self.register(subject, kind, text, references)
        body = {"schemaType": kind, "schema": text, "references": list(references)}
        if (reply := self._ask(f"/subjects/{quote(subject, safe='')}", "version", body)) is None:
            raise TransientError(f'The {self._where} does not yet show "{name}", which it has just registered.')
        return {"name": name, "subject": name, "version": reply["version"]}

    def _in_context(self, subject: str) -> str:
        """A reference that names no context is in that of the schema that makes it."""
        return subject if subject.startswith(":.") else self._context + subject

    def _resolve(self, reply: Mapping[str, Any]) -> RegisteredSchema:
        texts: list[tuple[str, str]] = []
        seen: set[str] = set()

        def follow(schema: Mapping[str, Any]) -> None:
            for each in schema.get("references") or ():
                subject = quote(self._in_context(each["subject"]), safe="")
                path = f"/subjects/{subject}/versions/{int(each['version'])}?deleted=true"
                if path not in seen:
                    seen.add(path)
                    if len(seen) > _MAX_REFERENCES or (found := self._ask(path, "schema")) is None:
                        raise ConnectorError(
                            f'The {self._where} cannot give version {each["version"]} of "{each["subject"]}", which '
                            "a schema in use refers to."
                        )
                    follow(found)
                    texts.append((each["name"], found["schema"]))

        follow(reply)
        return RegisteredSchema(reply.get("schemaType") or "AVRO", reply["schema"], tuple(texts))

    def _ask(self, path: str, expected: str, body: object = None) -> dict[str, Any] | None:
        """Return a reply that has the member `expected`, or None if the registry says that it has no such thing."""
        from http.client import HTTPException

        backoff, what = Backoff(self._retry_us), f"the {self._where}"
        while True:
            for url in self._registry._urls:
                try:
                    return self._interpret(*self._registry._send(url, path, body), expected)
                except ssl.SSLCertVerificationError as error:
                    raise ConnectorError(
                        f"The {self._where} has a certificate that cannot be verified: "
                        f"{error.verify_message.rstrip('.')}. Give it an ssl_context= that trusts its authority."
                    ) from None
                except (OSError, HTTPException) as error:
                    reason = str(error) or type(error).__name__
            if not backoff.may_retry():
                raise TransientError(backoff.gave_up(what, reason))
            backoff.warn(what, reason)
            time.sleep(backoff.wait_seconds)

    def _interpret(self, status: int, data: bytes, expected: str) -> dict[str, Any] | None:
        """Raises ConnectionError for a transient fault, which includes any answer that is not the registry's own."""
        try:
            reply = json.loads(data)
        except ValueError:
            reply = None
        reply = reply if isinstance(reply, dict) else {}
        if status == 200 and reply.get(expected) is not None:
            return dict(reply)
        if status == 404 and reply.get("error_code") in (_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA):
            return None
        if status in (401, 403):
            raise ConnectorError(
                f"The {self._where} refused access (HTTP {status}). Check the username= and password=, or token=, of "
                "registry=SchemaRegistry(...), and what that user may do."
            )
        if status in _TRANSIENT_STATUSES:
            raise ConnectionError(f"it answers HTTP {status}")
        if status in (200, 404) or "error_code" not in reply:
            raise ConnectionError(f"it answers HTTP {status}, but not as a registry does. Check the address")
        raise ConnectorError(f"The {self._where} refused the schema (HTTP {status}): {str(reply.get('message'))[:500]}")
