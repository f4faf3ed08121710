"""Runs one stage's part of a schedule."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .channels import SENDS_AHEAD, Receiver, Sender
from .mesh import Mesh
from .schedule import Action, Kind


class StagePass(Protocol):
    """One micro-batch's way through one stage."""

    @property
    def boundary_shape(self) -> tuple[int, ...]:
        """The shape of what crosses between stages, in either direction."""

    def forward(self, activation: Tensor | None) -> Tensor:
        """The first stage is given None."""

    def input_gradient(self, output_grad: Tensor | None, defer_weight_gradients: bool) -> Tensor:
        """The last stage is given None."""

    def weight_gradients(self) -> None:
        """Computes whatever `input_gradient` left."""


class Executor:
    def __init__(self, mesh: Mesh, dtype: torch.dtype, frozen_stages: int = 0) -> None:
        """No gradient goes to the first `frozen_stages`."""
        stage, device = mesh.holder.stage, mesh.device
        first, last = stage == 0, stage == mesh.layout.pp - 1
        self._activations_in = None if first else Receiver(mesh.downstream, stage - 1, dtype, device)
        self._activations_out = None if last else Sender(mesh.downstream, stage + 1, device)
        self._gradients_in = None if last else Receiver(mesh.upstream, stage + 1, dtype, device)
        self._gradients_out = None if stage <= frozen_stages else Sender(mesh.upstream, stage - 1, device)

    def run(self, actions: Sequence[Action], passes: Sequence[StagePass]) -> None:
        for receiver, kinds in (
            (self._activations_in, {Kind.FORWARD}),
            (self._gradients_in, {Kind.BACKWARD, Kind.INPUT_GRADIENT}),
        ):
            if receiver:
                receiver.expect(passes[index].boundary_shape for kind, index in actions if kind in kinds)
        forward_only = all(kind is Kind.FORWARD for kind, _ in actions)
        for kind, index in actions:
            current = passes[index]
            if kind is Kind.FORWARD:
                _send(self._activations_out, current.forward(_receive(self._activations_in)))
            if forward_only and self._activations_out:
                self._activations_out.flush(but=SENDS_AHEAD)
            if kind in (Kind.BACKWARD, Kind.INPUT_GRADIENT):
                defer = kind is Kind.INPUT_GRADIENT
                _send(self._gradients_out, current.input_gradient(_receive(self._gradients_in), defer))
            if kind in (Kind.BACKWARD, Kind.WEIGHT_GRADIENT):
                current.weight_gradients()
        for sender in filter(None, (self._activations_out, self._gradients_out)):
            sender.flush()


def _receive(receiver: Receiver | None) -> Tensor | None:
    return receiver.receive() if receiver else None


def _send(sender: Sender | None, tensor: Tensor) -> None:
    if sender:
        sender.send(tensor)
