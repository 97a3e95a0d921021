"""Finds the target in a server's list of models."""

import dataclasses
import re

from specjax.io.documents import validated
from specjax.io.errors import require
from specjax.io.http import Refused, Server
from specjax.target.checkpoint import stem

NOT_TAKEN = (400, 404, 405, 422, 501)  # How servers refuse a route, a field or a model's name.
# As in SmolLM2-135M-Instruct-Q8_0.gguf, and SmolLM2-135M-Instruct-GGUF:Q8_0.
_GGUF_SUFFIX = re.compile(r"-gguf(:\w+)?$|([-.](i?q\d\w*|b?f\d\d))?\.gguf$")


@dataclasses.dataclass(frozen=True)
class _Meta:
    n_ctx: int | None = None  # llama.cpp's context, of one request.


@dataclasses.dataclass(frozen=True)
class ListedModel:
    id: str
    root: str | None = None  # Where it was loaded from.
    parent: str | None = None  # An adapter's base.
    owned_by: str | None = None
    max_model_len: int | None = None
    meta: _Meta | None = None

    @property
    def context(self) -> int | None:
        return self.max_model_len or (self.meta.n_ctx if self.meta else None)


@dataclasses.dataclass(frozen=True)
class _Listing:
    data: list[ListedModel]


def _named(models: dict[str, ListedModel], name: str) -> ListedModel | None:
    """`name` may also be an adapter as SGLang wants it: BASE:ADAPTER."""
    qualified = {f"{model.parent}:{model.id}": model for model in models.values() if model.parent}
    return (qualified | models).get(name)


def _matching(models: dict[str, ListedModel], target: str) -> ListedModel | None:
    """The model of the target's name or, failing that, the one that was loaded from there."""
    names = [(model.id, model) for model in models.values()]
    names += [(model.root, model) for model in models.values() if model.root]
    matches = (model for name, model in names if stem(target) == _GGUF_SUFFIX.sub("", stem(name)))
    return next(matches, None)


def find_model(server: Server, target: str, name: str | None) -> ListedModel:
    """The entry called `name`, or else `target`'s. An adapter's has its base's context."""
    try:
        document = server.document("/v1/models", retries=2)
    except Refused as refusal:
        if name and refusal.status in NOT_TAKEN:
            return ListedModel(name)
        raise
    where = f"{server.url}/v1/models"
    require(bool(document.get("data")), f"{where} lists no models. Check --endpoint.")
    models = {model.id: model for model in validated(_Listing, document, where, strict=False).data}
    model = _named(models, name) if name else _matching(models, target)
    require(
        model is not None,
        f"The endpoint {server.url} serves another model: {server.quote(', '.join(models))}, not "
        f"{name or target}. If one is the target, name it with --served_model.",
    )
    assert model is not None
    if model.parent in models and not model.context:
        return dataclasses.replace(model, max_model_len=models[model.parent].context)
    return model
