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

from trimtab.agent import fatal, worker
from trimtab.errors import Fatal
from trimtab.session.session import supervised

Step = TypeVar("Step")

# What a `for` does with its iterator at a `break` or a `return`, or when `islice` or `zip` ends it.
# None of them raises in the middle of a step.
_NAMES = "POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"
_DROPS = {opcode.opmap[name] for name in _NAMES if name in opcode.opmap}


class Steps(Generic[Step]):
    def __init__(
        self,
        offer: Callable[[], Generator[Step, None, None]],
        save: Callable[[], None],
        is_saved: Callable[[], bool],
        is_done: Callable[[Step], bool],
    ) -> None:
        """`save` is called at a `break`. If it raises, the process will not exit with 0.

        `is_done` tells whether a step's update has been made.
        """
        self._offer, self._save, self._is_saved, self._is_done = offer, save, is_saved, is_done
        self._steps = offer()
        self._in_hand: Step | None = None  # while the body of a `for` has it
        self._pid, self._exiting = os.getpid(), False

    def __next__(self) -> Step:
        return next(self._steps)

    def __iter__(self) -> Iterator[Step]:
        """A generator of its own, which ends with the `for` even if a progress bar keeps `self`."""
        atexit.register(self._at_exit)
        try:
            for step in self._steps:
                self._in_hand = step
                yield step
                self._in_hand = None
        except GeneratorExit:
            if self._in_hand is not None:
                self._rewind()
                if _is_breaking(sys._getframe().f_back):
                    self._stop()
            raise
        finally:
            if self._in_hand is None and not self._exiting:
                atexit.unregister(self._at_exit)

    def close(self) -> None:
        self._steps.close()

    def _rewind(self) -> None:
        """End the loop. A further `for` begins another."""
        self._steps.close()
        self._steps = self._offer()

    def _stop(self) -> None:
        self._in_hand = None
        try:
            self._save()
        except Exception as error:  # Python would only print what a finalizer raises
            if self._exiting:
                _fail_unless_saved(self._is_saved, error)
            atexit.register(_fail_unless_saved, self._is_saved, error)

    def _at_exit(self) -> None:
        """The loop was left unseen: by `sys.exit`, or by a `break` while others hold its iterator.

        A launcher has saved by now, if the script ended well. Any other process cannot tell that.
        """
        step, self._in_hand, self._exiting = self._in_hand, None, True
        self._steps.close()
        ended_well = not (worker.running() or hasattr(sys, "last_value"))
        if step is not None and ended_well and self._is_done(step) and os.getpid() == self._pid:
            self._stop()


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
