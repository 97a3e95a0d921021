"""Loads the model to be served."""

import dataclasses
import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp

from specjax.io.documents import Json, provenance, read_json
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.ops import platform
from specjax.ops.native import Kernels
from specjax.ops.weights import Reader, Source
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

    @property
    def shape(self) -> str:
        return f"{self.layers} layers of width {self.width} and {self.vocabulary} tokens"


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    decoder: Decoder = dataclasses.field(repr=False)
    identity: Identity
    end_tokens: tuple[int, ...]
    folder: Path
    dtype: jnp.dtype
    kernels: Kernels | None

    @property
    def config(self) -> DecoderConfig:
        return self.decoder.config

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.folder)

    def provenance(self) -> Json:
        """The model, its arithmetic and the machine, to store beside a result."""
        record = provenance("jax", "flax", "transformers")
        record["hardware"] |= {
            "device": jax.devices()[0].device_kind,
            "kernel_lanes": self.kernels and self.kernels.lanes,
        }
        return {"target": dataclasses.asdict(self.identity), "dtype": str(self.dtype), **record}

    def source(self, read: Reader) -> Source:
        """For building a drafter in the same precision and with the same kernels."""
        return Source(read, self.dtype, self.kernels)


def load_target(path: PathLike, dtype: str = "auto", *, kernels: bool = True) -> Target:
    """Loads a Llama, Mistral, Qwen2 or Qwen3 model from a folder or a hub id.

    `dtype` is the arithmetic: "auto" is float32 on a CPU and bfloat16 on an accelerator.
    `kernels=False` leaves the CPU to XLA. The tokenizer is loaded when text is first used.
    """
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
    platform.keep_compilations()
    source = Source(
        checkpoint.read, precision, platform.choose_kernels(precision) if kernels else None
    )
    decoder = Decoder(source, config)
    checkpoint.require_all_read()

    generation = folder / "generation_config.json"
    ends = read_json(generation).get("eos_token_id") if generation.exists() else None
    ends = document.get("eos_token_id") if ends is None else ends
    end_tokens = (ends,) if isinstance(ends, int) else tuple(ends or ())
    label = folder.resolve().name if Path(name).expanduser().is_dir() else name
    identity = Identity(
        label, checkpoint.fingerprint(), config.vocabulary, config.width, config.layers
    )
    return Target(decoder, identity, end_tokens, folder, precision, source.kernels)
