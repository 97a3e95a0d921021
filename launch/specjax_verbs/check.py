"""Tests that a drafter leaves the output as it is, and looks for a convention that it gets wrong.

Exits with an error if a test fails or a fault is found. With --conformance it tests a recipe's
code instead, on a tiny model.
"""

import dataclasses
from typing import TYPE_CHECKING

from specjax.data.settings import PromptSource
from specjax.io.documents import Format, Json
from specjax.io.errors import UserError, require
from specjax.io.options import at_least, option
from specjax.settings import Decoding

from .. import console
from .common import Common

if TYPE_CHECKING:
    from specjax.checks.diagnosis import Diagnosis
    from specjax.checks.distribution import Fit
    from specjax.checks.equality import Equality
    from specjax.target.loading import Target

FORMAT = Format("specjax-check", 1)
_RANDOM_PROMPTS = 9


@dataclasses.dataclass(frozen=True)
class Options:
    common: Common
    source: PromptSource
    decoding: Decoding
    drafter: str | None = option(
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


def _prompts(options: Options, target: "Target") -> list[list[int]]:
    import numpy as np

    from specjax.chat.template import has_tokenizer
    from specjax.decode.generation import to_tokens

    takes_text = has_tokenizer(target.tokenizer_folder or target.folder)
    if options.source.prompts == PromptSource.prompts and not takes_text:
        console.note("The target has no tokenizer, so the prompts are random token ids.")
        rng = np.random.default_rng(options.decoding.seed)
        return rng.integers(target.config.vocabulary, size=(_RANDOM_PROMPTS, 16)).tolist()
    prompts = dataclasses.replace(options.source, limit=options.limit).read()
    return [to_tokens(p.messages, target, options.decoding.thinking, p.where) for p in prompts]


def _verdict(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def _show_equality(equality: "Equality") -> None:
    same = equality.prompts - len(equality.mismatches)
    print(
        f"Greedy: {_verdict(equality.passed)}. {same} of {equality.prompts} answers equal plain "
        f"decoding's, at {equality.acceptance_length:.2f} tokens a round."
    )
    for miss in equality.mismatches:
        kind = "a rounding tie" if miss.kind == "tie" else "a FAULT"
        place = f"Prompt {miss.prompt + 1}, token {miss.position + 1}"
        print(f"  {place}: {kind}, with logits {miss.margin:.2g} apart.")


def _show_fit(fit: "Fit") -> None:
    from specjax.checks.distribution import LEVEL, POWER

    print(
        f"Sampled at temperature {fit.temperature:g}: {_verdict(fit.passed)}. Of {fit.tokens} "
        f"tokens {fit.impossible} are impossible, and p = {fit.p_value:.2g}; below {LEVEL} fails."
    )
    if fit.detects:
        print(f"  Power: {POWER:.0%}, were {fit.detects:.0%} of tokens replaced by the likeliest.")
    else:
        print("  It has next to no power on so few or so certain tokens. Raise --samples.")


def _show_diagnosis(diagnosis: "Diagnosis") -> None:
    remedy = diagnosis.remedy
    ending = f"none of {len(diagnosis.trials)} neighbouring conventions does better"
    if remedy:
        ending = f"{remedy.acceptance_length:.2f} once mended:\n  {remedy.change}"
    print(
        f"Conventions: {_verdict(not remedy)}. The network alone gives "
        f"{diagnosis.acceptance_length:.2f} tokens a round, and {ending}."
    )


def _check_drafter(options: Options) -> tuple[Json, list[str]]:
    """The result, and what failed."""
    from specjax.checks import distribution
    from specjax.checks.diagnosis import diagnose
    from specjax.checks.equality import greedy_equality
    from specjax.formats.drafter import default_drafter, is_trained, load_drafter, split_name
    from specjax.formats.stored import StoredDrafter

    target = options.common.load()
    name, prompts = options.drafter or default_drafter(target), _prompts(options, target)
    proper, _ = split_name(name)
    stored = StoredDrafter(proper, target, strict=False) if is_trained(proper) else None
    drafter = stored.build() if stored and stored.fault else load_drafter(name, target)
    decoding = dataclasses.replace(options.decoding, max_new_tokens=options.max_new_tokens)
    sampling = decoding.sampling
    if sampling.greedy:  # Then the user samples nothing, so the test takes its hardest case.
        sampling = dataclasses.replace(sampling, temperature=1.0, draft_temperature=1.0)
    sampled = dataclasses.replace(decoding, sampling=sampling)
    with console.progress() as progress:
        progress("Checking", 0, 2)
        equality = greedy_equality(target, drafter, prompts, decoding, options.budget)
        progress("Checking", 1, 2)
        fit = distribution.fit(target, drafter, prompts, sampled, options.samples, options.budget)
        progress("Checking", 2, 2)
        diagnosis = None
        if stored and options.diagnose:
            diagnosis = diagnose(stored, target, prompts, options.max_new_tokens, progress)
    if not options.common.json:
        _show_equality(equality)
        _show_fit(fit)
        if diagnosis:
            _show_diagnosis(diagnosis)
    remedy = diagnosis.remedy if diagnosis else None
    failures = {
        "greedy answers differ by more than rounding": not equality.passed,
        "sampled answers do not follow the target's law": not fit.passed,
    }
    if cause := remedy.change if remedy else stored and stored.fault:
        failures[cause.rstrip(".")] = True
    result = {
        "drafter": name,
        "lossless": equality.passed and fit.passed,
        "greedy": dataclasses.asdict(equality),
        "distribution": dataclasses.asdict(fit),
        "diagnosis": diagnosis and dataclasses.asdict(diagnosis),
        "convention": remedy and remedy.convention,
        "settings": dataclasses.asdict(decoding),
    }
    return result | target.provenance(), [failure for failure, found in failures.items() if found]


def _check_recipe(options: Options) -> tuple[Json, list[str]]:
    from specjax.checks.conformance import conformance

    if not options.common.recipe:
        raise UserError("--conformance needs a --recipe.")
    findings = conformance(options.common.recipe)
    if not options.common.json:
        for finding in findings:
            print(f"{_verdict(finding.passed)}  {finding.test}: {finding.detail}.")
    result = {"recipe": options.common.recipe, "findings": list(map(dataclasses.asdict, findings))}
    return result, [f"not so: {finding.test}" for finding in findings if not finding.passed]


def run(options: Options) -> None:
    result, failures = (_check_recipe if options.conformance else _check_drafter)(options)
    if options.common.json:
        console.print_json(FORMAT.stamp({"passed": not failures, **result}))
    require(not failures, f"The check failed: {'; '.join(failures)}.")
