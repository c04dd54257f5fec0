"""Phrases that messages share."""

from collections import Counter
from collections.abc import Sequence

_LISTED_REPLICAS = 8


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def brief(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def widths(replicas: Sequence[int]) -> str:
    if len(replicas) == 1:
        return f"a replica of width {replicas[0]}"
    if len(replicas) <= _LISTED_REPLICAS:
        return f"replicas of widths {'+'.join(map(str, replicas))}"
    kinds = sorted(Counter(replicas).items(), reverse=True)
    return ", ".join(f"{count(number, 'replica')} of width {width}" for width, number in kinds)
