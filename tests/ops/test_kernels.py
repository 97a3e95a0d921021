"""The kernels against XLA, in the vector widths and tiles of AVX-512, AVX2 and NEON."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.io.errors import UserNotice
from specjax.ops import native, pages
from specjax.ops.attention import Attention
from specjax.ops.backend import XLA
from specjax.ops.cpu import CpuKernels
from specjax.ops.linear import Linear, quantized
from specjax.ops.norm import Norm
from specjax.ops.packing import pack, unpack
from specjax.ops.quantized import FP8, Q8_0, Quantized, format_of
from specjax.ops.rotary import Rotary
from specjax.ops.span import Kept, Span, chain, tree
from specjax.ops.state import KVCache
from specjax.ops.trees import ancestry
from specjax.ops.weights import Source
from specjax.target import fp8, gguf_blocks
from tests.gguf_files import random_blocks
from tests.tiny import random_reader


@pytest.fixture(scope="module", params=[16, 8, 4])
def kernels(request):
    own = native.load()
    assert own, "the tests need a C++ compiler"
    return CpuKernels(own if own.lanes == request.param else native.load(request.param))


def keys_in(backend, cache, back=False):
    """The kernels keep each strip of 16 keys transposed."""
    if backend in (None, XLA):
        return cache
    strips = (-1, cache.keys.shape[-1], 16) if back else (-1, 16, cache.keys.shape[-1])
    keys = cache.keys.reshape(strips).swapaxes(1, 2).reshape(cache.keys.shape)
    return KVCache(keys, cache.values, cache.table)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@given(
    st.integers(1, 70), st.integers(1, 40), st.sampled_from([jnp.bfloat16, np.float16, np.float32])
)
def test_packing_rounds_nothing(kernels, outputs, inputs, dtype):
    matrix = normal(0, outputs, inputs).astype(dtype)
    words = pack(matrix, kernels.kernels)
    restored = unpack(words, format_of(matrix), outputs, inputs, kernels.kernels)
    np.testing.assert_array_equal(np.float32(restored), np.float32(matrix))


@settings(max_examples=12)
@given(
    outputs=st.sampled_from([1, 7, 32, 50, 333]),
    inputs=st.sampled_from([1, 13, 64, 200]),
    counts=st.lists(st.integers(0, 35), min_size=3, max_size=3),
    dtype=st.sampled_from([jnp.bfloat16, np.float32]),
    options=st.tuples(*[st.booleans()] * 4),
)
def test_products_equal_xla(kernels, outputs, inputs, counts, dtype, options):
    gated, normed, biased, added = options
    x, residual, count = normal(1, 3, 35, inputs), normal(2, 3, 35, outputs), np.int32(counts)
    parts = dict.fromkeys("ab" if gated else "a", outputs)

    @jax.jit
    def apply(linear, norm):
        return linear(x, count, norm=norm, gated=gated, residual=residual if added else None)

    results = []
    for choice in (kernels, None):
        source = Source(lambda *name: random_reader(0)(*name).astype(dtype), kernels=choice)
        norm = Norm(source, "norm", inputs, 1e-5) if normed else None
        results.append(np.asarray(apply(Linear(source, parts, inputs, biased), norm)))
    live = np.arange(35) < count[:, None]
    np.testing.assert_allclose(results[0][live], results[1][live], rtol=2e-5, atol=2e-5)
    assert not results[0][~live].any()


def test_a_drafter_rounds_its_weights_to_int8(kernels):
    linear = Linear(Source(random_reader(0), kernels=kernels), {"a": 77}, 45)
    matrix, rounded = linear.matrix(), quantized(linear).matrix()
    assert 0 < np.abs(rounded - matrix).max() <= np.abs(matrix).max() / 254 * 1.0001
    x = normal(0, 1, 15, 45)
    np.testing.assert_allclose(quantized(linear)(x), in_int8(x) @ rounded.T, atol=1e-5)
    np.testing.assert_allclose(linear(x), x @ matrix.T, atol=1e-5)


def in_int8(x):
    blocks = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % 32)]).reshape(*x.shape[:2], -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    rounded = np.rint(np.float64(blocks) * (np.float32(127) / peak)) * peak / 127
    return rounded.reshape(*x.shape[:2], -1)[..., : x.shape[-1]]


def any_matrix(kind, outputs, inputs, seed=0):
    if kind != "FP8":
        return gguf_blocks.decode(random_blocks(kind, outputs, inputs, seed), kind)
    codes = np.random.default_rng(seed).integers(256, size=(outputs, inputs), dtype=np.uint8)
    codes = np.where(codes & 127 == 127, 0, codes).view(FP8)  # Those are NaN.
    return fp8.scaled(codes, normal(seed, -(-outputs // 5), 3) / 2000, (5, 208), kind)


@pytest.mark.parametrize("kind", [*gguf_blocks.KEPT, "FP8"])
def test_quantised_products_are_those_of_the_widened_matrix(kernels, kind):
    matrix, x = any_matrix(kind, 77, 512), normal(1, 1, 29, 512)
    linear = Linear(Source(lambda *_: matrix, kernels=kernels), {"a": 77}, 512)
    np.testing.assert_array_equal(linear.matrix(), matrix)
    expected = (x if kind == "FP8" else in_int8(x)) @ np.float64(matrix).T
    apply = jax.jit(Linear.__call__)
    together = np.array(apply(linear, x, np.int32([29])))
    np.testing.assert_allclose(together, expected, atol=2e-5 * np.abs(expected).max())
    for count in range(1, 14):
        some = np.array(apply(linear, x, np.int32([count])))
        np.testing.assert_array_equal(some[0, :count], together[0, :count])


def test_the_largest_codes_and_inputs_do_not_overflow(kernels):
    matrix = Quantized(Q8_0, np.full((2, 64), 255, np.uint8), np.ones((2, 2), np.float32))
    linear = Linear(Source(lambda *_: matrix, kernels=kernels), {"a": 2}, 64)
    x = np.float32([1, -1, 0])[None, :, None].repeat(64, -1)
    np.testing.assert_allclose(linear(x)[0, :, 0], [127 * 64, -127 * 64, 0], rtol=1e-6)


def test_matrices_of_several_formats_make_one_product(kernels):
    parts = {"a.weight": any_matrix("Q4_K", 9, 256), "b.weight": any_matrix("Q6_K", 9, 256)}

    def read(name, shape):
        return parts[name] if name in parts else normal(len(name), *shape)

    x, residual = np.float32(in_int8(normal(1, 1, 3, 256))), normal(2, 1, 3, 9)
    fast, slow = (
        Linear(Source(read, kernels=k), {"a": 9, "b": 9}, 256, True) for k in (kernels, None)
    )
    for options in ({}, {"skip": 1}, {"gated": True, "residual": residual}):
        np.testing.assert_allclose(fast(x, **options), slow(x, **options), rtol=1e-3, atol=1e-3)


def test_a_row_does_not_depend_on_how_many_there_are(kernels):
    linear = Linear(Source(random_reader(0), kernels=kernels), {"a": 700}, 300)
    x, apply = normal(0, 1, 70, 300), jax.jit(Linear.__call__)
    alone = apply(linear, x, np.int32([1]))[0, 0]
    for count in [*range(2, 20), 70]:
        np.testing.assert_array_equal(apply(linear, x, np.int32([count]))[0, 0], alone)


def test_gating_is_exact_far_from_zero(kernels):
    linear = Linear(
        Source(lambda _, shape: np.ones(shape, np.float32), kernels=kernels), {"a": 1, "b": 1}, 1
    )
    x = np.linspace(-200, 200, 4001)
    expected = x * x / (1 + np.exp(-np.float64(np.float32(x))))
    actual = linear(np.float32(x)[None, :, None], gated=True)[0, :, 0]
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize(
    ("group", "dim", "window", "normed"),
    [(3, 64, 0, False), (1, 16, 5, True), (2, 208, 140, True), (0, 32, 0, True), (8, 16, 0, False)],
)
def test_attention_equals_xla(kernels, group, dim, window, normed):
    batch, tokens, slots, kv_heads = 3, 9, 400, 2
    modules = [
        Attention(
            Source(random_reader(0), kernels=choice),
            kv_heads,
            dim,
            1e-6 if normed else None,
            window,
        )
        for choice in (kernels, None)
    ]
    apply = jax.jit(
        lambda m, qkv, cache, span: m(qkv, cache, span, Rotary(1e4)(span.positions, dim))
    )
    for seed in range(12):  # Random masks and positions: chains, blocks and trees are among them.
        rng = np.random.default_rng(seed)
        start = rng.integers(slots - tokens + 1, size=batch, dtype=np.int32) * (seed > 0)
        count = rng.integers(tokens + 1, size=batch, dtype=np.int32)
        positions = start[:, None] + rng.integers(tokens, size=(batch, tokens), dtype=np.int32)
        mask = (rng.random((batch, tokens, tokens)) < 0.6) | np.eye(tokens, dtype=bool)
        qkv = normal(seed, batch, tokens, (group + 2) * kv_heads * dim)
        cache = KVCache(*normal(seed + 99, 2, batch, kv_heads, slots, dim))
        span = Span(start, count, positions, mask)
        fast, fast_cache = jax.device_get(apply(modules[0], qkv, keys_in(kernels, cache), span))
        slow, slow_cache = jax.device_get(apply(modules[1], qkv, cache, span))
        fast_cache = keys_in(kernels, fast_cache, back=True)
        live = np.arange(tokens) < count[:, None]
        np.testing.assert_allclose(fast[live], slow[live], atol=2e-5)
        np.testing.assert_allclose(
            jax.tree.leaves(fast_cache), jax.tree.leaves(slow_cache), atol=2e-5
        )


@pytest.mark.parametrize("window", [0, 30, 125])
def test_a_query_does_not_depend_on_those_beside_it(kernels, window):
    """The new tokens straddle two chunks, and so do the starts of the longer windows."""
    attention = Attention(Source(random_reader(0), kernels=kernels), 2, 32, None, window=window)
    qkv, cache = normal(0, 1, 9, 10 * 32), KVCache(*normal(1, 2, 1, 2, 272, 32))

    @jax.jit
    def apply(qkv, cache, start, count):
        span = chain(start[None], count[None], 9)
        return attention(qkv, cache, span, Rotary(1e4)(span.positions, 32))

    together, cache = apply(qkv, cache, 250, 9)
    for t in range(9):
        alone, _ = apply(np.roll(qkv, -t, axis=1), cache, 250 + t, 1)
        np.testing.assert_array_equal(alone[0, 0], together[0, t])


@pytest.mark.parametrize("window", [0, 3])
def test_a_trees_node_gets_every_bit_that_it_would_in_a_chain(kernels, window):
    """A quantised target rounds its activations, which would magnify any difference."""
    attention = Attention(Source(random_reader(0), kernels=kernels), 1, 16, None, window=window)
    qkv, cache = normal(0, 1, 20, 5 * 16), KVCache(*normal(1, 2, 1, 1, 160, 16))
    parents = np.random.default_rng(0).integers(1 + np.arange(19) // 2, 2 + np.arange(19)) - 1
    lines = ancestry(np.int32(parents)[None])
    apply = jax.jit(
        lambda qkv, span: attention(qkv, cache, span, Rotary(1e4)(span.positions, 16))[0]
    )
    for start in np.int32([0, 57, 110, 119, 125, 127, 128])[:, None]:
        whole = apply(qkv, tree(start, np.int32([20]), lines))
        for node, line in enumerate(np.array(lines[0])):
            path = np.flatnonzero(line)
            alone = apply(qkv[:, np.resize(path, 20)], chain(start, np.int32([len(path)]), 20))
            np.testing.assert_array_equal(alone[0, len(path) - 1], whole[0, node])


@pytest.mark.parametrize("with_kernels", [True, False])
def test_scattered_pages_change_no_bit(kernels, with_kernels):
    backend = kernels if with_kernels else XLA
    attention = Attention(Source(random_reader(0), kernels=backend), 2, 32, None, window=30)
    qkv, dense = normal(0, 2, 9, 10 * 32), KVCache(*normal(1, 2, 2, 2, 64, 32))
    table = np.random.default_rng(0).permutation(8).astype(np.int32)
    pools = (
        x.reshape(2, 2, 4, 16, 32).swapaxes(1, 2).reshape(8, 2, 16, 32)
        for x in (dense.keys, dense.values)
    )
    paged = KVCache(*(pool[np.argsort(table)] for pool in pools), table.reshape(2, 4))

    @jax.jit
    def apply(cache):
        span = chain(jnp.int32([42, 13]), jnp.int32([9, 5]), 9)
        mixed, cache = attention(qkv, cache, span, Rotary(1e4)(span.positions, 32))
        path = jnp.int32([[0, 2, 7, 0], [0, 4, 0, 0]])
        cache = cache.commit(Kept(span.start, jnp.int32([3, 2]), path), backend)
        return mixed, pages.dense(cache.keys, cache.table), pages.dense(cache.values, cache.table)

    jax.tree.map(np.testing.assert_array_equal, apply(paged), apply(dense))


@pytest.mark.parametrize(("width", "keep"), [(1, 3), (37, 5), (1000, 1), (1500, 8)])
def test_the_best_columns_equal_xlas(kernels, width, keep):
    logits, count = np.round(3 * normal(0, 2, 4, width)) + 0.0, np.int32([4, 2])  # With ties.
    logits[0, 0, width // 2 + 1 :] = -np.inf
    fast, slow = (own.top(logits, count, keep) for own in (kernels, XLA))
    live = np.arange(4) < count[:, None]
    for ours, theirs in zip(fast, slow, strict=True):
        np.testing.assert_allclose(ours[live], theirs[live], rtol=1e-6)
    np.testing.assert_array_equal(kernels.best(logits, count)[live], logits.argmax(-1)[live])


def test_compacting_equals_xla(kernels):
    cache = KVCache(*jnp.array(normal(0, 2, 2, 3, 32, 48)))
    path = np.int32([[0, 2, 3, 6, 0], [0, 4, 0, 0, 0]])
    kept = Kept(np.int32([13, 0]), np.int32([4, 2]), path)
    fast = keys_in(kernels, keys_in(kernels, cache).commit(kept, kernels), back=True)
    jax.tree.map(np.testing.assert_array_equal, fast, cache.commit(kept, XLA))


def test_a_long_prompt_goes_through_attention_in_waves(kernels):
    qkv, results = normal(0, 1, 1536, 6 * 32), []
    span = chain(np.int32([0]), np.int32([1536]), 1536)
    for backend in (kernels, None):
        attention = Attention(Source(random_reader(0), kernels=backend), 1, 32, None)
        cache, angles = attention.new_cache(1, 1536, np.float32), Rotary(1e4)(span.positions, 32)
        results.append(jax.jit(Attention.__call__)(attention, qkv, cache, span, angles)[0])
    np.testing.assert_allclose(*results, atol=2e-5)


def test_a_write_past_the_cache_is_refused(kernels):
    attention = Attention(Source(random_reader(0), kernels=kernels), 1, 16, None)
    span = Span(np.int32([15]), np.int32([2]), np.int32([[15, 16]]), np.ones((1, 2, 2), bool))
    cache, angles = attention.new_cache(1, 16, np.float32), Rotary(1e4)(span.positions, 16)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not fit"):
        jax.block_until_ready(attention(normal(0, 1, 2, 48), cache, span, angles))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_there_is_a_warning(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    with pytest.warns(UserNotice, match="XLA is used instead"):
        assert native.load.__wrapped__() is None


@pytest.mark.parametrize("damage", [lambda data: data[:60_000], lambda data: data[::-1]])
def test_a_damaged_library_is_built_again(monkeypatch, tmp_path, damage):
    """Loading one that is cut short raises SIGBUS."""
    good, builds = Path(native._open(native._flags(None))._name).read_bytes(), []
    monkeypatch.setattr(native, "_compile", lambda path, _: builds.append(path.write_bytes(good)))
    monkeypatch.setattr(native.ctypes, "CDLL", lambda path: Path(path).read_bytes())
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    assert native._open([]) == native._open([]) == good
    assert len(builds) == 1
    (library,) = tmp_path.rglob("*.so")
    library.write_bytes(damage(good))
    assert native._open([]) == library.read_bytes() == good
