"""Cut a row of workers into tensor-parallel replicas."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from trimtab_operator.policy.group import Replica, Seat

Score = tuple[int, ...]  # compared in order; higher is better


def add(first: Score, second: Score) -> Score:
    return tuple(a + b for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class Widths:
    """Those that a replica may have."""

    least: int
    full: int

    def usable(self, workers: int) -> int:
        """How many of so many workers replicas can take."""
        whole, rest = divmod(workers, self.full)
        return workers if (whole + bool(rest)) * self.least <= workers else whole * self.full


class Cutter:
    """The best cut uses the most workers, in the fewest replicas, and moves the fewest shards.

    With `pack`, having few narrow replicas counts for more than moving few shards.
    """

    def __init__(self, widths: Widths, old: Sequence[Replica], pack: bool) -> None:
        self._widths, self._pack, self._old = widths, pack, set(old)
        self._homes = {seat: index for index, replica in enumerate(old) for seat in replica}

    def cut(self, row: Sequence[Seat]) -> tuple[Score, list[Replica]]:
        # For each prefix of the row: its best score, and the width of the replica that ends it.
        best: list[tuple[Score, int]] = [((0, 0, 0, 0, 0), 0)]
        for end in range(1, len(row) + 1):
            options = [(best[end - 1][0], 0)]
            for width in range(self._widths.least, min(self._widths.full, end) + 1):
                score = self._score(tuple(row[end - width : end]))
                options.append((add(best[end - width][0], score), width))
            best.append(max(options, key=lambda option: option[0]))
        replicas, end = [], len(row)
        while end:
            if width := best[end][1]:
                replicas.append(tuple(row[end - width : end]))
            end -= width or 1
        return best[-1][0], replicas[::-1]

    def _score(self, replica: Replica) -> Score:
        packed = self._pack and len(replica) == self._widths.full
        together = max(Counter(map(self._home, replica)).values())
        return len(replica), -1, packed, replica in self._old, together

    def _home(self, seat: Seat) -> Hashable:
        """Its old replica, or else the part of its pod that a healthy replica would take."""
        return self._homes.get(seat, (seat[0], seat[1] // self._widths.full))
