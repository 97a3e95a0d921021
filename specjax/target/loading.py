"""Loads the model to be served."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from specjax.io.documents import Json, provenance, read_json
from specjax.io.errors import UserError, require
from specjax.io.files import PathLike
from specjax.io.keywords import convert, spelled
from specjax.ops import platform
from specjax.ops.backend import XLA, Backend
from specjax.ops.mesh import MODEL, Mesh, make_mesh, to_host
from specjax.ops.weights import Reader, Source, shapes_only
from specjax.target import fp8
from specjax.target.adapter import Base
from specjax.target.architecture import plain_architecture
from specjax.target.card import CARD_FILES, Identity, ModelCard, open_card
from specjax.target.checkpoint import WEIGHT_FILES, Checkpoint, locate
from specjax.target.decoder import Decoder
from specjax.target.ends import Ends
from specjax.target.keys import text_part
from specjax.target.mtp import HEAD_LAYOUTS
from specjax.target.partial import EndsCheckpoint, open_gguf
from specjax.target.shape import DecoderConfig

_OTHER_ROUTES = (
    "Your engine can run it for us: with --hidden_states=vllm, `data`, `train`, `eval`, `check` "
    "and `study` make and score drafters for any model. `data --answers=logged`, `data --endpoint` "
    "and `eval --endpoint` work with any model too."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Target(ModelCard):
    """A model card with weights: all of them, or only the ends."""

    ends: Ends = dataclasses.field(repr=False)  # A `Decoder`, if the layers were loaded.
    dtype: jnp.dtype
    abstract: bool = False  # It has shapes and no weights.

    @property
    def decoder(self) -> Decoder:
        if not isinstance(self.ends, Decoder):
            raise UserError(self.refusal or f"{self.identity.name} was loaded without its layers.")
        return self.ends

    @property
    def backend(self) -> Backend:
        return self.ends.backend

    @property
    def kernels(self) -> Backend | None:
        """The back end, unless it is plain XLA."""
        return None if self.backend == XLA else self.backend

    @functools.cached_property
    def min_confidence(self) -> float:
        return self.backend.min_confidence(self.ends)

    @property
    def mesh(self) -> Mesh | None:
        return self.ends.mesh

    @property
    def norm_bytes(self) -> bytes:
        """The final norm's weights in bfloat16, which tell one model from another."""
        weights = jax.tree.leaves(self.ends.norm)
        return b"".join(to_host(x).astype(jnp.bfloat16).tobytes() for x in weights)

    @property
    def norm_digest(self) -> str:
        """Quantising leaves the final norm be, so this tells what model a file came from."""
        return hashlib.sha256(self.norm_bytes).hexdigest()[:16]

    def is_model_of(self, fingerprint: str, norm_digest: str | None) -> bool:
        """Whether it has the weights that those name, or is a GGUF file of them."""
        is_file_of = bool(self.gguf) and norm_digest == self.norm_digest
        return is_file_of or fingerprint == self.identity.fingerprint

    def provenance(self) -> Json:
        """The model, its arithmetic and the machine, to store beside a result."""
        record = provenance("jax", "flax", "transformers")
        record["hardware"] |= self.backend.hardware()
        record["hardware"]["devices"] = self.mesh.devices.size if self.mesh else 1
        return {"target": dataclasses.asdict(self.identity), "dtype": str(self.dtype), **record}

    def source(self, read: Reader, trainable: bool = False) -> Source:
        """For building a drafter beside this target. Master weights are float32, and unpacked."""
        if trainable:
            return Source(read, jnp.float32, self.backend.for_training(), self.mesh, self.abstract)
        return Source(read, self.dtype, self.kernels, self.mesh, self.abstract)


def _source(
    read: Reader, config: DecoderConfig, dtype: jnp.dtype, kernels: bool, mesh: Mesh | None
) -> Source:
    platform.keep_compilations()
    split = mesh.size(MODEL) if mesh else 1
    sizes = {"num_key_value_heads": config.kv_heads, "intermediate_size": config.mlp_width}
    for key, size in (sizes | {"num_experts": config.experts}).items():
        require(
            size % split == 0,
            f"--mesh has {split} devices on its model axis, which does not divide the target's "
            f"{key}, {size}.",
        )
    backend = platform.choose_kernels(dtype, config.head_dim, mesh) if kernels else None
    return Source(read, dtype, backend, mesh)


