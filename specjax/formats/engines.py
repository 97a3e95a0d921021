"""What each engine serves, read from its source. Imports no JAX.

That is of vLLM 0.32 to 0.35, SGLang 1.0, and llama.cpp f5e6915 (in llama-cpp-python 0.3.38).
"""

import dataclasses
import json
from collections.abc import Mapping

from specjax.drafters.recipes import RECIPES, find_recipe
from specjax.drafters.settings import Recipe, Training
from specjax.io.errors import UserError

GGUF = "gguf"  # llama.cpp's layout.
TABLES = ("embed_tokens", "lm_head")  # A drafter has its own, or borrows the target's.
_MARKOVS = ("markov", "gated_markov", "recurrent_markov")
_BY_BACKBONE = {"block": "dflash", "eagle": "eagle3", "mtp": "mtp"}
_BY_HEAD = {"gru": "domino", "selector": "dflash2", **dict.fromkeys(_MARKOVS, "dspark")}
_VARIANTS = {"domino": "dflash", "dflash2": "dflash"}


def algorithm(recipe: Recipe) -> str:
    """Whose network this is: eagle3, dflash, dflash2, domino, dspark or mtp."""
    return _BY_HEAD.get(recipe.head) or _BY_BACKBONE[recipe.backbone]


def served_algorithm(recipe: Recipe) -> str:
    """A shifted DFlash is served as a DSpark whose Markov head is zero.

    vLLM 0.35 also takes it as it is, but 0.32 and SGLang would run it unshifted or not at all.
    """
    own = algorithm(recipe)
    return "dspark" if own == "dflash" and recipe.shifted else own


def method_of(name: str) -> str:
    """The engines' name for the loop that runs an `algorithm`: eagle3, dflash, dspark or mtp."""
    return _VARIANTS.get(name, name)


