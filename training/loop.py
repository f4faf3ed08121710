"""A whole run on one rank: start, train, evaluate, export."""

import os
import time
from collections.abc import Sequence
from typing import NoReturn

import torch
import torch.distributed as dist

from ..corpus.rows import IGNORED_LABEL
from ..errors import UserError
from ..models.costs import TrainingFlops
from ..parallel.control import sum_over_world
from ..parallel.timeline import Span
from .announce import describe_launch
from .checkpointing import Checkpointing, SaveFailed
from .display import Display
from .engine import waiting_for_all
from .evaluation import evaluate, evaluation_interval
from .guards import ZeroGradients, warn_of_guessing
from .objective import NextTokenLoss, Objective
from .output import export, writing
from .preference import PreferenceLoss
from .report import Report, StepRecord
from .settings import Settings
from .speed import peak_flops
from .start import Run, start
from .step_split import StepSplit
from .stop_signal import Stopped, StopSignal, catching_sigterm
from .supervision import Supervision
from .timeline_files import PICTURE, TRACE, gather_rows, remove_timeline, write_timeline
from .trackers import Trackers
from .world import World, join_world


def train(settings: Settings, notices: Sequence[str], supervision: Supervision) -> None:
    world = join_world(settings.use_cpu, settings.ddp_timeout, settings.dtype.itemsize, supervision)
    display = Display(visible=world.local_rank == 0, live=not settings.disable_tqdm)
    if world.local_rank:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    display.say(*notices, *describe_launch(settings, world))
    run = start(settings, world, display)
    checkpointing = Checkpointing(settings, world, run, display)
    report = _open_report(settings, world, run, display)
    display.say(*_warn_of_missed_timeline(settings.timeline_step, report.step, len(run.learning_rates)))
    with catching_sigterm() as stop:
        try:
            _run_steps(settings, world, run, display, checkpointing, report, stop)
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


def _open_report(settings: Settings, world: World, run: Run, display: Display) -> Report:
    peak = sum(world.control.gather(peak_flops(world.device, settings.dtype) / world.ranks_per_device))
    folder = run.output.kept if world.control.rank == 0 else None
    steps, steps_per_epoch = len(run.learning_rates), run.order.steps_per_epoch
    with world.control.together(), writing(f"the logs in {run.output.path}"):
        if folder and not run.history.whole_run.steps:
            remove_timeline(folder)
        trackers = Trackers(settings, display) if folder else None
        return Report(settings, run.plan, steps, steps_per_epoch, peak, folder, trackers, run.history)


def _warn_of_missed_timeline(wanted: int | None, done: int, steps: int) -> list[str]:
    if wanted is None or done < wanted <= steps:
        return []
    reason = f"ends at step {steps:,}" if wanted > steps else f"resumes after step {done:,}"
    return [f"Warning: no timeline will be written, as `timeline_step` is {wanted:,} and the run {reason}."]


def _write_results(settings: Settings, world: World, run: Run, display: Display, report: Report) -> None:
    """The model goes before the last evaluation, which could fail."""
    world.supervision.begin(f"while writing the results of step {report.step:,}")
    with world.control.together(), writing(f"the logs in {run.output.path}"):
        report.finish()
    export(run.output, run.model, run.engine, settings.dtype, run.origin, world.control)
    result = "adapter" if run.model.method.tuning.lora else "model"
    display.say(f"Saved the {result} in {settings.output_dir}" + (" on node 0" if world.control.rank else ""))
    evaluation = (report.evaluation_of_this_step or _evaluate(settings, run, display)) if settings.evaluates else None
    with world.control.together(), writing(f"the results in {run.output.path}"):
        report.close(evaluation)
    if run.output.kept:
        run.output.kept.close()


