import jax
import numpy as np

import specjax
from specjax.ops import gpu, platform


def test_whole_sequences_get_the_same_hidden_states(target_folder, xla_target, monkeypatch):
    """Through the call that takes cuDNN on a GPU."""
    monkeypatch.setitem(platform.BACKENDS, "cpu", lambda _, dim, __: gpu.FusedAttention(dim, "xla"))
    calls, causal = [], gpu._causal
    monkeypatch.setattr(gpu, "_causal", lambda *given: calls.append(1) or causal(*given))
    target = specjax.load_target(target_folder, "float32")
    tokens, length = np.random.default_rng(0).integers(260, size=(2, 16)), np.int32([16, 9])
    read = jax.jit(lambda decoder: decoder.read(tokens, length, (0, 3)))
    fast, slow = (np.asarray(read(own.decoder)) for own in (target, xla_target))
    live = np.arange(16) < length[:, None]
    np.testing.assert_allclose(fast[live], slow[live], rtol=1e-4, atol=1e-5)
    assert len(calls) == target.config.layers
