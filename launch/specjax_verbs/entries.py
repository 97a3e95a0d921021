"""A study's contenders as they are written: NAME, then any number of :FLAG=VALUE."""

import dataclasses
import re
from typing import Any

from specjax.drafters.recipes import find_recipe
from specjax.drafters.settings import Training
from specjax.io.errors import UserError, require
from specjax.io.options import at_least, option
from specjax.study.settings import Entry, Study

from .. import flags

_LISTS = ("taps", "seeds", "budgets")  # Commas part the contenders, so these take slashes.


@dataclasses.dataclass(frozen=True)
class _Own:
    training: Training = dataclasses.field(metadata={"without": ("budget", "seed")})
    label: str | None = option(None, "Its name in the results.")
    weights: str | None = option(None, "The folder in which the recipe has been trained already.")
    budgets: tuple[int, ...] = option((), "Instead of the study's.")
    seeds: tuple[int, ...] = option((), "Instead of the study's.")

    def __post_init__(self) -> None:
        at_least(2, self, "budgets")
        at_least(0, self, "seeds")


def _overridden(shared: Any, own: Any, names: list[str]) -> Any:
    values = {}
    for name, value in vars(shared).items():
        if dataclasses.is_dataclass(value):
            values[name] = _overridden(value, getattr(own, name), names)
        elif name in names:
            values[name] = getattr(own, name)
    return dataclasses.replace(shared, **values)


def _entry(text: str, study: Study, shared: Training | None) -> Entry:
    from specjax.formats.drafter import split_name

    head, *options = re.split(r":(?=\w+=)", text)
    given = dict(option.split("=", 1) for option in options)
    own = flags.parse(
        _Own, [f"--{k}={v.replace('/', ',') if k in _LISTS else v}" for k, v in given.items()]
    )
    source, _ = split_name(head)
    suffix = head.removeprefix(source)
    variant = [f"{k}={v}" for k, v in given.items() if k not in (*vars(own), "recipe")]
    name = own.label or ":".join([head, *variant])
    budgets = tuple(sorted({*(own.budgets or study.budgets)}))
    require(source != "none", "Plain decoding is always measured. Leave it out.")
    if shared is None or own.weights:
        require(not (variant or own.seeds), "It is trained already, so it takes no training flag.")
        if own.weights:
            return Entry(name, "retrained", own.weights, suffix, source, None, budgets, (0,))
        return Entry(name, "released", source, suffix, given.get("recipe"), None, budgets, (0,))
    training = dataclasses.replace(_overridden(shared, own.training, [*given]), recipe=source)
    find_recipe(source, training.design)
    require(
        budgets[-1] <= (study.train_budget or budgets[-1]),
        f"A budget of {budgets[-1]} is beyond --train_budget.",
    )
    seeds = tuple(dict.fromkeys(own.seeds or study.seeds))
    return Entry(name, "retrained", "", suffix, source, training, budgets, seeds)


def parse_entries(
    recipes: tuple[str, ...], drafters: tuple[str, ...], study: Study, shared: Training
) -> list[Entry]:
    entries: list[Entry] = []
    for text, training in [*((d, None) for d in drafters), *((r, shared) for r in recipes)]:
        try:
            entry = _entry(text, study, training)
            taken = {budget for e in entries if e.name == entry.name for budget in e.budgets}
            require(
                taken.isdisjoint(entry.budgets),
                "Another has the same name and budget. Add :label=NAME.",
            )
        except UserError as error:
            raise UserError(f"In {text}: {error}") from None
        entries.append(entry)
    require(bool(entries), "Nothing to study. Give --recipes or --drafters.")
    names = dict.fromkeys(entry.name for entry in entries)
    unknown = [name for name in study.live if name not in names]
    require(not unknown, f"--live has {', '.join(unknown)}; choose among {', '.join(names)}.")
    return entries
