"""The prompts, models and drafters that specjax's measurements share. Each is made once."""

from pathlib import Path

from processes import BIN

from manual.bench import Bench
from specjax.settings import DEFAULT_TARGET

LARGER_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CORPUS_ROWS = range(9_100, 12_750)  # Of bundled_prompts.py: some of the bundled drafter's corpus.
STUDY_PROMPTS = 14_250  # Enough for `study_scaling`, though a few are dropped.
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


def _answered(bench: Bench, name: str, rows: range, tokens: int, *written: str) -> str:
    """The flag that names a corpus of the answers to those `rows` of bundled_prompts.py."""
    path = bench.work / f"{name}.jsonl"
    if not path.exists():
        mixed = bench.script("bundled_prompts", bench.data("prompts"), rows.stop, *written)
        path.write_text("".join(mixed.splitlines(keepends=True)[rows.start :]), "utf-8")
    flags = f"--max_new_tokens={tokens}", "--taps=1,8,14,20,29", "--features=cached"
    specjax(bench, "data", f"--prompts={path.name}", *flags, f"--output={name}")
    return f"--data={name}"


def study_corpus(bench: Bench) -> str:
    """It takes 30 to 60 minutes and 15 GB."""
    return _answered(bench, "study_corpus", range(STUDY_PROMPTS), 96)


def exported(bench: Bench) -> str:
    """The name of a drafter for llama.cpp, which reads three of the corpus's layers."""
    name = f"{EXPORTED}.gguf"
    if not (bench.work / name).exists():
        design = "--flagfile=llama_cpp", "--taps=8,14,20", "--vocabulary=5120"
        length = f"--answers={EXPORTED_ANSWERS}", "--epochs=1", "--evaluate_every=1000"
        corpus = _answered(bench, "corpus", CORPUS_ROWS, 160, "own.jsonl")
        specjax(bench, "train", corpus, *design, *length, f"--output={EXPORTED}")
        specjax(bench, "export", f"--drafter={EXPORTED}", "--format=gguf", f"--output={name}")
    return name


def specjax(bench: Bench, verb: str, *flags: object) -> str:
    return bench.run(BIN / "specjax", verb, *flags)
