"""Answers one prompt, streaming the text."""

import dataclasses

from specjax.decode.settings import Speculation
from specjax.io.options import option, required
from specjax.settings import Decoding

from .. import console
from .common import Common


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    prompt: str = required("One user turn. It is put through the model's chat template.")
    system: str | None = option(None, "The system prompt. Default: the chat template's own.")
    common: Common
    decoding: Decoding
    speculation: Speculation


def _prompt(options: Options) -> str | list[dict[str, str]]:
    if options.system is None or not options.prompt.strip():
        return options.prompt
    turns = {"system": options.system, "user": options.prompt}
    return [{"role": role, "content": content} for role, content in turns.items()]


def run(options: Options) -> None:
    from specjax.formats.drafter import default_drafter, load_drafter
    from specjax.generation import generate

    target = options.common.load()
    name = options.speculation.drafter or default_drafter(target)
    answer = generate(
        target,
        load_drafter(name, target),
        _prompt(options),
        budget=options.speculation.budget,
        on_text=None if options.common.json else lambda text: print(text, end="", flush=True),
        decoding=options.decoding,
    )
    if options.common.json:
        fields = ("text", "token_ids", "finish_reason", "round_lengths", "acceptance_length")
        settings = {
            "drafter": name,
            "budget": options.speculation.budget,
            **dataclasses.asdict(options.decoding),
        }
        result = {field: getattr(answer, field) for field in fields}
        console.print_json(result | {"settings": settings} | target.provenance())
    else:
        print(flush=True)
        console.note(f"[{answer.summary} with the drafter {name}]")
