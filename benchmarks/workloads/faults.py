"""A way to make a rank hang while its process lives on."""

import signal
import time

HANG = signal.SIGUSR2


def allow_hang() -> None:
    signal.signal(HANG, lambda *_: time.sleep(3600))
