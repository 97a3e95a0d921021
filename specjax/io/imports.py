"""Keeps a library from loading a heavy package that it would find installed, and we never use.

transformers would load PyTorch to give us a tokenizer, and CVXPY would load JAX to list its
solvers. Neither has a switch for that. `benchmarks/start_up.py` measures what each would cost.
"""

import contextlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_REVEALED: list[str] = []


@contextlib.contextmanager
def hidden(package: str) -> Iterator[None]:
    """Inside, `package` seems not to be installed, unless it has been imported already.

    None in `sys.modules` would not do: SciPy takes whatever it finds there for the module.
    """

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, *arguments: Any, **named: Any) -> ModuleSpec | None:
            if fullname == package and package not in _REVEALED:
                return None
            return usual.find_spec(fullname, *arguments, **named)

    finders: list[Any] = sys.meta_path
    usual = next(f for f in finders if isinstance(f, type) and issubclass(f, PathFinder))
    finders[finders.index(usual)] = Finder
    try:
        yield
    finally:
        finders[finders.index(Finder)] = usual


@contextlib.contextmanager
def revealed(package: str) -> Iterator[None]:
    """Around our own import of a package that may be `hidden`."""
    _REVEALED.append(package)
    try:
        yield
    finally:
        _REVEALED.remove(package)
