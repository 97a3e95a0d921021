"""Reading files as people save them, and writing them whole or not at all."""

import codecs
import contextlib
import glob
import io
import lzma
import os
import re
import secrets
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs

from specjax.io import limits
from specjax.io.errors import UserError, require

PathLike = str | os.PathLike[str]

LOCK = ".specjax.lock"
_SCRATCH = f".specjax-{'[0-9a-f]' * 8}.partial*"
_DEVICES = ("/dev", "/dev/fd")  # /dev/stdout is a link, which may lead to a plain file.
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh91AY": "bz2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_DAMAGE = (lzma.LZMAError, zlib.error, zipfile.BadZipFile)
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _sniff(stream: io.BufferedReader, marks: dict[bytes, str]) -> str | None:
    head = stream.peek(8)
    return next((kind for mark, kind in marks.items() if head.startswith(mark)), None)


def _size(stream: io.BufferedReader) -> int:
    if not stream.seekable():  # A pipe is as long as its user makes it.
        return sys.maxsize
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    return size


def text_encoding(stream: io.BufferedReader) -> str:
    """UTF-8, unless a byte-order mark says otherwise."""
    return _sniff(stream, _ENCODINGS) or "utf-8-sig"


@contextlib.contextmanager
def open_bytes(path: PathLike, *, unzip: bool = True) -> Iterator[io.BufferedReader]:
    """Opens a local file, a pipe or an fsspec URL, unpacking it if its content is compressed.

    Of a ZIP archive it gives the first member, or with `unzip=False` the archive itself.
    """
    import fsspec.compression
    import zstandard

    name = os.fspath(path)
    with contextlib.ExitStack() as stack:
        try:
            source = fsspec.open(name) if "://" in name else Path(name).expanduser().open("rb")
            raw: Any = stack.enter_context(source)
        except FileNotFoundError:
            raise UserError(f"{name}: no such file. Check the path.") from None
        except IsADirectoryError:
            raise UserError(f"{name} is a folder. Give a file.") from None
        except (OSError, ImportError, ValueError) as error:
            raise UserError(f"{name} cannot be opened: {error}") from None
        stream = io.BufferedReader(raw)
        kind = _sniff(stream, _COMPRESSIONS) or fsspec.utils.infer_compression(name)
        try:
            if kind and (unzip or kind != "zip"):
                packed = _size(stream)
                unpacked = fsspec.compression.compr[kind](stream, mode="rb")
                stream = io.BufferedReader(limits.Unpacking(name, unpacked, packed), 2**16)
            yield stream
        except (EOFError, OSError, *_DAMAGE, zstandard.ZstdError) as error:
            raise UserError(f"{name} is damaged or cut short ({error}). Copy it again.") from None


@contextlib.contextmanager
def decoded(name: PathLike, stream: io.BufferedReader) -> Iterator[IO[str]]:
    """As UTF-8 or text with a byte-order mark, with any line ending."""
    try:
        yield io.TextIOWrapper(stream, encoding=text_encoding(stream))
    except UnicodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from None


@contextlib.contextmanager
def open_text(path: PathLike) -> Iterator[IO[str]]:
    with open_bytes(path) as stream, decoded(path, stream) as text:
        yield text


def natural_order(name: str) -> str:
    """A key that sorts part2 before part10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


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


def _files_named(names: object) -> Iterator[Path]:
    """The files behind a path, a pattern, a folder (not its subfolders), or a list of those."""
    if isinstance(names, list | tuple):
        for name in names:
            yield from _files_named(name)
    elif isinstance(names, str | os.PathLike) and os.fspath(names):
        name = str(local_path(os.fspath(names).removeprefix("file://")))
        for path in map(Path, {name, *glob.glob(name, recursive=True)}):  # noqa: PTH207
            yield from path.iterdir() if os.path.isdir(path) else [path]  # noqa: PTH112


def spare_inputs(*outputs: PathLike | None, **inputs: object) -> None:
    """Refuses to write a file that is also read, under whatever name. Call it before the work.

    `outputs` are files. Each keyword is a flag, with its value: a path, a pattern, a folder or a
    list of those. Any other value, such as None or a loaded model, names no file.
    """
    written = {_identity(local_path(output)): output for output in outputs if output}
    written.pop(None, None)  # A file that is not there yet is no input.
    for flag, names in inputs.items() if written else ():
        for path in _files_named(names):
            if output := written.get(_identity(path)):
                raise UserError(
                    f"Writing {output} would overwrite {path}, which --{flag} reads. "
                    "Choose another --output."
                )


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
    require("://" not in os.fspath(path), f"{path} is a URL. Write to a local file, and copy it.")
    given, scratch = local_path(path), None
    try:
        require(not given.is_dir(), f"{path} is a folder. Give the name of a file to write.")
        is_stream = given.exists() and (not given.is_file() or str(given.parent) in _DEVICES)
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
