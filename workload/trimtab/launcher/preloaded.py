"""An import that a `template` has made, and holds back until the script makes it too.

So a script finds in `sys.modules` only what it has imported, and an import's variables, warning
filters, finders, exit handlers and output take effect where they would have. `replay` reveals it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import random
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from trimtab import patching
from trimtab.launcher import observe
from trimtab.launcher.imports import Context, Import
from trimtab.launcher.trial import Inputs
from trimtab.pod import memfd


class _Additions:
    """The items that were put at either end of a list."""

    def __init__(self, before: list[Any], after: Any) -> None:
        first_old = next((index for index, each in enumerate(after) if each in before), 0)
        self._front = after[:first_old]
        self._back = [each for each in after[first_old:] if each not in before]

    def remove_from(self, items: Any) -> None:
        items[:] = [each for each in items if each not in self._front + self._back]

    def add_to(self, items: Any) -> None:
        items[:] = [*self._front, *items, *self._back]


class Preloaded:
    """Makes an import in this process, which has its context, and keeps track of its effects."""

    def __init__(self, made: Import, inputs: Inputs, per_worker: Collection[str]) -> None:
        self.made, self.inputs = made, inputs
        self._tensor_defaults = observe.tensor_defaults()
        self._exit_handlers: list[tuple[Callable[..., Any], Any, Any]] = []
        self._output: dict[int, bytes] = {}
        modules, filters, finders = dict(sys.modules), list(warnings.filters), list(sys.meta_path)
        self._unseeded: set[random.Random] = set()
        with (
            self._noting_exit_handlers(),
            self._noting_seeds(),
            self._capturing(1),
            self._capturing(2),
        ):
            made.run()
        self._filters = _Additions(filters, warnings.filters)
        self._finders = _Additions(finders, sys.meta_path)
        self._after = Context.current(per_worker)
        # Transformers, for one, puts a second copy of its top module in the place of the first.
        self._replaced = {
            name: old for name, old in modules.items() if sys.modules[name] is not old
        }
        self._modules = {name: sys.modules[name] for name in (*made.modules, *self._replaced)}
        self._attributes: list[tuple[dict[str, Any], str, Any]] = []  # of older packages

    @contextlib.contextmanager
    def _noting_exit_handlers(self) -> Iterator[None]:
        def noting(register: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
            if importing:  # a module may keep this function
                self._exit_handlers.append((handler, args, kwargs))
            return register(handler, *args, **kwargs)

        importing = True
        with patching.wrapped(atexit, register=noting):
            yield
        importing = False

    @contextlib.contextmanager
    def _noting_seeds(self) -> Iterator[None]:
        """Note the generators that take their seed from the system. Workers must not share it."""
        kind: Any = random.Random
        seed = kind.seed

        def noting(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)
            seed(generator, a, version)

        kind.seed = noting
        yield
        kind.seed = seed

    @contextlib.contextmanager
    def _capturing(self, descriptor: int) -> Iterator[None]:
        with open(memfd.create("output"), "rb") as file:
            os.dup2(file.fileno(), descriptor)
            yield
            file.seek(0)
            self._output[descriptor] = file.read()

    def hide(self) -> None:
        """Undo all that can be seen of the import. Later imports must be hidden first."""
        for name, module in self._modules.items():
            package, _, child = name.rpartition(".")
            if package in self._replaced or package not in self._modules:
                scope = observe.namespace(self._replaced.get(package, sys.modules.get(package)))
                if name not in self._replaced and child in scope and scope[child] is module:
                    self._attributes.append((scope, child, scope.pop(child)))
        for name in self.made.modules:
            del sys.modules[name]
        sys.modules.update(self._replaced)
        self._filters.remove_from(warnings.filters)
        self._finders.remove_from(sys.meta_path)
        for handler, _, _ in self._exit_handlers:
            atexit.unregister(handler)

    def difference(self, now: Context) -> str | None:
        """Return why the import might have another result if it were made now, if it might."""
        then, inputs = self.made.context, self.inputs
        names = {*then.variables, *now.variables} if inputs.all_variables else inputs.variables
        if changed := [key for key in names if then.variables.get(key) != now.variables.get(key)]:
            return f"{min(changed)} has changed"
        if (then.argv, then.path, then.cwd) != (now.argv, now.path, now.cwd):
            return "sys.argv, sys.path or the working directory has changed"
        if observe.tensor_defaults() != self._tensor_defaults:
            return "torch's default dtype or device has changed"
        if changed := [path for path, old in inputs.files.items() if observe.stamp(path) != old]:
            return f"{max(changed)} has changed"
        if changed := list({*observe.local_matches(inputs.searched)} ^ {*inputs.local_matches}):
            return f"{min(changed)} has come or gone"
        if changed := [name for name in self.made.modules if name in sys.modules]:
            return f"the script has its own {changed[0]}"
        return None

    def reveal(self) -> None:
        """Have the effects of the import."""
        sys.modules.update(self._modules)
        for scope, child, module in self._attributes:
            scope[child] = module
        before, after = self.made.context.variables, self._after.variables
        os.environ.update(after.items() - before.items())
        for name in before.keys() - after.keys():
            os.environ.pop(name, None)
        if self._after.path != self.made.context.path:
            sys.path[:] = self._after.path
        for generator in self._unseeded:
            generator.seed()
        self._filters.add_to(warnings.filters)
        self._finders.add_to(sys.meta_path)
        for handler, args, kwargs in self._exit_handlers:
            atexit.register(handler, *args, **kwargs)
        for descriptor, output in self._output.items():
            with contextlib.suppress(OSError):
                os.write(descriptor, output)
