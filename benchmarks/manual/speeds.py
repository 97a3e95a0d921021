"""Decoding and serving beside llama.cpp: docs/speed.md, and the README's headline."""

import functools
from collections.abc import Callable, Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from manual.bench import ROOT, Bench, Measurement
from manual.blocks import caption, stored, table, times
from manual.inputs import EXPORTED, LARGER_TARGET, exported, gguf, prompts, specjax
from specjax.io.documents import Json, read_json
from specjax.io.figures import new_figure

PLAIN, ALL, THEIRS = "none", "all", "llama"
FILES = ("Q8_0", "Q4_0")
SETS = {
    "gsm8k": "GSM8K",
    "mbpp": "MBPP",
    "humaneval": "HumanEval",
    "mt-bench": "MT-Bench",
    "alpaca": "Alpaca",
    "arena-hard": "Arena-Hard",
}


def _beside_llama_cpp(bench: Bench, limit: int, *flags: str) -> Json:
    server = f"--llama_server={bench.llama_cpp()}"
    return bench.result("speed", prompts(bench), f"--limit={limit}", "--peers=", server, *flags)


def _headline(bench: Bench) -> Json:
    return _beside_llama_cpp(bench, 4, f"--llama_drafters={exported(bench)}")


def _on_file(matrices: str, bench: Bench) -> Json:
    drafters = "--drafters=bundled", f"--llama_drafters={exported(bench)}"
    return _beside_llama_cpp(bench, 2, f"--target={gguf(bench, matrices)}", *drafters)


def _larger_target(bench: Bench) -> Json:
    small = gguf(bench, "Q4_0")
    target = bench.work / gguf(bench, "Q4_K_M", LARGER_TARGET)
    flags = f"--drafters=ngram,{small},{small}+ngram", f"--llama_drafters={small}"
    result = _beside_llama_cpp(bench, 1, f"--target={target.name}", *flags)
    return result | {"file_gb": target.stat().st_size / 1e9}


def _other_prompts(kind: str, limit: int, bench: Bench) -> Json:
    return bench.result("speed", prompts(bench, kind), f"--limit={limit}", "--peers=")


def _sampled(bench: Bench) -> Json:
    flags = "--limit=4", "--max_new_tokens=160", "--temperature=1", "--drafters=bundled"
    specjax(bench, "eval", prompts(bench), *flags, "--output=sampled.json")
    return read_json(bench.work / "sampled.json")


def _perplexity(bench: Bench) -> Json:
    files = ",".join(gguf(bench, matrices) for matrices in (*FILES, "Q4_K_M"))
    program = f"--llama_perplexity={bench.llama_cpp('llama-perplexity')}"
    return bench.result("perplexity", program, f"--text={ROOT / 'LICENSE'}", f"--files={files}")


def _servers(bench: Bench, script: str, *flags: str) -> Json:
    theirs = f"--llama_server={bench.llama_cpp()}", f"--gguf={gguf(bench, 'F16')}"
    return bench.result(script, *theirs, "--llama_modes=plain,ngram-simple", *flags)


MEASUREMENTS = {
    "speed": Measurement(6, _headline),
    "speed_short": Measurement(1, functools.partial(_other_prompts, "short", 6)),
    "speed_long": Measurement(3, functools.partial(_other_prompts, "long", 1)),
    **{f"speed_{own.lower()}": Measurement(2, functools.partial(_on_file, own)) for own in FILES},
    "sampled": Measurement(2, _sampled),
    "perplexity": Measurement(2, _perplexity),
    "larger_target": Measurement(12, _larger_target),
    "loads": Measurement(12, lambda bench: _servers(bench, "loads", prompts(bench), "--limit=4")),
    "serving": Measurement(7, lambda bench: _servers(bench, "serving")),
    "round_costs": Measurement(
        2, lambda bench: bench.result("round_costs", prompts(bench), "--limit=1")
    ),
}


