"""A study's contenders as they are written: NAME, then any number of :FLAG=VALUE."""

import dataclasses
import re
import typing
from collections.abc import Sequence
from typing import Any

from specjax.drafters.recipes import find_recipe
from specjax.drafters.settings import Recipe, Training
from specjax.formats.drafter import split_name
from specjax.io.documents import validated
from specjax.io.errors import UserError, did_you_mean, require
from specjax.io.options import alternatives, assemble, at_least, flatten, option
from specjax.plan.study_results import Stage
from specjax.plan.study_settings import Study
from specjax.train.design import checked_recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contender:
    """A recipe to train, or a drafter that exists."""

    name: str
    stage: Stage
    source: str = ""  # Without `training`: the drafter, less its suffix.
    suffix: str  # Such as +tree or +ngram.
    recipe: str | None
    training: Training | None = None
    budgets: tuple[int, ...]
    seeds: tuple[int, ...] = (0,)

    @property
    def trained_as(self) -> Recipe | None:
        training = self.training
        return find_recipe(training.recipe_name, training.design) if training else None

    @property
    def is_tree(self) -> bool:
        stored = self.trained_as and self.trained_as.branches
        return "+tree" in self.suffix or (bool(stored) and "+chain" not in self.suffix)


@dataclasses.dataclass(frozen=True)
class _ContenderFlags:
    training: Training = dataclasses.field(metadata={"without": ("budget", "seed")})
    label: str | None = option(None, "Its name in the results.")
    weights: str | None = option(None, "The folder in which the recipe has been trained already.")
    budgets: tuple[int, ...] = option((), "Instead of the study's.")
    seeds: tuple[int, ...] = option((), "Instead of the study's.")

    def __post_init__(self) -> None:
        at_least(2, self, "budgets")
        at_least(0, self, "seeds")


def _value(name: str, text: str) -> Any:
    known = flatten(_ContenderFlags)
    hint = did_you_mean(f"--{name}", (f"--{other}" for other in known))
    require(name in known, f"Unknown flag --{name}.{hint}")
    kind = alternatives(known[name].kind)[0]
    is_list = typing.get_origin(kind) is tuple  # Commas part the contenders, so it takes slashes.
    given = [item for item in text.split("/") if item] if is_list else text
    return validated(kind, given, f"--{name}", strict=False)


def _contender(text: str, study: Study, shared: Training | None) -> Contender:
    head, *pairs = re.split(r":(?=\w+=)", text)
    given = dict(pair.split("=", 1) for pair in pairs)
    values = {name: _value(name, value) for name, value in given.items()}
    own = assemble(_ContenderFlags, values)
    source, _ = split_name(head)
    variant = [f"{k}={v}" for k, v in given.items() if k not in (*vars(own), "recipe")]
    require(source != "none", "Plain decoding is always measured. Leave it out.")
    ready_made = Contender(
        name=own.label or ":".join([head, *variant]),
        stage="released",
        source=source,
        suffix=head.removeprefix(source),
        recipe=given.get("recipe"),
        budgets=tuple(sorted({*(own.budgets or study.budgets)})),
    )
    if shared is None or own.weights:
        require(not (variant or own.seeds), "It is trained already, so it takes no training flag.")
        if not own.weights:
            return ready_made
        return dataclasses.replace(ready_made, stage="retrained", source=own.weights, recipe=source)
    training = assemble(Training, values | {"recipe": source}, shared)
    checked_recipe(dataclasses.replace(training, engine=None))  # That leaves it out later.
    largest = ready_made.budgets[-1]
    require(
        largest <= (study.train_budget or largest),
        f"A budget of {largest} is beyond --train_budget.",
    )
    seeds = tuple(dict.fromkeys(own.seeds or study.seeds))
    return dataclasses.replace(
        ready_made, stage="retrained", source="", recipe=source, training=training, seeds=seeds
    )


def _for_each_size(text: str) -> list[str]:
    """A recipe with answers=A/B stands for one with answers=A and one with answers=B."""
    sizes = re.search(r"(?<=:answers=)[\d/]+", text)
    if not sizes:
        return [text]
    return [text[: sizes.start()] + size + text[sizes.end() :] for size in sizes[0].split("/")]


def parse_contenders(
    recipes: Sequence[str], drafters: Sequence[str], study: Study, shared: Training
) -> list[Contender]:
    contenders: list[Contender] = []
    trained = ((sized, shared) for recipe in recipes for sized in _for_each_size(recipe))
    for text, training in [*((drafter, None) for drafter in drafters), *trained]:
        try:
            new = _contender(text, study, training)
            taken = {budget for c in contenders if c.name == new.name for budget in c.budgets}
            require(
                taken.isdisjoint(new.budgets),
                "Another has the same name and budget. Add :label=NAME.",
            )
        except UserError as error:
            raise UserError(f"In {text}: {error}") from None
        contenders.append(new)
    require(bool(contenders), "Nothing to study. Give --recipes or --drafters.")
    names = dict.fromkeys(contender.name for contender in contenders)
    unknown = [name for name in study.live if name not in names]
    require(not unknown, f"--live has {', '.join(unknown)}; choose among {', '.join(names)}.")
    return contenders
