"""The sizes and defaults that suit each kind of hardware. Imports no JAX."""

import dataclasses
import os


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    # Decoding.
    skips_padding: bool = False  # Idle rows and drafts that were cut take no time.
    # A draft is worth verifying if its probability exceeds the cost of one more token in a
    # forward pass, over the mean time a token. Where padding is computed, that cost is nothing.
    min_confidence: float = 0.0
    cheap_drafts: int = 2**30  # Those after so many cost more, and need a higher confidence.
    capacity_step: int = 64  # KV caches come in multiples of this many positions.
    prefill_chunk: int = 256  # Tokens.
    prefill_rows: int = 1  # Prompts that share a forward pass.
    attention_chunk: int  # Positions of the KV cache that plain XLA reads at a time.
    walkers: int = 0  # Rows that choose a token at a time in decode/walk.py; 0 is all.

    # Work on many prompts: requests at a time, and the bytes that they may hold.
    corpus_concurrency: int
    corpus_memory: int
    corpus_shard: int  # Answers in a file.
    record_concurrency: int
    record_memory: int
    replay_concurrency: int

    # Training.
    drafter_layers: int
    drafter_vocabulary: int  # Tokens that a drafter's head keeps; 0 leaves it to the recipe.
    batch_size: int
    anchors: int
    row_tokens: int  # Sequences are not packed into rows longer than this.
    loss_values: int = 0  # Logits in a piece of the loss, if not `pieces.MAX_VALUES`.
    muon_band: int = 0  # Rows of a matrix that Muon takes at a time; 0 is all.
    saves_memory: bool  # One row for each device in a microbatch, and rematerialised layers.
    caches_hidden_states: bool  # The target's forward pass costs more than reading them.

    # Timing.
    drifts: bool  # Its speed wanders within seconds, so a profile is spread among the work.
    tokens_to_time: int  # Rounds in one measurement are this many over the rows...
    rounds_to_time: int  # ...but at least this many.


CPU = Tuning(
    walkers=1,  # Then the work is that of the tokens chosen, and idle rows cost nothing.
    attention_chunk=256,
    corpus_concurrency=24,
    corpus_memory=4 * 2**30,
    corpus_shard=32,
    record_concurrency=8,
    record_memory=2**30,
    replay_concurrency=8,
    drafter_layers=1,
    drafter_vocabulary=8192,
    batch_size=4,
    anchors=96,
    row_tokens=2048,
    muon_band=64,
    saves_memory=False,
    caches_hidden_states=True,
    drifts=True,
    tokens_to_time=4,
    rounds_to_time=1,
)
ACCELERATOR = Tuning(
    prefill_rows=4,
    attention_chunk=1024,
    corpus_concurrency=128,
    corpus_memory=16 * 2**30,
    corpus_shard=1024,
    record_concurrency=64,
    record_memory=16 * 2**30,
    replay_concurrency=32,
    drafter_layers=5,
    drafter_vocabulary=0,
    batch_size=32,
    anchors=512,
    row_tokens=8192,
    saves_memory=True,
    caches_hidden_states=False,
    drifts=False,
    tokens_to_time=8,
    rounds_to_time=8,
)
# Flash attention skips the other sequences of a row, and a large KV cache costs only memory.
GPU = dataclasses.replace(ACCELERATOR, row_tokens=16384, loss_values=2**28, capacity_step=512)


def with_kernels(lanes: int) -> Tuning:
    """A CPU with our kernels, whose vectors hold `lanes` floats.

    The floor on confidence is a constant, not a measurement, so that a seed gives one sample.
    """
    # With AVX2 a seventh token starts a second tile, whose arithmetic a few cores cannot hide.
    has_cliff = lanes == 8 and (os.cpu_count() or 1) <= 4
    return dataclasses.replace(
        CPU,
        cheap_drafts=5 if has_cliff else CPU.cheap_drafts,
        skips_padding=True,
        min_confidence=0.12 if lanes >= 16 else 0.2,
        capacity_step=512,  # Large steps cost nothing here, and save compilations.
        prefill_chunk=128,
    )
