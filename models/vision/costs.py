"""What the vision tower computes, moves and keeps for one token of a medium, which is several patches."""

from dataclasses import dataclass

from ..config.vision import COLOURS, PROJECTOR, Vision
from .shard import TowerShard

# Values that a block's unfused operations read or write, for each of a patch's hidden values and of its MLP's.
HIDDEN_TRAFFIC, MLP_TRAFFIC = 62, 7
RMS_NORM_TRAFFIC = 32  # more than for a fused LayerNorm


@dataclass(frozen=True)
class TowerCosts:
    vision: Vision
    block_weights: int  # that a token is multiplied by
    projector_weights: int
    trains: bool
    blocks_train: bool

    @classmethod
    def of(cls, vision: Vision, shard: TowerShard) -> "TowerCosts":
        matrices = {each.pieces[0].name: each.size for each in shard.parameters() if len(each.shape) > 1}
        projector = sum(size for name, size in matrices.items() if name.startswith(PROJECTOR))
        blocks = (sum(matrices.values()) - projector) * vision.patches_per_token
        return cls(vision, blocks, projector, shard.trains, shard.blocks_train)

    def attention_flops(self, frame_tokens: float) -> float:
        """Forward, in a frame of so many tokens."""
        vision = self.vision
        whole = sum(index in vision.fullatt_block_indexes or not vision.is_windowed for index in range(vision.depth))
        window = min(frame_tokens, (vision.window_size // vision.token_side) ** 2)
        seen = whole * frame_tokens + (vision.depth - whole) * window
        return 4 * vision.hidden_size * vision.patches_per_token**2 * seen

    def flops(self, frame_tokens: int) -> int:
        """Of training, with nothing recomputed."""
        blocks = 2 * self.block_weights + round(self.attention_flops(frame_tokens))
        return blocks * (3 if self.blocks_train else 1) + 2 * self.projector_weights * (3 if self.trains else 1)

    @property
    def moved(self) -> int:
        """Values, forward."""
        vision = self.vision
        hidden = (HIDDEN_TRAFFIC + RMS_NORM_TRAFFIC * vision.is_windowed) * vision.hidden_size
        return vision.depth * vision.patches_per_token * (hidden + MLP_TRAFFIC * vision.intermediate_size)

    @property
    def pixels(self) -> int:
        return COLOURS * self.vision.temporal_patch_size * self.vision.token_side**2

    @property
    def saved(self) -> int:
        """Values, until the backward pass: each block's input, and all of the projector's."""
        vision = self.vision
        merged = vision.patches_per_token * vision.hidden_size
        blocks = (vision.depth + 1 + 4 * vision.is_windowed) * merged + self.pixels
        return (3 * merged + vision.out_hidden_size) * self.trains + blocks * self.blocks_train

    @property
    def working(self) -> int:
        """Values, within one block."""
        vision = self.vision
        patch = (6 * vision.hidden_size + 3 * vision.intermediate_size) * (2.5 if self.blocks_train else 1)
        return round(vision.patches_per_token * patch)
