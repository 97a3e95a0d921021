"""What vLLM 0.32 and SGLang 1.0 serve, read from their source. Imports no JAX."""

import dataclasses
import json

from specjax.drafters.recipes import RECIPES, Recipe, find_recipe
from specjax.drafters.settings import Training
from specjax.io.errors import UserError


@dataclasses.dataclass(frozen=True)
class ServingEngine:
    title: str
    layouts: tuple[str, ...]  # In order of preference.
    heads: tuple[str, ...]
    unshifted_markov: bool
    pruned_blocks: bool  # Whether a block drafter may have a reduced vocabulary.
    trees: bool  # For EAGLE-3. Neither engine makes trees of a block drafter.
    sampled_drafts: bool  # Whether drafts can be sampled (1|1) as well as chosen (1|0).

    def obstacle(self, recipe: Recipe) -> str | None:
        """Why it cannot serve this network. Lookup is none: the engine just goes without."""
        head = recipe.head
        reasons = {
            f"the {recipe.context} context": recipe.context != "concatenate",
            "a primed or standardized drafter": recipe.primed or recipe.standardized,
            "our layout of DFlash2's convolutions": recipe.convolved,
            f"the {head} head": head not in self.heads,
            "an unshifted block with a Markov head": (
                "markov" in head and not (recipe.shifted or self.unshifted_markov)
            ),
            "a confidence head outside DSpark": (
                recipe.confidence
                and "markov" not in head
                and not (head == "none" and recipe.shifted)
            ),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def nearest(self, recipe: Recipe) -> str:
        """The recipe that it serves and that differs least, first of all in kind."""

        def distance(name: str) -> tuple[bool, bool, int]:
            other = RECIPES[name]
            columns = zip(dataclasses.astuple(other), dataclasses.astuple(recipe), strict=True)
            in_head = (other.head == "none") != (recipe.head == "none")
            return other.backbone != recipe.backbone, in_head, sum(a != b for a, b in columns)

        return min((name for name, row in RECIPES.items() if not self.obstacle(row)), key=distance)

    def require_served(self, recipe: Recipe, what: str) -> None:
        if reason := self.obstacle(recipe):
            raise UserError(
                f"{self.title} cannot serve {what}, because it has no code for {reason}. The "
                f"nearest that it can serve is --recipe={self.nearest(recipe)}."
            )


_MARKOVS = ("markov", "gated_markov", "recurrent_markov")
ENGINES = {
    "vllm": ServingEngine(
        "vLLM",
        layouts=("zlab", "deepspec", "speculators"),
        heads=("none", "markov"),
        unshifted_markov=True,
        pruned_blocks=True,
        trees=False,
        sampled_drafts=True,
    ),
    "sglang": ServingEngine(
        "SGLang",
        layouts=("zlab", "deepspec", "specforge"),
        heads=("none", "gru", *_MARKOVS),
        unshifted_markov=False,
        pruned_blocks=False,
        trees=True,
        sampled_drafts=True,
    ),
}


def served_recipe(training: Training) -> Recipe:
    """The recipe to train, if --engine can serve it. A drafter of --init is judged later."""
    recipe = find_recipe(training.recipe_name, training.design, shapes=not training.init)
    if training.engine and not training.init:
        ENGINES[training.engine].require_served(recipe, f"--recipe={training.recipe_name} as given")
    return recipe


def launch_command(engine: str, method: str, target: str, drafter: str, drafts: int) -> list[str]:
    """The arguments that serve a chain of `drafts`. `method` is eagle3, dflash or dspark."""
    if engine == "vllm":
        settings = {"method": method, "model": drafter, "num_speculative_tokens": drafts}
        return ["vllm", "serve", target, "--speculative-config", json.dumps(settings)]
    sizes = {  # SGLang counts the anchor among the draft tokens.
        "eagle3": {"num-steps": drafts, "eagle-topk": 1, "num-draft-tokens": drafts + 1},
        "dflash": {"num-draft-tokens": drafts + 1},
        "dspark": {"dspark-block-size": drafts},
    }
    flags = {"algorithm": method.upper(), "draft-model-path": drafter, **sizes[method]}
    words = [
        word for name, value in flags.items() for word in (f"--speculative-{name}", str(value))
    ]
    return ["python", "-m", "sglang.launch_server", "--model-path", target, *words]
