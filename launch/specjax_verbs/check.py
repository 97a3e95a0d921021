"""Tests that a drafter leaves the output as it is, and looks for a convention that it gets wrong.

Exits with an error if a test fails or a fault is found. With --conformance it tests a recipe's
code instead, on a tiny model. With --data it only looks for a convention, by replay. With
--hidden_states alone it compares an engine's hidden states with our decoder's.
"""

import dataclasses
from typing import TYPE_CHECKING

from specjax.checks.settings import Checking
from specjax.io.errors import require
from specjax.io.options import option

from .. import console

if TYPE_CHECKING:
    from specjax.checks.diagnosis import Diagnosis
    from specjax.checks.distribution import GoodnessOfFit
    from specjax.checks.equality import Equality


@dataclasses.dataclass(frozen=True)
class Options:
    checking: Checking
    json: bool = option(False, "Print the result as one JSON document.")


def _verdict(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def _show_equality(equality: "Equality") -> None:
    same = equality.prompts - len(equality.mismatches)
    print(
        f"Greedy: {_verdict(equality.passed)}. {same} of {equality.prompts} answers equal plain "
        f"decoding's, at an acceptance length of {equality.acceptance_length:.2f}."
    )
    for miss in equality.mismatches:
        kind = "a rounding tie" if miss.kind == "tie" else "a FAULT"
        place = f"Prompt {miss.prompt + 1}, token {miss.position + 1}"
        print(f"  {place}: {kind}, with logits {miss.margin:.2g} apart.")


def _show_fit(fit: "GoodnessOfFit") -> None:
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
        f"Conventions: {_verdict(not remedy)}. The network alone has an acceptance length of "
        f"{diagnosis.acceptance_length:.2f}, and {ending}."
    )


def run(options: Options) -> None:
    from specjax.checks.checking import HiddenStatesCheck, RecipeCheck, ReplayCheck, check_drafter

    with console.progress() as progress:
        result = check_drafter(options=options.checking, progress=progress)
    if options.json:
        console.print_json(result.to_json())
    elif isinstance(result, RecipeCheck):
        for finding in result.findings:
            print(f"{_verdict(finding.passed)}  {finding.test}: {finding.detail}.")
    elif isinstance(result, HiddenStatesCheck):
        for own in result.layers:
            print(f"Layer {own.layer}: {_verdict(not own.fault)}. Relative error {own.error:.2g}.")
    elif isinstance(result, ReplayCheck):
        _show_diagnosis(result.diagnosis)
        print("Nothing was decoded, so losslessness was not tested.")
    else:
        _show_equality(result.greedy)
        _show_fit(result.distribution)
        if result.diagnosis:
            _show_diagnosis(result.diagnosis)
    require(result.passed, f"The check failed: {'; '.join(result.failures)}.")
