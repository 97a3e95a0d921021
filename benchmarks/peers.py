"""Other engines as contenders: each answers token ids greedily, and notes when tokens arrive."""

import os
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gguf_target import write_target

from specjax.io.files import cache_folder, replacing
from specjax.io.http import Server
from specjax.target.loading import Target

THREADS = len(os.sched_getaffinity(0))
_LOOKUP_TOKENS = 4  # Each peer's lookup drafts this many. Their default of 10 is slow on a CPU.


class Reply(NamedTuple):
    tokens: list[int]
    prefill_seconds: float  # Until the first token.
    round_lengths: list[int] | None = None


Contender = Callable[[list[int], int], Reply]  # From a prompt and the most new tokens.


def _timed(tokens: Iterable[int], limit: int, target: Target) -> Reply:
    began, answer, first = time.perf_counter(), [], 0.0
    for token in tokens:
        first = first or time.perf_counter() - began
        answer.append(int(token))
        if len(answer) == limit or token in target.end_tokens:
            break
    return Reply(answer, first)


class _Arrivals(list[float]):
    """A streamer for `generate`, which gives it the prompt first."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_modes(target: Target, assistant: str | None) -> dict[str, Contender]:
    """In float32, which is the oracle of our output."""
    import torch
    import transformers

    def load(name: object) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def mode(**options: Any) -> Contender:
        def answer(prompt: list[int], limit: int) -> Reply:
            ids, arrivals, began = torch.tensor([prompt]), _Arrivals(), time.perf_counter()
            settings = {"max_new_tokens": limit, "do_sample": False, "streamer": arrivals}
            with torch.inference_mode():
                text = model.generate(ids, attention_mask=ids >= 0, **settings, **options)
            return Reply(text[0, len(prompt) :][:limit].tolist(), arrivals[1] - began)

        return answer

    model = load(target.folder)
    modes = {"": mode(), " lookup": mode(prompt_lookup_num_tokens=_LOOKUP_TOKENS)}
    modes |= {" assisted": mode(assistant_model=load(assistant))} if assistant else {}
    return {f"transformers{name}": contender for name, contender in modes.items()}


def llama_cpp_modes(target: Target, context: int) -> dict[str, Contender]:
    import llama_cpp
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    path = cache_folder("gguf") / f"{target.identity.fingerprint}.gguf"
    if not path.exists():
        with replacing(path) as scratch:
            write_target(target.folder, scratch)

    def mode(**options: Any) -> Contender:
        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        model = llama_cpp.Llama(str(path), n_ctx=context, verbose=False, **threads, **options)

        def answer(prompt: list[int], limit: int) -> Reply:
            model.reset()  # Otherwise it reuses the prefix that prompts share, and we do not.
            return _timed(model.generate(prompt, temp=0), limit, target)

        return answer

    lookup = LlamaPromptLookupDecoding(num_pred_tokens=_LOOKUP_TOKENS)
    return {
        "llama.cpp": mode(),
        "llama.cpp flash": mode(flash_attn=True),
        "llama.cpp lookup": mode(draft_model=lookup, logits_all=True),
    }


def vllm_server(target: Target, url: str) -> Contender:
    server = Server(url)

    def answer(prompt: list[int], limit: int) -> Reply:
        body = {"prompt": prompt, "max_tokens": limit, "temperature": 0, "return_token_ids": True}

        def tokens() -> Iterable[int]:
            for event in server.events("/v1/completions", body | {"stream": True}):
                yield from event["choices"][0]["token_ids"]

        return _timed(tokens(), limit, target)

    return answer
