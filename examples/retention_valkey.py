"""A prefix cache in Valkey or Redis whose keys live as long as a retention profile says.

    cache = PrefixCache(redis.Redis(), retention.Profile.load("profile.json"))
    blocks = cache.serve(block_ids, prefill)

Keys that expire one by one, and are renewed at every access, are exactly the optimiser's model. So
this cache delivers the hits that `retention replay` predicts. It needs `pip install redis`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import retention


class PrefixCache:
    def __init__(self, client: Any, profile: Any, namespace: str = "kv") -> None:
        self._client, self._namespace = client, namespace
        self._retainer = retention.Retainer(profile)

    def serve(
        self, ids: Sequence[int | str], prefill: Callable[[int], list[bytes]], label: Any = None
    ) -> list[bytes]:
        """The KV data of a request's blocks. `prefill(n)` computes all but the first n of them."""
        keys = [f"{self._namespace}:{block_id}" for block_id in ids]
        stored = self._client.mget(keys) if keys else []
        hits = stored.index(None) if None in stored else len(stored)
        blocks = stored[:hits] + prefill(hits)

        writes = self._client.pipeline()
        timeouts = self._retainer.timeouts(ids, label=label)
        for depth, (key, timeout) in enumerate(zip(keys, timeouts, strict=True)):
            if not timeout:
                writes.delete(key)
            elif depth < hits:
                writes.pexpire(key, math.ceil(timeout * 1000))
            else:
                writes.set(key, blocks[depth], px=math.ceil(timeout * 1000))
        writes.execute()
        return blocks
