"""Messages as lines of JSON, with the type of every field checked on the way in."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import reprlib
import types
import typing
from typing import Any, TypeVar

VERSION = 1
_PLAIN_REPORT_BYTES = 8 * 1024

Message = TypeVar("Message")


class ProtocolError(ValueError):
    """A peer sent something that is not a valid message."""


def encode(message: Any) -> bytes:
    envelope = {"version": VERSION, "kind": type(message).__name__}
    return _ENCODER.encode(envelope | _fields(message)).encode() + b"\n"


def _fields(message: Any) -> dict[str, Any]:
    """Not `dataclasses.asdict`, whose deep copies would be most of a worker's heartbeat."""
    return {name: getattr(message, name) for name in message.__dataclass_fields__}


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_fields, check_circular=False)


def cost(line: bytes) -> float:
    """As how many reports a line counts, under the operator's limit on their rate."""
    return max(1.0, len(line) / _PLAIN_REPORT_BYTES)


def decode(line: bytes | str, *kinds: type[Message]) -> Message:
    """Parse one of the given kinds of message, checking the type of every field."""
    try:
        body = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ProtocolError("not a JSON object")
    if body.get("version") != VERSION:
        raise ProtocolError(f"protocol version {_show(body.get('version'))}, expected {VERSION}")
    for kind in kinds:
        if body.get("kind") == kind.__name__:
            return typing.cast(Message, _convert(body, kind, kind.__name__))
    raise ProtocolError(f"unexpected message {_show(body.get('kind'))}")


def _show(value: Any) -> str:
    return reprlib.repr(value)[:40]  # `repr` would overflow the stack on what `json` just admits


_field_types = functools.cache(typing.get_type_hints)


def _convert(value: Any, kind: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # only ever `X | None`
        return None if value is None else _convert(value, arguments[0], path)
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(item, arguments[0], path) for item in value)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _convert_fields(value, kind, path)
    if isinstance(kind, enum.EnumMeta) and value in list[Any](kind):
        return kind(value)
    if kind is float and type(value) in (int, float) and abs(value) < 2**63:
        return float(value)
    if kind is int and type(value) is int and abs(value) < 2**31:
        return value
    if kind is str and type(value) is str:
        return value.encode(errors="replace").decode()  # JSON admits lone surrogates
    if kind is bool and type(value) is bool:
        return value
    raise ProtocolError(f"{path}: bad value {_show(value)}")


def _convert_fields(body: dict[str, Any], kind: Any, path: str) -> Any:
    for field in dataclasses.fields(kind):
        limit, items = field.metadata.get("max"), body.get(field.name)
        if limit and isinstance(items, list) and len(items) > limit:
            raise ProtocolError(f"{path}.{field.name}: over {limit} items")
    fields = {
        name: _convert(body[name], field_type, f"{path}.{name}")
        for name, field_type in _field_types(kind).items()
        if name in body
    }
    try:
        return kind(**fields)
    except TypeError as error:
        raise ProtocolError(f"{path}: {error}") from None
