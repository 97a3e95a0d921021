"""The files of a corpus's folder. Imports no JAX."""

from specjax.io.documents import Format

FORMAT = Format("specjax-corpus", 1)
MANIFEST = "corpus.json"
SHARDS = "answers-*.safetensors"
JOURNAL = "unfinished.jsonl"  # Answers as they arrive, until `data` finishes.
WRITTEN = "written_prompts.jsonl"  # By the target itself.
LEDGER = "dropped.csv"
