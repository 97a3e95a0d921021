"""The plug-in for SGLang, on a stand-in for its radix tree. It shows only what we assume."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

from retention.eviction import plugin, sglang
from retention.eviction.table import EvictionTable
from retention.quantities import HOUR


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Builds a cache through the factory that the entry point registers."""
    factories, root = {}, SimpleNamespace(parent=None)
    tree = SimpleNamespace(evictable_device_leaves=set(), eviction_strategy="LRU", root=root)
    tree.node_by_id = lambda node: node
    cache = SimpleNamespace(tree_core=tree, pp_size=1, pp_rank=0, on_release=lambda *_, **__: None)
    registry = SimpleNamespace(
        register_radix_cache_backend=factories.__setitem__,
        default_radix_cache_factory=lambda _: cache,
    )
    monkeypatch.setitem(sys.modules, "sglang.srt.mem_cache.registry", registry)
    monkeypatch.setitem(sys.modules, "sglang.version", SimpleNamespace(__version__="1.0.1"))
    table = EvictionTable("deadline", 8, HOUR, 99, (0, *[HOUR] * 4))
    monkeypatch.setattr(plugin.Plugin, "_table", lambda _: table)
    off = ("disable_radix_cache", "is_hybrid_swa", "is_hybrid_ssm", "enable_hierarchical_cache")

    def build(tp_size=1):
        sglang.register()
        context = SimpleNamespace(
            **dict.fromkeys(off, False),
            params=SimpleNamespace(
                page_size=1, token_to_kv_pool_allocator=SimpleNamespace(size=128)
            ),
            server_args=SimpleNamespace(served_model_name=None, model_path="m"),
            tp_size=tp_size,
            tp_rank=0,
        )
        return factories["retention"](context)

    return build


def serve(cache, token, time, salt=None):
    leaf = SimpleNamespace(parent=cache.tree_core.root, key=[token] * 40, last_access_time=time)
    request = SimpleNamespace(
        origin_input_ids=leaf.key[:30],
        output_ids=leaf.key[29:],
        extra_key=None,
        cache_salt=salt,
        cached_tokens=0,
        last_node=leaf,
        finished=lambda: True,
        finished_reason=SimpleNamespace(to_json=lambda: {"type": "stop"}),
    )
    cache.on_release(request, checkpointed=True)
    return leaf


def test_a_prefix_that_came_back_outranks_newer_ones(start):
    cache = start()
    _, again, salted = serve(cache, 1, 0), serve(cache, 1, 1), serve(cache, 1, 2, salt="s")
    strategy = cache.tree_core.eviction_strategy
    assert min(again, salted, serve(cache, 2, 3), key=strategy.get_priority) is salted
    assert max(again, salted, key=strategy.get_priority) is again


def test_ranks_that_must_agree_stay_on_lru(start, caplog):
    assert start(tp_size=2).tree_core.eviction_strategy == "LRU"
    assert "their clocks differ" in caplog.text


def test_the_archive_declares_the_entry_point(command, tmp_path):
    said = command.text("export", "--engine=sglang", f"--plugin={tmp_path / 'plugin.zip'}")
    assert "--radix-cache-backend=retention" in said and "unverified" in said
    (found,) = importlib.metadata.distributions(path=[str(tmp_path / "plugin.zip")])
    (entry,) = found.entry_points.select(group="sglang.srt.plugins")
    assert entry.value == "retention_plugin.sglang:register"
