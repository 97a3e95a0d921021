"""The prompts, models and drafters that specjax's measurements share. Each is made once."""

from pathlib import Path

from processes import BIN

from manual.bench import Bench
from specjax.settings import DEFAULT_TARGET

LARGER_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CORPUS_ROWS = range(9_100, 22_860)  # Of bundled_prompts.py: the bundled drafter's last corpus.
EXPORTED, EXPORTED_ANSWERS = "merlin", 3552


def prompts(bench: Bench, kind: str = "headline") -> str:
    """The flag that names one of headline.py's sets."""
    path = bench.work / f"{kind}.jsonl"
    if not path.exists():
        path.write_text(bench.script("headline", kind), "utf-8")
    return f"--prompts={path.name}"


def gguf(bench: Bench, matrices: str, model: str = DEFAULT_TARGET) -> str:
    """The name of a file that llama.cpp's own tool has quantised, unless it is in F16."""
    path = bench.work / f"{Path(model).name}-{matrices}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if matrices == "F16":
            bench.script("gguf_target", model, partial)
        else:
            whole = gguf(bench, "F16", model)
            bench.run(bench.llama_cpp("llama-quantize"), whole, partial, matrices)
        partial.rename(path)
    return path.name


def corpus(bench: Bench) -> str:
    """The flag that names the bundled drafter's corpus, which takes 80 minutes and 19 GB."""
    path = bench.work / "corpus.jsonl"
    if not path.exists():
        mixed = bench.script(
            "bundled_prompts", bench.data("prompts"), CORPUS_ROWS.stop, "own.jsonl"
        )
        path.write_text("".join(mixed.splitlines(keepends=True)[CORPUS_ROWS.start :]), "utf-8")
    flags = "--max_new_tokens=160", "--taps=1,8,14,20,29", "--features=cached"
    specjax(bench, "data", f"--prompts={path.name}", *flags, "--output=corpus")
    return "--data=corpus"


def exported(bench: Bench) -> str:
    """The name of a drafter for llama.cpp, which reads three of the corpus's layers."""
    name = f"{EXPORTED}.gguf"
    if not (bench.work / name).exists():
        design = "--flagfile=llama_cpp", "--taps=8,14,20", "--vocabulary=5120"
        length = f"--answers={EXPORTED_ANSWERS}", "--epochs=1", "--evaluate_every=1000"
        specjax(bench, "train", corpus(bench), *design, *length, f"--output={EXPORTED}")
        specjax(bench, "export", f"--drafter={EXPORTED}", "--format=gguf", f"--output={name}")
    return name


def specjax(bench: Bench, verb: str, *flags: object) -> str:
    return bench.run(BIN / "specjax", verb, *flags)
