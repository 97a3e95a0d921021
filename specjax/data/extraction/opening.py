"""From --hidden_states to a source of them."""

from collections.abc import Sequence

from specjax.data.corpus import Corpus
from specjax.data.endpoint_dialects import DIALECTS, SGLANG
from specjax.data.endpoint_models import find_model
from specjax.data.extraction import sglang, vllm
from specjax.data.extraction.settings import ENGINES, Extraction
from specjax.data.extraction.source import FromEngine
from specjax.data.extraction.speculators import FromSpeculators
from specjax.data.features import FeatureCache
from specjax.data.hidden_states import FromDecoder, HiddenStateSource
from specjax.io.errors import UserError, require
from specjax.io.files import local_path
from specjax.io.http import Server, Transient
from specjax.target.loading import Target


def _require_up(server: Server, target: Target, taps: Sequence[int]) -> None:
    try:
        server.text("/v1/models")
    except Transient as fault:
        raise UserError(
            f"The engine {server.url} {fault}. For SGLang's command, give --hidden_states=sglang. "
            f"{vllm.how_to_start(target, taps)}"
        ) from None


def connect(options: Extraction, target: Target, taps: Sequence[int]) -> FromEngine:
    """The engine or the folder, checked. Its messages ask for `taps`, which are not yet chosen."""
    given, settings = options.hidden_states, options.server
    assert given
    if given in ENGINES:
        how_to_start = sglang.how_to_start if given == "sglang" else vllm.how_to_start
        raise UserError(
            f"The hidden states after layers {list(taps)} must come from a running engine. "
            f"{how_to_start(target, taps)}"
        )
    if not options.url:
        return FromSpeculators(target, local_path(given), options.layer_ids, options.prefetch)
    arguments = (options.url, settings.api_key_variable, settings.retries, settings.timeout)
    server = Server(*arguments)
    _require_up(server, target, taps)
    model = find_model(server, target.identity.name, settings.served_model)
    if DIALECTS.get(model.owned_by or "") is SGLANG:
        require(not options.layer_ids, "SGLang says which layers it captures. Drop --layer_ids.")
        return sglang.FromSglang(target, server, taps, options.prefetch)
    tidy = vllm.TidyServer(*arguments)
    return vllm.FromVllm(target, tidy, model.id, options.layer_ids, taps, options.prefetch)


def open_source(
    options: Extraction,
    target: Target,
    corpus: Corpus | None,  # If its cache is whole, no engine is asked.
    taps: tuple[int, ...],
) -> HiddenStateSource:
    """The caller closes it."""
    finals = (True, False) if options.hidden_states == "sglang" else (True,)
    for has_final in finals:
        if corpus and (cache := FeatureCache(corpus.folder, target, taps, has_final).whole(corpus)):
            return cache
    if options.needs_layers:
        return FromDecoder(target, taps)
    engine = connect(options, target, taps)
    engine.choose(taps)
    return engine
