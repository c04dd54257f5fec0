"""In a worker: record the script's imports, and serve those that its `template` has made.

An import is served only if all that it depended on is unchanged. Otherwise the launcher is told,
and the worker does without: it starts over in a fresh Python or, if peers or children may depend
on it by then, imports the modules again. Native code cannot be loaded twice, so a worker exits if
it goes on to import some.

The record is a prefix of what the script did. It ends where a template could not follow, as once
the script has patched a module.
"""

from __future__ import annotations

import _imp
import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from trimtab.launcher import imports, observe
from trimtab.launcher.imports import Context, Import, SharedFile
from trimtab.launcher.preloaded import Preloaded

# Every import of a module that is not in `sys.modules` calls this one's `_find_and_load`. A finder
# would not do: it cannot tell an import from a library's `find_spec`, nor see where one ends.
_BOOTSTRAP: Any = vars(importlib)["_bootstrap"]
_MAX_IMPORTS = 300  # each costs a few milliseconds of checks


class Replay:
    """Made in the launcher or a template, and started in each of its forks."""

    def __init__(self, per_worker: Collection[str], refusals: SharedFile) -> None:
        self._per_worker, self._refusals = per_worker, refusals
        self._bindings = observe.Bindings()
        self._tensor_defaults = observe.tensor_defaults()
        self._load = _BOOTSTRAP._find_and_load
        self._preloaded: Sequence[Preloaded] = ()
        self._hidden: dict[str, int] = {}  # by module: the index of its import
        self._stale: dict[str, str] = {}  # modules that cannot be loaded again, and why they must
        self._revealed = self._recorded = 0
        self._record: str | None = None  # the path of a `SharedFile`
        self._late = False

    def hold(self, preloaded: Sequence[Preloaded]) -> None:
        """Hide these imports, which this process has just made."""
        self._preloaded = preloaded
        for index, each in reversed(list(enumerate(preloaded))):
            self._bindings.watch(each.made.modules)
            self._hidden |= dict.fromkeys(each.made.modules, index)
            each.hide()

    def start(self, record: str, start_over: Callable[[], NoReturn]) -> None:
        self._record, self._start_over, self._pid = record, start_over, os.getpid()
        _BOOTSTRAP._find_and_load = self._import

    def _import(self, name: str, importer: Any) -> Any:
        if name in self._hidden and name not in sys.modules:
            _imp.acquire_lock()
            try:
                self._serve(name)
            finally:
                _imp.release_lock()
        if name in self._stale and name not in sys.modules:
            # No exception, which a library might take to mean that a package is missing.
            _say(f"this worker must restart to import {name}: {self._stale[name]}")
            os._exit(1)
        if self._record and name not in sys.modules and imports.is_from_installed_package(name):
            if context := self._recordable_context():
                return self._load_and_record(name, importer, context)
            self._record = None
        if not (self._record or self._hidden or self._stale):
            _BOOTSTRAP._find_and_load = self._load
        return self._load(name, importer)

    def _is_late(self) -> bool:
        self._late = self._late or os.getpid() != self._pid or not observe.is_alone()
        return self._late

    # Recording.

    def _recordable_context(self) -> Context | None:
        """Return the context of the next import, if a template could make it after the others."""
        in_main = os.getpid() == self._pid and threading.current_thread() is threading.main_thread()
        if self._hidden or not in_main or self._recorded >= _MAX_IMPORTS:
            return None
        if self._bindings.patched() or observe.tensor_defaults() != self._tensor_defaults:
            return None
        return self._context()

    def _context(self) -> Context | None:
        try:
            return Context.current(self._per_worker)
        except OSError:  # the working directory is gone
            return None

    def _load_and_record(self, name: str, importer: Any, context: Context) -> Any:
        before, late = set(sys.modules), self._is_late()
        self._write(imports.BEGUN)
        _BOOTSTRAP._find_and_load = self._load  # what it imports in turn is part of it
        try:
            return self._load(name, importer)
        finally:
            _BOOTSTRAP._find_and_load = self._import
            if modules := sorted(sys.modules.keys() - before):
                self._bindings.watch(modules)
                self._write(Import(name, modules, context, late))
            self._write(imports.ENDED)

    def _write(self, entry: Import | str) -> None:
        if self._record and os.getpid() == self._pid:
            imports.append(self._record, entry)
            self._recorded += isinstance(entry, Import)

    # Serving.

    def _serve(self, name: str) -> None:
        """Reveal a module's import, and the earlier ones, on which it may build."""
        while name in self._hidden:
            first = self._preloaded[self._revealed]
            if reason := self._objection(first, skipped=self._hidden[name] != self._revealed):
                self._do_without(f"{first.made.name} was imported ahead of time, but {reason}")
                return
            first.reveal()
            self._revealed += 1
            for module in first.made.modules:
                del self._hidden[module]
            self._write(first.made)

    def _objection(self, first: Preloaded, skipped: bool) -> str | None:
        # Libraries load their own parts in another order when they resume. That does no harm.
        package = first.made.name.partition(".")[0]
        is_new = package not in sys.modules and package not in sys.stdlib_module_names
        if skipped and is_new and not self._is_late():
            return "the script no longer begins with it"
        if patched := self._bindings.patched():
            return f"{patched} has been patched"
        context = self._context()
        return first.difference(context) if context else "the working directory is gone"

    def _do_without(self, reason: str) -> None:
        self._refusals.append(self._revealed)
        if not self._is_late():
            _say(f"starting over: {reason}")
            self._start_over()
        _say(f"importing again: {reason}")
        for name, index in self._hidden.items():
            is_standard = name.partition(".")[0] in sys.stdlib_module_names
            if self._preloaded[index].inputs.native and not is_standard:
                self._stale[name] = reason
        self._hidden.clear()
        self._record = None


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"[trimtab] {message}\n".encode(errors="replace"))
