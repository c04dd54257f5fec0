"""Find out how a script leaves its `for` loop, before it runs the lines that follow.

`steps.Steps` must save after a `break`, a `return` or `sys.exit(0)`. It must not save after an
exception, which may strike between the optimizer's step and the scheduler's. Python has no hook for
this: a generator gets the same `GeneratorExit` in every case, and none while a variable still holds
it. So this module reads the script's frame, in three ways:

- `is_breaking`: the generator is being closed. If the frame stands at an instruction that drops a
  loop's iterator, the script has left by itself. This needs no tracing.
- `on_exit`: otherwise an exception is unwinding the frame, and the generator cannot see which. A
  trace function watches the next few instructions to learn whether it is `SystemExit(0)`.
- `HeldLoop`: a variable holds the generator, as in `bar = tqdm(enumerate(steps))`, so it is never
  closed. A trace function watches for the frame to leave the bytecode of the loop's body.

Tracing slows Python down, so it is off during the forward and backward passes, and never covers the
functions that a frame calls. Under a debugger, which has its own trace function, nothing is traced.
A loop that is left unseen is saved when the script ends.
"""

from __future__ import annotations

import dis
import enum
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# What a `for` does with its iterator at a `break` or a `return`, or when `islice` or `zip` ends it.
_DROPS = "POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"
_HANDLER_OPCODES = 3  # a handler has its exception by then


class ExitKind(enum.Enum):
    """How a script has left its loop early."""

    BREAK = enum.auto()  # or `return`
    EXIT = enum.auto()  # `sys.exit(0)`, or any way that showed only at the script's end


def is_breaking(frame: FrameType | None, asked_at: int) -> bool:
    """Whether a loop drops its iterator of its own accord, perhaps through others that wrap it.

    An exception closes a generator just as a `break` does, but it may leave a step half done, as
    between the optimizer's step and the scheduler's. Only the loop's instruction tells them apart.
    `asked_at` is the `instruction` that asked for the step. Any other FOR_ITER is of an inner loop,
    such as that over the micro-batches, and has raised.
    """
    if frame is None:
        return False
    if _is_generator(frame):
        return _operation(frame) in _DROPS or is_breaking(frame.f_back, asked_at)
    operation = _operation(frame)
    return frame.f_lasti == asked_at if operation == "FOR_ITER" else operation in _DROPS


def on_exit(frame: FrameType | None, leave: Callable[[ExitKind], None]) -> None:
    """An exception is unwinding `frame`. If it is `sys.exit(0)`, call `leave` ahead of handlers."""
    frames, handled, opcodes = list(_callers(frame)), sys.exc_info()[1], 0
    outer = handled.__context__ if handled else None

    def trace(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal opcodes
        opcodes += event == "opcode"
        error = argument[1] if event == "exception" else sys.exc_info()[1]
        arrived = error is not None and error is not outer
        if arrived or opcodes >= _HANDLER_OPCODES or (event == "return" and not frame.f_back):
            _untrace(frames)
            if arrived and _ends_well(error):
                leave(ExitKind.EXIT)

    _trace(frames, trace)


class HeldLoop:
    """A `for` over an iterator that outlives it, whose end shows only by tracing its frame."""

    def __init__(self, frame: FrameType, leave: Callable[[ExitKind], None]) -> None:
        """`frame` stands at the loop's FOR_ITER, whose jump target is the end of the body."""
        self._frame, self._head, self._leave = frame, frame.f_lasti, leave
        code = list(dis.get_instructions(frame.f_code))
        head = max(index for index, each in enumerate(code) if each.offset <= frame.f_lasti)
        end = code[head].argval
        while code[head - 1].opname == "EXTENDED_ARG":
            head -= 1
        self._body = range(code[head].offset, end)
        self._jumps = self._exits = False  # as of the last instruction in the body

    @classmethod
    def find(
        cls, frame: FrameType | None, made_at: tuple[int, int], leave: Callable[[ExitKind], None]
    ) -> HeldLoop | None:
        """Return the loop for which `frame` asks for a step, if that loop must be traced.

        It need not be if it is no `for`, or if its own line made the iterator, at `made_at`: then
        nothing else holds the iterator, and leaving the loop closes it.
        """
        loop = next(_callers(frame), None)
        if loop is None or _operation(loop) != "FOR_ITER" or place(loop) == made_at:
            return None
        return cls(loop, leave)

    def is_asking(self, frame: FrameType | None) -> bool:
        """Whether `frame` asks for a step on behalf of this very loop."""
        return next(_callers(frame), None) is self._frame and self._frame.f_lasti == self._head

    def start_tracing(self) -> None:
        """Call `leave` as soon as the frame runs an instruction outside the loop's body."""
        self._jumps = self._exits = False
        _trace([self._frame], self._trace)

    def stop_tracing(self) -> None:
        _untrace([self._frame])

    def _trace(self, frame: FrameType, event: str, argument: Any) -> None:
        """A jump out of the body is a `break`. Any other way out is an exception's."""
        inside, operation = frame.f_lasti in self._body, _operation(frame)
        if event == "exception":
            self._jumps, self._exits = False, _ends_well(argument[1])
        elif event == "opcode" and inside:
            self._jumps = operation.startswith(("JUMP", "RETURN", "FOR_ITER"))
            self._exits &= not self._jumps  # a handler in the body has caught it
        elif event in ("opcode", "return"):
            self.stop_tracing()
            if self._jumps or self._exits:
                self._leave(ExitKind.BREAK if self._jumps else ExitKind.EXIT)


def place(frame: FrameType | None) -> tuple[int, int]:
    """Return the script's frame and line that have led to `frame`, through any generators."""
    caller = next(_callers(frame), None)
    return (id(caller), caller.f_lineno) if caller else (0, 0)


def instruction(frame: FrameType | None) -> int:
    """Return the offset of the script's instruction that has led to `frame`, likewise."""
    caller = next(_callers(frame), None)
    return caller.f_lasti if caller else -1


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if not _is_generator(frame):
            yield frame
        frame = frame.f_back


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _ends_well(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _skip_call(*_: object) -> None:
    """Do nothing. A frame is traced only while its thread has some trace function."""


def _trace(frames: list[FrameType], trace: Callable[[FrameType, str, Any], Any]) -> None:
    if frames and sys.gettrace() in (None, _skip_call):
        for frame in frames:
            frame.f_trace, frame.f_trace_opcodes = trace, True
        sys.settrace(_skip_call)


def _untrace(frames: list[FrameType]) -> None:
    if sys.gettrace() is _skip_call:
        sys.settrace(None)
        for frame in frames:
            frame.f_trace, frame.f_trace_opcodes = None, False
