"""Notices a run that goes on and learns nothing, or little. `loss_scale.py` watches for steps that are not finite."""

from collections.abc import Sequence

from ...errors import UserError
from ...parallel.timeline import Activity, Span
from ..engine.engine import StepResult

FATAL_ZERO_STREAK = 5
SLOW_DECODING_SHARE = 0.2  # of a step
SLOW_DECODING_STREAK = 3
SOLVED_LOSS = 1e-3  # below it a gradient may be 0 with good reason: no label, a hinge that is met, or underflow


class SlowDecoding:
    _streak = 0

    def check(self, spans: Sequence[Span]) -> list[str]:
        """They are this rank's, of one step. It warns once."""
        share = sum(span.seconds for span in spans if span.kind is Activity.DATA) / spans[-1].end
        self._streak = self._streak + 1 if share > SLOW_DECODING_SHARE or self._streak >= SLOW_DECODING_STREAK else 0
        if self._streak != SLOW_DECODING_STREAK:
            return []
        return [
            f"Warning: {share:.0%} of this step was spent waiting for media to be decoded. Give the job more cores, "
            "raise `dataloader_num_workers`, or store the videos at a lower resolution or frame rate."
        ]


class ZeroGradients:
    _streak = 0

    def check(self, result: StepResult) -> None:
        if result.grad_norm != 0:
            self._streak = 0
        elif result.loss > SOLVED_LOSS:
            self._streak += 1
        if self._streak == FATAL_ZERO_STREAK:
            raise UserError(
                f"The gradient was 0 for {FATAL_ZERO_STREAK} steps in a row, at a loss of {result.loss:.4g}, so "
                "nothing is learned. The weights or the adapter may be all zeros, as after a ZeRO-3 save that "
                "did not gather them: check that the model answers in transformers. With `fp16`, try `bf16`."
            )
