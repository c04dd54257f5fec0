"""Look inside a stream: its attributes, its containers, and the closures of its functions.

`source` uses this to find Hugging Face's datasets in a script's own class, and to see what a
`state_dict` has left out although the next samples do not show it: the generator that shuffles the
next epoch, or the leftover tokens of a source that a mixture seldom picks.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from trimtab.data.fetch import checksum

_DEPTH = 8  # not counting the libraries' own objects
_WIDTH = 256  # A larger container holds data.
_LIBRARIES = "datasets", "torchdata"
# What these wrap is run ahead by threads, or is only a template for workers.
_AHEAD = "Prefetcher", "ParallelMapper", "PinMemory", "_SingleThreadedMapper", "_ParallelMapperIter"
_LEAVES = type, types.ModuleType, int, float, str, bytes, type(None)


def walk(stream: Any, unentered: Collection[str] = ()) -> Iterator[tuple[Any, bool]]:
    """Yield each part of a stream once, and whether it is a library's own business.

    `unentered` names classes of the libraries whose own parts are left out.
    """
    queue, seen = deque([(stream, False, 0)]), set()
    while queue:
        part, in_library, depth = queue.popleft()
        if id(part) in seen or isinstance(part, _LEAVES):
            continue
        seen.add(id(part))
        if not isinstance(part, list | tuple | dict | deque) or _is_of_library(type(part)):
            in_library = _is_of_library(part if type(part) is types.FunctionType else type(part))
        yield part, in_library
        if depth < _DEPTH and not (in_library and type(part).__name__ in unentered):
            queue += ((each, in_library, depth + (not in_library)) for each in _inside(part))


def traces(stream: Any) -> tuple[int, ...]:
    """Return checksums of the states of the script's generators, and its lists' lengths."""
    found = (_trace(part) for part, in_library in walk(stream, _AHEAD) if not in_library)
    return tuple({checksum(trace) for trace in found if trace is not None})


def _inside(part: Any) -> Iterable[Any]:
    if isinstance(part, types.FunctionType):
        contents = []
        for cell in part.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                contents.append(cell.cell_contents)
        return contents
    if isinstance(part, types.MethodType):
        return [part.__self__]
    if isinstance(part, functools.partial):
        return [part.func, part.args, part.keywords]
    inner = part if isinstance(part, list | tuple | dict) else getattr(part, "__dict__", ())
    if len(inner) > _WIDTH:
        return []
    return list(inner.values() if isinstance(inner, dict) else inner)  # A thread may change it.


def _trace(part: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if isinstance(part, list | deque):
        return len(part) or None
    if isinstance(part, random.Random) and not isinstance(part, random.SystemRandom):
        return part.getstate()
    if isinstance(part, torch.Generator):
        return part.get_state()
    if numpy and isinstance(part, numpy.random.RandomState):
        return part.get_state(legacy=False)
    if numpy and isinstance(part, numpy.random.Generator):
        return part.bit_generator.state
    return None


def _is_of_library(definition: Any) -> bool:
    module = definition.__module__ or ""
    return module.partition(".")[0] in _LIBRARIES or module.startswith("trimtab.")
