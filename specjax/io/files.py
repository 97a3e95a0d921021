"""Reading files as people save them, and writing them whole or not at all."""

import codecs
import contextlib
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs

from specjax.io import limits
from specjax.io.errors import UserError

PathLike = str | os.PathLike[str]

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


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path to write, which becomes `path` only if the block finishes."""
    final = Path(path)
    scratch = final.with_name(f".{os.getpid()}.partial.{final.name}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(final)
    except OSError as error:
        raise UserError(f"{final} cannot be written: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Creates an output folder and keeps a second command out of it while this one works."""
    import filelock

    lock = filelock.FileLock(folder / ".lock", timeout=0)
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
        for leftover in folder.rglob(".*.partial.*"):  # From a command that was killed.
            leftover.unlink()
        yield
    finally:
        lock.release()


def cache_folder(name: str) -> Path:
    """Where to keep what can be made again. `SPECJAX_CACHE` moves it."""
    return Path(os.environ.get("SPECJAX_CACHE") or platformdirs.user_cache_dir("specjax")) / name
