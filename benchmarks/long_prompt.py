"""The peak memory of a whole process that loads the target and answers one long prompt.

python benchmarks/long_prompt.py --output=long_prompt.json
"""

import dataclasses
import json
import resource
import sys

from specjax_launch import flags
from specjax_launch.specjax_verbs.common import Common

import specjax
from specjax.data.prompts import EXAMPLES, read_prompts
from specjax.decode.generation import to_tokens
from specjax.io.documents import Format
from specjax.io.options import option


@dataclasses.dataclass(frozen=True)
class Options:
    common: Common
    drafter: str = option("bundled", "The drafter to decode with.")
    tokens: int = option(8000, "The prompt's length.")
    max_new_tokens: int = option(64, "The longest answer.")
    output: str | None = option(None, "Also write the result to this JSON file.")


def main(options: Options) -> None:
    target = options.common.load_target()
    drafter = specjax.load_drafter(options.drafter, target)
    text = [t for row in read_prompts(EXAMPLES) for t in to_tokens(row.messages, target, False)]
    prompt = (text * (options.tokens // len(text) + 1))[-options.tokens :]
    answer = specjax.generate(target, drafter, prompt, max_new_tokens=options.max_new_tokens)
    unit = 1 if sys.platform == "darwin" else 1024
    result = {
        "drafter": options.drafter,
        "prompt_tokens": len(prompt),
        "new_tokens": len(answer.token_ids),
        "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9,
        **target.provenance(),
    }
    print(json.dumps(result, indent=1))
    if options.output:
        Format("specjax-long-prompt", 1).write(options.output, result)


if __name__ == "__main__":
    main(flags.parse(Options, sys.argv[1:]))
