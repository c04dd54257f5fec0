"""Keep the values of secret variables out of what the agent tells the operator.

Only the agent masks, since a script or a wrapper may drop a variable from its own environment. Any
other process that shortens text uses `head` or `tail`, whose mark makes the agent hide whatever
piece of a value the cut has left.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

from trimtab.protocol import AgentConfig

Message = TypeVar("Message")

MASK, CUT = "***", "[…]"
_SHORTEST_VALUE = 8
_PIECE = 16  # so many characters of a value are masked even without the rest

# What quoting, wrapping, a log's marks and a failed decoding add. A match passes over all of it.
_FILLER = r"""\\+[nrt]|[\s'"\\\ufffd]|\[(?:rank ?|node )\d+\]:?"""
_CHARACTER = re.compile(f"{_FILLER}|(.)")

_STANDARD = re.compile(
    r"PATH|HOME|HOSTNAME|(OLD)?PWD|SHELL|USER|LOGNAME|TERM|LANG|LANGUAGE|LC_(ALL|CTYPE)|TZ|TMPDIR|_"
    r"|LD_LIBRARY_PATH|PYTHON(PATH|HOME)|VIRTUAL_ENV|CONDA_PREFIX"
    r"|(NVIDIA|CUDA|HIP|ROCR)_VISIBLE_DEVICES|(GLOO|NCCL)_SOCKET_IFNAME"
    r"|(PET_)?MASTER_ADDR|PET_RDZV_(BACKEND|ENDPOINT|ID)|TORCHELASTIC_(RUN_ID|ERROR_FILE)|ROLE_NAME"
    r"|KUBERNETES_SERVICE_HOST|TRIMTAB_(AGENT|NODE|POD|POD_IP|SOCKET)"
)
# Those that Kubernetes sets for each Service. A Secret's key could have such a name too.
_SERVICE = re.compile(r"\w+_(SERVICE_HOST|PORT(_\d+_(TCP|UDP|SCTP)(_ADDR)?)?)")
_ADDRESS = re.compile(r"((tcp|udp|sctp)://)?\[?(\d+(\.\d+){3}|[\da-f]*:[\da-f:]+)\]?(:\d+)?")

# Fields that drivers and the kernel fill, and by which the operator knows the hardware.
_HARDWARE = {"gpu", "uuid", "peer", "device", "model", "cpu_model", "chip"}


def head(text: str, max_chars: int) -> str:
    """Return the start of the text, with `CUT` where it was shortened."""
    return text if len(text) <= max_chars else text[: max_chars - len(CUT)] + CUT


def tail(text: str, max_chars: int) -> str:
    """Return the end of the text, with `CUT` where it was shortened."""
    return text if len(text) <= max_chars else CUT + text[len(CUT) - max_chars :]


class Secrets:
    """Finds secret values in text, however they were quoted, wrapped or cut."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        parts = {part for value in values for part in (value, value.strip(), *value.splitlines())}
        long = (part for part in parts if len(part) >= _SHORTEST_VALUE)
        spellings = {_significant(each)[0] for part in long for each in _spellings(part)} - {""}
        self._pieces = {
            each[start : start + _PIECE]
            for each in spellings
            for start in range(max(len(each) - _PIECE, 0) + 1)
        }
        self._lengths = set(map(len, self._pieces))

    @classmethod
    def of(cls, config: AgentConfig, variables: Mapping[str, str] = os.environ) -> Secrets:
        """Return the secrets among a pod's environment variables."""
        return cls(value for name, value in variables.items() if _is_secret(name, value, config))

    def mask(self, text: str) -> str:
        """Return the text with `MASK` for each secret. Values that overlap or touch become one."""
        if not self._pieces:
            return text
        bare, places = _significant(text)
        spans = [
            (start, start + length)
            for length in self._lengths
            for start in range(len(bare) - length + 1)
            if bare[start : start + length] in self._pieces
        ]
        for cut in re.finditer(re.escape(CUT), bare):
            spans.append((max(cut.start() - _PIECE, 0), min(cut.end() + _PIECE, len(bare))))
        kept, done = list[str](), 0
        for start, end in sorted(spans):
            if places[start] > done or not kept:
                kept += [text[done : places[start]], MASK]
            done = max(done, places[end - 1] + 1)
        return "".join(kept) + text[done:]

    def mask_fields(self, message: Message) -> Message:
        """Return a copy of a message with all its text masked, at any depth."""
        return self._masked(message) if self._pieces else message

    def _masked(self, value: Any) -> Any:
        if type(value) is str:  # and not an enum
            return self.mask(value)
        if isinstance(value, tuple):
            return tuple(map(self._masked, value))
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        names = (field.name for field in dataclasses.fields(value) if field.name not in _HARDWARE)
        return dataclasses.replace(value, **{n: self._masked(getattr(value, n)) for n in names})


def _is_secret(name: str, value: str, config: AgentConfig) -> bool:
    if name in config.secret_variables:
        return True
    if config.public_variables is None or name in config.public_variables:
        return False
    return not (
        _STANDARD.fullmatch(name) or (_SERVICE.fullmatch(name) and _ADDRESS.fullmatch(value))
    )


def _spellings(value: str) -> Iterator[str]:
    """Yield the ways in which Python, JSON, shells and URLs write a value."""
    data = os.fsencode(value)
    yield from (value, repr(value), ascii(value), repr(data)[1:], json.dumps(value))
    yield json.dumps(value, ensure_ascii=False)
    yield data.decode(errors="replace")
    yield from (value.encode(errors=how).decode() for how in ("replace", "backslashreplace"))
    # Which characters bash writes in octal depends on its locale.
    for unprintable in (r"[^ -~\n\r\t]", r"[\0-\x08\x0e-\x1f\x7f\udc80-\udcff]"):
        yield re.sub(unprintable, lambda match: _octal(match[0]), value)
    yield from (quote(data, safe) for safe in ("", "/", "!#$%&'()*+,/:;=?@[]"))
    yield quote_plus(data)


def _octal(text: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(text))


def _significant(text: str) -> tuple[str, list[int]]:
    """Return the text without filler, and the place in `text` of each character that is left."""
    places = [match.start() for match in _CHARACTER.finditer(text) if match[1]]
    return "".join(text[place] for place in places), places