def _run_steps(
    settings: Settings,
    world: World,
    run: Run,
    display: Display,
    checkpointing: Checkpointing,
    report: Report,
    stop: StopSignal,
) -> None:
    steps, clock, saving_seconds = len(run.learning_rates), time.perf_counter(), 0.0
    flops = TrainingFlops.of(run.model.architecture, run.model.method.tuning)
    evaluation_steps = evaluation_interval(settings, steps, run.order.steps_per_epoch)
    lora = run.model.method.tuning.lora
    drops = lora is not None and lora.dropout > 0 and settings.stage != "dpo"
    pretrained = settings.stage != "dpo" and not settings.train_from_scratch
    zero_gradients, begin = ZeroGradients(), world.supervision.begin
    with display.progress("Step", steps) as show:
        for step in range(report.step, steps):
            begin(f"in step {step + 1:,}", may_stall=True)
            run.engine.timeline.begin_step()
            sent_before = run.engine.traffic.sent_bytes
            indices = run.order.step_examples(step)
            objective = _objective(settings, run, indices)
            learning_rate = run.learning_rates[run.engine.optimizer.updates]  # a skipped step does not count
            result = run.engine.compute_gradients(objective, (settings.seed, step) if drops else ())
            if step == 0 and pretrained:
                display.say(*warn_of_guessing(result.loss, run.model.architecture.vocabulary_size))
            try:
                zero_gradients.check(result)
                run.engine.update(result, learning_rate, settings.max_grad_norm)
            except UserError:  # all ranks stop here, and a save that is under way is worth having
                begin(f"in step {step + 1:,}")
                checkpointing.finish()
                raise
            spans, split, stopping = _close_step(world, run, run.engine.traffic.sent_bytes - sent_before, stop)
            begin(f"after step {step + 1:,}")

            previous, clock = clock, time.perf_counter()
            record = StepRecord(
                result,
                learning_rate,
                examples=len(indices),
                tokens=sum(len(ids) for ids, _ in objective.examples),
                flops=sum(flops(len(ids), int((labels != IGNORED_LABEL).sum())) for ids, labels in objective.examples),
                seconds=clock - previous - saving_seconds,
                saving_seconds=saving_seconds,
                split=split,
                peak_gpu_bytes=torch.cuda.max_memory_allocated() if world.device.type == "cuda" else None,
            )
            with writing(f"the logs in {run.output.path}"):
                logged = report.add(record)
            show(step + 1, report.status(), logged or not result.finite or step + 1 == steps)
            if step + 1 == settings.timeline_step:
                checkpointing.finish()  # a save under way works in the same folder
                _write_timeline(world, run, display, spans, step + 1)
                clock = time.perf_counter()
            if evaluation_steps and (step + 1) % evaluation_steps == 0:
                begin(f"while evaluating after step {step + 1:,}", may_stall=True)
                evaluation = _evaluate(settings, run, display)
                begin(f"after step {step + 1:,}")
                with writing(f"the logs in {run.output.path}"):
                    report.add_evaluation(evaluation)
                clock = time.perf_counter()
            if stopping and step + 1 < steps:
                _save_and_stop(world, display, checkpointing, report, stop)
            saving_began = time.perf_counter()
            checkpointing.after_step(report)
            saving_seconds = time.perf_counter() - saving_began


def _save_and_stop(world: World, display: Display, saves: Checkpointing, report: Report, stop: StopSignal) -> NoReturn:
    display.say(f"SIGTERM: stopping after step {report.step:,}")
    signalled = world.control.gather(stop.came)
    raise Stopped(f"It got SIGTERM. {saves.before_stopping(report)}", None if all(signalled) else signalled.index(True))


def _close_step(world: World, run: Run, sent_bytes: int, stop: StopSignal) -> tuple[list[Span], StepSplit, bool]:
    """The spans end with the wait in the step's last collective, which also tells all ranks whether any is to stop."""
    spans = run.engine.timeline.take()
    arrived, end = time.perf_counter(), spans[-1].end
    terms = StepSplit.terms(spans, sent_bytes, world.node, world.cluster.node_of_rank)
    stopping, *sums = sum_over_world(torch.tensor([stop.came, *terms], dtype=torch.float64))
    wait = Span(waiting_for_all(run.plan.layout), None, end, end + time.perf_counter() - arrived)
    return [*spans, wait], StepSplit.of_sums(sums), stopping > 0


def _write_timeline(world: World, run: Run, display: Display, spans: Sequence[Span], step: int) -> None:
    rows = gather_rows(spans, run.plan.layout, world.cluster.node_of_rank, world.control)
    with world.control.together(), writing(f"the timeline in {run.output.path}"):
        if world.control.rank == 0 and run.output.kept:
            write_timeline(run.output.kept, rows, f"Step {step:,}, {run.plan.layout}")
            display.say(f"Wrote the timeline of step {step:,} to {run.output.path / PICTURE} and {TRACE}")


def _objective(settings: Settings, run: Run, indices: Sequence[int]) -> Objective:
    examples = [example for index in indices for example in run.corpus.train[index]]
    if settings.stage == "dpo":
        return PreferenceLoss(examples, run.reference.of(run.corpus.train, indices), settings)
    return NextTokenLoss(examples, run.model.architecture.z_loss_weight)


def _evaluate(settings: Settings, run: Run, display: Display) -> dict[str, float]:
    items = run.corpus.validation
    assert items is not None
    figures = evaluate(settings, run.engine, items, run.reference.of(items, range(len(items))), display)
    display.say(f"Evaluation on {len(items):,} examples: loss {figures['eval_loss']:.4f}")
    return figures
