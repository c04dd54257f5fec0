"""The GPUs behind the fake libraries: a JSON file, so that they outlive a process, as limits do.

Figures are milliwatts. Each write is logged with the limits that it left behind.
"""

import json
import os
import signal
from pathlib import Path

VARIABLE = "FAKE_GPUS"


def load():
    return json.loads(Path(os.environ[VARIABLE]).read_text())


def store(board):
    partial = Path(f"{os.environ[VARIABLE]}.{os.getpid()}")
    partial.write_text(json.dumps(board))
    partial.replace(os.environ[VARIABLE])


def gpu(index):
    return load()["gpus"][index]


def set_limit(index, milliwatts):
    board = load()
    ceiling = board["gpus"][index].get("clamps_to", milliwatts)
    board["gpus"][index]["limit"] = min(milliwatts, ceiling)
    board["history"].append([each["limit"] for each in board["gpus"]])
    store(board)
    if len(board["history"]) == board.get("kill_at_write"):
        os.kill(os.getpid(), signal.SIGKILL)
