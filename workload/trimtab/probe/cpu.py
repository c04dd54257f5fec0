"""The speed of one core, by the wall clock."""

from __future__ import annotations

import hashlib
import platform
import re
import time
from pathlib import Path

# A throttled process runs at full speed until its quota is spent, so this spans several of the
# scheduler's 100 ms periods.
_WINDOW_SECONDS = 0.4
_BLOCK = bytes(64 * 1024)


def speed() -> float:
    start, blocks = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < _WINDOW_SECONDS:
        hashlib.sha256(_BLOCK).digest()
        blocks += 1
    return blocks * len(_BLOCK) / elapsed


def model() -> str:
    try:
        text = Path("/proc/cpuinfo").read_text(errors="replace")
    except OSError:
        text = ""
    # x86 has the first; Arm has the others.
    found = re.findall(r"^(?:model name|CPU implementer|CPU part)\s*: (.*)$", text, re.MULTILINE)
    return " ".join(sorted(set(found)))[:200] or platform.machine()
