"""What llama.cpp and Ollama need beside a drafter's GGUF file: the target's, and a Modelfile."""

from pathlib import Path

from specjax.formats.gguf_file import IN_A_FOLDER, read_metadata
from specjax.formats.gguf_keys import ARCHITECTURE
from specjax.io.errors import require
from specjax.io.files import local_path, write_text
from specjax.target.card import ModelCard

MODELFILE = "Modelfile"
UNKNOWN_TARGET = "TARGET.gguf"
_MARK = "# Written by specjax export, which replaces this file.\n"


def served_target(given: str | None, target: ModelCard) -> str:
    """The path of --gguf_target, if that has the target's sizes."""
    if given is None:
        return str(target.gguf or UNKNOWN_TARGET)
    path = local_path(given).resolve()
    require(path.is_file(), f"--gguf_target={given} is no file. Give the target's GGUF file.")
    keys, own = read_metadata(path), target.identity
    width, blocks, heads = (
        keys.get(f"{keys[ARCHITECTURE]}.{key}", 0)
        for key in ("embedding_length", "block_count", "nextn_predict_layers")
    )
    require(
        (width, blocks - heads) == (own.width, own.layers),
        f"--gguf_target={given} is another model than {own.name}: it has {blocks - heads} layers "
        f"of width {width}, not {own.layers} of {own.width}.",
    )
    return str(path)


def write_modelfile(folder: Path, target: str, drafts: int) -> None:
    lines = (f'FROM "{target}"', f"DRAFT ./{IN_A_FOLDER}", f"PARAMETER draft_num_predict {drafts}")
    write_text(folder / MODELFILE, _MARK + "".join(f"{line}\n" for line in lines))


def wrote_modelfile(folder: Path) -> bool:
    path = folder / MODELFILE
    return path.is_file() and path.read_bytes().startswith(_MARK.encode())
