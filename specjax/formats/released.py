"""Released block drafters: z-lab's DFlash layout, and DFlare's, which DCore shares.

Both hold the backbone alone, under the tensor names that we use, and count taps as we do.
"""

from specjax.drafters.backbone import BlockConfig
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.settings import Context
from specjax.target.config import parse_config

_CONTEXTS: dict[str, Context] = {
    "DFlashDraftModel": "concatenate",
    "DFlareDraftModel": "mixture",
    "QwenDFlareDraftModel": "mixture",
}
_KEYS = ("block_size", "mask_token_id", "target_layer_ids")


def parse_released(document: Json, where: str) -> tuple[BlockConfig, int]:
    """The drafter's shape, and the depth of the target that it was made for."""
    architecture = next(iter(document.get("architectures") or []), None)
    layout = "speculators" if "speculators_model_type" in document else architecture
    require(
        layout in _CONTEXTS,
        f"{where} is not a drafter that we read: its layout is {layout}. Give an --output of "
        "`specjax train`, or a DFlash or DFlare checkpoint in z-lab's layout.",
    )
    own = document.get("dflash_config") or {}
    unknown = [key for key in own if key not in _KEYS]
    require(not unknown, f"{where}: dflash_config's {', '.join(unknown)} are not supported.")
    require(
        "sliding_attention" not in (document.get("layer_types") or []),
        f"{where}: sliding_attention in a drafter's layer_types is not supported.",
    )
    shape = parse_config(document | {"architectures": None}, where)
    size, mask, taps = (own.get(key, document.get(key)) for key in _KEYS)
    depth = document["num_target_layers"]
    require(
        size > 1 and 0 <= mask < shape.vocabulary and all(0 <= tap < depth for tap in taps),
        f"{where}: one of {', '.join(_KEYS)} is out of range.",
    )
    # These were trained on transformers' hidden states, the last of which follows the final norm.
    taps = tuple(depth if tap == depth - 1 else tap for tap in taps)
    return BlockConfig(shape, taps, size - 1, mask, _CONTEXTS[str(layout)]), depth
