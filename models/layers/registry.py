"""The kinds of layer. A layer is a token mixer and then a feed-forward block."""

from .attention.block import Attention
from .block import BlockKind
from .deltanet import DeltaNet
from .mlp import Mlp
from .moe.block import Mixture

MIXERS: dict[str, type[BlockKind]] = {  # by the `layer_types` of config.json
    "full_attention": Attention,
    "sliding_attention": Attention,
    "linear_attention": DeltaNet,
}
FEED_FORWARDS: dict[str, type[BlockKind]] = {  # by a family's `feed_forward`
    "dense": Mlp,
    "experts": Mixture,
}