def synthetic_target(
    config: DecoderConfig,
    read: Reader = shapes_only,
    dtype: str = "auto",
    mesh: Mesh | None = None,
    backend: Backend | None = None,  # In place of this machine's.
) -> Target:
    """A target with no files, for tests and benchmarks. By default it has only shapes."""
    abstract, precision = read is shapes_only, platform.choose_dtype(dtype)
    source = _source(read, config, precision, not (abstract or backend), mesh)
    source = dataclasses.replace(source, abstract=abstract, kernels=backend or source.kernels)
    decoder = Decoder(source, config)
    identity = Identity("synthetic", "", config.vocabulary, config.width, config.layers)
    folder = Path("synthetic")
    card = ModelCard(identity, config, plain_architecture(config), (), folder, "", folder, None, "")
    return Target(**vars(card), ends=decoder, dtype=precision, abstract=abstract)


def _reader(card: ModelCard, checkpoint: Base) -> tuple[Reader, DecoderConfig]:
    # A stored head wins over tying, as in transformers.
    tied, lora = card.config.tied_head and "lm_head.weight" not in checkpoint, card.lora
    config = dataclasses.replace(card.config, tied_head=tied and not (lora and lora.unties))
    if lora is None:
        return checkpoint.read_stored, config
    return functools.partial(lora.read, checkpoint, tied, config.experts), config


def _with_ends(card: ModelCard, dtype: jnp.dtype, kernels: bool, mesh: Mesh | None) -> Target:
    read, config = _reader(card, EndsCheckpoint(card))
    ends = Ends(_source(read, config, dtype, kernels, mesh), config, card.architecture.conventions)
    return Target(**vars(dataclasses.replace(card, config=config)), ends=ends, dtype=dtype)


def _with_layers(card: ModelCard, dtype: jnp.dtype, kernels: bool, mesh: Mesh | None) -> Target:
    block = fp8.scale_block(text_part(read_json(card.folder / "config.json")))
    checkpoint = open_gguf(card) or Checkpoint(card.folder, scale_block=block)
    read, config = _reader(card, checkpoint)
    decoder = Decoder(_source(read, config, dtype, kernels, mesh), config, card.architecture)
    for index, layer in enumerate(card.architecture.layers):
        if layer.lender is not None:  # Releases keep the keys and values that it never makes.
            for part in ("k_proj", "v_proj", "k_norm"):
                if (name := f"model.layers.{index}.self_attn.{part}.weight") in checkpoint:
                    checkpoint.pass_over(name)
    if layout := HEAD_LAYOUTS.get(card.architecture.mtp_layout or ""):
        for name in layout.among(checkpoint.names, config.layers):
            checkpoint.pass_over(name)
    checkpoint.require_all_read()
    fingerprint = checkpoint.fingerprint()
    if card.lora:
        card.lora.require_all_read()
        fingerprint = card.lora.fingerprint(fingerprint)
    identity = dataclasses.replace(card.identity, fingerprint=fingerprint)
    card = dataclasses.replace(card, identity=identity, config=config)
    return Target(**vars(card), ends=decoder, dtype=dtype)


@spelled
def load_target(
    path: PathLike,
    dtype: str = "auto",
    *,
    adapter: PathLike | None = None,
    tokenizer: PathLike | None = None,
    kernels: bool = True,
    mesh: Sequence[int] = (1, 1),
    fully_sharded: bool = False,
    layers: bool = True,
) -> Target:
    """Loads a language model. Its tokenizer is loaded when text is first used.

    Args:
        path: A folder, a hub id or a GGUF file. A PEFT adapter's will do, and then names its base.
        dtype: The arithmetic. "auto" is float32 on a CPU and bfloat16 on an accelerator.
        adapter: A PEFT LoRA adapter to merge.
        tokenizer: The folder or hub id of one to use, as for a GGUF file that has none.
        kernels: False leaves everything to plain XLA.
        mesh: (data, model): the devices for data parallelism, and for tensor parallelism.
        fully_sharded: Whether the weights are split over the data axis too.
        layers: False loads only the embedding, the final norm and the head, of any architecture.
    """
    devices = make_mesh(
        convert("mesh", mesh, tuple[int, ...]), convert("fully_sharded", fully_sharded, bool)
    )
    precision = platform.choose_dtype(dtype)
    names = (
        convert("path", path, str),
        convert("adapter", adapter, str | None),
        convert("tokenizer", tokenizer, str | None),
    )
    card, kernels = open_card(*names), convert("kernels", kernels, bool)
    if not layers:
        return _with_ends(card, precision, kernels, devices)
    require(not card.refusal, f"{card.refusal} {_OTHER_ROUTES}")  # Before gigabytes are fetched.
    if not card.gguf and locate(card.origin, (*CARD_FILES, *WEIGHT_FILES), "target") != card.folder:
        card = open_card(*names)  # The hub had a newer revision than the cache.
    return _with_layers(card, precision, kernels, devices)
