"""Reads text and JSON Lines files a little at a time."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from pathlib import Path

from trimtab_operator.cli.output import CommandError

_CHUNK_CHARACTERS = 2**16
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that do not decode are read as surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")

Document = Iterable[str]  # in chunks


class Kind(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


_SUFFIXES = {
    **dict.fromkeys((".txt", ".text", ".md"), Kind.TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Kind.JSONL),
}


def kind_of(path: Path) -> Kind:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _SUFFIXES:
        raise CommandError(
            f"{path}: its name does not say what it holds: give --format text or --format jsonl"
        )
    return _SUFFIXES[suffix]


def documents(
    path: Path, kind: Kind, field: str, encoding: str, on_bytes: Callable[[int], None]
) -> Iterator[Document]:
    """A text file is one document, and so is each JSON line. Read each before taking the next."""
    with path.open("rb") as raw:
        source = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
        file = io.TextIOWrapper(source, codec, errors="surrogateescape")
        reader = _Reader(path, encoding, lambda: on_bytes(raw.tell() if raw.seekable() else 0))
        if kind is Kind.TEXT:
            yield (chunk for _, chunk in reader.parts(lambda: file.read(_CHUNK_CHARACTERS)))
            return
        for line, text in reader.parts(file.readline):
            if text.strip():
                yield [_field(text, field, f"{path}:{line}")]


class _Reader:
    def __init__(self, path: Path, encoding: str, on_read: Callable[[], None]) -> None:
        self._path, self._encoding, self._on_read = path, encoding, on_read

    def parts(self, read: Callable[[], str]) -> Iterator[tuple[int, str]]:
        """Each with the number of its first line."""
        line = 1
        try:
            while text := read():
                if bad := _NOT_TEXT.search(text):
                    at = line + text.count("\n", 0, bad.start())
                    raise self._not_text(at, "has a NUL, so is not" if bad[0] == "\0" else "not")
                self._on_read()
                yield line, text
                line += text.count("\n")
        except UnicodeError:
            raise self._not_text(line, "not") from None
        except (OSError, EOFError, zlib.error) as error:
            raise CommandError(f"{self._path}:{line}: cannot be read: {error}") from None

    def _not_text(self, line: int, verdict: str) -> CommandError:
        advice = "if it has another encoding, give --encoding"
        return CommandError(f"{self._path}:{line}: {verdict} {self._encoding} text; {advice}")


def _field(line: str, field: str, place: str) -> str:
    if line.lstrip().startswith("["):
        raise CommandError(f"{place}: an array, not JSON Lines: `jq -c '.[]'` converts a file")
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at column {min(error.pos + 1, len(line))}"
        raise CommandError(f"{place}: not one JSON object on a line: {cause}") from None
    if not isinstance(record, dict):
        raise CommandError(f"{place}: not a JSON object, but {_brief(record)}")
    if field not in record:
        raise CommandError(f'{place}: no "{field}" among {_brief(list(record))}: choose a --field')
    text = record[field]
    if not isinstance(text, str):
        raise CommandError(f'{place}: "{field}" is not a string, but {_brief(text)}')
    if half := _SURROGATE.search(text):
        raise CommandError(f'{place}: "{field}" holds half a character, {_brief(half[0])}')
    return text


def _brief(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
