"""The variables that a dataset's code can read: closures, globals and class attributes.

Globals and class attributes are followed in the script, and in a package whose objects the dataset
holds. They are not followed in the libraries below, nor into another installed package.
"""

import dis
import functools
import os
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "numpy", "scipy", "pandas", "pyarrow", "PIL"),
    *("datasets", "transformers", "tokenizers", "trimtab"),
}
# No read calls these, and a constructor often names globals that are large, or that change.
_NOT_READING = {"__init__", "__new__", "__post_init__", "__repr__", "__eq__", "_abc_impl"}
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


def package(module: str | None) -> str:
    """What an extension defines may have no module's name."""
    return module.partition(".")[0] if isinstance(module, str) else "builtins"


def in_library(module: str | None) -> bool:
    return package(module) in _LIBRARIES and not _is_script(module)


def of_class(kind: type) -> dict[str, Any]:
    return {
        f"{base.__name__}.{name}": value
        for base in kind.__mro__
        if not in_library(base.__module__)
        for name, value in vars(base).items()
        if name not in _NOT_READING and (isinstance(value, _METHODS) or not name.startswith("__"))
    }


def of_module(module: types.ModuleType) -> dict[str, Any]:
    """For one that the dataset holds, such as its configuration."""
    variables = {} if in_library(module.__name__) else vars(module)
    return {
        f"{module.__name__}.{name}": _stop_at_packages(value, module.__name__)
        for name, value in variables.items()
        if not name.startswith("__")
    }


def of_function(function: types.FunctionType) -> dict[str, Any]:
    code, home = function.__code__, function.__globals__.get("__name__")
    found = {function.__name__: (function.__defaults__, function.__kwdefaults__, vars(function))}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has yet to be assigned.
            found[name] = cell.cell_contents
    if in_library(home):
        return found
    global_names, imports, names = _names(code)
    named = {name: function.__globals__.get(name) for name in global_names}
    named |= {name: sys.modules.get(name) for name in imports}
    for name, value in named.items():
        if isinstance(value, types.ModuleType):
            found.update(_attributes(value, names, home))
        elif name in global_names:
            found[name] = _stop_at_packages(value, home)
    return found


def _attributes(
    module: types.ModuleType, names: tuple[str, ...], home: str | None
) -> Iterator[tuple[str, Any]]:
    """Those that code with these names may read, as in `config.level`."""
    if module is os and ("environ" in names or "getenv" in names):
        yield "os.environ", vars(os.environ)["_data"]
    if _is_foreign(module.__name__, home):
        return
    for name in names:
        value = vars(module).get(name)
        if isinstance(value, types.ModuleType):
            yield from _attributes(value, tuple(each for each in names if each != name), home)
        elif value is not None:
            yield f"{module.__name__}.{name}", _stop_at_packages(value, home)


def _stop_at_packages(value: Any, home: str | None) -> Any:
    """Another package's function, class or module stands for its name."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, type | types.FunctionType) and _is_foreign(value.__module__, home):
        return value.__module__, value.__qualname__
    return value


@functools.cache
def _names(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Its globals, the modules that it imports, and all its names, with those of code within it.

    Only the instructions tell `self.x` from the global `x`, which may be the loop's batch.
    """
    global_names, imports, names = set(), set(), set(code.co_names)
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            global_names.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
        elif isinstance(instruction.argval, types.CodeType):
            inner = _names(instruction.argval)
            for ours, theirs in zip((global_names, imports, names), inner, strict=True):
                ours.update(theirs)
    return tuple(tuple(sorted(each)) for each in (global_names, imports, names))


def _is_foreign(module: str | None, home: str | None) -> bool:
    return in_library(module) or not (_is_script(module) or package(module) == package(home))


@functools.cache
def _is_script(module: str | None) -> bool:
    """Whether it is the user's own, and not installed. Its name may be a library's: `datasets`."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    installed = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
    if module == "__main__" or file is None:
        return package(module) not in _LIBRARIES
    return f"-packages{os.sep}" not in file and not file.startswith(installed)
