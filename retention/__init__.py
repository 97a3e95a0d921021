"""Provably best timeouts (TTLs) for a prefix cache, from its log (Prefix-Certificate Retention).

Example:
    trace = retention.read_trace("conversation_trace.jsonl")
    result = retention.optimize(trace, price=0.001)
    result.profile.save("profile.json")
    retention.replay(retention.read_trace("next_week.jsonl"), result.profile).hit_rate
"""

from specjax.io.lazy import exports

_HOMES = {
    "Profile": "profile",
    "Retainer": "deploy.runtime",
    "SolverError": "solve.closure",
    "Trace": "traces.trace",
    "describe": "description",
    "export": "deploy.exports",
    "frontier": "solve.envelope",
    "hash_tokens": "traces.ids",
    "make_trace": "traces.build",
    "optimize": "solve.optimizer",
    "optimize_pool": "solve.pooling",
    "optimize_tiers": "solve.tiering",
    "read_trace": "traces.reading",
    "replay": "simulate.evaluation",
    "replay_windows": "simulate.evaluation",
    "reproduce_paper": "reproduction",
    "synthetic_trace": "traces.synthetic",
    "tabulate_frontiers": "solve.frontiers",
    "token_ranges": "deploy.runtime",
}
__all__ = list(_HOMES)
__getattr__ = exports(__name__, _HOMES)
