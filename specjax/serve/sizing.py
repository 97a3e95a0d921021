"""How long a request may be, and how many pages the KV cache has."""

import math
from typing import NamedTuple

import jax

from specjax.decode.runner import scratch_of, state_shapes
from specjax.drafters.interface import Drafter
from specjax.io.errors import require
from specjax.ops.state import KVCache
from specjax.serve.settings import USUAL_CACHE_GIB, USUAL_CONTEXT, ServerOptions
from specjax.target.loading import Target

_CONTEXTS_A_ROW = 8  # More would be of little use, however small the model.


class Sizes(NamedTuple):
    context: int
    pages: int
    gib: float


def _token_bytes(target: Target, drafter: Drafter) -> int:
    states = state_shapes(target, drafter)
    parts = jax.tree.leaves(states, is_leaf=lambda part: isinstance(part, KVCache))
    arrays = jax.tree.leaves([part for part in parts if isinstance(part, KVCache)])
    return max(1, sum(array.size * array.dtype.itemsize for array in arrays))


def choose_sizes(options: ServerOptions, target: Target, drafter: Drafter) -> Sizes:
    """Of the context and the cache, the one that is not stated makes way for the other."""
    context = options.max_model_len or min(target.context, USUAL_CONTEXT)
    require(
        context <= target.context,
        f"--max_model_len is {context}, but the context of {target.identity.name} holds "
        f"{target.context} tokens.",
    )
    cache, scratch = options.cache, scratch_of(drafter, options.speculation.budget)
    page_gib = cache.page_size * _token_bytes(target, drafter) / 2**30
    pages = cache.cache_pages or int((cache.cache_gib or USUAL_CACHE_GIB) / page_gib)
    if not (cache.cache_pages or cache.cache_gib):
        one_request = math.ceil((context + scratch) / cache.page_size)
        pages = max(one_request, min(pages, _CONTEXTS_A_ROW * options.concurrency * one_request))
    fitting = pages * cache.page_size - scratch
    require(
        fitting >= (options.max_model_len or 2),
        f"The KV cache has {pages} pages of {cache.page_size} tokens, too few for one request and "
        f"its {scratch} drafts. Raise --cache_gib or --cache_pages, or lower --max_model_len.",
    )
    return Sizes(min(context, fitting), pages, pages * page_gib)
