"""`specjax serve` beside llama-server, on conversations that share a long system prompt.

    python benchmarks/serving.py --llama_server=PATH --gguf=F16.gguf --output=serving.json

Both listen on loopback and use every core. They take turns on each group of conversations, and no
server sees a conversation twice. llama-server is sent token ids, which spares it the tokenizer.
"""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from peers import LLAMA_MODES, THREADS
from processes import BIN, serving
from reporting import Reported, report
from specjax_launch import cli

from specjax.data.benchmarks import fetch
from specjax.data.rows import read_rows
from specjax.io.documents import Json, read_json
from specjax.io.http import Server, concurrently
from specjax.io.ledger import RowLedger
from specjax.io.options import option
from specjax.settings import DEFAULT_TARGET
from specjax.target.card import ModelCard, open_card

SUPPORT = read_json(Path(__file__).with_name("support.json"))
SYSTEM = {"role": "system", "content": "\n\n".join(SUPPORT["system"])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Servers(Reported):
    llama_server: str | None = option(None, "Its executable. Without it, only we are timed.")
    gguf: str | None = option(None, "The target in F16.")
    llama_modes: tuple[str, ...] = option(tuple(LLAMA_MODES), "Its kinds of speculation.")
    drafters: tuple[str, ...] = option(("bundled",), "Ours, each in a server of its own.")
    users: tuple[int, ...] = option((1, 4), "The loads.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Servers):
    traffic: tuple[str, ...] = option(("support", "mt-bench"), "Whose user turns to send.")
    conversations: int = option(4, "For each traffic and load.")
    max_tokens: int = option(128, "The longest answer.")


class Timed(NamedTuple):
    text: str
    tokens: int
    ttft: float


class Contender(NamedTuple):
    server: Server
    card: ModelCard | None  # If it is sent token ids.

    def ask(self, messages: list[Json], limit: int, more: Json | None = None) -> Timed:
        body: Json = {"max_tokens": limit, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | (more or {})
        body |= {"prompt": self.card.chat.encode(messages)} if self.card else {"messages": messages}
        path = "/v1/completions" if self.card else "/v1/chat/completions"
        began, text, ttft = time.perf_counter(), "", 0.0
        for event in self.server.events(path, body):
            for choice in event["choices"]:
                text += choice.get("text") or choice.get("delta", {}).get("content") or ""
            ttft = ttft or (time.perf_counter() - began) * bool(text or event.get("usage"))
        return Timed(text, event["usage"]["completion_tokens"], ttft)

    def converse(self, turns: Sequence[str], limit: int) -> list[Timed]:
        messages, answers = [SYSTEM], []
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            answers.append(self.ask(messages, limit))
            messages.append({"role": "assistant", "content": answers[-1].text})
        return answers

    def serve(self, group: list[list[str]], limit: int) -> list[Timed]:
        """A user for each conversation."""
        done = concurrently(lambda turns: self.converse(turns, limit), group, len(group))
        return [answer for answers in done for answer in answers]


def commands(options: Servers) -> dict[str, list[str]]:
    slots = max(options.users)
    found = {
        f"specjax, {name}": [
            str(BIN / "specjax"),
            "serve",
            f"--drafter={name}",
            f"--concurrency={slots}",
        ]
        for name in options.drafters
    }
    if not options.llama_server:
        return found
    if not options.gguf:
        raise SystemExit("--llama_server needs --gguf, which benchmarks/gguf_target.py writes.")
    for mode in options.llama_modes:
        settings = f"--offline -t {THREADS} -np {slots} -c {2048 * slots} {LLAMA_MODES[mode]}"
        found[f"llama-server, {mode}"] = [
            options.llama_server,
            "-m",
            options.gguf,
            *settings.split(),
        ]
    return found


def start(options: Servers, stack: contextlib.ExitStack) -> dict[str, Contender]:
    card = open_card(DEFAULT_TARGET)
    return {
        name: Contender(stack.enter_context(serving(command)), card if "llama" in name else None)
        for name, command in commands(options).items()
    }


def conversations(traffic: str) -> list[list[str]]:
    if traffic == "support":
        return SUPPORT["conversations"]
    rows = [row["turns"] for _, row in read_rows(str(fetch(traffic)), ("turns",), RowLedger())]
    return [row for first in range(10) for row in rows[first::10]]  # Its categories, in turn.


def race(contenders: dict[str, Contender], groups: list[list[list[str]]], limit: int) -> Json:
    answers: dict[str, list[Timed]] = {name: [] for name in contenders}
    seconds = dict.fromkeys(contenders, 0.0)
    for group in groups:
        for name, contender in contenders.items():
            began = time.perf_counter()
            answers[name] += contender.serve(group, limit)
            seconds[name] += time.perf_counter() - began
    return {
        name: {
            "requests": len(own),
            "tokens": (tokens := sum(answer.tokens for answer in own)),
            "tokens_per_second": tokens / seconds[name],
            "median_ttft": statistics.median(answer.ttft for answer in own),
        }
        for name, own in answers.items()
    }


def main(options: Options) -> None:
    card, rows, repeats = open_card(DEFAULT_TARGET), [], {}
    with contextlib.ExitStack() as stack:
        contenders = start(options, stack)
        for name, contender in contenders.items():
            repeats[name] = [contender.converse(["Hello!"], 1)[0].ttft for _ in range(2)]
            # Each of llama-server's slots keeps its own copy of the system prompt.
            contender.serve([[f"Count to {20 + n}."] for n in range(max(options.users))], 24)
        for traffic in options.traffic:
            unused = conversations(traffic)
            for users in options.users:
                some, unused = unused[: options.conversations], unused[options.conversations :]
                groups = [some[first : first + users] for first in range(0, len(some), users)]
                for name, row in race(contenders, groups, options.max_tokens).items():
                    rows.append({"traffic": traffic, "users": users, "server": name, **row})
    result = {"results": rows, "first_and_repeated_ttft": repeats, "threads": THREADS}
    result["system_tokens"] = len(card.chat.tokenize(SYSTEM["content"]))
    report(options, "serving-benchmark", result)


if __name__ == "__main__":
    cli.script(Options, main)
