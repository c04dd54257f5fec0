"""Format the text that goes into status and CLI output, and truncate it to fit."""

import bisect
import json
import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

_LISTED_REPLICAS = 8
_ESCAPED = re.compile("[<>&\u2028\u2029]")  # by Go's JSON, beyond what Python's escapes


def count(number: int, noun: str) -> str:
    """Return the number with its noun, such as "1 pod" or "2 pods"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Return a duration in its two largest units, such as "1h5m"."""
    if seconds < 59.5:
        return f"{seconds:.3g}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    first = next(index for index, (number, _) in enumerate(parts) if number)
    return "".join(f"{number}{unit}" for number, unit in parts[first : first + 2] if number)


def memory(size: int) -> str:
    """Return a number of bytes in MiB or GiB, rounded up, so that a limit raised by it suffices."""
    mib = -(-size // 2**20)
    return f"{mib} MiB" if mib < 1024 else f"{-(-mib * 10 // 1024) / 10:g} GiB"


def and_more(total: int) -> str:
    """Return the suffix for a message that names only the first of `total` things."""
    return f" (and {total - 1} more)" if total > 1 else ""


def significant(value: float, digits: int = 3) -> float:
    """Round a value to so many significant digits."""
    return float(f"{value:.{digits}g}")


def times(ratio: Fraction) -> str:
    """Return a ratio in words, such as "twice" or "1.5 times"."""
    return "twice" if ratio == 2 else f"{significant(float(ratio)):g} times"


def widths(replicas: Sequence[int]) -> str:
    """Describe tensor-parallel replicas, given each one's number of workers."""
    if len(replicas) == 1:
        return f"a replica of width {replicas[0]}"
    if len(replicas) <= _LISTED_REPLICAS:
        return f"replicas of widths {'+'.join(map(str, replicas))}"
    kinds = sorted(Counter(replicas).items(), reverse=True)
    return ", ".join(f"{count(number, 'replica')} of width {width}" for width, number in kinds)


def truncate(text: str, max_bytes: int) -> str:
    """Return the longest prefix that the API server stores in `max_bytes`.

    Counting characters would not do: one can take up to six bytes as JSON.
    """
    text = text[:max_bytes]
    if _stored_bytes(text) <= max_bytes:
        return text
    fitting = bisect.bisect(range(len(text)), max_bytes, key=lambda n: _stored_bytes(text[:n]))
    return text[: fitting - 1]


def tail(text: str, max_bytes: int) -> str:
    """Return the longest suffix that the API server stores in `max_bytes`."""
    return truncate(text[::-1], max_bytes)[::-1]


def _stored_bytes(text: str) -> int:
    quoted = json.dumps(_ESCAPED.sub("\0", text), ensure_ascii=False)
    return len(quoted.encode(errors="replace")) - len('""')
