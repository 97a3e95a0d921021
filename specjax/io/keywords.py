"""Gives a function a command's flags as its keywords: converted, checked and documented."""

import contextlib
import dataclasses
import functools
import inspect
import numbers
import os
import textwrap
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal, ParamSpec, TypeVar

from specjax.io.errors import UserError, did_you_mean, require
from specjax.io.options import Option, alternatives, assemble, flatten, members

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# Other tools' words for ours.
_SYNONYMS = {
    "lr": "learning_rate",
    "num_speculative_tokens": "budget, which is one more",
    "torch_dtype": "dtype",
}
_NOUNS = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}


def _items(value: Any) -> Iterable[Any]:
    """A string is read as its flag would be, and a lone value is a list of one."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    is_list = isinstance(value, Iterable) and not isinstance(value, Mapping)
    return value if is_list else [value]


def _as_type(value: Any, kind: Any) -> Any:
    """`value` as one type that is no union. Raises ValueError if it is none."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    is_number = isinstance(value, numbers.Number) and not isinstance(value, bool | complex)
    if kind is Any:
        return value
    if origin in (tuple, Sequence):
        return tuple(_converted(item, arguments[0]) for item in _items(value))
    if origin is Literal:
        name = str(getattr(value, "__name__", value))  # A dtype stands for its name.
        return arguments[arguments.index(name)]
    if kind is bool and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if kind is int and is_number and value % 1 == 0:
        return int(value)
    if kind is float and is_number:
        return value if isinstance(value, Fraction) else float(value)
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind not in (bool, int, float) and isinstance(value, origin or kind):
        return value
    raise ValueError


def _plain(value: Any) -> Any:
    """NumPy's or JAX's scalar as Python's. A float32 is taken as written: 0.1 stays 0.1."""
    if getattr(value, "shape", None) != () or not hasattr(value, "item"):
        return value
    return float(str(value)) if getattr(value.dtype, "kind", "") == "f" else value.item()


def _converted(value: Any, kind: Any) -> Any:
    value, kinds = _plain(value), alternatives(kind)
    for alternative in kinds:
        with contextlib.suppress(ValueError, ArithmeticError):
            return _as_type(value, alternative)
    for number in (int, float):
        if isinstance(value, str) and number in kinds:  # As its flag would read it.
            with contextlib.suppress(ValueError):
                return number(value)
    raise ValueError


def _noun(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (tuple, Sequence):
        return "a list" if arguments[0] is Any else f"a list, each item {_nouns(arguments[0])}"
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    return _NOUNS.get(kind) or f"a {kind.__name__}"


def _nouns(kind: Any) -> str:
    """What a union takes, leaving out None and the rarer kinds of number."""
    kinds = alternatives(kind)
    unsaid = (type(None), Fraction, Decimal, int) if float in kinds else (type(None),)
    return " or ".join(_noun(each) for each in kinds if each not in unsaid)


def convert(name: str, value: Any, kind: Any) -> Any:
    """A caller's `value` as a plain `kind`, or a `UserError` that names the argument."""
    try:
        return _converted(value, kind)
    except ValueError:
        shown = textwrap.shorten(repr(value), 80)
        raise UserError(f"{name} is {shown}, but must be {_nouns(kind)}.") from None


def _hint(word: str, known: Collection[str]) -> str:
    ours = _SYNONYMS.get(word, "")
    return f" Use {ours}." if ours.partition(",")[0] in known else did_you_mean(word, known)


def _bound(
    name: str, signature: inspect.Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*arguments, **keywords)
    except TypeError as error:
        unknown = next((word for word in keywords if word not in signature.parameters), "")
        raise UserError(f"{name}: {error}.{_hint(unknown, signature.parameters)}") from None


def _check_callbacks(given: inspect.BoundArguments) -> None:
    """None stands for a callback's default."""
    for name, value in list(given.arguments.items()):
        kinds = alternatives(given.signature.parameters[name].annotation)
        if typing.get_origin(kinds[0]) is Callable and not callable(value):
            require(value is None, f"{name} is {value!r}, but must be a function.")
            del given.arguments[name]


def spelled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes an unknown or missing argument a `UserError`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        _bound(function.__qualname__, signature, arguments, keywords)
        return function(*arguments, **keywords)

    return call


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Converts each argument by its annotation, unless that is in quotes.

    A `Sequence` arrives as a tuple. Of other generic types, only the container is checked.
    """
    signature = inspect.signature(function)
    kinds = {
        name: own.annotation
        for name, own in signature.parameters.items()
        if own.annotation is not own.empty and not isinstance(own.annotation, str)
    }

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        given = _bound(function.__qualname__, signature, arguments, keywords)
        for name, value in given.arguments.items():
            given.arguments[name] = convert(name, value, kinds[name]) if name in kinds else value
        return function(*given.args, **given.kwargs)

    return call


def _groups(options: type) -> dict[str, type]:
    found: dict[str, type] = {}
    for member in members(options):
        if member.is_group:
            found |= {member.field.name: member.kind, **_groups(member.kind)}
    return found


def _parameter(name: str, own: Option) -> inspect.Parameter:
    default = own.field.default
    default = inspect.Parameter.empty if default is dataclasses.MISSING else default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=own.kind
    )


def _documentation(options: Mapping[str, Option]) -> str:
    entries = (f"{name}: {own.field.metadata['help']}" for name, own in options.items())
    wrapper = textwrap.TextWrapper(96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n\nKeywords, which are also the command's flags:\n" + "\n".join(
        map(wrapper.fill, entries)
    )


def as_keywords(parameter: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Lets callers give the options of a dataclass `parameter` as keywords.

    The parameter, or any group of options within it, may still be given whole, by its name.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        signature = inspect.signature(function)
        kind = signature.parameters[parameter].annotation
        others = {name: own for name, own in signature.parameters.items() if name != parameter}
        options = {name: own for name, own in flatten(kind).items() if name not in others}
        groups = _groups(kind) | {parameter: kind}

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Result:
            values = {}
            for name in [name for name in keywords if name not in others]:
                value = keywords.pop(name)
                if name in options:
                    value = convert(name, value, options[name].kind)
                else:
                    require(
                        isinstance(value, groups.get(name, ())),
                        f"{function.__name__} has no keyword {name}."
                        + _hint(name, [*options, *others]),
                    )
                values[name] = value
            given = _bound(
                function.__name__, inspect.Signature([*others.values()]), arguments, keywords
            )
            _check_callbacks(given)
            whole = assemble(kind, values, values.get(parameter))
            return function(**given.arguments, **{parameter: whole})

        shown = [*others.values(), *(_parameter(name, own) for name, own in options.items())]
        call.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        call.__doc__ = inspect.cleandoc(function.__doc__ or "") + _documentation(options)
        return call

    return decorate
