"""The files through which the soak and its workers speak, in the job's folder."""

import contextlib
import json
import os
import time

from trimtab import protocol

_QUICK_SECONDS = 0.05
_HOLD_SECONDS = 20.0


class Board:
    def __init__(self, folder):
        self.folder = folder
        self._read, self._entries = 0, []

    # For the soak.

    def journal(self, event):
        with contextlib.suppress(FileNotFoundError), (self.folder / "journal").open("rb") as file:
            file.seek(self._read)
            for line in file.read().split(b"\n")[:-1]:
                self._read += len(line) + 1
                self._entries.append(json.loads(line))
        return [entry for entry in self._entries if entry["event"] == event]

    def set_pace(self, horizon, crawl_seconds):
        """Steps from `horizon` on are slow, so that a job lasts for as long as its faults do."""
        self.publish("pace", [horizon, crawl_seconds])

    def set_trap(self, point):
        """The next worker to reach the point waits there."""
        if not self.caught(point):
            (self.folder / f"trap-{point}").touch()

    def caught(self, point):
        """The pod and the pid of the worker that waits in the trap."""
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / f"caught-{point}").read_text())
        return None

    def clear_trap(self, point):
        for name in (f"trap-{point}", f"caught-{point}"):
            (self.folder / name).unlink(missing_ok=True)

    # For a worker.

    def keep_pace(self, step):
        began = time.monotonic()
        while True:
            time.sleep(_QUICK_SECONDS)
            horizon, crawl_seconds = json.loads((self.folder / "pace").read_text())
            if step < horizon or time.monotonic() - began >= crawl_seconds:
                return

    def reach(self, point):
        try:
            (self.folder / f"trap-{point}").unlink()
        except FileNotFoundError:
            return
        self.publish(f"caught-{point}", me := [os.environ[protocol.POD_VARIABLE], os.getpid()])
        deadline = time.monotonic() + _HOLD_SECONDS
        while self.caught(point) == me and time.monotonic() < deadline:
            time.sleep(0.01)

    def publish(self, name, value):
        (draft := self.folder / f"{name}.{os.getpid()}").write_text(json.dumps(value))
        draft.replace(self.folder / name)
