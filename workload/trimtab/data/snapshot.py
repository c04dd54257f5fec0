"""Notices a change to a dataset, which would not reach its copies in other processes.

It follows attributes, containers and closures, and the classes and global variables of the script's
own code, nearest first and up to a limit. It samples large containers and arrays.
"""

import dis
import functools
import logging
import os
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from operator import is_
from pathlib import PurePath
from typing import Any

import torch

_MOST_PLACES = 256
_MOST_ITEMS = 128  # of one container
_MOST_FOLLOWED = 16  # of the items of a list, or of a large dict
_LENGTH = object()  # the key of a container's length, among its contents
_VALUES = (str, bytes, int, float, complex, type(None), PurePath)  # A path only caches its parts.
_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(__file__))

_Contents = dict[Any, Any]
_Reader = Callable[[], _Contents]


class Scratch:
    """A base for state that changes no sample, such as open files. Snapshots leave it out."""


_IGNORED = (*_VALUES, types.ModuleType, logging.Logger, Scratch)


class Snapshot:
    """Of the objects that these names stand for."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self._places = list(islice(_walk(roots), _MOST_PLACES))

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        return next(self._changes(filling=False), None)

    def settle(self) -> str | None:
        """After a first read, which may fill in what was None or missing, such as an open file."""
        if not (change := next(self._changes(filling=True), None)):
            self._places = list(islice(_walk(self._roots), _MOST_PLACES))
        return change

    def _changes(self, filling: bool) -> Iterator[str]:
        for name, read, before in self._places:
            try:
                now = read()
            except Exception:  # It could be read before.
                yield name
                continue
            if now.keys() == before.keys() and all(map(is_, now.values(), before.values())):
                continue
            for key in before if filling else {**before, **now}:
                old, new = before.get(key), now.get(key)
                equal = type(old) is type(new) and isinstance(old, _VALUES) and old == new
                if not (old is new or equal or (filling and old is None)):
                    yield _name(name, key)


def _walk(roots: _Contents) -> Iterator[tuple[str, _Reader, _Contents]]:
    queue, seen = deque(roots.items()), {}
    while queue:
        name, thing = queue.popleft()
        if issubclass(type(thing), _IGNORED) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        with suppress(Exception):  # The script's objects may raise anything when looked at.
            for read in _readers(thing):
                contents = read()
                yield name, read, contents
                bulk = _LENGTH in contents  # samples or their paths, as a rule
                for key, item in islice(contents.items(), _MOST_FOLLOWED if bulk else None):
                    if not (isinstance(key, str) and "_hooks" in key):  # A Module has a dozen.
                        queue.append((_name(name, key), item))
        if _is_script_class(type(thing)):
            queue.append((type(thing).__name__, type(thing)))


def _readers(thing: Any) -> Iterator[_Reader]:
    if state := _state_reader(thing):
        yield lambda: {None: state()}
    elif isinstance(thing, type):
        for base in filter(_is_script_class, thing.__mro__):
            yield functools.partial(_class_attributes, base)
    elif isinstance(thing, types.FunctionType):
        yield _variables_reader(thing)
    elif isinstance(thing, types.MethodType):
        yield lambda: {"__self__": thing.__self__, "__func__": thing.__func__}
    elif isinstance(thing, functools.partial):
        yield lambda: {"func": thing.func, "args": thing.args, "keywords": thing.keywords}
    else:
        if isinstance(thing, dict | list | tuple | set | deque):
            yield functools.partial(_items, thing)
        if hasattr(thing, "__dict__"):
            yield lambda: dict(islice(vars(thing).items(), _MOST_ITEMS))
        if slots := _slots(type(thing)):
            yield lambda: {slot: getattr(thing, slot, None) for slot in slots}


def _state_reader(thing: Any) -> Callable[[], object] | None:
    """For objects whose state is not in attributes: generators, tensors and other memory."""
    numpy = sys.modules.get("numpy")
    if isinstance(thing, random.Random):
        return lambda: hash(thing.getstate())
    if isinstance(thing, torch.Generator):
        return lambda: hash((*thing.get_state()[:64].tolist(),))  # its seed, place and first words
    if isinstance(thing, torch.Tensor):
        return lambda: thing._version  # counts writes in place
    if numpy and isinstance(thing, numpy.ndarray):
        every = thing.size // _MOST_ITEMS + 1
        return lambda: thing.flags.writeable and thing.flat[::every].tobytes()
    if numpy and isinstance(thing, numpy.random.Generator):
        return lambda: repr(thing.bit_generator.state)
    if numpy and isinstance(thing, numpy.random.RandomState):
        return lambda: repr(thing.get_state(legacy=False))
    try:
        memoryview(thing).release()
    except (TypeError, ValueError):
        return None
    return lambda: _some_bytes(thing)


def _some_bytes(thing: Any) -> bytes:
    with memoryview(thing) as view:
        if view.readonly:
            return b""
        return (view[:: len(view) // _MOST_ITEMS + 1] if view.ndim else view).tobytes()


def _items(container: Any) -> _Contents:
    if isinstance(container, dict):
        items = dict(islice(container.items(), _MOST_ITEMS))
    elif isinstance(container, list | tuple):
        items = dict(enumerate(container[:: len(container) // _MOST_ITEMS + 1]))
    else:
        items = dict(enumerate(islice(container, _MOST_FOLLOWED)))
    # A small dict's keys tell its length, and its first read may add to them.
    small = isinstance(container, dict) and len(container) < _MOST_ITEMS
    return items if small else {**items, _LENGTH: len(container)}


def _variables_reader(function: types.FunctionType) -> _Reader:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    own = _is_script_file(function.__code__.co_filename)
    names = sorted(set(_global_names(function.__code__))) if own else []
    return lambda: {
        **{name: function.__globals__.get(name) for name in names},
        **{name: cell.cell_contents for name, cell in cells.items()},
    }


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            yield instruction.argval
        elif isinstance(instruction.argval, types.CodeType):
            yield from _global_names(instruction.argval)


def _class_attributes(kind: type) -> _Contents:
    return {
        name: getattr(value, "fget", None) or getattr(value, "__func__", value)
        for name, value in vars(kind).items()
        if name in ("__getitem__", "__call__") or not name.startswith(("__", "_abc_"))
    }


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    slots = [name for name, value in members if isinstance(value, types.MemberDescriptorType)]
    return slots if hasattr(kind, "__slots__") else []


def _is_script_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and _is_script_file(file))


def _is_script_file(path: str) -> bool:
    return "-packages" + os.sep not in path and not path.startswith((*_LIBRARIES, "<frozen"))


def _name(owner: str, key: object) -> str:
    return f"{owner}.{key}" if isinstance(key, str) else owner
