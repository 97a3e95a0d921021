"""What `check` is asked. Imports no JAX."""

import dataclasses

from specjax.data.settings import PromptSource
from specjax.decode.settings import Model
from specjax.io.errors import require
from specjax.io.options import Object, at_least, option
from specjax.settings import Decoding


@dataclasses.dataclass(frozen=True)
class Checking:
    model: Model
    source: PromptSource
    decoding: Decoding
    drafter: str | Object = option(
        None, "As for generate. Default: bundled for its target, else ngram."
    )
    budget: int | None = option(None, "Tokens verified in a round. Default: the drafter's own.")
    limit: int = option(3, "Take only the first so many prompts of each task.")
    max_new_tokens: int = option(64, "The longest answer, in tokens.")
    samples: int = option(2000, "Tokens for the distribution test; more give it more power.")
    diagnose: bool = option(True, "Try the conventions next to a trained drafter's own.")
    conformance: bool = option(False, "Run the tests that every --recipe must pass.")

    def __post_init__(self) -> None:
        at_least(1, self, "budget", "limit", "samples")
        at_least(2, self, "max_new_tokens")
        require(bool(self.model.recipe) or not self.conformance, "--conformance needs a --recipe.")
