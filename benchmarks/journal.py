"""A file of timed events that every rank appends to, and the benchmark reads."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Event = dict[str, Any]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal.jsonl"
        self._path.touch()
        self._events: list[Event] = []
        self._offset = 0

    def add(self, **fields: object) -> None:
        # On Linux, all processes share the monotonic clock.
        event = {"time": time.monotonic(), "pid": os.getpid(), **fields}
        with self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def read(self) -> list[Event]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        self._events += map(json.loads, lines)
        return self._events

    def wait(
        self, wanted: Callable[[Event], bool], count: int = 1, timeout: float = 180
    ) -> list[Event]:
        """The first `count` matching events."""
        deadline = time.monotonic() + timeout
        while len(found := list(filter(wanted, self.read()))) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the job stalled; see {self._path.with_name('output.log')}")
            time.sleep(0.02)
        return found[:count]
