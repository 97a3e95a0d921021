"""The public test sets, with the study's prompt wording, by pinned revision and digest.

The files are those of github.com/deepseek-ai/DeepSpec and, for Alpaca, github.com/SafeAILab/EAGLE.
Each set keeps its own licence; Alpaca and AIME25 are for non-commercial use.
"""

import os
from pathlib import Path

from specjax.io.downloads import check_digest, download
from specjax.io.errors import UserError
from specjax.io.files import cache_folder

_HOST = "https://raw.githubusercontent.com"
_DEEPSPEC = "deepseek-ai/DeepSpec/afdfa7c9382a3341a3e6f17756dd816da79f132c/eval_datasets"
_ALPACA = (
    "SafeAILab/EAGLE/cb7e0841fe0c206c6ed74a197ad5e2a1f13f5a2b/eagle/data/alpaca/question.jsonl"
)

EXAMPLES = "examples"  # The name of the model-written prompts that ship with the package.
BENCHMARKS = {
    "aime25": "b8835996839caa1d982c5bb9ecaeca636424f0b8ed9f33a40b084feb1c1766d0",
    "alpaca": "8ad3e5a7fc61b88d8e25edb81a52a2ce00a04494d5694c122cb11a5cc26a00df",
    "arena-hard-v2": "e5fcce94ffb1a2ef2082b5c63ac36608f2b7faf00da13ecb94ce2adc649b7b91",
    "gsm8k": "63330a20a17f416fdfca978ebcd5124f8da5546affb3a079b65a6e8daf42b41f",
    "humaneval": "7aaed6a3987007ecee4851ee4572fde214aa2a36ae83fa21be9c5f443aa71675",
    "livecodebench": "40ed536492f331ac27b3b68506072366ca1d3a304b92c31d822574e778c87318",
    "math500": "4f530d9d3126dca41c12a96e78ec0dd460b7202052ba86101c4da159cea33aac",
    "mbpp": "019b981f7122e39ce58866cf93f4206511c72532cb537bbaf298753a0f128ba7",
    "mt-bench": "df05defbcea350dff39f7d2996a7cba8a029e6e06069dfcdab11ceb998d743b0",
    "swe-bench": "fb8f2e01529b5093b193797e449522a0fd6d51f61be0885a30a622fb23564ba8",
}


def fetch(name: str, folder: str | None = None) -> Path:
    """The benchmark's file: from `folder`, from $REFERENCE_DATA/benchmarks, or downloaded."""
    if folder is None and os.environ.get("REFERENCE_DATA"):
        folder = f"{os.environ['REFERENCE_DATA']}/benchmarks"
    if folder is None:
        url = f"{_HOST}/{_ALPACA if name == 'alpaca' else f'{_DEEPSPEC}/{name}.jsonl'}"
        remedy = f"Check the network, or give a --benchmark_folder that holds {name}.jsonl."
        return download(url, BENCHMARKS[name], cache_folder("benchmarks") / f"{name}.jsonl", remedy)
    for suffix in (".jsonl", ".jsonl.gz"):
        if (path := Path(folder).expanduser() / f"{name}{suffix}").exists():
            check_digest(path, BENCHMARKS[name], path)
            return path
    raise UserError(f"{folder} has no {name}.jsonl or {name}.jsonl.gz. Check --benchmark_folder.")
