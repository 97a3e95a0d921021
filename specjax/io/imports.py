"""Keeps a library from loading a heavy package that it would find installed, and we never use."""

import contextlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


@contextlib.contextmanager
def hidden(package: str) -> Iterator[None]:
    """Inside, `package` seems not to be installed, unless it has been imported already.

    None in `sys.modules` would not do: SciPy takes whatever it finds there for the module.
    """

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, *arguments: Any, **named: Any) -> ModuleSpec | None:
            return None if fullname == package else usual.find_spec(fullname, *arguments, **named)

    finders: list[Any] = sys.meta_path
    usual = next(f for f in finders if isinstance(f, type) and issubclass(f, PathFinder))
    finders[finders.index(usual)] = Finder
    try:
        yield
    finally:
        finders[finders.index(Finder)] = usual
