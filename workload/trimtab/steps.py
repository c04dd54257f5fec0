"""What `run.steps` returns. It tells the run when the script breaks out of its loop."""

from __future__ import annotations

import atexit
import inspect
import opcode
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Generic, TypeVar

from trimtab.agent import fatal
from trimtab.errors import Fatal
from trimtab.session.session import supervised

Step = TypeVar("Step")

# What a `break` or a `return` does with the iterator of a `for`. Neither can raise.
_DROPS = {opcode.opmap[name] for name in ("POP_TOP", "POP_ITER") if name in opcode.opmap}


class Steps(Generic[Step]):
    def __init__(
        self,
        offer: Callable[[], Generator[Step, None, None]],
        save: Callable[[], None],
        is_saved: Callable[[], bool],
    ) -> None:
        """`save` is called at a `break`. If it raises, the process will not exit with 0."""
        self._offer, self._save, self._is_saved = offer, save, is_saved
        self._steps = offer()

    def __next__(self) -> Step:
        return next(self._steps)

    def __iter__(self) -> Iterator[Step]:
        """A generator of its own, which ends with the `for` even if a progress bar keeps `self`."""
        try:
            for step in self._steps:  # noqa: UP028 (`yield from` would close it)
                yield step
        except GeneratorExit:
            if _is_breaking(sys._getframe().f_back):
                self._stop()
            raise

    def close(self) -> None:
        self._steps.close()

    def _stop(self) -> None:
        self._steps.close()
        self._steps = self._offer()
        try:
            self._save()
        except Exception as error:  # Python would only print what a finalizer raises
            atexit.register(_fail_unless_saved, self._is_saved, error)


def _is_breaking(frame: FrameType | None) -> bool:
    """Whether a loop drops its iterator of its own accord, perhaps through others that wrap it.

    An exception closes a generator just as a `break` does, but it may leave a step half done, as
    between the optimizer's step and the scheduler's. Only the loop's instruction tells them apart.
    """
    if frame is None:
        return False
    if frame.f_code.co_code[frame.f_lasti] in _DROPS:
        return True
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) and _is_breaking(frame.f_back)


def _fail_unless_saved(is_saved: Callable[[], bool], error: Exception) -> None:
    if is_saved():
        return
    traceback.print_exception(error, chain=False)
    sys.stdout.flush()
    sys.stderr.flush()
    if supervised() and isinstance(error, Fatal):
        fatal.tell(error)
    os._exit(1)  # an exit handler has no other way to change the exit code
