"""Times the compiled loop and its parts on made-up text, for a few seconds, to fit a cost model."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode.batch import Batch, Models, Program
from specjax.decode.requests import Request
from specjax.decode.round import draft
from specjax.decode.runner import Runner
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Commit, History
from specjax.ops.span import Kept, chain
from specjax.perf.costs import OURS, Pass, Prefill, Step, Timings

Measurement = Callable[[], Pass | Prefill | Step]
_REPEATS = 5
_STEADY_MS = 1000  # A prefill that takes so long is not repeated.
_OUTLIER = 1.5  # A time counts for at most so many medians.
_EVERY_SIZE = 16  # Up to here each number of tokens is timed, since kernels work in tiles.
_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_SHORT_PREFILL, _LONGEST_PREFILL = 32, 512


def _passes(models: Models, batch: Batch, rounds: jax.Array, count: jax.Array, width: int) -> Batch:
    span = chain(batch.history.length - 1, count, width)

    def one(_: int, batch: Batch) -> Batch:
        decoded = models.decoder(batch.round_lengths[:, :width], span, batch.layers)
        # Without the barrier, XLA would compute only the logits that are used.
        logits = jax.lax.optimization_barrier(models.decoder.head(decoded.final, count))
        some = (logits[..., 0] > 0).astype(jnp.int32)
        layers = models.decoder.commit(decoded.states, Kept(span.start, count))
        return batch._replace(
            round_lengths=batch.round_lengths.at[:, :width].set(some), layers=layers
        )

    return jax.lax.fori_loop(0, rounds, one, batch)


def _drafts(models: Models, batch: Batch, rounds: jax.Array, program: Program) -> Batch:
    """Proposing, and observing two tokens."""
    length = batch.history.length

    def one(_: int, batch: Batch) -> Batch:
        proposal, state = draft(models.drafter, batch, program, backend=models.decoder.backend)
        tokens = jnp.pad(proposal.tokens, ((0, 0), (0, 2)))
        hidden_states = models.decoder.embedding(tokens[:, 1:, None]).repeat(
            len(models.drafter.taps), 2
        )
        commit = Commit(hidden_states, length - 1, jnp.full_like(length, 2), tokens)
        used = batch.round_lengths.at[:, 0].add(tokens.sum(1) + proposal.length)
        return batch._replace(round_lengths=used, drafter=models.drafter.observe(state, commit))

    return jax.lax.fori_loop(0, rounds, one, batch)


class _Bench:
    """A batch that is full of random tokens."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.batch = runner, runner.new_batch()
        tuning = runner.target.backend.tuning
        self.rounds = np.int32(
            max(tuning.rounds_to_time, tuning.tokens_to_time // runner.concurrency)
        )

    def ms(self, function: Callable, context: int, *arguments: object) -> float:
        """Of `function(batch, rounds, *arguments)`, a round.

        The call itself, timed with no rounds, is left out: decoding shares it among many.
        """
        shape, rows = self.batch.round_lengths.shape, self.runner.concurrency
        text = np.random.default_rng(0).integers(self.runner.target.config.vocabulary, size=shape)
        limit = self.runner.max_length
        length = np.full(rows, max(1, min(context, limit - 2)), np.int32)
        fresh = {
            "history": History._make([text.astype(np.int32), length, np.ones(rows, bool)]),
            "controls": self.batch.controls._replace(limit=np.full(rows, limit, np.int32)),
            **{name: np.zeros(shape, np.int32) for name in ("round_lengths", "round_widths")},
        }
        self.batch = jax.block_until_ready(self.batch._replace(**jax.tree.map(jnp.array, fresh)))
        call, whole = (self._call_ms(function, n, *arguments) for n in (0, int(self.rounds)))
        return (whole - min(call, whole / 2)) / int(self.rounds)  # A stall may hit either.

    def _call_ms(self, function: Callable, rounds: int, *arguments: object) -> float:
        began = time.perf_counter()
        self.batch = jax.block_until_ready(function(self.batch, np.int32(rounds), *arguments))
        return 1e3 * (time.perf_counter() - began)


def _typical(rows: Sequence[Any]) -> Any:
    """The mean of each number that varies, since it is means that add up to a throughput."""
    means = {}
    for name, first in vars(rows[0]).items():
        values = [getattr(row, name) for row in rows]
        if any(value != first for value in values):
            means[name] = float(np.minimum(values, _OUTLIER * np.median(values)).mean())
    return dataclasses.replace(rows[0], **means)


class Profiling:
    """Measurements taken in turns. Spread among other work, they share its drift."""

    def __init__(self, measurements: Sequence[Measurement], blank: Timings) -> None:
        self._measurements, self._blank = measurements, blank
        self._taken: list[Pass | Prefill | Step] = []
        for measure in measurements:  # This turn compiles.
            measure()

    def advance(self, share: float) -> None:
        count = len(self._measurements)
        while len(self._taken) < int(share * _REPEATS * count):
            last = self._taken[-count] if len(self._taken) >= count else None
            if not (isinstance(last, Prefill) and last.ms > _STEADY_MS):
                last = self._measurements[len(self._taken) % count]()
            self._taken.append(last)

    def finish(self) -> Timings:
        """Takes the turns that are left. After it, the profile starts again."""
        self.advance(1)
        count, taken, self._taken = len(self._measurements), self._taken, []
        rows = [_typical(taken[index::count]) for index in range(count)]
        kinds = {"steps": Step, "passes": Pass, "prefills": Prefill}
        found: Any = {n: tuple(r for r in rows if isinstance(r, k)) for n, k in kinds.items()}
        return dataclasses.replace(self._blank, **found)


class Profiler:
    def __init__(self, plain: Scheduler, widest: int, prompts: Sequence[int]) -> None:
        """For budgets up to `widest`, and prompts of these lengths."""
        answer, most = plain.decoding.max_new_tokens, plain.target.config.context
        self._plain, self._widest, self._prompts = _Bench(plain.runner), widest, prompts
        self._context = min(int(np.mean(prompts)) + answer // 2, most)
        self._contexts = (1 + self._context // 4, min(max(prompts) + answer, most))
        self._padded = not plain.target.backend.tuning.skips_padding

    def profile(
        self, schedulers: Sequence[tuple[str, Scheduler]], budgets: Sequence[int] = ()
    ) -> Profiling:
        """A step of each named scheduler; with `budgets`, also the target's passes and prefills.

        The schedulers have the plain one's concurrency.
        """
        measurements = self._target(budgets) if budgets else []
        measurements += [
            functools.partial(self._round, name, _Bench(own.runner)) for name, own in schedulers
        ]
        name = self._plain.runner.target.identity.name
        return Profiling(measurements, Timings(engine=OURS, target=name, padded=self._padded))

    def _pass_ms(self, tokens: int, context: int) -> float:
        runner = self._plain.runner
        rows = runner.concurrency
        count = (tokens + np.arange(rows, dtype=np.int32)) // rows
        # Even in the kernels padding costs a little, so the pass is about as narrow as it can be.
        narrow = min(self._widest, 1 << (int(count.max()) - 1).bit_length())
        width = tokens // rows if self._padded else narrow
        return self._plain.ms(runner.bind(_passes, width), context, count)

    def _pass(self, tokens: int, context: int) -> Pass:
        rows = min(self._plain.runner.concurrency, tokens)
        return Pass(rows, tokens, context, self._pass_ms(tokens, context))

    def _prefill(self, size: int) -> Prefill:
        began = time.perf_counter()
        jax.block_until_ready(self._plain.runner.prefill(Request(0, [0] * size)))
        return Prefill(size, 1e3 * (time.perf_counter() - began))

    def _target(self, budgets: Sequence[int]) -> list[Measurement]:
        """Where padding is computed, a pass has one of `budgets`."""
        rows = self._plain.runner.concurrency
        most = rows * self._widest
        widths = {1, self._widest, *(budgets if self._padded else _WIDTHS)}
        sizes = {rows * width for width in widths}
        if not self._padded:
            sizes.update(range(1, 1 + _EVERY_SIZE))
        shapes = [(size, self._context) for size in sorted(sizes) if size <= most]
        shapes += [(size, context) for size in {rows, most} for context in self._contexts]
        lengths = [*np.quantile(np.minimum(self._prompts, _LONGEST_PREFILL), [0, 0.5, 1])]
        # After a cached prefix little is left to run, so a prefill's fixed cost must be known too.
        lengths.append(min(_SHORT_PREFILL, lengths[0]))
        # Attention makes prefill grow faster than short prompts show, and plans use the mean.
        if (mean := np.mean(self._prompts)) > _LONGEST_PREFILL:
            lengths.append(mean)
        return [
            *(functools.partial(self._pass, *shape) for shape in shapes),
            *(functools.partial(self._prefill, size) for size in sorted({*map(int, lengths)})),
        ]

    def _round(self, name: str, bench: _Bench) -> Step:
        runner, context = bench.runner, self._context
        whole = bench.ms(lambda batch, rounds: runner.run(batch, rounds)[0], context)
        widths = np.asarray(bench.batch.round_widths)
        rounds = (widths[0] > 0).sum()  # An end token may have stopped them early.
        tokens = (
            runner.concurrency * runner.budget if self._padded else round(widths.sum() / rounds)
        )
        drafting = (
            bench.ms(runner.bind(_drafts, runner.program), context) if runner.budget > 1 else 0
        )
        return Step(
            name,
            runner.budget,
            runner.concurrency,
            round_ms=float(whole * bench.rounds / rounds),
            context=context,
            tokens=tokens,
            draft_ms=drafting,
            verify_ms=self._pass_ms(tokens, context),
        )
