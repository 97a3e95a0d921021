"""Reading files as people save them, and writing them whole or not at all."""

import codecs
import contextlib
import glob
import io
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs

from specjax.io.errors import UserError, require
from specjax.io.packing import Packed

PathLike = str | os.PathLike[str]

LOCK = ".specjax.lock"
_SCRATCH = f".specjax-{'[0-9a-f]' * 8}.partial*"
_DEVICES = ("/dev", "/dev/fd")  # /dev/stdout is a link, which may lead to a plain file.
STAMP_BYTES = 100
_STAMP = re.compile(rb'\s*\{\s*"format": ?"((?:specjax-|retention )[\w -]+)"')
_WEIGHTS = (".safetensors", ".gguf")
_BESIDE_WEIGHTS = re.compile(
    r"(\w+_)?config\.json|tokenizer.*|vocab\..*|merges\.txt|chat_template\..*|\w+_tokens\w*\.json"
    r"|.*\.(index\.json|bin)"
)
# The marks of UTF-32 begin with those of UTF-16, so they are tried first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextlib.contextmanager
def open_packed(path: PathLike) -> Iterator[Packed]:
    """Opens a local file, a pipe or an fsspec URL as it is stored."""
    import fsspec

    name = os.fspath(path)
    with contextlib.ExitStack() as stack:
        try:
            source = fsspec.open(name) if "://" in name else local_path(name).open("rb")
            raw: Any = stack.enter_context(source)
        except FileNotFoundError:
            raise UserError(f"{name}: no such file. Check the path.") from None
        except IsADirectoryError:
            raise UserError(f"{name} is a folder. Give a file.") from None
        except (OSError, ImportError, ValueError) as error:
            raise UserError(f"{name} cannot be opened: {error}") from None
        yield Packed.of(name, io.BufferedReader(raw))


@contextlib.contextmanager
def open_bytes(path: PathLike) -> Iterator[io.BufferedReader]:
    """The content of a file, decompressed if need be."""
    with open_packed(path) as file:
        yield file.decompressed().stream


@contextlib.contextmanager
def decoded(name: PathLike, stream: io.BufferedReader, strict: bool = True) -> Iterator[IO[str]]:
    """As UTF-8 or text with a byte-order mark, with any line ending.

    Unless `strict`, bytes that are not text spoil only their own line.
    """
    head = stream.peek(4)
    marked = next((kind for mark, kind in _ENCODINGS.items() if head.startswith(mark)), None)
    errors = "strict" if strict else "replace" if marked else "surrogateescape"
    text = io.TextIOWrapper(stream, marked or "utf-8-sig", errors)
    try:
        yield text
    except UnicodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    finally:
        if not text.closed:
            text.detach()  # Whoever opened the stream closes it.


@contextlib.contextmanager
def open_text(path: PathLike) -> Iterator[IO[str]]:
    with open_bytes(path) as stream, decoded(path, stream) as text:
        yield text


def local_path(name: PathLike) -> Path:
    """With `~` expanded, which shells leave alone in `--flag=~/x`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path's own raises on an unknown user.


def _identity(path: Path) -> tuple[int, int] | None:
    """What all names of one file have in common, through links of both kinds."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            status = path.stat()
            return status.st_dev, status.st_ino
    return None


def is_same_file(name: PathLike, other: PathLike) -> bool:
    identity = _identity(local_path(name))
    return identity is not None and identity == _identity(local_path(other))


def _paths_named(names: object) -> Iterator[Path]:
    """The files and folders behind a path, a pattern, or a list of those, even with commas."""
    if isinstance(names, list | tuple):
        for name in names:
            yield from _paths_named(name)
    elif isinstance(names, str | os.PathLike):
        text = os.fspath(names)
        for part in filter(None, {text, *map(str.strip, text.split(","))}):
            name = str(local_path(part.removeprefix("file://")))
            yield from map(Path, {name, *glob.glob(name, recursive=True)})  # noqa: PTH207


def _holds(folder: Path, file: Path) -> bool:
    """Whether the file lies under the folder, or a link in the folder leads to it."""
    if not os.path.isdir(folder):  # noqa: PTH112  Path's own raises on a name that is too long.
        return False
    is_model = (folder / "config.json").exists()  # Its subfolders are not read.
    is_under = not is_model and file.resolve().is_relative_to(folder.resolve())
    return is_under or _identity(file) in map(_identity, folder.iterdir())


def _is_stream(path: Path) -> bool:
    return path.exists() and (not path.is_file() or str(path.parent) in _DEVICES)


