"""A schedule of budgets as vLLM's and SGLang's own settings."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from specjax.drafters.kinds import recipe_of
from specjax.drafters.settings import Recipe
from specjax.drafters.tree import default_width
from specjax.formats.engines import ENGINES, algorithm, launch_command, method_of, served_algorithm
from specjax.formats.mtp import names_head
from specjax.formats.stored import read_blueprint
from specjax.io.documents import Json, read_json
from specjax.io.errors import UserError
from specjax.io.files import local_path
from specjax.perf.costs import PLAIN, Timings
from specjax.plan.planner import Planner
from specjax.plan.results import ADAPTIVE_FILE, LoadRange, SglangSettings, VllmSettings
from specjax.plan.settings import PLANNED
from specjax.plan.study_results import StudyResults

_LONGEST_MATCH = 8  # Of our lookup, whose acceptance the plan assumes.
_TREE_DEPTH = 7


class Offer(NamedTuple):
    """A drafter as an engine would be given it."""

    method: str | None  # ngram, eagle3, dflash, dspark, mtp or draft_model.
    path: str
    engines: Sequence[str]  # Those that serve it.
    branches: int = 1  # 0 for a tree whose width follows its budget.
    exported: bool = True  # If not, it is in our own layout.
    window: int = 0

    def model(self, engine: str) -> str:
        """Empty for the target's own MTP head."""
        if names_head(self.path):
            return self.path.partition(":")[2]
        return self.path if self.exported else f"{self.path.rstrip('/')}-{engine}"

    def export(self, engine: str) -> list[str] | None:
        flags = [f"--drafter={self.path}", f"--format={engine}", f"--output={self.model(engine)}"]
        return None if self.exported else ["specjax", "export", *flags]


def served_method(recipe: Recipe, is_exported: bool) -> str:
    """The engines' name for a drafter's kind. Exporting may make it another."""
    return method_of(algorithm(recipe) if is_exported else served_algorithm(recipe))


def studied(study: StudyResults) -> dict[str, Offer]:
    offers = {}
    for name, own in study.drafters.items():
        path = str(study.folder / own.path) if own.in_study else own.path
        offers[name] = Offer(own.method, path, own.engines, own.branches, own.exported, own.window)
    return offers


def _named(drafter: str, stated_method: str | None, engines: Sequence[str]) -> Offer:
    """One that timings name but may not describe: lookup, or a folder on this machine."""
    path = local_path(drafter) / "config.json"
    with contextlib.suppress(UserError):  # It may be a language model.
        if path.is_file():
            blueprint, is_exported = read_blueprint(drafter), "format" not in read_json(path)
            recipe, is_chain = recipe_of(blueprint), not (blueprint.lookup or blueprint.branches)
            return Offer(
                stated_method or served_method(recipe, is_exported),
                drafter,
                [engine for engine in engines if is_chain and not ENGINES[engine].obstacle(recipe)],
                exported=is_exported,
                window=max(blueprint.network.decoder.windows),
            )
    known = stated_method or (drafter if drafter in ("ngram", "mtp") else None)
    return Offer(known, drafter, engines if known else [])


def timed(timings: Timings) -> dict[str, Offer]:
    engines = [timings.engine] if timings.engine in PLANNED else [*PLANNED]
    methods = {step.drafter: step.method for step in timings.steps}
    return {drafter: _named(drafter, stated, engines) for drafter, stated in methods.items()}


def _speculative_config(offer: Offer, schedule: Sequence[LoadRange], sampled: bool) -> Json:
    """vLLM counts drafts, without the anchor."""
    ranges = [[entry.first, entry.last, entry.budget - 1] for entry in schedule]
    config: Json = {"method": offer.method}
    if offer.method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": _LONGEST_MATCH}
    else:
        config |= {"model": model} if (model := offer.model("vllm")) else {}
        config |= {"draft_sample_method": "probabilistic"} if sampled else {}
    config["num_speculative_tokens"] = max(drafts for *_, drafts in ranges)
    if len(ranges) > 1:  # A schedule can cost CUDA graphs, so none is given without need.
        config["num_speculative_tokens_per_batch_size"] = ranges
    return config


