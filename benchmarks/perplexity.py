"""Our perplexity on a GGUF file beside llama.cpp's, scored as `llama-perplexity` scores it.

python benchmarks/perplexity.py PATH/TO/llama-perplexity TEXT.txt FILE.gguf...
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.special
from tables import print_header, print_row

import specjax
from specjax.checks.ties import answer_logits

CONTEXT, CHUNKS = 512, 4  # The second half of each chunk is scored.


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


def main(executable: str, text: str, *files: str) -> None:
    print_header("File", "Ours", "llama.cpp's", "Difference")
    for file in files:
        own, other = ours(file, Path(text).read_text("utf-8")), theirs(executable, file, text)
        print_row(Path(file).name, f"{own:.3f}", f"{other:.3f}", f"{own / other - 1:+.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
