"""What a run trains: all of the model, some of its tensors, or LoRA's matrices beside them."""

from dataclasses import dataclass

from ..parallel.tensor.quantised import Quantisation

DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # after a module's path, as PEFT names them


@dataclass(frozen=True)
class Lora:
    modules: frozenset[str]  # whole paths
    rank: int
    scale: float
    dropout: float = 0.0


@dataclass(frozen=True)
class Tuning:
    own_tensors: frozenset[str] | None = None  # those of the model that train; None for all
    lora: Lora | None = None
    unties: bool = False  # PEFT trains a copy of the embedding or of the head, which the other then does not follow
    quantisation: Quantisation | None = None  # of the layers' matrices, which must then be frozen

    def trains(self, name: str) -> bool:
        return self.own_tensors is None or name in self.own_tensors or is_lora(name)


FULL = Tuning()


def is_lora(name: str) -> bool:
    return name.endswith((DOWN, UP))
