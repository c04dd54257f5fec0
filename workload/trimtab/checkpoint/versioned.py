"""JSON with a format and a checksum of its own, so that damage is not taken for a newer format."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

from trimtab.checkpoint.folder import Refused


def encode(fields: dict[str, Any]) -> bytes:
    """`fields` begins with `format`."""
    return _dump(fields | {"crc32": zlib.crc32(_dump(fields))})


def decode(data: bytes, checkpoint: Path, newest: int, format_1: set[str]) -> dict[str, Any]:
    """Without `format` and `crc32`. Format 1 has no checksum, and the fields that are named.

    Raises ValueError or TypeError for damage. A newer format is none: to pass it over would be to
    train its steps again.
    """

    def is_whole(fields: dict[str, Any]) -> bool:
        if fields["format"] == 1:
            return fields.keys() == {"format", *format_1}
        rest = {name: value for name, value in fields.items() if name != "crc32"}
        return bool(fields.get("crc32") == zlib.crc32(_dump(rest)))

    def is_one_bit_from(fields: dict[str, Any]) -> bool:
        written = [_dump(fields), *[json.dumps(fields).encode()] * (fields["format"] == 1)]
        flips = (int.from_bytes(each, "big") ^ int.from_bytes(data, "big") for each in written)
        return any(each.bit_count() == 1 for each in flips) and is_whole(fields)

    fields = {"format": 1, **json.loads(data)}
    known = (fields | {"format": number} for number in range(1, newest + 1))
    if fields["format"] > newest and not any(map(is_one_bit_from, known)):
        raise Refused(
            f"{checkpoint} has format {fields['format']}, and this Trimtab reads up to {newest}: "
            "upgrade Trimtab"
        )
    if not is_whole(fields):
        raise ValueError("it is not as it was written")
    return {name: value for name, value in fields.items() if name not in ("format", "crc32")}


def _dump(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, indent=1).encode()
