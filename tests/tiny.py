"""Tiny random models and drafters, made without PyTorch or a download."""

import dataclasses
import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from specjax.checks.ties import next_logits
from specjax.drafters.block_network import BlockConfig
from specjax.drafters.eagle import EagleConfig
from specjax.drafters.kinds import build
from specjax.drafters.learned import Blueprint
from specjax.drafters.stepwise import Scores, Stepwise
from specjax.ops import weights
from specjax.ops.span import chain
from specjax.target.config import parse_model
from specjax.target.decoder import Decoder

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 400,
    "eos_token_id": 259,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}<s>a"
    "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
)


def random_reader(seed):
    def read(name, shape):
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape)
        if name.endswith(("norm.weight", "scale")):
            return np.float32(1 + 0.1 * values)
        return np.float32(values if "embed" in name else 1.5 * values / np.sqrt(shape[-1]))

    return read


def write_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_target(folder, seed=0, read=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    document = CONFIG | changes
    (folder / "config.json").write_text(json.dumps(document))
    read, tensors = read or random_reader(seed), {}

    def record(name, shape):
        tensors[name] = read(name, shape)
        return tensors[name]

    Decoder(weights.Source(record), *parse_model(document, "config.json"))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    if document["vocab_size"] == CONFIG["vocab_size"]:
        write_tokenizer(folder)
    return folder


def block(target, ids=None, layers=2, window=0, **options):
    shape = dataclasses.replace(target.config, windows=(window,) * layers, head_norms=True)
    config = BlockConfig(shape, **{"taps": (0, 1), "drafts": 3, "mask_token": 0} | options)
    return Blueprint(config, ids, config.drafts + 1)


def eagle(target, ids=None, window=0, **options):
    shape = dataclasses.replace(target.config, windows=(window,))
    config = EagleConfig(shape, **{"taps": (0, 1), "drafts": 3} | options)
    return Blueprint(config, ids, config.drafts + 1, own_head=True)


def drafter(target, blueprint, trainable=False):
    """With random weights."""
    return build(blueprint, random_reader(1), target, trainable)


def block_drafter(target, ids=None, trainable=False, **options):
    return drafter(target, block(target, ids, **options), trainable)


def forward(target, tokens, taps=()):
    """Logits [T,V] and taps [T,F,D] of one sequence, in one pass."""

    @jax.jit
    def run(decoder, tokens):
        size = tokens.shape[1]
        span = chain(jnp.zeros(1, jnp.int32), jnp.full(1, size), size)
        decoded = decoder(tokens, span, decoder.new_states(1, -(-size // 16) * 16), taps)
        return decoder.head(decoded.final)[0], decoded.hidden_states[0]

    return jax.device_get(run(target.decoder, np.int32(tokens)[None]))


def slow_greedy(target, prompt, count):
    """Greedy decoding with no loop and no cache: the whole text is run again for each token."""
    answer = []
    while len(answer) < count and not set(answer) & set(target.end_tokens):
        answer.append(int(next_logits(target, [*prompt, *answer]).argmax()))
    return answer


class Scripted(Stepwise):
    """Drafts from `logits` [S,V], whose row s is for position s, whatever the text is."""

    budget, max_budget = 4, None

    def __init__(self, logits):
        self.table = weights.Constant(jnp.asarray(logits, jnp.float32))

    def expand(self, cursor, history, level):
        position = history.length[:, None] + level.depth + 0 * level.tokens
        logits = jnp.take(self.table[...], position, 0, mode="clip")
        return Scores(logits, jnp.arange(logits.shape[-1])), cursor
