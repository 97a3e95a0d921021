"""Loads the model to be served."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from specjax.chat.template import Chat
from specjax.io.documents import Json, provenance, read_json
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.ops import platform
from specjax.ops.mesh import MODEL, Mesh, make_mesh
from specjax.ops.native import Kernels
from specjax.ops.weights import Reader, Source, shapes_only
from specjax.target import fp8
from specjax.target.card import Identity, open_card
from specjax.target.checkpoint import WEIGHT_FILES, Checkpoint
from specjax.target.config import DecoderConfig
from specjax.target.decoder import Decoder


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    decoder: Decoder = dataclasses.field(repr=False)
    identity: Identity
    end_tokens: tuple[int, ...]
    folder: Path  # The base's, if there is an adapter. So is `origin`.
    dtype: jnp.dtype
    kernels: Kernels | None
    origin: str = ""  # The hub id, or the folder's absolute path.
    abstract: bool = False  # It has shapes and no weights.
    adapter: str = ""  # The hub id or absolute path of an adapter that was merged.
    tokenizer_folder: Path | None = None  # If it is not `folder`.

    @property
    def config(self) -> DecoderConfig:
        return self.decoder.config

    @property
    def mesh(self) -> Mesh | None:
        return self.decoder.mesh

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer_folder or self.folder)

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
    for key, size in (sizes | {"num_experts": config.experts}).items():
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
    adapter: PathLike | None = None,
    kernels: bool = True,
    mesh: Sequence[int] = (1, 1),
    fully_sharded: bool = False,
) -> Target:
    """Loads a Llama, Mistral, Qwen2 or Qwen3 model from a folder or a hub id.

    `adapter` is a PEFT LoRA adapter to merge. `path` may be one too, and then names its base.
    `dtype` is the arithmetic: "auto" is float32 on a CPU and bfloat16 on an accelerator.
    `kernels=False` leaves the CPU to XLA. The tokenizer is loaded when text is first used.
    `mesh` is (data, model): devices that share out the batch, and devices that share out each
    layer. `fully_sharded` splits the weights over the first too.
    """
    devices = make_mesh(mesh, fully_sharded)
    precision, outline = platform.choose_dtype(dtype), open_card(path, adapter, WEIGHT_FILES)
    folder, config, lora = outline.folder, outline.config, outline.adapter
    checkpoint = Checkpoint(folder, scale_block=fp8.scale_block(read_json(folder / "config.json")))
    # A stored head wins over tying, as in transformers.
    tied = config.tied_head and "lm_head.weight" not in checkpoint
    config = dataclasses.replace(config, tied_head=tied and not (lora and lora.unties))
    read = (
        functools.partial(lora.read, checkpoint, tied, config.experts) if lora else checkpoint.read
    )
    source = _source(read, config, precision, kernels, devices)
    decoder = Decoder(source, config)
    checkpoint.require_all_read()
    fingerprint = checkpoint.fingerprint()
    if lora:
        lora.require_all_read()
        fingerprint = lora.fingerprint(fingerprint)
    return Target(
        decoder,
        dataclasses.replace(outline.identity, fingerprint=fingerprint),
        outline.end_tokens,
        folder,
        precision,
        source.kernels,
        outline.origin,
        adapter=lora.origin if lora else "",
        tokenizer_folder=outline.tokenizer_folder,
    )
