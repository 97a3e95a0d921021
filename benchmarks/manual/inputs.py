"""The prompts, models and drafters that specjax's measurements share. Each is made once."""

from pathlib import Path

from processes import BIN

from manual.bench import Bench
from specjax.settings import DEFAULT_TARGET

LARGER_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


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


def specjax(bench: Bench, verb: str, *flags: object) -> str:
    return bench.run(BIN / "specjax", verb, *flags)
