"""What `eval` is asked. Imports no JAX."""

import dataclasses

from specjax.data.extraction.settings import Extraction
from specjax.data.settings import PromptSource
from specjax.decode.settings import Model
from specjax.io.errors import require
from specjax.io.options import Object, at_least, option
from specjax.perf.serving_settings import ServerComparison
from specjax.settings import Decoding, Penalties

ADAPTIVE = "adaptive"


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    model: Model
    source: PromptSource
    decoding: Decoding
    served: ServerComparison
    drafters: tuple[str | Object, ...] = option(
        (),
        "Each is none, ngram, bundled, mtp, a folder or a hub id; NAME+ngram adds prompt lookup. "
        "Default: none, ngram and, for the target that it was trained for, bundled.",
    )
    budgets: tuple[str | int, ...] = option(
        (),
        "Tokens verified in a round (num_speculative_tokens + 1); or adaptive, which follows "
        "confidence and load. Default: each drafter's own.",
    )
    concurrency: tuple[int, ...] = option((1,), "How many requests are decoded at a time.")
    as_logged: bool = option(
        False,
        "Send each request at its logged time and with its own sampling settings, to a server with "
        "room for --concurrency. The flags fill in what a request leaves open.",
    )
    arrival_rate: float = option(1.0, "With --as_logged, requests come so many times as fast.")
    output: str | None = option(None, "Also write the result to this JSON file.")
    data: str | Object = option(
        None,
        "A corpus of test prompts: give only acceptance lengths, by replay of its answers. With "
        "--hidden_states, that needs none of the target's layers.",
    )
    extraction: Extraction = dataclasses.field(default_factory=Extraction)

    @property
    def inputs(self) -> dict[str, Object]:
        """By flag, all that may name a file which is read."""
        return {
            "prompts": self.source.sources,
            "drafters": self.drafters,
            "target": self.model.target,
            "adapter": self.model.adapter,
            "baseline": self.served.baseline,
            "hidden_states": self.extraction.hidden_states,
        }

    def __post_init__(self) -> None:
        at_least(1, self, "concurrency")
        for budget in map(str, self.budgets):
            require(
                budget == ADAPTIVE or (budget.isdecimal() and int(budget) > 0),
                f"--budgets has {budget}, but takes numbers of at least 1, or adaptive.",
            )
        require(
            self.arrival_rate > 0, f"--arrival_rate is {self.arrival_rate}, but must be above 0."
        )
        require(self.as_logged or self.arrival_rate == 1, "--arrival_rate needs --as_logged.")
        require(
            not self.as_logged or (self.data is None and not self.served.server.endpoint),
            "--as_logged runs our own loop, so it takes neither --data nor --endpoint.",
        )
        require(
            bool(self.served.server.endpoint) or not self.served.prefix_cache,
            "--prefix_cache needs --endpoint. Our own loop always reuses prefixes.",
        )
        require(bool(self.concurrency), "--concurrency needs at least one number.")
        require(
            self.data is not None or self.extraction.needs_layers,
            "--hidden_states needs --data: a corpus of test prompts, from `specjax data`.",
        )
        if self.data is not None:
            unusable = {
                "--prompts": self.source.sources != ["examples"],
                "--endpoint": self.served.server.endpoint,
                "--concurrency": self.concurrency != (1,),
                "--budgets=adaptive": ADAPTIVE in self.budgets,
                "--max_new_tokens": self.decoding.max_new_tokens != Decoding().max_new_tokens,
                "--stop": self.decoding.stop,
                "--logprobs": self.decoding.logprobs is not None,
                "the penalties and --logit_bias": self.decoding.penalties != Penalties(),
            }
            for flag, is_given in unusable.items():
                require(not is_given, f"--data replays answers and decodes none. Drop {flag}.")
