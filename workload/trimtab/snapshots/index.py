"""The layout of a part: its entries' bytes, their checksums, and a list of the entries in JSON."""

from __future__ import annotations

import json
import zlib
from array import array
from collections.abc import Mapping
from typing import NamedTuple

from trimtab.state.capture import Boxes

SKELETON = ""  # the name of rank 0's skeleton, among the names of `Capture.local`
_ALIGNMENT = 64


class Entry(NamedTuple):
    """A box of a tensor, or else named bytes."""

    name: str
    start: int
    size: int
    dtype: str = ""
    offset: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()


class Layout:
    """Where the boxes and then the named bytes of one part go."""

    def __init__(self, boxes: Boxes, named: Mapping[str, bytes]) -> None:
        self.entries: list[Entry] = []
        self.index_at = 0
        for name, box in boxes:
            dtype = str(box.tensor.dtype).removeprefix("torch.")
            self._add(name, box.tensor.nbytes, dtype, box.offset, tuple(box.tensor.shape))
        for name, data in named.items():
            self._add(name, len(data))
        self._listing = json.dumps(self.entries).encode() + b"\n"
        self.size = self.index_at + len(self._listing) + array("I").itemsize * len(self.entries)

    def write_index(self, part: memoryview) -> int:
        """Checksum the entries, which are written, and add the index. Return its own checksum."""
        checksums = [zlib.crc32(part[each.start : each.start + each.size]) for each in self.entries]
        part[self.index_at : self.size] = index = self._listing + array("I", checksums).tobytes()
        return zlib.crc32(index)

    def _add(self, name: str, size: int, dtype: str = "", *box: tuple[int, ...]) -> None:
        self.entries.append(Entry(name, self.index_at, size, dtype, *box))
        self.index_at += -(-size // _ALIGNMENT) * _ALIGNMENT


def decode(index: bytes) -> list[tuple[Entry, int]]:
    """Return each entry with its checksum."""
    listing, _, checksums = index.partition(b"\n")
    rows = map(Entry._make, json.loads(listing))
    entries = (row._replace(offset=tuple(row.offset), shape=tuple(row.shape)) for row in rows)
    return list(zip(entries, array("I", checksums), strict=True))
