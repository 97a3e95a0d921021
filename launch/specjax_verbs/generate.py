"""Answers one prompt, streaming the text."""

import dataclasses

from specjax.io.options import at_least, option, required
from specjax.settings import Decoding

from .. import console
from .common import Common


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    prompt: str = required("One user turn. It is put through the model's chat template.")
    common: Common
    decoding: Decoding
    drafter: str | None = option(
        None,
        "none, ngram, bundled, mtp, a folder or a hub id; NAME+ngram adds prompt lookup. "
        "Default: bundled for the target that it was trained for, else ngram.",
    )
    budget: int | None = option(None, "Tokens verified in a round. Default: the drafter's own.")

    def __post_init__(self) -> None:
        at_least(1, self, "budget")


def run(options: Options) -> None:
    from specjax.formats.drafter import default_drafter, load_drafter
    from specjax.generation import generate

    target = options.common.load()
    name = options.drafter or default_drafter(target)
    answer = generate(
        target,
        load_drafter(name, target),
        options.prompt,
        budget=options.budget,
        on_text=None if options.common.json else lambda text: print(text, end="", flush=True),
        decoding=options.decoding,
    )
    if options.common.json:
        fields = ("text", "token_ids", "finish_reason", "round_lengths", "acceptance_length")
        settings = {
            "drafter": name,
            "budget": options.budget,
            **dataclasses.asdict(options.decoding),
        }
        result = {field: getattr(answer, field) for field in fields}
        console.print_json(result | {"settings": settings} | target.provenance())
    else:
        print(flush=True)
        ending = "" if answer.finish_reason == "stop" else ", cut at the limit"
        console.note(
            f"[{len(answer.token_ids)} tokens{ending}; acceptance length "
            f"{answer.acceptance_length:.2f} with the drafter {name}]"
        )
