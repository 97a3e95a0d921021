"""Times the compiled loop and its parts on made-up text, for a few seconds, to fit a cost model."""

import functools
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode import loop
from specjax.decode.engine import Engine, Request
from specjax.drafters.interface import Commit, History
from specjax.ops.attention import chain
from specjax.ops.platform import on_cpu
from specjax.study.costs import OURS, Pass, Prefill, Step, Timings

_REPEATS = 5
_EVERY_SIZE = 16  # Up to here each number of tokens is timed, since kernels work in tiles.
_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_LONGEST_PREFILL = 512


def _passes(
    models: loop.Models, slots: loop.Slots, rounds: jax.Array, count: jax.Array, width: int
) -> loop.Slots:
    span = chain(slots.history.length - 1, count, width)

    def one(_: int, slots: loop.Slots) -> loop.Slots:
        decoded = models.decoder(slots.commits[:, :width], span, slots.caches)
        # Without the barrier, XLA would compute only the logits that are used.
        logits = jax.lax.optimization_barrier(models.decoder.head(decoded.hidden, count))
        some = (logits[..., 0] > 0).astype(jnp.int32)
        return slots._replace(commits=slots.commits.at[:, :width].set(some), caches=decoded.caches)

    return jax.lax.fori_loop(0, rounds, one, slots)


def _drafts(
    models: loop.Models, slots: loop.Slots, rounds: jax.Array, rules: loop.Rules
) -> loop.Slots:
    """Proposing, and observing two tokens."""
    length = slots.history.length

    def one(_: int, slots: loop.Slots) -> loop.Slots:
        proposal, state = loop.draft(models, slots, rules)
        tokens = jnp.pad(proposal.tokens, ((0, 0), (0, 2)))
        taps = models.decoder.embedding(tokens[:, 1:, None]).repeat(len(models.drafter.taps), 2)
        commit = Commit(taps, length - 1, jnp.full_like(length, 2), tokens)
        used = slots.commits.at[:, 0].add(tokens.sum(1) + proposal.length)
        return slots._replace(commits=used, drafter=models.drafter.observe(state, commit))

    return jax.lax.fori_loop(0, rounds, one, slots)


class _Bench:
    """An engine's slots, full of random tokens."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.slots = engine, engine.new_slots()
        self.rounds = np.int32(max(1, 4 // engine.concurrency) if on_cpu() else 8)

    def ms(self, function: Callable, context: int, *arguments: object) -> float:
        """Of `function(slots, rounds, *arguments)`, a round."""
        shape, rows = self.slots.commits.shape, self.engine.concurrency
        text = np.random.default_rng(0).integers(self.engine.target.config.vocabulary, size=shape)
        limit = self.engine.capacity - max(self.engine.budget, self.engine.drafter.scratch)
        length = np.full(rows, max(1, min(context, limit - 2)), np.int32)
        fresh = {
            "history": History._make([text.astype(np.int32), length, np.ones(rows, bool)]),
            "limit": np.full(rows, limit, np.int32),
            **{name: np.zeros(shape, np.int32) for name in ("commits", "widths")},
        }
        slots = jax.block_until_ready(self.slots._replace(**jax.tree.map(jnp.array, fresh)))
        began = time.perf_counter()
        self.slots = jax.block_until_ready(function(slots, self.rounds, *arguments))
        return 1e3 * (time.perf_counter() - began) / self.rounds


def _medians(measurements: Sequence[Callable[[], object]]) -> list:
    """Taken in turns, after one turn that compiles."""
    turns = [[measure() for measure in measurements] for _ in range(1 + _REPEATS)]
    return np.median(np.array(turns[1:]), axis=0).tolist()


class Profiler:
    def __init__(self, plain: Engine, widest: int, prompts: Sequence[int]) -> None:
        """For budgets up to `widest`, and prompts of these lengths."""
        answer, most = plain.decoding.max_new_tokens, plain.target.config.context
        self._plain, self._widest, self._prompts = _Bench(plain), widest, prompts
        self._context = min(int(np.mean(prompts)) + answer // 2, most)
        self._contexts = (1 + self._context // 4, min(max(prompts) + answer, most))
        self._padded = plain.target.kernels is None

    def _timings(self, **rows: tuple) -> Timings:
        name = self._plain.engine.target.identity.name
        return Timings(**rows, engine=OURS, target=name, padded=self._padded)

    def _pass_ms(self, tokens: int, context: int) -> float:
        engine = self._plain.engine
        rows = engine.concurrency
        count = (tokens + np.arange(rows, dtype=np.int32)) // rows
        # Even in the kernels padding costs a little, so the pass is about as narrow as it can be.
        narrow = min(self._widest, 1 << (int(count.max()) - 1).bit_length())
        width = tokens // rows if self._padded else narrow
        return self._plain.ms(engine.bind(_passes, width), context, count)

    def _prefill_ms(self, size: int) -> float:
        engine = self._plain.engine
        began = time.perf_counter()
        jax.block_until_ready(engine.admit(Request(0, [0] * size)))
        return 1e3 * (time.perf_counter() - began)

    def target(self, budgets: Sequence[int]) -> Timings:
        """Its passes and prefills. Where padding is computed, a pass has one of `budgets`."""
        rows = self._plain.engine.concurrency
        most = rows * self._widest
        widths = {1, self._widest, *(budgets if self._padded else _WIDTHS)}
        sizes = {
            *(rows * width for width in widths),
            *range(1, 1 if self._padded else 1 + _EVERY_SIZE),
        }
        shapes = [(size, self._context) for size in sorted(sizes) if size <= most]
        shapes += [(size, context) for size in {rows, most} for context in self._contexts]
        passes = _medians([functools.partial(self._pass_ms, *shape) for shape in shapes])
        lengths = np.quantile(np.minimum(self._prompts, _LONGEST_PREFILL), [0, 0.5, 1])
        prompts = sorted({*lengths.astype(int).tolist()})
        prefills = _medians([functools.partial(self._prefill_ms, size) for size in prompts])
        return self._timings(
            passes=tuple(
                Pass(min(rows, size), size, context, ms)
                for (size, context), ms in zip(shapes, passes, strict=True)
            ),
            prefills=tuple(map(Prefill, prompts, prefills)),
        )

    def _round(self, bench: _Bench) -> tuple[float, ...]:
        """The fields of a `Step` after its concurrency."""
        engine, context = bench.engine, self._context
        whole = bench.ms(engine.advance, context)
        widths = np.asarray(bench.slots.widths)
        rounds = (widths[0] > 0).sum()  # An end token may have stopped them early.
        tokens = (
            engine.concurrency * engine.budget if self._padded else round(widths.sum() / rounds)
        )
        draft = bench.ms(engine.bind(_drafts, engine.rules), context) if engine.budget > 1 else 0
        return whole * bench.rounds / rounds, context, tokens, draft, self._pass_ms(tokens, context)

    def rounds(self, engines: Sequence[tuple[str, Engine]]) -> Timings:
        """A step of each named engine. They have the plain one's concurrency."""
        benches = [_Bench(engine) for _, engine in engines]
        timed = _medians([functools.partial(self._round, bench) for bench in benches])
        return self._timings(
            steps=tuple(
                Step(name, engine.budget, engine.concurrency, *own)
                for (name, engine), own in zip(engines, timed, strict=True)
            )
        )
