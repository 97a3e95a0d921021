"""Makes stand-ins for the walk-through in docs/guides/vllm.md: a shop's log, and a LoRA adapter.

    python examples/shop.py

It writes traffic.jsonl, held_out.jsonl and shop/. The conversations are filled in from
model-written patterns. It needs PyTorch and PEFT, which `make oracle` installs.
"""

import json
import random
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS = ("kettle", "desk lamp", "raincoat", "backpack", "toaster", "tent", "bicycle pump", "rug")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
EXCHANGES = {
    "delivery": (
        "Where is my {item}? It is order {order}.",
        "Thank you for asking about order {order}. Your {item} has left our warehouse, and you "
        "will get a tracking link by email today.",
    ),
    "date": (
        "Can you bring the {item} on {day}?",
        "Of course. I have asked the courier to bring your {item} on {day}, between nine and five.",
    ),
    "returns": (
        "The {item} from order {order} is broken.",
        "I am sorry that your {item} is broken. Please send it back with the label for order "
        "{order}, and we will refund you within five working days.",
    ),
}


def conversation(rng: random.Random) -> dict[str, Any]:
    facts = {"item": rng.choice(ITEMS), "day": rng.choice(DAYS), "order": rng.randrange(100, 999)}
    topics = rng.sample(list(EXCHANGES), 2)
    messages = [{"role": "system", "content": "You work for a shop."}]
    for topic in topics:
        for role, pattern in zip(("user", "assistant"), EXCHANGES[topic], strict=True):
            messages.append({"role": role, "content": pattern.format(**facts)})
    return {"messages": messages, "task": topics[0]}


def main() -> None:
    rng = random.Random(0)
    rows = [conversation(rng) for _ in range(42)]
    for name, some in {"traffic.jsonl": rows[:40], "held_out.jsonl": rows[40:]}.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in some))

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for row in rows[:24]:
        tokens = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("shop")


if __name__ == "__main__":
    main()
