"""Answers one prompt, streaming the text."""

import dataclasses
from typing import TYPE_CHECKING, Any

from specjax.decode.settings import Speculation
from specjax.io.errors import require
from specjax.io.options import at_least, option, required
from specjax.settings import Decoding

from .. import console
from .common import Common

if TYPE_CHECKING:
    from specjax.generation import Generation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    prompt: str = required("One user turn. It is put through the model's chat template.")
    system: str | None = option(None, "The system prompt. Default: the chat template's own.")
    n: int = option(1, "So many samples. Several are not streamed.")
    common: Common
    decoding: Decoding
    speculation: Speculation

    def __post_init__(self) -> None:
        at_least(1, self, "n")
        require(
            self.decoding.logprobs is None or self.common.json,
            "--logprobs are shown only with --json.",
        )


def _prompt(options: Options) -> str | list[dict[str, str]]:
    if options.system is None or not options.prompt.strip():
        return options.prompt
    turns = {"system": options.system, "user": options.prompt}
    return [{"role": role, "content": content} for role, content in turns.items()]


def _document(answer: "Generation") -> dict[str, Any]:
    fields = ("text", "token_ids", "finish_reason", "round_lengths", "acceptance_length")
    document = {field: getattr(answer, field) for field in fields}
    if answer.logprobs is not None:
        document["logprobs"] = [own._asdict() for own in answer.logprobs]
    return document


def run(options: Options) -> None:
    from specjax.formats.drafter import default_drafter, load_drafter
    from specjax.generation import generate, generate_many

    target, budget = options.common.load(), options.speculation.budget
    name = options.speculation.drafter or default_drafter(target)
    drafter, prompt, decoding = load_drafter(name, target), _prompt(options), options.decoding
    streams = options.n == 1 and not options.common.json
    if options.n == 1:
        show = (lambda text: print(text, end="", flush=True)) if streams else None
        answers = [
            generate(target, drafter, prompt, budget=budget, on_text=show, decoding=decoding)
        ]
    else:
        answers = generate_many(
            target, drafter, [prompt] * options.n, budget=budget, decoding=decoding
        )
    if options.common.json:
        settings = {"drafter": name, "budget": budget, **dataclasses.asdict(decoding)}
        result = _document(answers[0]) | {"settings": settings} | target.provenance()
        if options.n > 1:
            result["choices"] = [*map(_document, answers)]
        console.print_json(result)
        return
    for answer in answers:
        print("" if streams else answer.text, flush=True)
        console.note(f"[{answer.summary} with the drafter {name}]")