class Race:
    """One result of speed.py."""

    def __init__(self, measurement: str) -> None:
        self.result = stored(measurement)
        self.rows = {(row["decoder"], row["prompt_set"]): row for row in self.result["results"]}
        self.sets = [own for decoder, own in self.rows if decoder == PLAIN and own != ALL]
        decoders = (decoder for decoder, own in self.rows if own == ALL)
        self.ranked = sorted(decoders, key=self.speed, reverse=True)

    @property
    def their_best(self) -> str:
        return next(decoder for decoder in self.ranked if decoder.startswith(THEIRS))

    def speed(self, decoder: str) -> float:
        return self.rows[decoder, ALL]["tokens_per_second"]

    def over(self, decoder: str, other: str = PLAIN) -> str:
        return times(*self.rows[decoder, ALL]["over"][other])

    def gain(self, decoder: str, prompt_set: str) -> float:
        return self.rows[decoder, prompt_set]["over"][PLAIN][0]

    def extreme(self, choose: Callable[..., str]) -> str:
        """`bundled` on its weakest set, with `min`, or on its strongest."""
        own = choose(self.sets, key=functools.partial(self.gain, "bundled"))
        return f"{times(self.gain('bundled', own))} on {SETS[own]}"

    def table(self) -> str:
        def cells(decoder: str) -> tuple[str, ...]:
            row, is_theirs = self.rows[decoder, ALL], decoder.startswith(THEIRS)
            mode = (
                decoder.removeprefix("llama.cpp ").replace("SmolLM2-", "").replace("-Instruct", "")
            )
            name = "plain" if mode in (PLAIN, "plain") else f"`{mode}`"
            speeds = (
                "prefill_tokens_per_second",
                "decoding_tokens_per_second",
                "tokens_per_second",
            )
            return (
                f"{'llama.cpp' if is_theirs else 'specjax'}, {name}",
                f"{row['acceptance_length']:.2f}" if row["acceptance_length"] else "",
                *(f"{row[key]:,.0f}" for key in speeds),
                "1" if decoder == PLAIN else self.over(decoder),
            )

        speeds = ("Prefill, tokens/s", "Decoding, tokens/s", "In all, tokens/s")
        header = ("Decoder", "Acceptance length", *speeds, "Over our plain decoding")
        return table(header, map(cells, self.ranked))


def headline() -> Iterator[str]:
    races = [Race(name) for name in ("speed", "speed_q8_0", "speed_q4_0")]
    yield table(
        ("Tokens a second: SmolLM2-135M, two cores, one request", "16-bit", *FILES),
        [
            (
                "**specjax with the bundled drafter**",
                *(f"**{r.speed('bundled'):.0f}**" for r in races),
            ),
            ("specjax, plain decoding", *(f"{r.speed(PLAIN):.0f}" for r in races)),
            ("llama.cpp, its best mode", *(f"{r.speed(r.their_best):.0f}" for r in races)),
            ("The drafter's gain at best", *(r.extreme(max) for r in races)),
            ("The drafter's gain at worst", *(r.extreme(min) for r in races)),
        ],
    )


def beside_llama_cpp() -> Iterator[str]:
    race = Race("speed")
    yield race.table()
    yield (
        f"These are {race.rows[PLAIN, ALL]['prompts']} prompts. `bundled` is "
        f"{race.over('bundled', race.their_best)} as fast as llama.cpp's best mode. Plain decoding "
        f"reads the weights at {race.result['weights_gb_per_second']:.0f} GB/s, where a loop that "
        f"does nothing else reaches {race.result['limit_gb_per_second']:.0f}."
    )
    yield caption("speed")


def by_kind_of_prompt() -> Iterator[str]:
    names = ("speed", "speed_short", "speed_long")
    sampled = {row["prompt_set"]: times(row["speedup"]) for row in stored("sampled")["results"]}
    (pooled,) = stored("sampled")["pooled"]
    yield table(
        ("Prompts", "Number", "`bundled`", "`ngram`", "`bundled` at temperature 1"),
        (
            (
                SETS.get(own, own.capitalize()),
                race.rows[PLAIN, own]["prompts"],
                *(times(race.gain(drafter, own)) for drafter in ("bundled", "ngram")),
                sampled.get(own, ""),
            )
            for race in map(Race, names)
            for own in race.sets
        ),
    )
    yield (
        f"At temperature 1, `bundled` is {times(pooled['speedup'], pooled['speedup_interval'])} as "
        f"fast as plain decoding on {pooled['prompts']} prompts of the headline set."
    )
    yield caption(*names, "sampled")


def gguf_files() -> Iterator[str]:
    names = [f"speed_{own.lower()}" for own in FILES]
    decoders = ("llama.cpp, plain", "Its best mode", "Ours, plain", "Ours, `bundled`")
    gains = ("`bundled` over llama.cpp's best", "Over our plain", "On its weakest set")
    yield table(
        ("File", *decoders, *gains),
        (
            (
                file,
                *(
                    f"{r.speed(own):.0f}"
                    for own in ("llama.cpp plain", r.their_best, PLAIN, "bundled")
                ),
                *(r.over("bundled", other) for other in (r.their_best, PLAIN)),
                r.extreme(min),
            )
            for file, r in zip(FILES, map(Race, names), strict=True)
        ),
    )
    for file, race in zip(FILES, map(Race, names), strict=True):
        drafted, plain = (race.rows[f"llama.cpp {mode}", ALL] for mode in (EXPORTED, "plain"))
        rounds = drafted["decoding_tokens_per_second"] / drafted["acceptance_length"]
        yield (
            f"At {file}, llama.cpp with `{EXPORTED}` has an acceptance length of "
            f"{drafted['acceptance_length']:.2f} and writes {drafted['tokens_per_second']:.0f} "
            "tokens a second. To equal its own plain decoding it would need an acceptance length "
            f"of {plain['decoding_tokens_per_second'] / rounds:.1f}, where the most is 4."
        )
    yield caption(*names)


