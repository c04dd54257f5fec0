"""What a subclass or a script has added to a Trainer: its methods, and the state that they keep.

`shaping` asks which methods are overridden. The trial works on copies of the added attributes, and
a snapshot holds those that have changed.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any


def stock_trainer() -> Any:
    """Return the class `transformers.Trainer`."""
    return sys.modules["transformers.trainer"].Trainer


def overrides(trainer: Any, name: str) -> bool:
    """Whether a subclass or the script has replaced a method. Trimtab's wrappers count, too."""
    owner = next(each for each in type(trainer).__mro__ if name in vars(each))
    return name in vars(trainer) or owner is not stock_trainer()


def added_attributes(trainer: Any) -> dict[str, Any]:
    """Return the attributes that the stock Trainer does not know."""
    known = _stock_names()
    return {name: value for name, value in vars(trainer).items() if name not in known}


@functools.cache
def _stock_names() -> frozenset[str]:
    """Return the stock Trainer's members, and every name that their code uses."""
    members = vars(stock_trainer())
    functions = (inspect.unwrap(each) for each in members.values() if inspect.isfunction(each))
    return frozenset(members).union(*(each.__code__.co_names for each in functions))
