"""Make the state of Hugging Face's `IterableDataset.shuffle` exact, without storing its buffer.

That shuffle works in rounds: fill the buffer, permute it, yield half and keep half. Its own state
leaves out the buffer and the generator. Here the state is that of the source and the generator at
the start of the round that read the oldest sample still in the buffer, and the number of outputs
since. A resume repeats those rounds, about log2(buffer_size) of them, with blanks in the place of
older samples. No blank is left by the end.

`Source` calls `make_exact`. This leans on the library's private classes, so it is used only if it
gives the installed version's own order. Otherwise `reading` finds the state inexact, and replays.
"""

from __future__ import annotations

import copy
import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_MODULE = "datasets.iterable_dataset"


def make_exact(part: Any) -> None:
    """If this part of a stream is Hugging Face's dataset, change the class of its shuffles."""
    if (library := sys.modules.get(_MODULE)) and isinstance(part, library.IterableDataset):
        _replace_shuffles(getattr(part, "_ex_iterable", None))


def _replace_shuffles(stage: Any) -> None:
    if type(stage).__name__ == "BufferShuffledExamplesIterable" and (exact := _exact_class()):
        stage.__class__ = exact
    sources = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    for source in sources or getattr(stage, "ex_iterables", []):
        _replace_shuffles(source)


class _Format(NamedTuple):
    """How a round's items, which are examples or Arrow tables with their keys, are handled."""

    size: Callable[[Any], int]
    # Takes what was kept, the number of blanks before it, the new items, their order and how many
    # are to leave. Returns the items to yield, and what is kept.
    mix: Callable[[list[Any], int, list[Any], Any, int], tuple[list[Any], list[Any]]]


def _mix_examples(kept: list[Any], blanks: int, new: list[Any], order: Any, leaving: int) -> Any:
    rows = [None] * blanks + kept + new
    mixed = [rows[index] for index in order.tolist()]
    return mixed[:leaving], mixed[leaving:]


def _mix_tables(kept: list[Any], blanks: int, new: list[Any], order: Any, leaving: int) -> Any:
    items = kept + new
    rows = importlib.import_module("pyarrow").concat_tables([table for _, table in items])
    key, mixed = items[-1][0], rows.take((order - blanks).clip(min=0))  # A blank is any row.
    return [(key, mixed.slice(0, leaving))], [(key, mixed.slice(leaving))]


class _ExactShuffle:
    """Goes before the library's class among the bases, and replaces its iteration and state."""

    ex_iterable: Any
    generator: Any
    buffer_size: int
    _state_dict: dict[str, Any] | None

    def __iter__(self) -> Iterator[Any]:
        return self._shuffle(self.ex_iterable.__iter__, _Format(lambda _: 1, _mix_examples))

    def _iter_arrow(self) -> Iterator[Any]:
        return self._shuffle(self.ex_iterable.iter_arrow, _Format(lambda x: len(x[1]), _mix_tables))

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        # The round is pickled, since later stages copy this state for every sample.
        self._state_dict = {"round": None, "outputs": 0, "type": "ExactShuffle"}
        return self._state_dict

    def load_state_dict(self, state: dict[str, Any]) -> dict[str, Any]:
        (own := self._init_state_dict()).update(round=state["round"], outputs=state["outputs"])
        return own

    def _shuffle(self, open_source: Callable[[], Iterator[Any]], form: _Format) -> Iterator[Any]:
        numpy, state = sys.modules["numpy"], self._state_dict or self._init_state_dict()
        generator, blanks, skipped = copy.deepcopy(self.generator), 0, state["outputs"]
        if state["round"]:
            source_state, generator.bit_generator.state, blanks = pickle.loads(state["round"])
            self.ex_iterable.load_state_dict(source_state)
        source, outputs = open_source(), 0
        kept: list[Any] = []
        read_in = numpy.full(blanks, -1)  # for each sample in the buffer, the round that read it
        starts: dict[int, tuple[bytes, int]] = {}  # of rounds: the state, and the outputs before
        for number in range(sys.maxsize):
            start = self.ex_iterable.state_dict(), generator.bit_generator.state, len(read_in)
            starts[number] = (number == 0 and state["round"]) or pickle.dumps(start), outputs
            new, size = self._fill(source, len(read_in), form)
            if not size:
                return
            read_in = numpy.append(read_in, numpy.full(size - len(read_in), number))
            oldest, order = int(read_in.min()), generator.permutation(size)
            leaving = size - (self.buffer_size // 2 if size >= self.buffer_size else 0)
            items, kept = form.mix(kept, 0 if number else blanks, new, order, leaving)
            read_in = read_in[order[leaving:]]
            starts = {key: each for key, each in starts.items() if key >= oldest}
            for item in items:
                if (outputs := outputs + 1) > skipped:
                    state["round"], before = starts[oldest]
                    state["outputs"] = outputs - before
                    yield item

    def _fill(self, source: Iterator[Any], size: int, form: _Format) -> tuple[list[Any], int]:
        """Return the items that fill a buffer of this size, and its size with them."""
        new = []
        for item in source:
            new.append(item)
            if (size := size + form.size(item)) >= self.buffer_size:
                break
        return new, size


@functools.cache
def _exact_class() -> type | None:
    """Return the subclass, or None if the installed version shuffles in another way."""
    library = sys.modules[_MODULE]
    base = library.BufferShuffledExamplesIterable

    def keeping_class(name: str) -> Callable[..., Any]:
        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            derived = getattr(base, name)(self, *arguments, **keywords)
            derived.__class__ = exact
            return derived

        return method

    derivations = [name for name in dir(base) if name.endswith(("_data_sources", "shift_rngs"))]
    members = {name: keeping_class(name) for name in derivations}
    exact = type("ExactShuffle", (_ExactShuffle, base), members | {"__module__": __name__})
    try:
        return exact if _shuffled(library, exact) == _shuffled(library, base) else None
    except Exception:  # Its private classes have changed.
        return None


def __getattr__(name: str) -> type:
    """Let pickle find the subclass, as for a DataLoader whose workers are spawned."""
    if name == "ExactShuffle" and importlib.import_module(_MODULE) and (exact := _exact_class()):
        return exact
    raise AttributeError(name)


def _shuffled(library: Any, kind: type) -> list[Any]:
    """Return what a class makes of a few rounds of examples, and of tables."""
    arrow, numpy = importlib.import_module("pyarrow"), sys.modules["numpy"]
    tables = [(n, arrow.table({"n": range(3 * n, 3 * n + 3)})) for n in range(14)]
    examples = library.ExamplesIterable(lambda: ((n, {"n": n}) for n in range(40)), {})
    in_tables = library.ArrowExamplesIterable(lambda: iter(tables), {})
    plain, columnar = (kind(each, 7, numpy.random.default_rng(0)) for each in (examples, in_tables))
    return [*plain, *((key, table.to_pydict()) for key, table in columnar.iter_arrow())]
