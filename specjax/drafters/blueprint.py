"""What a trained drafter is, less its weights: the records that its config.json stores.

A field that has the name of a switch of `Recipe` takes that switch's value.
"""

import dataclasses
from typing import Any

import numpy as np

from specjax.drafters.heads import HeadConfig
from specjax.drafters.lookup import Mixing
from specjax.target.config import DecoderConfig


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    """See block_network.py."""

    decoder: DecoderConfig  # The shape of the drafter's own layers.
    taps: tuple[int, ...]
    drafts: int
    mask_token: int
    context: str = "concatenate"
    shifted: bool = False  # Slot k predicts the token after its position, not the one at it.
    primed: bool = False
    standardized: bool = False
    convolved: bool = False
    head: HeadConfig = HeadConfig()
    causal_windows: bool = True
    anchored_windows: bool = False  # As in speculators: one window, from the anchor, for all slots.
    rescaled: bool = False

    @property
    def slots(self) -> int:
        return self.drafts + (not self.shifted)

    @property
    def confidence(self) -> bool:
        return self.head.confidence

    def realigned(self) -> "BlockConfig | None":
        """The same slots, shifted if they were not and unshifted if they were."""
        drafts = self.slots - self.shifted
        return (
            dataclasses.replace(self, shifted=not self.shifted, drafts=drafts) if drafts else None
        )


@dataclasses.dataclass(frozen=True)
class EagleConfig:
    """See eagle.py."""

    decoder: DecoderConfig
    taps: tuple[int, ...]
    drafts: int  # How many steps training unrolls. Decoding may take more.
    joint_norm: bool = False  # One norm over all the taps...
    tap_norms: bool = False  # ...and then one for each.
    normed_residual: bool = False  # The residual is N(f), not f.
    normed_feedback: bool = False  # The next row takes N(f′), not f′.
    output_norm: bool = True  # The head reads N(f′), not f′.
    primed: bool = False
    standardized: bool = False
    rescaled: bool = False

    def realigned(self) -> BlockConfig | None:
        return None  # It has only one alignment.


@dataclasses.dataclass(frozen=True)
class MtpConfig:
    """See mtp.py. Its layer is the target's kind, so `decoder` gives only sizes."""

    decoder: DecoderConfig
    taps: tuple[int, ...]  # One past the target's last layer: its final hidden state.
    drafts: int  # How many steps training unrolls. Decoding may take more.
    layout: str

    def realigned(self) -> BlockConfig | None:
        return None  # It has only one alignment.


NetworkConfig = BlockConfig | EagleConfig | MtpConfig


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    network: NetworkConfig
    ids: np.ndarray | None = None  # [W]: the tokens of a pruned head (FR-Spec, arXiv 2502.14856).
    budget: int = 8
    lookup: bool = False
    branches: int = 0  # Unless 0, it drafts trees of this width.
    own_head: bool = False  # It has an lm_head, and does not use the target's.
    own_embedding: bool = False
    int8: bool = False  # The CPU kernels run it with weights rounded to int8.
    mixing: Mixing = dataclasses.field(default_factory=Mixing)  # With lookup.

    def with_network(self, **changes: Any) -> "Blueprint":
        return dataclasses.replace(self, network=dataclasses.replace(self.network, **changes))
