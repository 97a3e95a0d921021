"""Runs `COMMAND VERB --flags` and turns a user's mistake into a message and an exit status.

A verb is a module with a docstring, a frozen dataclass `Options` and `run(options)`. It imports
numerical libraries inside `run`, so that `--help` answers at once.
"""

import contextlib
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn, TypeVar

from specjax.io.errors import Terminated, UserError, UserNotice, did_you_mean
from specjax.io.imports import hidden

from . import interrupts, terminal

Options = TypeVar("Options")
_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}
_LESS_MEMORY = {
    "specjax": "Lower the budget, the concurrency, the batch or the lengths, or use more devices.",
    "retention": "Give a part of the log, as with --where, or a coarser --grouping or --grid.",
}


def _dispatch(command: str, package: str, verbs: Sequence[str], arguments: list[str]) -> None:
    from . import flags  # Once Ctrl-C is heeded.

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
        print(flags.describe(module.Options, with_presets=command == "specjax"))
    else:
        module.run(flags.parse(module.Options, rest))


def _house_matplotlib(stack: contextlib.ExitStack) -> None:
    """It will not start without a folder to write, and a read-only container has only /dev/shm."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            os.environ.setdefault("MPLCONFIGDIR", folder)


def _is_out_of_memory(error: Exception) -> bool:
    """XLA and C++ libraries say so only in words."""
    words = ("RESOURCE_EXHAUSTED", "Out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def _drop_unwritten_output() -> None:
    """Python would try again as it exits, and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _status(command: str, work: Callable[[], None]) -> int:
    try:
        work()
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        return 141
    except (UserError, OSError) as error:
        terminal.note(f"{command}: error: {error}")
        return 1
    except Terminated as notice:
        terminal.note(f"{command}: {notice}")
        return notice.status
    except KeyboardInterrupt:
        terminal.note(f"\n{command}: interrupted")
        return interrupts.STATUS
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0][:200] or "an allocation failed"
        terminal.note(f"{command}: error: out of memory ({cause}). {_LESS_MEMORY[command]}")
        return 1
    finally:
        _drop_unwritten_output()
    return 0


def script(options: type[Options], run: Callable[[Options], None]) -> NoReturn:
    """Runs the main module, a benchmark, with a verb's `--help` and errors."""
    from . import flags

    def work() -> None:
        if _HELP.intersection(sys.argv[1:]):
            print(sys.modules["__main__"].__doc__)
            print(flags.describe(options, with_presets=False))
        else:
            run(flags.parse(options, sys.argv[1:]))

    sys.exit(_status("specjax", work))


def main(command: str, package: str, verbs: Sequence[str], arguments: Sequence[str] | None) -> int:
    """Runs one of `verbs`, each a module of `package`, and returns the exit status.

    Without `arguments`, they are the process's, and the process is taken to be ours.
    """
    given = sys.argv[1:] if arguments is None else [*arguments]

    def work() -> None:
        with contextlib.ExitStack() as stack:
            if arguments is None:
                stack.enter_context(interrupts.heeded(f"\n{command}: interrupted"))
                stack.enter_context(hidden("torch"))  # transformers would remember the miss.
                _house_matplotlib(stack)
            _dispatch(command, package, verbs, given)

    with terminal.guarded(), warnings.catch_warnings():
        warnings.simplefilter("default", UserNotice)
        warnings.showwarning = lambda text, *_, **__: terminal.note(f"{command}: warning: {text}")
        return _status(command, work)
