"""Makes absl flags of options, and options of the parsed flags."""

import dataclasses
import itertools
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from absl import flags

from specjax.io import limits
from specjax.io.errors import UserError, did_you_mean, require
from specjax.io.files import is_same_file, open_text
from specjax.io.options import Options, alternatives, assemble, flatten

_PRESETS = Path(__file__).with_name("presets")


class _TupleParser(flags.ArgumentParser):
    """Comma-separated values of one type."""

    def __init__(self, item: flags.ArgumentParser) -> None:
        self.item = item

    def parse(self, argument: Any) -> tuple[Any, ...]:
        items = argument.split(",") if isinstance(argument, str) else argument
        return tuple(self.item.parse(str(item).strip()) for item in items if str(item).strip())


def _parser(kind: Any) -> flags.ArgumentParser:
    kind = alternatives(kind)[0]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return _TupleParser(_parser(arguments[0]))
    if origin is Literal:
        return flags.EnumParser(arguments)
    return {int: flags.IntegerParser, float: flags.FloatParser, str: flags.ArgumentParser}[kind]()


def _leaves(options: type) -> Iterator[tuple[dataclasses.Field, Any]]:
    """Each option, with the type that its flag takes."""
    return ((field, alternatives(kind)[0]) for field, kind in flatten(options).values())


def expand(
    arguments: Iterable[str], within: tuple[str, ...] = (), opened: list[str] | None = None
) -> Iterator[str]:
    """With the lines of each --flagfile in its place. One that is no file may name a preset.

    absl would do it, but reads files in the locale's encoding and knows no byte-order mark.
    Each file's name is added to `opened`.
    """
    arguments = iter(arguments)
    for argument in arguments:
        flag, equals, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        name = name if equals else next(arguments, "")
        require(bool(name), "--flagfile needs a file, or the name of a preset.")
        require(name not in within, f"The flagfile {name} includes itself.")
        is_preset = name in _presets() and not Path(name).is_file()
        with open_text(_PRESETS / f"{name}.flags" if is_preset else name) as text:
            lines = [line.strip() for line in limits.lines(name, text)]
        given = (line for line in lines if line and not line.startswith(("#", "//")))
        if opened is not None and not is_preset:
            opened.append(name)
        yield from expand(given, (*within, name), opened)


def _spare_flagfiles(given: dict[str, Any], flagfiles: list[str]) -> None:
    """No other flag reads a file of flags, so one that names it would write it."""
    for (flag, value), flagfile in itertools.product(given.items(), flagfiles):
        require(
            not (isinstance(value, str) and is_same_file(value, flagfile)),
            f"--{flag} would overwrite {flagfile}, which --flagfile reads. Choose another file.",
        )


def _presets() -> list[str]:
    return sorted(preset.stem for preset in _PRESETS.glob("*.flags"))


def parse(options: type[Options], arguments: list[str]) -> Options:
    """Reads `arguments`, which may include `--flagfile`, into an instance of `options`."""
    values = flags.FlagValues()
    for field, kind in _leaves(options):
        if kind is bool:
            flags.DEFINE_boolean(field.name, None, field.metadata["help"], values)
        else:
            flags.DEFINE(_parser(kind), field.name, None, field.metadata["help"], values)
    flagfiles: list[str] = []
    try:
        _, *stray = values(["", *expand(arguments, opened=flagfiles)])
    except flags.UnrecognizedFlagError as error:
        hint = did_you_mean(f"--{error.flagname}", (f"--{name}" for name in values))
        raise UserError(f"Unknown flag --{error.flagname}.{hint} --help lists them.") from None
    except RecursionError:  # In absl's search for a similar name.
        raise UserError("A flag's name is far too long. Write --flag=value.") from None
    except flags.Error as error:
        raise UserError(str(error)) from None
    if stray:
        raise UserError(f"Unexpected {stray[0]!r}. Write --flag=value, and quote text with spaces.")
    given = {name: values[name].value for name in values if values[name].present}
    _spare_flagfiles(given, flagfiles)
    return assemble(options, given)


def describe(options: type, with_presets: bool) -> str:
    """The flags of `options`, for `--help`."""
    entries = []
    for field, kind in _leaves(options):
        head = f"--[no]{field.name}" if kind is bool else f"--{field.name}"
        if typing.get_origin(kind) is Literal:
            head += "=" + "|".join(typing.get_args(kind))
        default = field.default
        if default is dataclasses.MISSING:
            head += "  (required)"
        elif default not in (None, (), ""):
            shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
            head += f"  (default: {shown})"
        entries.append(f"  {head}\n{flags.text_wrap(field.metadata['help'], 96, ' ' * 6)}")
    presets = f", or from a preset: {', '.join(_presets())}" if with_presets else ""
    about = f"Reads more flags from a file, one a line{presets}."
    return "\n".join([*entries, f"  --flagfile\n{flags.text_wrap(about, 96, ' ' * 6)}"])
