"""Read one stream from a position on, with the same result in whichever process this runs.

A stream's `state_dict` often leaves something out, such as a packer's leftover tokens. So none is
trusted: a `Mark` counts only if the samples after it, which were trained on already, come out as
they did then. Failing that, the stream is replayed from its start, which is checked likewise.

Each stream has its own state of the global generators, which is swapped in while it runs.
`readers` calls this module.
"""

from __future__ import annotations

import contextlib
import logging
import pickle
import time
from collections.abc import Generator, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from trimtab.data import generators
from trimtab.data.fetch import FetchCost, checksum
from trimtab.data.sampler import SampleOrder
from trimtab.data.streams.position import Check, Mark, Position
from trimtab.data.streams.source import NoCopy, Source
from trimtab.errors import Fatal

log = logging.getLogger(__name__)

PROOF_SAMPLES = 256  # that must come out right after a mark, and the fewest between two marks
_MARKS = 3  # The newest only proves the one before, and a state may be exact only at times.
_STATE_BYTES_PER_SAMPLE = 256  # A larger state is taken less often.
_SLICE_SECONDS = 0.25  # of a replay, between signs of life


class Request(NamedTuple):
    """Which stream to read, and from where."""

    stream: int
    streams: int
    share: int  # its samples in each step
    position: Position
    order: SampleOrder  # for its seeds
    accept_data_change: bool


class Chunk(NamedTuple):
    """A stream's samples for one step. At its end they are fewer than its share."""

    samples: list[Any]
    after: Position
    cost: FetchCost


def read(source: Source, request: Request) -> Generator[Position | Chunk | None, None, None]:
    """Yield None at times during a replay, then the position reached, then each step's chunk."""
    preview = yield from _preview(source, request)
    reading, position = yield from _resume(source, request)
    yield position
    while True:
        began, cpu = time.perf_counter(), time.process_time()
        samples = reading.take(request.share)
        check, marks = reading.check(), position.marks
        if preview and not position.samples and preview[:2] != check[:2]:
            raise Fatal(
                f"stream {request.stream} of {request.streams} gives other samples each time it is "
                "opened, so it could not resume, and may overlap the other streams. Give each of "
                "its shuffles and generators a seed. Or pass accept_data_change=True, and samples "
                "may be lost or repeated"
            )
        if len(samples) == request.share and (mark := reading.mark(marks[0] if marks else None)):
            marks = (mark, *marks)[:_MARKS]
        first = position.first if position.first.samples else check
        position = position._replace(samples=check.samples, first=first, last=check, marks=marks)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        yield Chunk(samples, position, FetchCost(len(samples), seconds, cpu, 0))
        if len(samples) < request.share:
            return