def _sglang_flags(offer: Offer, budget: int, sampled: bool) -> list[str]:
    drafts = budget - 1
    if offer.method == "ngram":
        words = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", str(budget)]
    else:
        model, kind = offer.model("sglang"), str(offer.method)
        command = launch_command("sglang", kind, "", model, drafts, window=offer.window)
        words = command[command.index("--speculative-algorithm") :]
    values = dict(zip(words[::2], words[1::2], strict=True))
    if offer.branches != 1:
        values["--speculative-eagle-topk"] = str(offer.branches or default_width(drafts))
        values["--speculative-num-steps"] = str(min(drafts, _TREE_DEPTH))
    flags = [f"{name}={value}" for name, value in values.items()]
    if sampled and offer.method != "ngram" and offer.branches == 1:
        flags.append("--speculative-use-rejection-sampling")
    return flags


def free_command(engine: str, target: str, drafter: str, budget: int, sampled: bool) -> list[str]:
    """The arguments that serve none, ngram or mtp, which need no file of ours."""
    offer = Offer(drafter, drafter, [engine])
    if drafter == PLAIN:
        flags: list[str] = []
    elif engine == "vllm":
        config = _speculative_config(offer, [LoadRange(1, 1, drafter, budget)], sampled)
        flags = ["--speculative-config", json.dumps(config)]
    elif engine == "sglang":
        flags = _sglang_flags(offer, budget, sampled)
    elif drafter == "ngram":
        lookup = "--spec-ngram-simple-size"
        flags = ["--spec-type", "ngram-simple", f"{lookup}-n", "2", f"{lookup}-m", str(budget - 1)]
    else:
        flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(budget - 1)]
    return [*ENGINES[engine].program, target, *flags]


class Deployment:
    """Each engine's settings, for the best drafter that it serves, if that ever pays."""

    def __init__(
        self, planner: Planner, task: str, offers: Mapping[str, Offer], sampled: bool
    ) -> None:
        self._planner, self._task, self._offers, self._sampled = planner, task, offers, sampled
        self._paying = [name for name in planner.rank(task) if planner.pays_up_to(task, name)]

    def _drafter(self, engine: str) -> str | None:
        return next((name for name in self._paying if engine in self._offers[name].engines), None)

    def vllm(self) -> VllmSettings | None:
        if not (name := self._drafter("vllm")):
            return None
        offer, schedule = self._offers[name], self._planner.schedule(self._task, name)
        config = _speculative_config(offer, schedule, self._sampled)
        last = self._planner.pays_up_to(self._task, name)
        return VllmSettings(name, last, offer.export("vllm"), config)

    def _could_adapt(self, name: str) -> bool:
        """In SGLang only EAGLE-3's chains can follow a schedule."""
        offer, schedule = self._offers[name], self._planner.schedule(self._task, name)
        return offer.method == "eagle3" and offer.branches == 1 and len(schedule) > 1

    def sglang(self) -> SglangSettings | None:
        if not (name := self._drafter("sglang")):
            return None
        planner, task, offer = self._planner, self._task, self._offers[name]
        head = (name, planner.pays_up_to(task, name), offer.export("sglang"))
        if planner.model.timings.adapter or not self._could_adapt(name):
            flags = _sglang_flags(offer, planner.fixed_budget(task, name), self._sampled)
            return SglangSettings(*head, flags, None)
        schedule = planner.schedule(task, name)
        flags = _sglang_flags(offer, max(entry.budget for entry in schedule), self._sampled)
        flags += ["--speculative-adaptive", f"--speculative-adaptive-config={ADAPTIVE_FILE}"]
        tiers = {str(entry.first): {"candidate_steps": [entry.budget - 1]} for entry in schedule}
        return SglangSettings(*head, flags, tiers)

    def notes(self, engines: Collection[str]) -> Iterator[str]:
        name = self._drafter("sglang") if "sglang" in engines else None
        if name and self._could_adapt(name):
            refusal = "SGLang does not start with both --enable-lora and --speculative-adaptive"
            steps = self._planner.fixed_budget(self._task, name) - 1
            yield (
                f"{refusal}, so for this adapter it gets one budget."
                if self._planner.model.timings.adapter
                else f"{refusal}. If you serve adapters, drop the adaptive flags and draft {steps}."
            )