def _require_writable(name: PathLike) -> None:
    require("://" not in os.fspath(name), f"{name} is a URL. Write to a local file, and copy it.")
    path = local_path(name)
    try:
        require(not path.is_dir(), f"{name} is a folder. Give the name of a file to write.")
        if not _is_stream(path):
            home = next(folder for folder in path.absolute().parents if folder.exists())
            require(home.is_dir(), f"{name} cannot be written: {home} is not a folder.")
            require(os.access(home, os.W_OK), f"{name} cannot be written: {home} is read-only.")
    except OSError as error:
        raise UserError(f"{name} cannot be written: {error.strerror or error}.") from None


def stamp_of(head: bytes) -> str | None:
    """The format of a document of ours, given its first `STAMP_BYTES`. None for any other file."""
    stamp = _STAMP.match(head)
    return stamp[1].decode() if stamp else None


def _head(path: Path, size: int) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if not _is_stream(path):
            with path.open("rb") as file:
                return file.read(size)
    return b""


def is_model_folder(folder: Path) -> bool:
    """A drafter's is one too."""
    config = _head(folder / "config.json", 2**20)
    return b'"model_type"' in config or bool(config and (folder / "model.safetensors").exists())


def _spare_document(path: PathLike, replacement: str | None) -> None:
    """A document of ours gives way only to one of its own format."""
    stored = stamp_of(_head(local_path(path), STAMP_BYTES))
    require(
        stored in (None, replacement),
        f"{path} is a {stored} file, which this command would overwrite. Choose another --output.",
    )


def _spare_model(path: PathLike) -> None:
    file = local_path(path)
    is_beside = _BESIDE_WEIGHTS.fullmatch(file.name) and is_model_folder(file.parent)
    require(
        not (file.suffix in _WEIGHTS or is_beside),
        f"{path} is a file of a model or a corpus, which is not replaced. Choose another --output.",
    )


def spare_inputs(*outputs: PathLike | None, ours: bool | None = None, **inputs: object) -> None:
    """Refuses to write a file that is also read, under whatever name. Call it before the work.

    Args:
        outputs: Files. One that could not be written is refused too.
        ours: For files that the user named: whether they are an earlier run's results, which may
            lie in a folder that is read. A model's file is then refused, as is another document.
        inputs: Each flag with its value: a path, a pattern, a folder or a list of those. Any other
            value, such as None or a loaded model, names no file.
    """
    for output in filter(None, outputs):
        _require_writable(output)
        written = local_path(output)
        if not (identity := _identity(written)):  # A file that is not there yet is no input.
            continue
        for flag, names in inputs.items():
            for path in _paths_named(names):
                require(
                    _identity(path) != identity and (ours or not _holds(path, written)),
                    f"Writing {output} would overwrite what is in {path}, which --{flag} reads. "
                    "Choose another --output.",
                )
        if ours is not None:
            _spare_model(output)
        if ours is False:
            _spare_document(output, None)


def spare_others(folder: PathLike, *names: str, ours: bool, flag: str = "output") -> None:
    """Refuses a folder in which we would replace or delete what we did not make.

    `names` are the patterns of all that we write there. `ours` says that an earlier run made them,
    as `Format.wrote` can tell from its manifest. Files of other names may stay in any folder.
    """
    home = local_path(folder)
    found = [] if ours else sorted(path.name for name in names for path in home.glob(name))
    if found:
        raise UserError(
            f"{folder} holds {found[0]}, which this command did not make and would overwrite. "
            f"Move it, or choose another --{flag}."
        )


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path to write, which becomes `path` only if the block finishes.

    A link is replaced, so the file behind it stays. A device or a pipe is written to.
    """
    _require_writable(path)
    given, scratch = local_path(path), None
    try:
        is_stream = _is_stream(given)
        home = Path(tempfile.gettempdir()) if is_stream else given.parent
        home.mkdir(parents=True, exist_ok=True)
        scratch = home / f".specjax-{secrets.token_hex(4)}.partial{given.suffix}"
        yield scratch
        if is_stream:
            given.write_bytes(scratch.read_bytes())
            return
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(given)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror or error}.") from None
    finally:
        if scratch:
            with contextlib.suppress(OSError):
                scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    _spare_document(path, stamp_of(text[:STAMP_BYTES].encode(errors="replace")))
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Creates an output folder and keeps a second command out of it while this one works."""
    import filelock

    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another command is writing to {folder}. Wait for it, or choose another --output."
        ) from None
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror or error}.") from None
    try:
        for leftover in folder.glob(_SCRATCH):  # From a command that was killed.
            leftover.unlink()
        yield
    finally:
        lock.release()


def cache_folder(name: str) -> Path:
    """Where to keep what can be made again. `SPECJAX_CACHE` moves it."""
    return Path(os.environ.get("SPECJAX_CACHE") or platformdirs.user_cache_dir("specjax")) / name
