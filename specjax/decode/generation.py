"""TEMPORARY: the old names, until their callers have moved to decode/requests.py."""

from typing import Any

from specjax.decode.proposal import propose_after as first_proposal  # noqa: F401
from specjax.decode.requests import acceptance_length, numbered, to_tokens  # noqa: F401
from specjax.decode.scheduler import Scheduler
from specjax.io.options import assemble
from specjax.settings import Decoding


def to_decoding(settings: dict[str, Any]) -> Decoding:
    return assemble(Decoding, settings)


def generate_many(target: Any, drafter: Any, prompts: Any, budget: Any, **settings: Any) -> Any:
    prompts = [to_tokens(prompt, target, False) for prompt in prompts]
    sizes: Any = {"longest_prompt": max(map(len, prompts)), "concurrency": min(16, len(prompts))}
    scheduler = Scheduler(target, drafter, to_decoding(settings), budget=budget, **sizes)
    return scheduler.answer(numbered(prompts))
