import numpy as np

import specjax
from specjax.data import features
from specjax.ops import fused


def test_whole_sequences_get_the_same_features(target_folder, xla_target, monkeypatch):
    """Through the call that takes cuDNN on a GPU."""
    monkeypatch.setattr(fused, "choose", lambda *_: "xla")
    calls, causal = [], fused.causal
    monkeypatch.setattr(fused, "causal", lambda *given: calls.append(1) or causal(*given))
    target = specjax.load_target(target_folder, "float32", kernels=False)
    tokens, length = np.random.default_rng(0).integers(260, size=(2, 16)), np.int32([16, 9])
    fast, slow = (features.compute(t.decoder, tokens, length, (0,)) for t in (target, xla_target))
    live = np.arange(16) < length[:, None]
    np.testing.assert_allclose(np.float32(fast)[live], np.float32(slow)[live], rtol=0.01, atol=1e-5)
    assert len(calls) == target.config.layers
