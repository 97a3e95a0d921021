"""Options are the documented fields of frozen dataclasses. Each is a flag, and a Python keyword.

A field whose type is another dataclass stands for that class's options, but for those named in its
metadata under "without". Of a union, a flag takes the first type, and a keyword any.
"""

import dataclasses
import math
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from specjax.io.errors import UserError, require

Options = TypeVar("Options")
# What a Python caller may give in place of a name, such as a loaded model. Its user checks it.
Object: TypeAlias = Any


def option(default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


def required(help: str) -> Any:
    return dataclasses.field(kw_only=True, metadata={"help": help})


def at_least(minimum: float, options: object, *names: str) -> None:
    """Checks the named fields, or each of their items. None passes: it means "choose for me"."""
    for name in names:
        given = getattr(options, name)
        for value in given if isinstance(given, tuple) else (given,):
            require(
                value is None or (math.isfinite(value) and value >= minimum),
                f"--{name} is {value}, but must be a number of at least {minimum}.",
            )


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    return typing.get_args(kind) if is_union else (kind,)


class Option(NamedTuple):
    field: dataclasses.Field
    kind: Any

    @property
    def is_group(self) -> bool:
        return isinstance(self.kind, type) and dataclasses.is_dataclass(self.kind)

    @property
    def without(self) -> tuple[str, ...]:
        return self.field.metadata.get("without", ())


def members(options: Any) -> Iterator[Option]:
    hints = typing.get_type_hints(options)
    return (Option(field, hints[field.name]) for field in dataclasses.fields(options))


def flatten(options: type) -> dict[str, Option]:
    """Every option by its name. Fields of one name share a value, which the last describes."""
    found: dict[str, Option] = {}
    for member in members(options):
        inner = flatten(member.kind) if member.is_group else {member.field.name: member}
        found |= {name: own for name, own in inner.items() if name not in member.without}
    return found


def assemble(options: type[Options], values: Mapping[str, Any], base: Any = None) -> Options:
    """An instance from flat `values`. What they leave out is as in `base`, or else the default."""
    arguments: dict[str, Any] = {}
    for member in members(options):
        name = member.field.name
        if member.is_group:
            group = values.get(name)
            group = group if isinstance(group, member.kind) else getattr(base, name, None)
            arguments[name] = assemble(member.kind, values, group)
        elif name in values:
            arguments[name] = values[name]
        elif base is not None:
            arguments[name] = getattr(base, name)
        elif member.field.default is dataclasses.MISSING:
            raise UserError(f"--{name} is required. {member.field.metadata['help']}")
    return options(**arguments)
