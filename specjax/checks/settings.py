"""What `check` is asked. Imports no JAX."""

import dataclasses

from specjax.data.extraction.settings import Extraction
from specjax.data.settings import PromptSource
from specjax.decode.settings import Model
from specjax.io.errors import require
from specjax.io.options import Object, at_least, option
from specjax.settings import STEERING, Decoding


@dataclasses.dataclass(frozen=True)
class Checking:
    model: Model
    source: PromptSource
    decoding: Decoding = dataclasses.field(metadata={"without": STEERING})
    drafter: str | Object = option(
        None, "As for generate. Default: bundled for its target, else ngram."
    )
    budget: int | None = option(None, "Tokens verified in a round. Default: the drafter's own.")
    limit: int = option(3, "Take only the first so many prompts of each task.")
    max_new_tokens: int = option(64, "The longest answer, in tokens.")
    samples: int = option(2000, "Tokens for the distribution test; more give it more power.")
    diagnose: bool = option(True, "Try the conventions next to a trained drafter's own.")
    conformance: bool = option(False, "Run the tests that every --recipe must pass.")
    data: str | Object = option(
        None, "A corpus: only try the conventions, by replay of its answers, and decode nothing."
    )
    extraction: Extraction = dataclasses.field(default_factory=Extraction)

    def __post_init__(self) -> None:
        at_least(1, self, "budget", "limit", "samples")
        at_least(2, self, "max_new_tokens")
        require(bool(self.model.recipe) or not self.conformance, "--conformance needs a --recipe.")
        if self.data is not None:
            require(self.source.sources == ["examples"], "Give --data or --prompts, not both.")
            require(self.diagnose, "With --data, --nodiagnose leaves nothing to check.")
        else:
            require(
                self.extraction.needs_layers or self.drafter is None,
                "--hidden_states alone compares the engine's with ours, and takes no --drafter. To "
                "check a drafter on them, also give --data.",
            )
