"""Runs one stage's part of a schedule."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..comm.channels import SENDS_AHEAD, Inbox, Outbox
from ..mesh import Mesh
from ..timeline import Activity, Timeline
from .compression import CompressingSender, DecompressingReceiver, compressed_links
from .schedule import Action, Pass


class StagePass(Protocol):
    """One micro-batch's way through one stage."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of what comes from the stage before, and of the gradient that goes back to it."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Likewise, for the stage after."""

    def forward(self, activation: Tensor | None) -> Tensor:
        """The first stage is given None."""

    def input_gradient(self, output_grad: Tensor | None, defer_weight_gradients: bool) -> Tensor:
        """The last stage is given None."""

    def weight_gradients(self) -> None:
        """Computes whatever `input_gradient` left."""


class Executor:
    def __init__(self, mesh: Mesh, dtype: torch.dtype, timeline: Timeline, frozen_stages: int, compress: bool) -> None:
        """No gradient goes to the first `frozen_stages`."""
        stage = mesh.coordinate.stage
        first, last = stage == 0, stage == mesh.layout.pp - 1
        compressed = [compress and chosen for chosen in compressed_links(mesh.layout, mesh.node_of_rank)]

        def sender(peer: int) -> Outbox:
            return CompressingSender(mesh.sender(peer)) if compressed[min(stage, peer)] else mesh.sender(peer)

        def receiver(peer: int) -> Inbox:
            if compressed[min(stage, peer)]:
                return DecompressingReceiver(mesh.receiver(peer, torch.uint8), dtype)
            return mesh.receiver(peer, dtype)

        self._timeline = timeline
        self._activations_in = None if first else receiver(stage - 1)
        self._activations_out = None if last else sender(stage + 1)
        self._gradients_in = None if last else receiver(stage + 1)
        self._gradients_out = None if stage <= frozen_stages else sender(stage - 1)

    def run(self, actions: Sequence[Action], passes: Sequence[StagePass]) -> None:
        backward = (Pass.BACKWARD, Pass.INPUT_GRADIENT)
        if self._activations_in:
            self._activations_in.expect(passes[index].input_shape for kind, index in actions if kind is Pass.FORWARD)
        if self._gradients_in:
            self._gradients_in.expect(passes[index].output_shape for kind, index in actions if kind in backward)
        forward_only = all(kind is Pass.FORWARD for kind, _ in actions)
        for action in actions:
            kind, current = action.kind, passes[action.micro_batch]
            if kind is Pass.FORWARD:
                _send(self._activations_out, current.forward(self._begin(action, self._activations_in)))
            if forward_only:
                self._flush(self._activations_out, but=SENDS_AHEAD)
            if kind in backward:
                defer = kind is Pass.INPUT_GRADIENT
                _send(self._gradients_out, current.input_gradient(self._begin(action, self._gradients_in), defer))
            if kind in (Pass.BACKWARD, Pass.WEIGHT_GRADIENT):
                self._begin(action, None)
                current.weight_gradients()
        self._flush(self._activations_out)
        self._flush(self._gradients_out)

    def _begin(self, action: Action, receiver: Inbox | None) -> Tensor | None:
        """Waits for the action's input, if it has one."""
        received = None
        if receiver:
            self._timeline.switch_to(Activity.PIPELINE_WAIT, action.micro_batch)
            received = receiver.receive()
        self._timeline.switch_to(Activity[action.kind.name], action.micro_batch)
        return received

    def _flush(self, sender: Outbox | None, but: int = 0) -> None:
        if sender:
            self._timeline.switch_to(Activity.PIPELINE_WAIT)
            sender.flush(but)


def _send(sender: Outbox | None, tensor: Tensor) -> None:
    if sender:
        sender.send(tensor)
