"""Our perplexity on a GGUF file beside llama.cpp's, scored as `llama-perplexity` scores it.

python benchmarks/perplexity.py --llama_perplexity=PATH --text=LICENSE --files=A.gguf,B.gguf
"""

import dataclasses
import re
import subprocess
from pathlib import Path

import numpy as np
import scipy.special
from reporting import Reported, report
from specjax_launch import cli

import specjax
from specjax.checks.ties import answer_logits
from specjax.io.options import required

CONTEXT, CHUNKS = 512, 4  # The second half of each chunk is scored.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    llama_perplexity: str = required("Its executable.")
    text: str = required("A file of at least 2,048 tokens.")
    files: tuple[str, ...] = required("GGUF files.")


def ours(file: str, text: str) -> float:
    target, surprises = specjax.load_target(file), []
    tokens = target.chat.tokenize(text)[: CHUNKS * CONTEXT]
    for chunk in np.reshape(tokens, (CHUNKS, CONTEXT)).tolist():
        prompt, answer = chunk[: CONTEXT // 2 + 1], chunk[CONTEXT // 2 + 1 :]
        for logits, scored, count in answer_logits(target, prompt, answer):
            logs = scipy.special.log_softmax(np.asarray(logits), -1)
            surprises += list(-logs[np.arange(count), scored[:count]])
    return float(np.exp(np.mean(surprises)))


def theirs(executable: str, file: str, text: str) -> float:
    command = [executable, "--offline", "-m", file, "-f", text, "-c", CONTEXT, "--chunks", CHUNKS]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])


def main(options: Options) -> None:
    text, rows = Path(options.text).read_text("utf-8"), []
    for file in options.files:
        other = theirs(options.llama_perplexity, file, options.text)
        rows.append({"file": Path(file).name, "ours": ours(file, text), "llama.cpp": other})
    report(options, "perplexity", {"results": rows})


if __name__ == "__main__":
    cli.script(Options, main)
