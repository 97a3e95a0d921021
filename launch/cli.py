"""Runs `COMMAND VERB --flags` and turns a user's mistake into a message and an exit status.

A verb is a module with a docstring, a frozen dataclass `Options` and `run(options)`. It imports
numerical libraries inside `run`, so that `--help` answers at once.
"""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from specjax.io.errors import Terminated, UserError, UserNotice, did_you_mean

from . import flags

_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


def _dispatch(command: str, package: str, verbs: Sequence[str], arguments: list[str]) -> None:
    def load(verb: str) -> ModuleType:
        return importlib.import_module(f"{package}.{verb}")

    if not arguments or arguments[0] in _HELP:
        print(f"Usage: {command} VERB [--flag=value ...]\n\n{sys.modules[package].__doc__}\n")
        for verb in verbs:
            print(f"  {verb:<10} {(load(verb).__doc__ or '').splitlines()[0]}")
        print(f"\n`{command} VERB --help` lists a verb's flags.")
        return
    verb, *rest = arguments
    if verb not in verbs:
        hint = did_you_mean(verb, verbs)
        raise UserError(f"Unknown verb {verb!r}.{hint} The verbs are {', '.join(verbs)}.")
    module = load(verb)
    if _HELP.intersection(rest):
        print(f"Usage: {command} {verb} [--flag=value ...]\n\n{(module.__doc__ or '').strip()}\n")
        print(flags.describe(module.Options))
    else:
        module.run(flags.parse(module.Options, rest))


def main(command: str, package: str, verbs: Sequence[str], arguments: Sequence[str] | None) -> int:
    """Runs one of `verbs`, each a module of `package`, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A legacy code page has no λ, and no emoji.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserNotice)
        warnings.showwarning = lambda message, *_, **__: print(
            f"{command}: warning: {message}", file=sys.stderr
        )
        try:
            _dispatch(command, package, verbs, sys.argv[1:] if arguments is None else [*arguments])
        except BrokenPipeError:  # The reader, such as `head`, has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (UserError, OSError) as error:
            print(f"{command}: error: {error}", file=sys.stderr)
            return 1
        except Terminated as notice:
            print(f"{command}: {notice}", file=sys.stderr)
            return notice.status
        except KeyboardInterrupt:
            print(f"\n{command}: interrupted", file=sys.stderr)
            return 130
    return 0
