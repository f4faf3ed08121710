"""A whole run on one rank: start, train, export."""

import os
import time
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from ..checkpoints_tools.hf_writer import write_hf_folder
from ..errors import UserError
from ..models.costs import example_flops
from .display import Display
from .objective import NextTokenLoss
from .peak import peak_flops
from .report import Report, StepRecord
from .settings import Settings
from .start import Run, start
from .world import World, join_world


def train(settings: Settings, notices: Sequence[str]) -> None:
    world = join_world(settings.use_cpu, settings.ddp_timeout)
    display = Display(visible=world.local_rank == 0, live=not settings.disable_tqdm)
    if world.local_rank:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    display.say(*notices)
    run = start(settings, world, display)
    _run_steps(settings, world, run, display)
    _export(settings, world, run)
    display.say(f"Saved the model in {settings.output_dir}" + (" on node 0" if world.control.rank else ""))
    dist.destroy_process_group()
    if run.engine.loss_scale.diverging or not run.engine.optimizer.updates:
        raise UserError(
            f"The run ended on steps that were skipped as not finite, so the saved model has only "
            f"{run.engine.optimizer.updates} updates and may have diverged. Lower `learning_rate`, or prefer bf16."
        )


def _run_steps(settings: Settings, world: World, run: Run, display: Display) -> None:
    steps = len(run.learning_rates)
    peak = sum(world.control.gather(peak_flops(world.device, settings.dtype) / world.ranks_per_device))
    folder = settings.output_path if world.control.rank == 0 else None
    report = Report(settings, run.plan, steps, run.order.steps_per_epoch, peak, folder)
    clock = time.perf_counter()
    with display.progress("Step", steps) as show:
        for step in range(steps):
            examples = [run.examples[index] for index in run.order.step_examples(step)]
            learning_rate = run.learning_rates[run.engine.optimizer.updates]  # a skipped step does not count
            result = run.engine.compute_gradients(examples, NextTokenLoss(examples))
            run.engine.update(result, learning_rate, settings.max_grad_norm)

            previous, clock = clock, time.perf_counter()
            record = StepRecord(
                result,
                learning_rate,
                examples=len(examples),
                tokens=sum(len(example.ids) for example in examples),
                flops=sum(example_flops(run.model.architecture, len(example.ids)) for example in examples),
                seconds=clock - previous,
                peak_gpu_bytes=torch.cuda.max_memory_allocated() if world.device.type == "cuda" else None,
            )
            logged = report.add(record)
            show(step + 1, report.status(), logged or not result.finite or step + 1 == steps)
    report.finish()


def _export(settings: Settings, world: World, run: Run) -> None:
    tensors = run.engine.whole_tensors(world.control)
    with world.control.together():
        try:
            if world.control.rank == 0:
                write_hf_folder(settings.output_path, tensors, settings.dtype, run.model.companions)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot save the model in {settings.output_dir}: {error}.") from None
        finally:
            deque(tensors, maxlen=0)  # the other ranks send here, and after a failure must still be heard out
