"""All the checks of one drafter, or of one recipe's code."""

import contextlib
import dataclasses
import warnings

import numpy as np

from specjax.chat.tokenizer import has_tokenizer
from specjax.checks import distribution
from specjax.checks.conformance import Finding, conformance
from specjax.checks.diagnosis import Diagnosis, diagnose, diagnose_records, taps_to_try
from specjax.checks.equality import Equality, greedy_equality
from specjax.checks.layers import LayerComparison, compare_layers
from specjax.checks.settings import Checking
from specjax.data.corpus import as_corpus
from specjax.data.extraction.opening import connect, open_source
from specjax.data.extraction.speculators import FromSpeculators
from specjax.data.replaying import records_of, replay_settings
from specjax.decode.requests import to_tokens
from specjax.drafters.interface import Drafter
from specjax.drafters.recipes import spread_taps
from specjax.formats.drafter import default_drafter, is_trained, load_drafter, split_name
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import Format, Json, as_json
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.keywords import as_keywords
from specjax.io.options import Object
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
    distribution: distribution.GoodnessOfFit
    diagnosis: Diagnosis | None  # Of a trained drafter that was given by name.
    convention: str | None  # One that the drafter gets wrong.
    settings: Decoding
    provenance: Json


@dataclasses.dataclass(frozen=True)
class RecipeCheck(Check):
    recipe: str
    findings: list[Finding]


@dataclasses.dataclass(frozen=True)
class ReplayCheck(Check):
    drafter: str
    diagnosis: Diagnosis
    convention: str | None  # One that the drafter gets wrong.
    settings: Decoding
    provenance: Json


@dataclasses.dataclass(frozen=True)
class HiddenStatesCheck(Check):
    layers: list[LayerComparison]
    provenance: Json


def _prompts(options: Checking, target: Target) -> list[list[int]]:
    if options.source.sources == ["examples"] and not has_tokenizer(target.tokenizer_folder):
        message = "The target has no tokenizer, so the prompts are random token ids."
        warnings.warn(message, UserNotice, stacklevel=2)
        rng = np.random.default_rng(options.decoding.seed)
        return rng.integers(target.config.vocabulary, size=_RANDOM_PROMPTS).tolist()
    prompts = dataclasses.replace(options.source, limit=options.limit).read()
    return [to_tokens(p.messages, target, options.decoding.thinking, p.where) for p in prompts]


def _open(given: Object, target: Target) -> tuple[str, Drafter, StoredDrafter | None]:
    """A stored drafter with a fault that can be diagnosed is opened in spite of it."""
    name = default_drafter(target) if given is None else given
    if not isinstance(name, str):
        return "loaded", load_drafter(name, target), None
    proper, _ = split_name(name)
    stored = StoredDrafter(proper, target, strict=False) if is_trained(proper) else None
    return name, stored.build() if stored and stored.fault else load_drafter(name, target), stored


def _sampled(decoding: Decoding) -> Decoding:
    """If the user samples nothing, the test takes its hardest case."""
    if not decoding.sampling.greedy:
        return decoding
    sampling = dataclasses.replace(decoding.sampling, temperature=1.0, draft_temperature=1.0)
    return dataclasses.replace(decoding, sampling=sampling)


def _faults(stored: StoredDrafter | None, diagnosis: Diagnosis | None) -> list[str]:
    if diagnosis and diagnosis.remedy:
        return [diagnosis.remedy.change]
    return [stored.fault.rstrip(".")] if stored and stored.fault else []


def _by_replay(options: Checking, progress: Progress) -> ReplayCheck:
    corpus, extraction = as_corpus(options.data), options.extraction
    target = options.model.load(layers=extraction.needs_layers)
    name, _, stored = _open(options.drafter, target)
    require(bool(stored), "With --data, --drafter must be the name of a trained drafter.")
    assert stored
    decoding, taps = replay_settings(corpus, target, options.decoding), taps_to_try(stored, target)
    try:
        source = open_source(extraction, target, corpus, taps)
    except UserError:  # If more than layers was lacking, this fails too, and says so.
        source = open_source(extraction, target, corpus, stored.blueprint.network.taps)
        message = f"Taps that are off by one were not tried: that needs layers {list(taps)}."
        warnings.warn(message, UserNotice, stacklevel=2)
    with contextlib.closing(source):
        records = list(records_of(corpus, target, source, decoding, options.limit))
    require(bool(records), f"{corpus.folder} has no answer of two or more tokens to replay.")
    diagnosis = diagnose_records(stored, target, records, decoding, progress)
    faults, convention = _faults(stored, diagnosis), diagnosis.wrong_convention
    return ReplayCheck(faults, name, diagnosis, convention, decoding, target.provenance())


def _against_ours(options: Checking) -> HiddenStatesCheck:
    refusal = options.model.card().refusal
    require(
        not refusal,
        f"{refusal} So we have no hidden states to compare with the engine's. With --data and "
        "--drafter, `check` needs none.",
    )
    target = options.model.load()
    usual = spread_taps(5, target.config.layers)
    with contextlib.closing(connect(options.extraction, target, usual)) as engine:
        if isinstance(engine, FromSpeculators):  # It has only its own texts.
            layers = compare_layers(engine, target, engine.sequences(options.limit))
        else:
            layers = compare_layers(engine, target, _prompts(options, target))
    return HiddenStatesCheck(
        [own.fault for own in layers if own.fault], layers, target.provenance()
    )


@as_keywords("options")
def check_drafter(
    *, options: Checking, progress: Progress = silent
) -> DrafterCheck | RecipeCheck | ReplayCheck | HiddenStatesCheck:
    """Tests that a drafter leaves the output as it is, and looks for a convention it gets wrong.

    A failed test raises nothing: see the result's `passed` and `failures`. With `conformance`, it
    tests a recipe's code instead, on a tiny model. With `data`, it only looks for a convention, by
    replay. With `hidden_states` alone, it compares an engine's with our decoder's.
    """
    if options.conformance and options.model.recipe:
        findings = conformance(options.model.recipe)
        failed = [f"not so: {finding.test}" for finding in findings if not finding.passed]
        return RecipeCheck(failed, options.model.recipe, findings)
    if options.data is not None:
        return _by_replay(options, progress)
    if options.extraction.hidden_states:
        return _against_ours(options)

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

    failures = []
    if not greedy.passed:
        failures.append("greedy answers differ by more than rounding")
    if not fit.passed:
        failures.append("sampled answers do not follow the target's distribution")
    return DrafterCheck(
        failures + _faults(stored, diagnosis),
        drafter=name,
        lossless=greedy.passed and fit.passed,
        greedy=greedy,
        distribution=fit,
        diagnosis=diagnosis,
        convention=diagnosis.wrong_convention if diagnosis else None,
        settings=decoding,
        provenance=target.provenance(),
    )
