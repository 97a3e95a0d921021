"""Loads the model to be served."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from specjax.io.documents import Json, provenance, read_json
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.ops import platform
from specjax.ops.mesh import MODEL, Mesh, make_mesh
from specjax.ops.native import Kernels
from specjax.ops.weights import Reader, Source, shapes_only
from specjax.target.chat import TOKENIZER_FILES, Chat
from specjax.target.checkpoint import WEIGHT_FILES, Checkpoint, locate
from specjax.target.config import DecoderConfig, parse_config
from specjax.target.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class Identity:
    """What corpora and drafters record of the target that they were made for."""

    name: str  # The hub id, or the folder's last component.
    fingerprint: str
    vocabulary: int
    width: int
    layers: int


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    decoder: Decoder = dataclasses.field(repr=False)
    identity: Identity
    end_tokens: tuple[int, ...]
    folder: Path
    dtype: jnp.dtype
    kernels: Kernels | None
    origin: str = ""  # The hub id, or the folder's absolute path.
    abstract: bool = False  # It has shapes and no weights.

    @property
    def config(self) -> DecoderConfig:
        return self.decoder.config

    @property
    def mesh(self) -> Mesh | None:
        return self.decoder.mesh

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.folder)

    def provenance(self) -> Json:
        """The model, its arithmetic and the machine, to store beside a result."""
        record = provenance("jax", "flax", "transformers")
        record["hardware"] |= {
            "device": jax.devices()[0].device_kind,
            "devices": self.mesh.devices.size if self.mesh else 1,
            "kernel_lanes": self.kernels and self.kernels.lanes,
        }
        return {"target": dataclasses.asdict(self.identity), "dtype": str(self.dtype), **record}

    def source(self, read: Reader, trainable: bool = False) -> Source:
        """For building a drafter beside this target. Master weights are float32, and unpacked."""
        dtype, kernels = (jnp.float32, None) if trainable else (self.dtype, self.kernels)
        return Source(read, dtype, kernels, self.mesh, self.abstract)


def _source(
    read: Reader, config: DecoderConfig, dtype: jnp.dtype, kernels: bool, mesh: Mesh | None
) -> Source:
    platform.keep_compilations()
    if mesh is None:
        return Source(read, dtype, platform.choose_kernels(dtype) if kernels else None)
    sizes = {"num_key_value_heads": config.kv_heads, "intermediate_size": config.mlp_width}
    for key, size in sizes.items():
        require(
            size % mesh.size(MODEL) == 0,
            f"--mesh has {mesh.size(MODEL)} devices on its model axis, which does not divide the "
            f"target's {key}, {size}.",
        )
    return Source(read, dtype, mesh=mesh)


def synthetic_target(
    config: DecoderConfig, read: Reader = shapes_only, dtype: str = "auto", mesh: Mesh | None = None
) -> Target:
    """A target with no files, for tests and benchmarks. By default it has only shapes."""
    abstract, precision = read is shapes_only, platform.choose_dtype(dtype)
    source = _source(read, config, precision, not abstract, mesh)
    decoder = Decoder(dataclasses.replace(source, abstract=abstract), config)
    identity = Identity("synthetic", "", config.vocabulary, config.width, config.layers)
    return Target(decoder, identity, (), Path("synthetic"), precision, source.kernels, "", abstract)


def load_target(
    path: PathLike,
    dtype: str = "auto",
    *,
    kernels: bool = True,
    mesh: Sequence[int] = (1, 1),
    fully_sharded: bool = False,
) -> Target:
    """Loads a Llama, Mistral, Qwen2 or Qwen3 model from a folder or a hub id.

    `dtype` is the arithmetic: "auto" is float32 on a CPU and bfloat16 on an accelerator.
    `kernels=False` leaves the CPU to XLA. The tokenizer is loaded when text is first used.
    `mesh` is (data, model): devices that share out the batch, and devices that share out each
    layer. `fully_sharded` splits the weights over the first too.
    """
    devices = make_mesh(mesh, fully_sharded)
    name, precision = os.fspath(path), platform.choose_dtype(dtype)
    folder = locate(
        name, ("config.json", "generation_config.json", *WEIGHT_FILES, *TOKENIZER_FILES), "target"
    )
    require((folder / "config.json").exists(), f"{name} is not a model: it has no config.json.")
    document = read_json(folder / "config.json")
    config = parse_config(document, f"{name}/config.json")
    checkpoint = Checkpoint(folder)
    if "lm_head.weight" in checkpoint:  # A stored head wins over tying, as in transformers.
        config = dataclasses.replace(config, tied_head=False)
    source = _source(checkpoint.read, config, precision, kernels, devices)
    decoder = Decoder(source, config)
    checkpoint.require_all_read()

    generation = folder / "generation_config.json"
    ends = read_json(generation).get("eos_token_id") if generation.exists() else None
    ends = document.get("eos_token_id") if ends is None else ends
    end_tokens = (ends,) if isinstance(ends, int) else tuple(ends or ())
    is_local = Path(name).expanduser().is_dir()
    label, origin = (folder.resolve().name, str(folder.resolve())) if is_local else (name, name)
    identity = Identity(
        label, checkpoint.fingerprint(), config.vocabulary, config.width, config.layers
    )
    return Target(decoder, identity, end_tokens, folder, precision, source.kernels, origin)