class _Reading:
    """One pass over a stream, from its start or from a mark."""

    def __init__(
        self, source: Source, request: Request, mark: Mark | None = None, trial: bool = False
    ) -> None:
        self._index, self._has_state = request.stream, True
        self._samples, self._checksum = (mark.samples, mark.checksum) if mark else (0, 0)
        state, drawn = pickle.loads(mark.state) if mark else ({}, {})
        with generators.preserved():
            # Alike for all streams, which may each shuffle one list of files and take a part of it.
            generators.seed(request.order.stream_seed())
            apart = request.position.seeded_apart
            generators.seed(request.order.stream_seed(request.stream), only=apart)
            self._stream = source.open(request.stream, request.streams, trial)
            self._stream.start(state)
            self._generators = generators.states() | drawn

    def take(self, count: int) -> list[Any]:
        """Return the next samples, which are fewer only at the stream's end."""
        with self._running():
            return list(self._next(count))

    def skip_to(self, samples: int) -> Iterator[None]:
        """Go on until so many samples are read, or the stream ends. Yield signs of life."""
        while self._samples < samples:
            before, deadline = self._samples, time.monotonic() + _SLICE_SECONDS
            with self._running():
                for _ in self._next(samples - before):
                    if time.monotonic() > deadline:
                        break
            if self._samples == before:
                return
            yield None

    def check(self) -> Check:
        return Check(self._samples, self._checksum, checksum(self._generators))

    def matches(self, mark: Mark) -> bool:
        """Return whether this reading is as the one was that made the mark."""
        at_mark = (self._samples, self._checksum) == (mark.samples, mark.checksum)
        return at_mark and set(mark.traces) <= set(self._stream.traces())

    def mark(self, previous: Mark | None) -> Mark | None:
        """Return a new mark, if one is due and the stream has a state."""
        since, size = (previous.samples, len(previous.state)) if previous else (0, 0)
        interval = max(PROOF_SAMPLES, size // _STATE_BYTES_PER_SAMPLE)
        if not self._has_state or self._samples < since + interval:
            return None
        try:
            with generators.preserved():
                if state := self._stream.state_dict():
                    saved = pickle.dumps((state, self._generators))
                    return Mark(self._samples, self._checksum, self._stream.traces(), saved)
        except Exception as error:
            log.warning("Stream %d's state cannot be saved: %r", self._index, error)
        self._has_state = False
        return None

    def _next(self, count: int) -> Iterator[Any]:
        for sample in islice(self._stream.samples, count):
            self._samples, self._checksum = self._samples + 1, checksum(sample, self._checksum)
            yield sample

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with generators.preserved():
            generators.restore(self._generators)
            yield
            self._generators = generators.states()


def _preview(source: Source, request: Request) -> Generator[None, None, Check | None]:
    """Read a new stream's first step an extra time, so that a missing seed shows at once."""
    if request.position.samples or request.accept_data_change or not source.movable:
        return None
    try:
        reading = _Reading(source, request, trial=True)
        yield from reading.skip_to(request.share)
    except Exception:  # The reading that counts raises it, at the step that needs the sample.
        return None
    return reading.check()


def _resume(source: Source, request: Request) -> Generator[None, None, tuple[_Reading, Position]]:
    """Return a reading that stands at the requested position, and that position."""
    position, began = request.position, time.monotonic()
    reading = yield from _from_a_mark(source, request)
    if reading is None:
        if request.accept_data_change and _is_other_data(source, request):
            log.warning("Stream %d has changed, so it is read from its start", request.stream)
            return _Reading(source, request), Position(seeded_apart=position.seeded_apart)
        reading = yield from _from_the_start(source, request)
    yield from reading.skip_to(position.samples)
    if (reached := reading.check()).samples < position.samples:
        _report_change(request, f"ends after {reached.samples} samples")
    if position.samples:
        seconds = time.monotonic() - began
        log.info(
            "Stream %d is at sample %d, after %.1f s", request.stream, position.samples, seconds
        )
    return reading, position._replace(last=reached)


def _from_a_mark(source: Source, request: Request) -> Generator[None, None, _Reading | None]:
    """Return a reading from the newest mark that proves to be exact, if any does."""
    last, problem = request.position.last, ""
    for later, mark in pairwise(request.position.marks):
        try:
            reading = _Reading(source, request, mark, trial=True)
            yield from reading.skip_to(later.samples)
            if reading.matches(later):
                yield from reading.skip_to(last.samples)
                if reading.check() == last:
                    return reading
            problem = "it leads to other samples, buffers or random draws than before"
        except Exception as error:  # If the state is not the cause, a replay raises it again.
            problem = str(error) if isinstance(error, NoCopy) else repr(error)
    if problem:
        log.warning(
            "Stream %d cannot resume from its state_dict: %s. Replaying its %d samples instead",
            request.stream,
            problem,
            request.position.samples,
        )
    return None


def _from_the_start(source: Source, request: Request) -> Generator[None, None, _Reading]:
    reading = _Reading(source, request)
    for check in (request.position.first, request.position.last):
        yield from reading.skip_to(check.samples)
        if reading.check()[:2] != check[:2]:
            _report_change(request, f"differs within its first {check.samples} samples")
            break
    return reading


def _is_other_data(source: Source, request: Request) -> bool:
    """Return whether the stream begins in another way than it did, and in the same one twice."""
    first, found = request.position.first, set()
    with contextlib.suppress(NoCopy):
        for _ in range(2 if first.samples else 0):
            reading = _Reading(source, request, trial=True)
            reading.take(first.samples)
            found.add(reading.check()[:2])
    return len(found) == 1 and first[:2] not in found


def _report_change(request: Request, finding: str) -> None:
    """Raise, unless the script accepts that samples may be lost or repeated."""
    text = (
        f"stream {request.stream} of {request.streams} is not the one that the job has taken "
        f"{request.position.samples} samples from: it {finding}"
    )
    if not request.accept_data_change:
        raise Fatal(
            f"{text}. Give each of its shuffles and generators a seed, and undo any change to its "
            "data. Or pass accept_data_change=True, and samples may be lost or repeated"
        )
    log.warning("Samples may be lost or repeated, since %s", text)
