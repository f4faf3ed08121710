"""A whole run on one rank: start, train, export."""

import os
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..errors import UserError
from ..models.costs import example_flops
from .checkpointing import Checkpointing, SaveFailed
from .display import Display
from .objective import NextTokenLoss
from .output import export, writing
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
    checkpointing = Checkpointing(settings, world, run, display)
    report = _open_report(settings, world, run)
    try:
        _run_steps(settings, world, run, display, checkpointing, report)
        checkpointing.finish()
    except SaveFailed:
        if report.step == len(run.learning_rates):  # the model may fit where its checkpoint did not
            _write_results(settings, world, run, display, report)
        raise
    _write_results(settings, world, run, display, report)
    dist.destroy_process_group()
    if run.engine.loss_scale.diverging or not run.engine.optimizer.updates:
        raise UserError(
            f"The run ended on steps that were skipped as not finite, so the saved model has only "
            f"{run.engine.optimizer.updates} updates and may have diverged. Lower `learning_rate`, or prefer bf16."
        )


def _open_report(settings: Settings, world: World, run: Run) -> Report:
    peak = sum(world.control.gather(peak_flops(world.device, settings.dtype) / world.ranks_per_device))
    folder = run.output.kept if world.control.rank == 0 else None
    steps, steps_per_epoch = len(run.learning_rates), run.order.steps_per_epoch
    with world.control.together(), writing(f"the logs in {run.output.path}"):
        return Report(settings, run.plan, steps, steps_per_epoch, peak, folder, run.history)


def _write_results(settings: Settings, world: World, run: Run, display: Display, report: Report) -> None:
    with world.control.together(), writing(f"the logs in {run.output.path}"):
        report.finish()
    export(run.output, run.model, run.engine, settings.dtype, run.origin, world.control)
    display.say(f"Saved the model in {settings.output_dir}" + (" on node 0" if world.control.rank else ""))
    if run.output.kept:
        run.output.kept.close()


def _run_steps(
    settings: Settings, world: World, run: Run, display: Display, checkpointing: Checkpointing, report: Report
) -> None:
    steps, clock = len(run.learning_rates), time.perf_counter()
    with display.progress("Step", steps) as show:
        for step in range(report.step, steps):
            examples = [run.examples[index] for index in run.order.step_examples(step)]
            learning_rate = run.learning_rates[run.engine.optimizer.updates]  # a skipped step does not count
            result = run.engine.compute_gradients(
                examples, NextTokenLoss(examples, run.model.architecture.z_loss_weight)
            )
            try:
                run.engine.update(result, learning_rate, settings.max_grad_norm)
            except UserError:  # all ranks stop here, and a save that is under way is worth having
                checkpointing.finish()
                raise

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
            with writing(f"the logs in {run.output.path}"):
                logged = report.add(record)
            show(step + 1, report.status(), logged or not result.finite or step + 1 == steps)
            checkpointing.after_step(report)
