"""Other engines as contenders: each answers token ids greedily, and notes when tokens arrive."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gguf_target import write_target
from processes import serving

from specjax.drafters.kinds import recipe_of
from specjax.formats.engines import algorithm, launch_command, method_of
from specjax.formats.stored import is_export, read_blueprint
from specjax.io.errors import require
from specjax.io.files import cache_folder, replacing
from specjax.io.http import Server
from specjax.target.loading import Target

THREADS = len(os.sched_getaffinity(0))
_LOOKUP_TOKENS = 4  # For transformers. Its default of 10 is slow on a CPU.
# llama.cpp's default drafts are of 48 tokens or more, which suits a GPU.
LLAMA_MODES = {
    "plain": "",
    "ngram-simple": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 "
    "--spec-ngram-simple-size-m 4",
    "ngram-mod": "--spec-type ngram-mod --spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 1 "
    "--spec-ngram-mod-n-max 6",
}


class Reply(NamedTuple):
    tokens: list[int]
    prefill_seconds: float  # Until the first token.
    rounds: int | None = None  # Forward passes of the target after prefill.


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


def drafting_flags(drafter: str) -> list[str]:
    """For llama-server, from a GGUF file that we exported or that of a smaller model."""
    if not is_export(Path(drafter)):
        kind = "--spec-type draft-simple --spec-draft-n-max 3"
        return ["--spec-draft-model", drafter, *kind.split()]
    blueprint = read_blueprint(drafter)
    method = method_of(algorithm(recipe_of(blueprint)))
    return launch_command("llama_cpp", method, "", drafter, blueprint.network.drafts)[3:]


def llama_cpp_modes(
    executable: str,
    target: Target,
    context: int,
    drafters: Iterable[str],
    stack: contextlib.ExitStack,
) -> dict[str, Contender]:
    """On the target's own GGUF file, or else on one in F16. `stack` stops the servers."""
    path = target.gguf or cache_folder("gguf") / f"{target.identity.fingerprint}.gguf"
    if not path.exists():
        with replacing(path) as scratch:
            write_target(target.folder, scratch)

    def mode(flags: list[str]) -> Contender:
        settings = [*f"--offline -t {THREADS} -np 1 -c {context}".split(), *flags]
        server = stack.enter_context(serving([executable, "-m", str(path), *settings]))

        def answer(prompt: list[int], limit: int) -> Reply:
            body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "return_tokens": True}
            # We reuse no prefix here either.
            reply = server.document("/completion", body | {"cache_prompt": False})
            timings = reply["timings"]
            if "--spec-draft-model" in flags and len(reply["tokens"]) > 16:
                require(bool(timings.get("draft_n")), f"llama.cpp made no draft with {flags}.")
            rounds = len(reply["tokens"]) - 1 - timings.get("draft_n_accepted", 0)
            return Reply(reply["tokens"], timings["prompt_ms"] / 1e3, rounds)

        return answer

    modes = {name: flags.split() for name, flags in LLAMA_MODES.items()}
    modes |= {Path(own).stem: drafting_flags(own) for own in drafters}
    return {f"llama.cpp {name}": mode(flags) for name, flags in modes.items()}


def vllm_server(target: Target, url: str) -> Contender:
    server = Server(url)

    def answer(prompt: list[int], limit: int) -> Reply:
        body = {"prompt": prompt, "max_tokens": limit, "temperature": 0, "return_token_ids": True}

        def tokens() -> Iterable[int]:
            for event in server.events("/v1/completions", body | {"stream": True}):
                yield from event["choices"][0]["token_ids"]

        return _timed(tokens(), limit, target)

    return answer
