"""A run's side of checkpoints: when one is due, and what goes into it."""

import torch

from ..checkpoints_tools.hf_writer import with_dtype
from ..checkpoints_tools.weights import KINDS
from .display import Display
from .output import export_bytes
from .report import STATE_FILE, Report
from .save_points import check_room, save_steps
from .saved_state import DataIdentity, SavedState
from .saver import Contents, Saver
from .settings import Settings
from .start import Run
from .world import World


class Checkpointing:
    """All ranks build it, and call its methods, together."""

    def __init__(self, settings: Settings, world: World, run: Run, display: Display) -> None:
        self._settings, self._run, self._display = settings, run, display
        self._attempt = 1 + max((save.first.attempt for save in run.earlier_saves), default=0)
        # The config of a model that is trained from scratch describes no weights yet.
        companions = run.model.companions
        self._companions = with_dtype(companions, settings.dtype) if settings.train_from_scratch else companions

        only_model = settings.save_only_model
        held = run.engine.rounded_weights() if only_model else run.engine.state(KINDS, each_once=True)
        dtype = settings.dtype if only_model else torch.float32
        whole = [save.age for save in run.earlier_saves if not save.lacking]
        contents = Contents(run.model.architecture.family, run.source_tensors, dtype, held)
        self._saver = Saver(world, run.output, contents, whole, settings.checkpoints_kept)

        steps = save_steps(settings, len(run.learning_rates), run.order.steps_per_epoch)
        self._due = {step for step in steps if step > run.history.whole_run.steps}
        if self._due:
            sizes = sum(value.nbytes for _, _, value in held), export_bytes(settings, run.model)
            possible, warnings = check_room(settings, run.output, world.control, *sizes, len(self._due), len(whole))
            display.say(*warnings)
            self._due = self._due if possible else set()

    def after_step(self, report: Report) -> None:
        step, engine = report.step, self._run.engine
        self._display.say(*self._saver.finish(wait=step in self._due))
        if step not in self._due:
            return
        if engine.loss_scale.diverging:
            self._display.say(f"Step {step} is not finite, so it is not saved: it could displace a sound checkpoint.")
            return
        state = SavedState(
            attempt=self._attempt,
            step=step,
            updates=engine.optimizer.updates,
            loss_scale=engine.loss_scale,
            order=self._run.order,
            data=DataIdentity.of(self._run.examples),
            history=report.history,
            job=self._settings.model_dump(mode="json"),
        )
        self._saver.save(state, {**self._companions, STATE_FILE: report.state_file()})

    def wait(self) -> None:
        self._display.say(*self._saver.finish(wait=True))
