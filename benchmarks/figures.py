"""A measured figure, and how it is printed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    samples: Sequence[float]
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)

    def __str__(self) -> str:
        text = f"{self.name:62} {self.value:8.3f} {self.unit:2}"
        if len(self.samples) > 1:
            text += f" [{min(self.samples):.3f}-{max(self.samples):.3f}] n={len(self.samples)}"
        for bound, words in ((self.at_least, "at least"), (self.at_most, "at most")):
            if bound is not None:
                text += f"  target {words} {bound:.3g}: {'MISSED' if self.missed else 'met'}"
        return text