@dataclasses.dataclass(frozen=True)
class Support:
    """How far an engine serves one algorithm."""

    layouts: tuple[str, ...]  # In order of preference.
    reduced_vocabulary: bool = False
    own_tables: tuple[str, ...] = ()  # For the others it takes the target's, whatever is stored.
    first_tap: int = 0  # −1 is the embedding.
    tap_count: int | None = None  # If it takes only one.
    # Settings of the network for which it knows one value: that, and how its users would say so.
    fixed: Mapping[str, tuple[object, str]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class ServingEngine:
    title: str
    program: tuple[str, ...]  # The start of its command, before the target.
    algorithms: Mapping[str, Support]
    heads: tuple[str, ...]
    last_layer: bool  # Whether it captures the hidden states of the target's last layer.
    trees: bool  # For EAGLE-3. No engine makes trees of a block drafter.
    sampled_drafts: bool  # Whether drafts can be sampled (1|1) as well as chosen (1|0).
    budget: int | None = None  # For which a drafter is trained, if not the usual one.
    windowed_vocabulary: bool = False  # Whether a block with a window may have a reduced one.
    calls_embedding: bool = False  # A block gets the target's embeddings with its family's scale.
    untapped: tuple[str, ...] = ()  # The model types of which it gives a drafter no hidden states.

    def support(self, recipe: Recipe) -> Support:
        """For a recipe that meets no `obstacle`."""
        return self.algorithms[served_algorithm(recipe)]

    def takes_reduced_vocabulary(self, recipe: Recipe, has_block_window: bool = False) -> bool:
        is_allowed = self.windowed_vocabulary or not has_block_window
        return is_allowed and self.support(recipe).reduced_vocabulary

    def obstacle(self, recipe: Recipe) -> str | None:
        """Why it cannot serve this network. Lookup is no obstacle: the engine goes without."""
        if recipe.head not in self.heads:
            return f"the {recipe.head} head"
        name = served_algorithm(recipe)
        reasons = {
            f"the {recipe.context} context": recipe.context != "concatenate",
            "a primed or standardized drafter": recipe.primed or recipe.standardized,
            "DFlash2's convolutions or selector alone": recipe.convolved != (name == "dflash2"),
            "a shifted DFlash2": name == "dflash2" and recipe.shifted,
            "a confidence head outside DSpark": recipe.confidence and name != "dspark",
            "the hidden states of the target's last layer": recipe.last_tap and not self.last_layer,
            f"an output head other than the target's in {name}": (
                recipe.own_head and "lm_head" not in self.algorithms[name].own_tables
            ),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def nearest(self, recipe: Recipe) -> str:
        """The recipe that it serves and that differs least, first of all in kind."""

        def distance(name: str) -> tuple[bool, bool, bool, int]:
            other = RECIPES[name]
            columns = zip(dataclasses.astuple(other), dataclasses.astuple(recipe), strict=True)
            return (
                other.backbone != recipe.backbone,
                (other.head == "none") != (recipe.head == "none"),
                other.convolved != recipe.convolved,
                sum(a != b for a, b in columns),
            )

        return min((name for name, row in RECIPES.items() if not self.obstacle(row)), key=distance)

    def require_served(self, recipe: Recipe, what: str) -> None:
        if reason := self.obstacle(recipe):
            raise UserError(
                f"{self.title} cannot serve {what}, because it has no code for {reason}. The "
                f"nearest that it can serve is --recipe={self.nearest(recipe)}."
            )


ENGINES = {
    "vllm": ServingEngine(
        "vLLM",
        ("vllm", "serve"),
        {
            "eagle3": Support(("speculators",), True, TABLES, first_tap=-1),
            "dflash": Support(("zlab", "speculators"), True, TABLES, first_tap=-1),
            "dflash2": Support(("zlab", "speculators"), False, TABLES, first_tap=-1),
            "dspark": Support(("deepspec", "speculators"), True, TABLES, first_tap=-1),
            "mtp": Support(()),  # It lives in the model's own files.
        },
        heads=("none", "markov", "selector"),
        last_layer=True,
        trees=False,
        sampled_drafts=True,
    ),
    "sglang": ServingEngine(
        "SGLang",
        ("python", "-m", "sglang.launch_server", "--model-path"),
        {
            "eagle3": Support(
                ("specforge",),
                reduced_vocabulary=True,
                own_tables=("lm_head",),
                first_tap=-1,
                fixed={"decoder.qkv_bias": (False, "attention_bias=false")},
            ),
            "dflash": Support(("zlab",), own_tables=("lm_head",)),
            "dflash2": Support(("zlab",)),
            "domino": Support(
                ("zlab",),
                fixed={
                    "head.plain_drafts": (1, "pure_draft_prefix_len=1"),
                    "head.normed_memory": (False, "use_bias_norm=false"),
                    "head.gated": (False, "use_bias_gate=false"),
                },
            ),
            "dspark": Support(("deepspec",)),
            "mtp": Support(()),  # It lives in the model's own files.
        },
        heads=("none", "gru", "selector", *_MARKOVS),
        last_layer=False,
        trees=True,
        sampled_drafts=True,
        calls_embedding=True,
    ),
    "llama_cpp": ServingEngine(
        "llama.cpp",
        ("llama-server", "--model"),
        {
            "eagle3": Support((GGUF,), True, TABLES, first_tap=-1, tap_count=3),
            "dflash": Support((GGUF,), True, TABLES, first_tap=-1),
            "dflash2": Support((GGUF,), True, TABLES, first_tap=-1),
            "dspark": Support((GGUF,), True, TABLES, first_tap=-1),
            "mtp": Support(()),
        },
        heads=("none", "markov", "selector"),
        last_layer=False,
        trees=False,
        sampled_drafts=False,
        budget=4,  # Its own default. Where it runs, each token that is verified costs time.
        windowed_vocabulary=True,
        untapped=(
            *("smollm3", "qwen2", "qwen2_moe", "gemma", "gemma2", "gemma3", "gemma3n"),
            *("ministral3", "deepseek_v2", "deepseek_v3", "glm4", "glm4_moe", "phi3", "cohere"),
        ),
    ),
}


def served_recipe(training: Training) -> Recipe:
    """The recipe to train, if --engine can serve it. A drafter of --init is judged later."""
    recipe = find_recipe(training.recipe_name, training.design)
    if training.engine and not training.init:
        ENGINES[training.engine].require_served(recipe, f"--recipe={training.recipe_name} as given")
    return recipe


def launch_command(
    engine: str, method: str, target: str, drafter: str, drafts: int, window: int = 0
) -> list[str]:
    """The arguments that serve a chain of `drafts`. `method` is as `method_of` gives it.

    `window` is the drafter's sliding window, which SGLang does not read from EAGLE-3's config.
    """
    start = [*ENGINES[engine].program, target]
    if engine == "llama_cpp":
        kind = ["--spec-type", f"draft-{method}", "--spec-draft-n-max", str(drafts)]
        return [*start, "--spec-draft-model", drafter, *kind]
    if engine == "vllm":
        settings = {"method": method, "model": drafter, "num_speculative_tokens": drafts}
        if drafter == target:  # Its own MTP head.
            del settings["model"]
        return [*start, "--speculative-config", json.dumps(settings)]
    sizes = {  # SGLang counts the anchor among the draft tokens.
        "eagle3": {
            **({"draft-window-size": window} if window else {}),
            "num-steps": drafts,
            "eagle-topk": 1,
            "num-draft-tokens": drafts + 1,
        },
        "mtp": {"num-steps": drafts, "eagle-topk": 1, "num-draft-tokens": drafts + 1},
        "dflash": {"num-draft-tokens": drafts + 1},
        "dspark": {"dspark-block-size": drafts},
    }
    path = {} if drafter == target else {"draft-model-path": drafter}
    flags = {"algorithm": "NEXTN" if method == "mtp" else method.upper(), **path, **sizes[method]}
    words = [
        word for name, value in flags.items() for word in (f"--speculative-{name}", str(value))
    ]
    return [*start, *words]
