"""`Position`: how far one stream has been trained on, and what helps to get there again.

`reading` makes positions, and `Streams` keeps those of the last committed step. Their fields are
part of the checkpoint format.
"""

from __future__ import annotations

import pickle
from typing import NamedTuple

from trimtab.errors import Fatal

FORMAT = 1


class Check(NamedTuple):
    """What reading a stream's first samples gave, to compare another reading with."""

    samples: int = 0
    checksum: int = 0  # of all those samples, in order
    draws: int = 0  # a checksum of the stream's global generators after them


class Mark(NamedTuple):
    """A stream's own `state_dict`, and its global generators, after so many samples."""

    samples: int
    checksum: int
    traces: tuple[int, ...]  # of the generators and lists in the stream, which `state` may omit
    state: bytes


class Position(NamedTuple):
    """Only `samples` must be up to date. The rest may be from any earlier step."""

    samples: int = 0  # that committed steps have taken
    first: Check = Check()  # after the first step, so that other data shows at once
    last: Check = Check()
    marks: tuple[Mark, ...] = ()  # the newest first
    seeded_apart: tuple[str, ...] = ()  # the generators whose seed differs between streams

    def encode(self) -> bytes:
        """Return a pickle that names no class."""
        checks, marks = (tuple(self.first), tuple(self.last)), [*map(tuple, self.marks)]
        return pickle.dumps((FORMAT, self.samples, checks, marks, self.seeded_apart))

    @classmethod
    def decode(cls, data: bytes) -> Position:
        version, *fields = pickle.loads(data)
        if version > FORMAT:
            raise Fatal(
                f"a stream's position has format {version}, and this Trimtab reads up to {FORMAT}: "
                "upgrade Trimtab"
            )
        samples, (first, last), marks, apart = fields
        return cls(samples, Check(*first), Check(*last), tuple(Mark(*m) for m in marks), apart)
