"""Stands in for a training script where torch would only add time.

It ticks until the file JOB.done appears. On SIGTERM it takes SAVE_SECONDS to write JOB.saved-RANK,
and then exits with 0, as well-behaved scripts do.
"""

import os
import signal
import sys
import time
from pathlib import Path

job, rank = sys.argv[1], os.environ["RANK"]


def save_and_exit(*_):
    time.sleep(float(os.environ.get("SAVE_SECONDS", "0")))
    Path(f"{job}.saved-{rank}").touch()
    sys.exit(0)


signal.signal(signal.SIGTERM, save_and_exit)
print(f"pid {os.getpid()} starts with {sys.argv[2:]}")
while not Path(f"{job}.done").exists():
    print("tick")
    time.sleep(1)