def perplexity() -> Iterator[str]:
    rows = stored("perplexity")["results"]
    yield table(
        ("File", "llama.cpp", "Ours"),
        ((row["file"], f"{row['llama.cpp']:.3f}", f"{row['ours']:.3f}") for row in rows),
    )
    yield caption("perplexity")


def larger_target() -> Iterator[str]:
    race = Race("larger_target")
    ours = next(decoder for decoder in race.ranked if not decoder.startswith(THEIRS))
    yield race.table()
    yield (
        f"Our best is {race.over(ours, race.their_best)} as fast as llama.cpp's. The file has "
        f"{race.result['file_gb']:.2f} GB, and its weights take {race.result['weights_gb']:.2f} GB "
        "of our memory."
    )
    yield caption("larger_target")


def _by_load() -> dict[int, tuple[Json, Json, Json]]:
    """Our server with `bundled` and without a drafter, and llama-server's best mode."""
    loads: dict[int, dict[str, Json]] = {}
    for row in stored("loads")["results"]:
        loads.setdefault(row["users"], {})[row["server"]] = row
    return {
        users: (rows["specjax, bundled"], rows["specjax, none"], _their_best(rows))
        for users, rows in loads.items()
    }


def _their_best(servers: dict[str, Json]) -> Json:
    theirs = (row for name, row in servers.items() if name.startswith(THEIRS))
    return max(theirs, key=lambda row: row["tokens_per_second"])


def under_load() -> Iterator[str]:
    servers = ("Ours, `bundled`", "Ours, plain", "llama-server's best")
    yield table(
        ("Requests at a time", *servers, "`bundled` over our plain"),
        (
            (
                users,
                *(f"{row['tokens_per_second']:.0f}" for row in rows),
                times(*rows[0]["over_plain"]),
            )
            for users, rows in _by_load().items()
        ),
    )
    yield caption("loads")


def speed_against_load() -> Figure:
    loads, (figure, (panel,)) = _by_load(), new_figure(height=3.2)
    lines = {
        "specjax with the bundled drafter": "#1b6ca8",
        "specjax, plain decoding": "#7fb3d9",
        "llama.cpp, its best mode": "#8b93a1",
    }
    for (label, colour), rows in zip(lines.items(), zip(*loads.values(), strict=True), strict=True):
        speeds = [row["tokens_per_second"] for row in rows]
        panel.plot(
            [*loads], speeds, "o-", color=colour, label=label, lw=2.2, zorder=9 - len(panel.lines)
        )
    panel.set_xscale("log")
    panel.set_xticks([*loads], map(str, loads))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.tick_params(axis="x", which="minor", bottom=False)
    panel.set(xlabel="Requests at a time", ylabel="Tokens a second", ylim=(0, None))
    panel.set_title("SmolLM2-135M at 16 bits, served over HTTP on two CPU cores", loc="left")
    panel.legend(frameon=False, loc="lower right")
    return figure


def shared_prefixes() -> Iterator[str]:
    result, cases = stored("serving"), dict[tuple[str, int], dict[str, Json]]()
    for row in result["results"]:
        cases.setdefault((row["traffic"], row["users"]), {})[row["server"]] = row

    def their_best(rows: dict[str, Json]) -> Json:
        ttft = min(row["median_ttft"] for name, row in rows.items() if name.startswith(THEIRS))
        return _their_best(rows) | {"median_ttft": ttft}

    pairs = {case: (rows["specjax, bundled"], their_best(rows)) for case, rows in cases.items()}
    yield table(
        (
            "User turns",
            "Users",
            "Ours, tokens/s",
            "llama-server, tokens/s",
            "Our median TTFT",
            "llama-server's median TTFT",
        ),
        (
            (
                SETS.get(traffic, traffic.capitalize()),
                users,
                *(f"{row['tokens_per_second']:.0f}" for row in pair),
                *(f"{1e3 * row['median_ttft']:.0f} ms" for row in pair),
            )
            for (traffic, users), pair in pairs.items()
        ),
    )
    ours, theirs = (
        [f"{1e3 * seconds:,.0f} ms" for seconds in result["first_and_repeated_ttft"][server]]
        for server in ("specjax, bundled", "llama-server, plain")
    )
    yield (
        f"The system prompt has {result['system_tokens']} tokens. The first request's TTFT is "
        f"{ours[0]}, and {ours[1]} when it is repeated. llama-server has "
        f"{theirs[0]} and {theirs[1]}."
    )
    yield caption("serving")


def round_costs() -> Iterator[str]:
    steps = stored("round_costs")["step_ms"]
    milliseconds = (f"{own:.1f}" for own in steps.values())
    yield table(("Tokens in a forward pass", *steps), [("Milliseconds", *milliseconds)])
    yield caption("round_costs")


BLOCKS = (
    headline,
    beside_llama_cpp,
    by_kind_of_prompt,
    gguf_files,
    perplexity,
    larger_target,
    under_load,
    shared_prefixes,
    round_costs,
)
PICTURES = (speed_against_load,)
