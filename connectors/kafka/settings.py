"""What a spout and a sink both need to reach a topic. No message here repeats a value that may be a secret."""

import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from streamgpu.core.errors import TopologyError, suggest
from streamgpu.core.location import mistake
from streamgpu.core.time import Duration, parse_duration

FormatName = Literal["json", "avro", "protobuf", "arrow", "raw", "text"]

_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_SERVER = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?::(\d{1,5}))?", re.ASCII)
_DEFAULT_PORT = 9092
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_LOGIN = ("sasl_plain_username", "sasl_plain_password")
_NEEDED_BY_MECHANISM = {
    "PLAIN": _LOGIN,
    "SCRAM-SHA-256": _LOGIN,
    "SCRAM-SHA-512": _LOGIN,
    "GSSAPI": (),
    "OAUTHBEARER": ("sasl_oauth_token_provider",),
}
_ARGUMENTS = (
    *("retry_for", "metadata", "start", "stop", "group", "from_group", "client_rack", "if_lost", "json_style"),
    *("guarantee", "transaction_timeout", "transactional_id_prefix", "mode", "compression", "headers", "timestamp"),
    *("format", "registry", "subject", "message_schema", "key", "key_format", "key_subject", "key_schema"),
)
_TYPES: dict[str, type] = {
    "client_id": str,
    "security_protocol": str,
    "ssl_context": ssl.SSLContext,
    "sasl_mechanism": str,
    "sasl_plain_username": str,
    "sasl_plain_password": str,
    "sasl_kerberos_service_name": str,
    "sasl_kerberos_domain_name": str,
    "sasl_oauth_token_provider": object,
}


class Address(NamedTuple):
    """A broker's host and port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class ReadOptions:
    """Which of a topic's messages a spout reads, and from which replicas."""

    start: str | int
    """The text "earliest" or "latest", or epoch milliseconds."""
    bounded: bool
    rack: str = ""
    skips_lost: bool = False
    start_group: str | None = None
    """The consumer group whose offsets come before `start`, in the partitions for which it has one."""


@dataclass(frozen=True)
class ClientSettings:
    """A connector's checked settings for reaching one topic."""

    topic: str
    servers: tuple[Address, ...]
    retry_us: int
    connection: Mapping[str, Any] = field(repr=False)
    """Under aiokafka's names."""

    @property
    def server_list(self) -> str:
        return ",".join(map(str, self.servers))

    def __getstate__(self) -> dict[str, Any]:
        check_portable(self.connection.get("ssl_context"))
        return self.__dict__


Tls = ssl.SSLContext | Callable[[], ssl.SSLContext]


def tls_context(given: Tls | None) -> ssl.SSLContext:
    context = given() if callable(given) else given or ssl.create_default_context()
    if not isinstance(context, ssl.SSLContext):
        raise TopologyError(f"The function given as ssl_context= returned a {type(context).__name__}.")
    return context


def check_portable(context: Tls | None) -> None:
    if isinstance(context, ssl.SSLContext):
        raise TopologyError(
            "An ssl.SSLContext cannot be sent to another process. Give ssl_context= a function that makes one, as in "
            'ssl_context=lambda: ssl.create_default_context(cafile="ca.pem").'
        )


def check_settings(
    topic: str, servers: str | Sequence[str], retry_for: Duration, connection: Mapping[str, Any]
) -> ClientSettings:
    if not isinstance(topic, str) or not _TOPIC.fullmatch(topic):
        raise mistake(f'{topic!r} is not a Kafka topic\'s name: up to 249 letters, digits, ".", "_" and "-".')
    return ClientSettings(topic, _addresses(servers), parse_duration(retry_for, "retry_for"), _connection(connection))


def _addresses(servers: str | Sequence[str]) -> tuple[Address, ...]:
    entries = servers.split(",") if isinstance(servers, str) else servers if isinstance(servers, Sequence) else []
    matches = [_SERVER.fullmatch(str(entry).strip()) for entry in entries]
    addresses = [Address(match[1] or match[2], int(match[3] or _DEFAULT_PORT)) for match in matches if match]
    if not addresses or len(addresses) < len(entries) or not all(0 < port < 1 << 16 for _, port in addresses):
        raise mistake('servers= must be "host:port", or several in a list or with commas, with no scheme or user.')
    return tuple(addresses)


def _connection(given: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        if name not in _TYPES:
            near = suggest(name, [*_TYPES, *_ARGUMENTS])
            raise mistake(
                f'"{name}" is not a Kafka setting. {near}Those passed on to aiokafka are {", ".join(_TYPES)}.'
            )
        makes_context = name == "ssl_context" and callable(value)
        if not (value is None or isinstance(value, _TYPES[name]) or makes_context):
            raise mistake(f"{name}= must be of type {_TYPES[name].__name__}, not {type(value).__name__}.")
    settings = {name: value for name, value in given.items() if value is not None}
    protocol = settings.get("security_protocol", "PLAINTEXT")
    if protocol not in _PROTOCOLS:
        raise mistake(f"security_protocol= must be one of {', '.join(_PROTOCOLS)}.")
    # aiokafka would ignore these, and so connect with less protection than the user meant.
    for name in settings:
        if (layer := name.partition("_")[0].upper()) in ("SSL", "SASL") and layer not in protocol:
            choices = " or ".join(f'"{choice}"' for choice in _PROTOCOLS if layer in choice)
            raise mistake(f'{name}= has no effect with security_protocol="{protocol}". Set that to {choices}.')
    if "SASL" in protocol:
        mechanism = settings.setdefault("sasl_mechanism", "PLAIN")
        if mechanism not in _NEEDED_BY_MECHANISM:
            raise mistake(f"sasl_mechanism= must be one of {', '.join(_NEEDED_BY_MECHANISM)}.")
        if missing := [f"{name}=" for name in _NEEDED_BY_MECHANISM[mechanism] if name not in settings]:
            raise mistake(f'sasl_mechanism="{mechanism}" needs {" and ".join(missing)}.')
    return {"client_id": "streamgpu", **settings}
