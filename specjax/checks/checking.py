"""All the checks of one drafter, or of one recipe's code."""

import dataclasses
import warnings

import numpy as np

from specjax.chat.tokenizer import has_tokenizer
from specjax.checks import distribution
from specjax.checks.conformance import Finding, conformance
from specjax.checks.diagnosis import Diagnosis, diagnose
from specjax.checks.equality import Equality, greedy_equality
from specjax.checks.settings import Checking
from specjax.decode.requests import to_tokens
from specjax.drafters.interface import Drafter
from specjax.formats.drafter import default_drafter, is_trained, load_drafter, split_name
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import Format, Json, as_json
from specjax.io.errors import UserNotice
from specjax.io.keywords import as_keywords
from specjax.io.progress import Progress, silent
from specjax.settings import Decoding
from specjax.target.loading import Target

FORMAT = Format("specjax-check", 1)
_RANDOM_PROMPTS = (9, 16)  # How many, and how long.


@dataclasses.dataclass(frozen=True)
class Check:
    failures: list[str]  # What failed, each as a clause.

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> Json:
        fields = as_json(self)
        provenance = fields.pop("provenance", {})
        return FORMAT.stamp({"passed": self.passed, **fields, **provenance})


@dataclasses.dataclass(frozen=True)
class DrafterCheck(Check):
    drafter: str
    lossless: bool
    greedy: Equality
    distribution: distribution.Fit
    diagnosis: Diagnosis | None  # Of a trained drafter that was given by name.
    convention: str | None  # One that the drafter gets wrong.
    settings: Decoding
    provenance: Json


@dataclasses.dataclass(frozen=True)
class RecipeCheck(Check):
    recipe: str
    findings: list[Finding]


def _prompts(options: Checking, target: Target) -> list[list[int]]:
    if options.source.sources == ["examples"] and not has_tokenizer(target.tokenizer_folder):
        message = "The target has no tokenizer, so the prompts are random token ids."
        warnings.warn(message, UserNotice, stacklevel=2)
        rng = np.random.default_rng(options.decoding.seed)
        return rng.integers(target.config.vocabulary, size=_RANDOM_PROMPTS).tolist()
    prompts = dataclasses.replace(options.source, limit=options.limit).read()
    return [to_tokens(p.messages, target, options.decoding.thinking, p.where) for p in prompts]


def _open(given: object, target: Target) -> tuple[str, Drafter, StoredDrafter | None]:
    """A stored drafter with a fault that can be diagnosed is opened in spite of it."""
    name = default_drafter(target) if given is None else given
    if not isinstance(name, str):
        return "loaded", load_drafter(name, target), None  # type: ignore[arg-type]
    proper, _ = split_name(name)
    stored = StoredDrafter(proper, target, strict=False) if is_trained(proper) else None
    return name, stored.build() if stored and stored.fault else load_drafter(name, target), stored


def _sampled(decoding: Decoding) -> Decoding:
    """If the user samples nothing, the test takes its hardest case."""
    if not decoding.sampling.greedy:
        return decoding
    sampling = dataclasses.replace(decoding.sampling, temperature=1.0, draft_temperature=1.0)
    return dataclasses.replace(decoding, sampling=sampling)


@as_keywords("options")
def check_drafter(*, options: Checking, progress: Progress = silent) -> DrafterCheck | RecipeCheck:
    """Tests that a drafter leaves the output as it is, and looks for a convention it gets wrong.

    A failed test raises nothing: see the result's `passed` and `failures`. With `conformance`, it
    tests a recipe's code instead, on a tiny model.
    """
    if options.conformance and options.model.recipe:
        findings = conformance(options.model.recipe)
        failed = [f"not so: {finding.test}" for finding in findings if not finding.passed]
        return RecipeCheck(failed, options.model.recipe, findings)

    target = options.model.load()
    prompts, (name, drafter, stored) = _prompts(options, target), _open(options.drafter, target)
    decoding = dataclasses.replace(options.decoding, max_new_tokens=options.max_new_tokens)
    progress("Checking", 0, 2)
    greedy = greedy_equality(target, drafter, prompts, decoding, options.budget)
    progress("Checking", 1, 2)
    fit = distribution.fit(
        target, drafter, prompts, _sampled(decoding), options.samples, options.budget
    )
    progress("Checking", 2, 2)
    diagnosis = None
    if stored and options.diagnose:
        diagnosis = diagnose(stored, target, prompts, options.max_new_tokens, progress)

    remedy, failures = diagnosis.remedy if diagnosis else None, []
    if not greedy.passed:
        failures.append("greedy answers differ by more than rounding")
    if not fit.passed:
        failures.append("sampled answers do not follow the target's distribution")
    if remedy:
        failures.append(remedy.change)
    elif stored and stored.fault:
        failures.append(stored.fault.rstrip("."))
    return DrafterCheck(
        failures,
        drafter=name,
        lossless=greedy.passed and fit.passed,
        greedy=greedy,
        distribution=fit,
        diagnosis=diagnosis,
        convention=remedy.convention if remedy else None,
        settings=decoding,
        provenance=target.provenance(),
    )
