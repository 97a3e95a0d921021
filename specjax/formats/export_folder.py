"""An export's --output, in which nothing but an earlier export is ever replaced."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from pathlib import Path

from specjax.formats import gguf_file, llama_cpp
from specjax.formats.mtp import names_head
from specjax.formats.serving import CALIBRATION
from specjax.formats.stored import find_config, is_export
from specjax.formats.weight_files import PICKLES
from specjax.io.errors import UserError, require
from specjax.io.files import exclusive, spare_inputs, spare_others
from specjax.target.checkpoint import INDEX, weight_files

CONFIG = "config.json"


def names_file(output: Path) -> bool:
    return output.suffix == gguf_file.SUFFIX and not output.is_dir()


def require_free(output: Path, drafter: str, is_gguf: bool) -> None:
    """Weights under any name count: an engine would load them beside ours."""
    source = drafter.partition(":")[2] if names_head(drafter) else find_config(drafter)
    if is_gguf and names_file(output):
        spare_inputs(output, drafter=source)
        spare_others(output.parent, glob.escape(output.name), ours=is_export(output))
        return
    require(not output.is_file(), f"--output={output} is a file. Give a folder.")
    packed = output / gguf_file.IN_A_FOLDER
    spare_inputs(output / CONFIG, packed, drafter=source)
    ours = is_export(output / CONFIG)
    spare_others(output, CONFIG, CALIBRATION, "*.safetensors", PICKLES, ours=ours)
    spare_others(output, packed.name, ours=not is_gguf or is_export(packed))


def exported_files(folder: Path) -> Iterator[Path]:
    """Its weights and what describes them, last of all the file that marks them as ours."""
    if llama_cpp.wrote_modelfile(folder):
        yield folder / llama_cpp.MODELFILE
    if is_export(folder / gguf_file.IN_A_FOLDER):
        yield folder / gguf_file.IN_A_FOLDER
    if is_export(folder / CONFIG):
        with contextlib.suppress(UserError):
            yield from weight_files(folder)
        yield from (folder / INDEX, folder / CALIBRATION, folder / CONFIG)


@contextlib.contextmanager
def replacing_export(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder. If the block finishes, its files take an earlier export's place."""
    with exclusive(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield Path(scratch)
        files, earlier = list(Path(scratch).iterdir()), list(exported_files(folder))
        # An MTP head's export is a whole model, whose other files an earlier one had too.
        is_model = folder / INDEX in earlier and (folder / INDEX).exists()
        others = (file.name for file in files if folder / file.name not in earlier)
        spare_others(folder, *others, ours=is_model)
        for file in earlier:
            file.unlink(missing_ok=True)
        for file in sorted(files, key=lambda file: file.name != CONFIG):  # It marks them as ours.
            file.replace(folder / file.name)
