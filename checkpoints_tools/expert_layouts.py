"""The three ways in which files hold a projection of the experts. Everywhere else it is one matrix, a stack of theirs.

separate     a matrix for each expert: `<e>.gate_proj.weight` and `<e>.up_proj.weight`, or `<e>.down_proj.weight`
fused        `gate_up_proj` or `down_proj`, as `[experts, out, in]`
transposed   the same names, as `[experts, in, out]`
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..errors import UserError
from ..models.architecture import Architecture
from ..models.config.families import EXPERTS_DOWN, EXPERTS_GATE_UP
from ..models.shards import stacked_tensors, tensor_shapes
from ..parallel.shards import Piece
from .weights import SourceTensor, Stack, misfit


class Place(NamedTuple):
    """Where a file has some of a tensor."""

    part: Piece
    stored: Piece
    transposed: bool = False

    def as_part(self, stored_value: Tensor) -> Tensor:
        return stored_value[0].T if self.transposed else stored_value.reshape(self.part.shape)


def places(tensor: SourceTensor, name: str, piece: Piece) -> Iterator[Place]:
    """Of a piece of any tensor. `name` is one of its `names`."""
    if (stack := tensor.stack) is None:
        yield Place(piece, Piece(name, piece.whole_shape, piece.box))
        return
    per_expert = len(_separate_modules(name)) if stack.layout == "separate" else 1
    height, width = tensor.shape[0] // (stack.experts * per_expert), tensor.shape[1]
    for number, part, rows in piece.matrices(height):
        expert, columns = range(number, number + 1), part.box[1]
        if stack.layout == "separate":
            stored = Piece(_separate_name(name, number), (height, width), (rows, columns))
        elif stack.layout == "fused":
            stored = Piece(name, (stack.experts, height, width), (expert, rows, columns))
        else:
            stored = Piece(name, (stack.experts, width, height), (expert, columns, rows))
        yield Place(part, stored, stack.layout == "transposed")


def stored_shapes(tensor: SourceTensor) -> dict[str, tuple[int, ...]]:
    """By the names in the files."""
    found = (place.stored for name in tensor.names for place in places(tensor, name, Piece.of(name, tensor.shape)))
    return {stored.name: stored.whole_shape for stored in found}


def stack_experts(tensors: dict[str, SourceTensor], architecture: Architecture, folder: Path) -> None:
    """Replaces what the files have by the model's stacks. The names and shapes tell the layout, layer by layer."""
    stacks = stacked_tensors(architecture)
    shapes = tensor_shapes(architecture) if stacks else {}
    layouts = {name: _layouts(tensors, name, shapes[name], experts, folder) for name, experts in stacks.items()}
    for name, fitting in layouts.items():
        # Only one of a layer's two can be square.
        siblings = (name.replace(EXPERTS_GATE_UP, EXPERTS_DOWN), name.replace(EXPERTS_DOWN, EXPERTS_GATE_UP))
        stack = max(fitting, key=lambda stack: sum(stack in layouts[sibling] for sibling in siblings))
        if stack.layout == "separate":
            tensors[name] = _joined(tensors, name, shapes[name], stack, folder)
        else:
            tensors[name] = SourceTensor(shapes[name], tensors[name].dtype, tensors[name].names, stack)


def _layouts(
    tensors: dict[str, SourceTensor], name: str, shape: tuple[int, ...], experts: int, folder: Path
) -> list[Stack]:
    if name not in tensors:
        return [Stack("separate", experts)]
    if (first := _separate_name(name, 0)) in tensors:
        raise UserError(f"{folder} has both {name} and {first}: it mixes two saves. Download the model again.")
    height, width = shape[0] // experts, shape[1]
    shapes = {Stack("fused", experts): (experts, height, width), Stack("transposed", experts): (experts, width, height)}
    if fitting := [stack for stack, its in shapes.items() if its == tensors[name].shape]:
        return fitting
    raise misfit(folder, name, tensors[name].shape, (experts, height, width))


def _joined(
    tensors: dict[str, SourceTensor], name: str, shape: tuple[int, ...], stack: Stack, folder: Path
) -> SourceTensor:
    """It takes the experts' own out of `tensors`."""
    found = set()
    for own, own_shape in stored_shapes(SourceTensor(shape, "", (name,), stack)).items():
        if (matrix := tensors.pop(own, None)) is None:
            raise UserError(f"The weights in {folder} lack {own}, and have no {name}. Download the model again.")
        if matrix.shape != own_shape:
            raise misfit(folder, own, matrix.shape, own_shape)
        module = matrix.names[0].rsplit(".", 3)[0]  # as the files spell it
        found.add(SourceTensor(shape, matrix.dtype, (f"{module}.{name.rpartition('.')[2]}",), stack))
    if len(found) > 1:
        raise UserError(f"The experts of {name} in {folder} differ in type or prefix. Download the model again.")
    return found.pop()


def _separate_modules(name: str) -> tuple[str, ...]:
    return ("gate_proj", "up_proj") if name.endswith(EXPERTS_GATE_UP) else ("down_proj",)


def _separate_name(name: str, number: int) -> str:
    """Of a stack's matrix."""
    expert, index = divmod(number, len(_separate_modules(name)))
    return f"{name.rpartition('.')[0]}.{expert}.{_separate_modules(name)[index]}.weight"
