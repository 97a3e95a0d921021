"""Compiles the CPU kernels on first use, into the user's cache, and registers them with XLA."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax

from specjax.io.documents import cpu_field
from specjax.io.errors import UserError, UserNotice
from specjax.io.files import cache_folder, replacing

SOURCES = Path(__file__).with_name("kernels")
_HANDLERS = ("Linear", "Attention", "Compact", "Top")


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A loaded build."""

    lanes: int  # Floats in a vector.
    panel: int  # Pairs of outputs in a panel.
    planes: int  # Streams in which a matrix is read.
    forced: bool  # Whether `lanes` was asked for. This CPU's own build may have the same.

    def target(self, handler: str) -> str:
        """The name under which XLA knows one of `_HANDLERS`."""
        return f"specjax_{handler}_{self.lanes}{'_forced' * self.forced}"


def _flags(lanes: int | None) -> list[str]:
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    flags = ["-std=c++17", "-O3", native, "-fPIC", "-w"]
    # GCC declines to fuse some chains of multiply-adds, and tiles would then round differently.
    flags += ["-ffp-contract=fast", "--param=avoid-fma-max-bits=0"]
    return flags + ([f"-DSPECJAX_LANES={lanes}"] if lanes else [])


def _compile(library: Path, flags: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    inputs = [f"-I{jax.ffi.include_dir()}", str(SOURCES / "handlers.cc")]
    command = [*compiler, *flags, "-shared", *inputs, "-o", str(library)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise RuntimeError(f"no C++ compiler: {error}") from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"{compiler[0]} failed: {error.stderr[-300:].strip()}") from None


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:20]


def _open(flags: list[str]) -> ctypes.CDLL:
    cpu = [platform.machine(), *map(cpu_field, ("model name", "flags", "Features", "CPU part"))]
    key = hashlib.sha256(repr([flags, cpu, jax.lib.__version__]).encode())
    for source in sorted(SOURCES.iterdir()):
        key.update(source.read_bytes())
    folder, name = cache_folder("kernels"), key.hexdigest()[:20]
    # A library's name ends in its digest: loading one that was cut short would kill the process.
    for library in folder.glob(f"{name}-*.so"):
        with contextlib.suppress(OSError):
            if library.stem == f"{name}-{_digest(library)}":
                return ctypes.CDLL(str(library))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, f"{name}.so")
        _compile(built, flags)
        library = folder / f"{name}-{_digest(built)}.so"
        try:
            with replacing(library) as copy:
                shutil.copy(built, copy)
            return ctypes.CDLL(str(library))
        except (UserError, OSError):  # The cache is read-only, or may hold no programs.
            return ctypes.CDLL(str(built))


@functools.cache
def load(lanes: int | None = None) -> Kernels | None:
    """The kernels for this CPU, or None, with one warning, where they cannot be built.

    `lanes` builds the vector width and tile of another instruction set, for tests.
    """
    try:
        library = _open(_flags(lanes))
    except (RuntimeError, OSError, UserError) as error:
        warnings.warn(
            f"The CPU kernels cannot be built ({error}). XLA is used instead: the output is the "
            "same, but slower. Install g++ or clang++, or name one in CXX.",
            UserNotice,
            stacklevel=2,
        )
        return None
    sizes = (library.SpecjaxLanes(), library.SpecjaxPanel(), library.SpecjaxPlanes())
    kernels = Kernels(*sizes, forced=bool(lanes))
    for handler in _HANDLERS:
        capsule = jax.ffi.pycapsule(getattr(library, f"Specjax{handler}"))
        jax.ffi.register_ffi_target(kernels.target(handler), capsule)
    return kernels
