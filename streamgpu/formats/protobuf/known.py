"""The .proto files that registries have built in, which a schema imports without a reference."""

import importlib
import importlib.metadata
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamgpu.core.errors import ConnectorError, missing_extra

_KNOWN = re.compile(r"(google/protobuf|google/type|confluent|confluent/type)/\w+\.proto", re.ASCII)
_OPTIONS = {"File": "file", "Message": "message", "Field": "field", "Enum": "enum", "EnumValue": "enum_value"}
# Confluent's files come only with its client, a large native package, so their fields are declared here.
_CONFLUENT = {
    "confluent/meta.proto": """package confluent; import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3;
            repeated Rule rules = 4; }
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }"""
    + "".join(
        f"extend google.protobuf.{kind}Options {{ Meta {name}_meta = 1088; }}" for kind, name in _OPTIONS.items()
    ),
    "confluent/type/decimal.proto": """package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/type/variant.proto": "package confluent.type; message Variant { bytes metadata = 1; bytes value = 2; }",
}


def is_known(name: str) -> bool:
    return bool(_KNOWN.fullmatch(name))


def find_known(name: str) -> Any:
    """Return a known file as text, or as a descriptor that the protobuf library has loaded.

    A file that is missing is no fault of the messages, so it stops the run.
    """
    if name in _CONFLUENT:
        return 'syntax = "proto3"; ' + _CONFLUENT[name]
    with suppress(ImportError, OSError):
        if name.startswith("google/protobuf/"):
            return importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2").DESCRIPTOR
        return Path(str(importlib.metadata.distribution("googleapis-common-protos").locate_file(name))).read_text(
            "utf8"
        )
    advice = (
        missing_extra(f'"{name}"', "protobuf") if name.startswith("google/type/") else "Register it as a reference."
    )
    raise ConnectorError(f'A Protobuf schema imports "{name}", which is not installed. {advice}')
