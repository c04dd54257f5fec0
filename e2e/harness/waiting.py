"""Waiting for a cluster to get somewhere."""

import time
from collections.abc import Callable
from typing import TypeVar

from e2e.harness.commands import CommandError

T = TypeVar("T")


def wait_until(
    what: str,
    observe: Callable[[], T],
    accept: Callable[[T], object] = bool,
    *,
    timeout: float = 60,
    interval: float = 0.5,
) -> T:
    """Poll `observe` until `accept` likes its result, and return that result.

    The two are apart so that a timeout can show what was last seen. An object or a field that
    does not exist yet counts as "not yet"; any other error, such as an assertion, ends the wait.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        try:
            seen = observe()
            if accept(seen):
                return seen
            last = repr(seen)
        except (CommandError, LookupError) as error:
            last = f"{type(error).__name__}: {error}"
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}; last saw {last}")
        time.sleep(interval)
