"""The fields of messages (dataclasses) and stored records (pydantic models), from their types."""

import dataclasses
import enum
import itertools
import types
import typing
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime, BaseModel
from pydantic_core import to_jsonable_python

_REQUIRED = dataclasses.MISSING


@dataclasses.dataclass
class _Field:
    attribute: str
    name: str  # in JSON
    kind: type
    default: object
    most: int | None = None  # items


def filled(kind, given):
    """An instance with no field left at its default, and no two numbers or texts alike.

    `given` has the values, by the ends of their paths, of the fields that take only some.
    """
    numbers = itertools.count(11)

    def fill(kind, path, default=_REQUIRED):
        if ends := [end for end in given if path.endswith(end)]:
            return given[ends[0]]
        kind, number = _without_none(kind), next(numbers)
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (list, tuple):
            return origin([fill(arguments[0], path)])
        if origin is dict:
            return {f"key-{number}": fill(arguments[1], path)}
        if choices := _choices(kind):
            others = [each for each in choices.values() if each != default]
            return (others or [default])[-1]
        if fields := _fields(kind):
            values = {f.attribute: fill(f.kind, f"{path}.{f.name}", f.default) for f in fields}
            return kind(**values)
        time = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=number)
        scalars = {bool: default is not True, int: number, float: number + 0.5}
        return (scalars | {str: f"text-{number}", datetime: time, AwareDatetime: time})[kind]

    return fill(kind, "")


def choices(kind):
    """By path, the values that a field may have, under their names in the code."""
    found = {path: _choices(_item(field.kind)) for path, field in _walk(kind)}
    return to_jsonable_python({path: each for path, each in found.items() if each})


def defaults(kind):
    """By path, what it means that a field is left out. That of a record is in its own fields."""
    found = {
        path: field.default
        for path, field in _walk(kind)
        if field.default is not _REQUIRED and not _fields(type(field.default))
    }
    return to_jsonable_python(found)


def accepted(kind):
    """By path, the type that a message's reader insists on, and the most items that it takes."""
    return {
        path: _spell(field.kind) + (f", at most {field.most}" if field.most else "")
        for path, field in _walk(kind)
    }


def _walk(kind, path=""):
    for field in _fields(kind):
        yield path + field.name, field
        yield from _walk(_item(field.kind), f"{path}{field.name}.")


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return [
            _Field(
                each.name,
                each.name,
                hints[each.name],
                each.default if each.default_factory is _REQUIRED else each.default_factory(),
                each.metadata.get("max"),
            )
            for each in dataclasses.fields(kind)
        ]
    if not typing.get_origin(kind) and isinstance(kind, type) and issubclass(kind, BaseModel):
        return [
            _Field(
                attribute,
                each.alias,
                each.annotation,
                _REQUIRED if each.is_required() else each.get_default(call_default_factory=True),
            )
            for attribute, each in kind.model_fields.items()
        ]
    return []


def _choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return {str(each): each for each in typing.get_args(kind)}
    return dict(kind.__members__) if isinstance(kind, enum.EnumMeta) else {}


def _without_none(kind):
    wrappers = (types.UnionType, typing.Union, typing.Annotated)
    return _without_none(typing.get_args(kind)[0]) if typing.get_origin(kind) in wrappers else kind


def _item(kind):
    """The type inside an optional, a sequence or a mapping."""
    kind = _without_none(kind)
    index = {list: 0, tuple: 0, dict: 1}.get(typing.get_origin(kind))
    return kind if index is None else _item(typing.get_args(kind)[index])


def _spell(kind):
    if (inner := _without_none(kind)) is not kind:
        return f"{_spell(inner)} or null"
    if typing.get_origin(kind) is tuple:
        return f"list of {_spell(typing.get_args(kind)[0])}"
    return "object" if _fields(kind) else "choice" if _choices(kind) else kind.__name__
