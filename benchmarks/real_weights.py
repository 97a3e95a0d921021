"""Holds our greedy tokens against transformers', on a released model's weights.

python benchmarks/real_weights.py HuggingFaceTB/SmolLM3-3B   # Needs PyTorch: `make oracle`.

transformers renders each prompt itself, and scores our whole answer in one pass. If each of our
tokens is its likeliest, then its own greedy answer is ours. It exits with 1 otherwise.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

PROMPTS = (
    "Write a Python function that reverses the words of a sentence.",
    "Explique en deux phrases pourquoi le ciel est bleu.",
)
NEW_TOKENS = 32


class Case(NamedTuple):
    prompt: str
    thinking: bool
    plain: list[int]
    drafted: list[int]  # With lookup's drafts.


def our_answers(name: str) -> list[Case]:
    import specjax

    target, cases = specjax.load_target(name), []
    for thinking in (False, True):
        plain, drafted = (
            specjax.generate_many(
                target, drafter, PROMPTS, thinking=thinking, max_new_tokens=NEW_TOKENS
            )
            for drafter in ("none", "ngram")
        )
        for prompt, alone, helped in zip(PROMPTS, plain, drafted, strict=True):
            cases.append(Case(prompt, thinking, alone.token_ids, helped.token_ids))
    return cases


def load_in_float32(name: str) -> Any:
    """Each layer is widened only while it runs, which halves the memory and rounds nothing."""
    import transformers

    def widen(layer: Any, _inputs: Any) -> None:
        layer.float()

    def narrow(layer: Any, _inputs: Any, _outputs: Any) -> None:
        layer.to(stored)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    stored = model.dtype
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        part.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    return model


def main(name: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own_process:
        cases = own_process.submit(our_answers, name).result()  # Its memory goes with it.

    import torch
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), load_in_float32(name)
    agreements = []
    for case in cases:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": case.prompt}],
            add_generation_prompt=True,
            enable_thinking=case.thinking,
        )["input_ids"]
        with torch.no_grad():
            tokens = torch.tensor([prompt + case.plain[:-1]])
            logits = model(tokens, use_cache=False, logits_to_keep=len(case.plain)).logits[0]
        agreements.append(logits.argmax(-1).tolist() == case.plain == case.drafted)
        verdict = "equal" if agreements[-1] else "DIFFERENT"
        print(f"thinking={case.thinking}: {len(prompt)} + {len(case.plain)} tokens, {verdict}")
    sys.exit(not all(agreements))


if __name__ == "__main__":
    main(*sys.argv[1:])
