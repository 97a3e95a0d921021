"""What the hardware decides: precision, the back end, and where compiled programs are kept."""

import os

import jax
import jax.numpy as jnp

from specjax.io.errors import require
from specjax.io.files import cache_folder
from specjax.ops.backend import Backend
from specjax.ops.cpu import CpuKernels
from specjax.ops.mesh import Mesh


def _gpu_kernels(dtype: jnp.dtype, head_dim: int, mesh: Mesh | None) -> Backend | None:
    from specjax.ops.gpu import GpuKernels  # Pallas takes a second to import.

    return GpuKernels.open(dtype, head_dim, mesh)


# By JAX's name for the hardware. Each gives None where it cannot serve, and XLA then does.
BACKENDS = {"cpu": CpuKernels.open, "gpu": _gpu_kernels}


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def choose_dtype(name: str) -> jnp.dtype:
    name = str(getattr(name, "__name__", name))  # Also takes jnp.float32 and its like.
    require(
        name in ("auto", "float32", "bfloat16"),
        f"dtype is {name!r}. Choose auto, float32 or bfloat16.",
    )
    return jnp.dtype(("float32" if _on_cpu() else "bfloat16") if name == "auto" else name)


def choose_kernels(dtype: jnp.dtype, head_dim: int, mesh: Mesh | None) -> Backend | None:
    """A faster back end than plain XLA, if this hardware has one."""
    faster = BACKENDS.get(jax.default_backend())
    return faster(dtype, head_dim, mesh) if faster else None


def keep_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set one up."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if _on_cpu() and jax.process_count() > 1:
        return  # Only one would find its program there, and can hang.
    folder = cache_folder("xla")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
