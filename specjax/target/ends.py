"""A model's two ends, which are all that a drafter borrows of its weights."""

from flax import nnx

from specjax.ops.linear import Embedding, Linear
from specjax.ops.norm import Norm
from specjax.ops.weights import Source
from specjax.target.config import DecoderConfig


class Ends(nnx.Module):
    """The embedding, the final norm and the output head."""

    def __init__(self, source: Source, config: DecoderConfig) -> None:
        self.config, self.mesh, self.backend = config, source.mesh, source.backend
        body = source.scope("model")
        self.embedding = Embedding(body, config.vocabulary, config.width)
        self.norm = Norm(body, "norm", config.width, config.epsilon)
        head = "model.embed_tokens" if config.tied_head else "lm_head"
        self.head = Linear(source, {head: config.vocabulary}, config.width)
