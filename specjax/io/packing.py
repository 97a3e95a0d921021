"""Compressions and archives, told by their first bytes and read as streams.

Whatever the packing, a file that is cut short is refused, and so is one past `limits.Allowance`.
"""

import bz2
import contextlib
import dataclasses
import gzip
import io
import lzma
import os
import re
import sys
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from specjax.io import limits
from specjax.io.errors import UserError, UserNotice, require

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Is given the names in a folder or an archive, and returns those to read, in order.
Choice = Callable[[Sequence[str]], list[str]]

# By suffix: the first bytes, and how to read. The suffix tells a file that is cut within those.
COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    ".gz": (rb"\x1f\x8b", gzip.open),
    ".bz2": (rb"BZh[1-9]1AY", bz2.open),
    ".xz": (rb"\xfd7zXZ", lzma.open),
    ".lzma": (rb"\x5d\x00\x00", lzma.open),
    ".zst": (rb"\x28\xb5\x2f\xfd", zstd.open),
}
_DAMAGE = (
    EOFError,
    OSError,
    lzma.LZMAError,
    zlib.error,
    zstd.ZstdError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
_BUFFER_BYTES = 2**16
# What folders hold beside their data: hidden files, notes, checksums, and a data set's description.
_NEVER_DATA = re.compile(
    r"(^|/)(\.(?!/)|__macosx|readme|licen[cs]e|(sha\d*|md5)sums"
    r"|(dataset_infos?|dataset_dict|state)\.json$)|/$",
    re.IGNORECASE,
)


@contextlib.contextmanager
def refusing_damage(name: str, *errors: type[Exception]) -> Iterator[None]:
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *errors)
    try:
        yield
    except damage as error:
        raise UserError(f"{name} is damaged or cut short ({error}). Copy it again.") from None


def visible(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _NEVER_DATA.search(name)]


def account_for(home: str, names: Sequence[str], chosen: Sequence[str]) -> None:
    """Refuses a folder or an archive with nothing to read, and names the files that are left."""
    left = sorted(set(visible(names)) - set(chosen))
    listed = ", ".join(left[:3]) + (f" and {len(left) - 3} more" if left[3:] else "")
    require(
        bool(chosen),
        f"{home} holds no file of JSON Lines, JSON, CSV or Parquet"
        + (f", only {listed}." if left else ".")
        + " Save the rows as one of those, or name the file itself.",
    )
    if left:
        warnings.warn(f"Not read, in {home}: {listed}.", UserNotice, stacklevel=2)


class _Metered(io.RawIOBase):
    """Passes on a stream, counting it and explaining its faults."""

    def __init__(self, name: str, source: Any, allowance: limits.Allowance, level: int) -> None:
        self._name, self._source, self._allowance, self._level = name, source, allowance, level

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with refusing_damage(self._name):
            size = self._source.readinto(buffer)
        self._allowance.spend(self._level, size)
        return size


class _WholeHeader(tarfile.TarInfo):
    """Left to itself, tarfile takes a missing or broken header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(error) from None


@dataclasses.dataclass(frozen=True)
class Packed:
    """An open file, or what lies under `level` packings of one."""

    name: str
    stream: io.BufferedReader
    allowance: limits.Allowance
    level: int = 0

    @classmethod
    def of(cls, name: str, stream: io.BufferedReader) -> "Packed":
        allowance = limits.Allowance(name)
        if stream.seekable():
            allowance.packed = stream.seek(0, os.SEEK_END)
            stream.seek(0)
        else:
            stream = io.BufferedReader(_Metered(name, stream, allowance, 0), _BUFFER_BYTES)
        return cls(name, stream, allowance)

    def seekable(self) -> Any:
        """The stream, read into memory if there is no other way to seek in it."""
        return self.stream if self.stream.seekable() else io.BytesIO(self.stream.read())

    def decompressed(self) -> "Packed":
        head = self.stream.peek(8)
        found = [read for mark, read in COMPRESSIONS.values() if re.match(mark, head)]
        named = [read for end, (_, read) in COMPRESSIONS.items() if self.name.endswith(end)]
        if not (readers := found + named):
            return self
        require(bool(head), f"{self.name} is damaged or cut short (it is empty). Copy it again.")
        return self._inner(self.name, readers[0](self.stream))

    def members(self, choose: Choice) -> Iterator["Packed"]:
        """The file's content, or that of each chosen file within it if it is an archive."""
        file = self.decompressed()
        head = file.stream.peek(512)
        if head[257:262] == b"ustar":
            inside = file._tar_members(choose)
        elif head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            inside = file._zip_members(choose)
        else:
            yield file
            return
        for member in inside:
            yield from member.members(choose)

    def _inner(self, name: str, source: Any) -> "Packed":
        level = self.level + 1
        require(level <= limits.PACKINGS, f"{name} is packed too many times. Unpack it first.")
        metered: Any = _Metered(name, source, self.allowance, level)
        return Packed(name, io.BufferedReader(metered, _BUFFER_BYTES), self.allowance, level)

    def _zip_members(self, choose: Choice) -> Iterator["Packed"]:
        file = self.seekable()
        with (
            refusing_damage(self.name, UnicodeError, NotImplementedError),
            zipfile.ZipFile(file) as archive,
        ):
            chosen = choose(archive.namelist())
            account_for(self.name, archive.namelist(), chosen)
            # zipfile may unpack a whole member in one read, so the stated sizes count first.
            self.allowance.check(sum(archive.getinfo(name).file_size for name in chosen))
            for name in chosen:
                try:
                    member = archive.open(name)
                except RuntimeError as error:  # A password, or a method that Python lacks.
                    raise UserError(f"{self.name}: {error}. Unpack it first.") from None
                yield self._inner(f"{self.name}:{name}", member)

    def _tar_members(self, choose: Choice) -> Iterator["Packed"]:
        """A tar archive has no index, so each member is judged alone, and the choice at the end."""
        names: list[str] = []
        chosen: list[str] = []
        with (
            refusing_damage(self.name),
            tarfile.open(fileobj=self.stream, mode="r|", tarinfo=_WholeHeader) as archive,
        ):
            for entry in filter(tarfile.TarInfo.isfile, archive):
                names.append(entry.name)
                if entry.name in choose([*chosen[:1], entry.name]):
                    chosen.append(entry.name)
                    yield self._inner(f"{self.name}:{entry.name}", archive.extractfile(entry))
        while self.stream.read(_BUFFER_BYTES):  # A compression's checksum comes last.
            pass
        require(
            set(chosen) == set(choose(names)),
            f"{self.name} holds several splits or kinds of file. Unpack it, and name the files.",
        )
        account_for(self.name, names, chosen)
