"""An export's model card, and its upload to the Hugging Face Hub."""

import html
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx2
import huggingface_hub

from specjax.formats.serving import notice
from specjax.formats.stored import StoredDrafter
from specjax.io.errors import UserError
from specjax.io.files import write_text
from specjax.target.card import ModelCard

_MARK = "<!-- specjax export replaces this file, unless you remove this line. -->"


def _text(value: object) -> str:
    """As code, in which neither Markdown nor HTML means anything."""
    escaped = html.escape(" ".join(str(value).split()))
    return (
        "<code>" + "".join(f"&#{ord(c)};" if c in "\\`*_[]|~$" else c for c in escaped) + "</code>"
    )


def _training(stored: StoredDrafter) -> Iterator[tuple[str, str]]:
    record = stored.document.get("training") or {}
    if not {"corpus_answers", "corpus_answer_tokens", "step", "acceptance_length"} <= {*record}:
        yield (
            "Training",
            "Not recorded: this is a conversion of a drafter that was trained elsewhere",
        )
        return
    start = f"from {_text(record['init'])}" if record.get("init") else "from random weights"
    yield "Training", f"{_text(record.get('recipe'))}, {record['step']:,} steps {start}"
    yield (
        "Data",
        f"{record['corpus_answers']:,} answers of {record['corpus_answer_tokens']:,} tokens",
    )
    yield (
        "Acceptance length",
        f"{record['acceptance_length']:.2f} at a budget of {stored.blueprint.budget}, before the "
        "export: greedy, on held-out answers of that corpus, which also chose the checkpoint",
    )


def card_text(
    stored: StoredDrafter, target: ModelCard, method: str, layout: str, drafts: int
) -> str:
    """It has no path of this machine, and none of the corpus's text."""
    name, is_on_hub = target.identity.name, not Path(target.adapter or target.origin).is_absolute()
    header = huggingface_hub.ModelCardData(
        base_model=name if is_on_hub else None, tags=["speculative-decoding", "specjax", method]
    )
    rows = [
        ("Target", _text(name)),
        ("Layout", f"{layout}, served as {method} with {drafts} drafts a round"),
        *_training(stored),
    ]
    lines = [
        *("---", header.to_yaml(), "---", _MARK, "", f"# A drafter for {_text(name)}", ""),
        "It drafts for that model in speculative decoding. On traffic unlike its data, fewer of "
        "its drafts will be accepted.",
        *("", "| | |", "|---|---|", *(f"| {label} | {value} |" for label, value in rows)),
    ]
    return "\n".join(lines) + "\n"


def card_path(output: Path) -> Path:
    return output / "README.md" if output.is_dir() else output.with_name(output.name + ".md")


def write_card(output: Path, text: str) -> None:
    """A README without our mark is the user's own."""
    path = card_path(output)
    if path.exists() and not (path.is_file() and _MARK.encode() in path.read_bytes()):
        notice(f"{path} is not ours, so it stays, and no model card is written.")
    else:
        write_text(path, text)


def push(repository: str, files: Sequence[Path], card: str, public: bool) -> str:
    """Adds these files in one commit, and gives its address. A README that is there stays."""
    api, add = huggingface_hub.HfApi(), huggingface_hub.CommitOperationAdd
    try:
        name = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        operations = [add(file.name, file) for file in files]
        if not api.file_exists(name, "README.md") or _MARK in _readme(api, name):
            operations.append(add("README.md", card.encode()))
        return api.create_commit(name, operations, commit_message="Add the drafter").commit_url
    except (httpx2.HTTPError, OSError, ValueError) as fault:
        raise UserError(
            f"The export is written, but could not be pushed to {repository}: {fault}\nCheck the "
            "name, and log in with `hf auth login` or HF_TOKEN."
        ) from fault


def _readme(api: huggingface_hub.HfApi, name: str) -> str:
    return Path(api.hf_hub_download(name, "README.md")).read_text("utf-8", "replace")
