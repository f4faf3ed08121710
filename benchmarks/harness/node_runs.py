"""Times a job on nodes, by `shardline train` or by a peer, and counts the bytes of its steps."""

import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardline.planner.spec.plan import Plan

from harness.commands import ROOT, RUN
from harness.jobs.node_job import LEARNING_RATE, LORA_RANK, Job
from harness.nodes import Command, Nodes

STEP_LINE = re.compile(r"Step (\d+)/\d+")


@dataclass(frozen=True)
class Run:
    """Times and bytes are those of the steps after the warm-up."""

    step_seconds: list[float]
    sent_bytes: list[float]  # a step, by each node's interface
    state: dict[str, Any] = field(default_factory=dict)  # Shardline's trainer_state.json

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds)

    @property
    def log(self) -> list[dict[str, Any]]:
        """Of all steps."""
        return _steps(self.state)

    @property
    def plan(self) -> str:
        if not self.state:
            return ""
        plan = self.state["plan"]
        layout = Plan.from_json(plan).layout
        unit = "first segment" if plan["token_pipelining"] else "micro-batch"
        layers = " + ".join(map(str, plan["layers_per_stage"]))
        return (
            f"{layout}, layers {layers}, {plan['micro_batch_tokens']:,} tokens a {unit}, "
            f"warm-up {plan['pipeline_warmup']}, {plan['recompute_layers']} recomputed"
        )


def environment_for(job: Job) -> dict[str, str]:
    if job.on_gpu:  # every contender gets the allocator setting that Shardline gives itself
        return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    return {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def time_shardline(
    nodes: Nodes,
    count: int,
    job: Job,
    keys: Mapping[str, object] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Run:
    """The plan is Shardline's own choice, but for what `keys` fix. The times are from its log."""
    return _train(nodes, count, job, keys or {}, environment or {}, connected=True)[0]


def time_shardline_apart(nodes: Nodes, count: int, job: Job) -> list[Run]:
    """Each node trains the whole job by itself, all at the same time."""
    return _train(nodes, count, job, {}, {}, connected=False)


def time_peer(nodes: Nodes, count: int, job: Job, name: str) -> Run:
    """A peer does not adapt to the link, so to save time the link is unshaped until it has warmed up."""
    rate = nodes.rate

    def after_step(step: int) -> None:
        if step == job.warm_up_steps:
            nodes.set_rate(rate)

    nodes.set_rate(None)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "seconds.json"
        command = [*RUN, "node_peers", name, json.dumps(asdict(job)), str(result)]
        counters = _run(nodes, [command] * count, job, {}, True, after_step)
        seconds = json.loads(result.read_text())
    return Run(seconds[job.warm_up_steps :], _bytes_a_step(counters, job.warm_up_steps, job.steps))


def median_seconds(runs: Sequence[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def most_bytes(runs: Sequence[Run]) -> float:
    """A step, in the busier direction."""
    return statistics.median(max(run.sent_bytes) for run in runs)


def time_cells(runs: Sequence[Run]) -> str:
    """The median and the spread: of the runs or, if there is only one, of its steps."""
    seconds = [run.seconds for run in runs] if len(runs) > 1 else runs[0].step_seconds
    return f"{median_seconds(runs):.3f} | {min(seconds):.3f} to {max(seconds):.3f}"


def plans(runs: Sequence[Run]) -> str:
    return "; ".join(dict.fromkeys(run.plan for run in runs))


def note_progress(name: str, run: Run) -> Run:
    print(f"{name}: {run.seconds:.3f} s a step {run.plan}", file=sys.stderr, flush=True)
    return run


def report_checks(checks: Mapping[str, bool]) -> bool:
    print()
    for description, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {description}", flush=True)
    return all(checks.values())


def _train(
    nodes: Nodes, count: int, job: Job, own_keys: Mapping[str, object], environment: Mapping[str, str], connected: bool
) -> list[Run]:
    if job.timed_steps < 2:
        raise SystemExit("Counting bytes takes two timed steps or more.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {**write_job(job, folder), **own_keys}
        command = [sys.executable, str(ROOT / "scripts" / "train.py"), *(f"{k}={v}" for k, v in keys.items())]
        disks = [folder / f"node{node}" for node in range(count)]
        commands = [["env", f"SHARDLINE_CACHE={disk}/cache", *command, f"output_dir={disk}/out"] for disk in disks]
        counters = _run(nodes, commands, job, environment, connected)
        written = disks[:1] if connected else disks
        states = [json.loads((disk / "out" / "trainer_state.json").read_text()) for disk in written]
    # The export starts the moment the last step is logged, so that step's bytes cannot be told from it.
    sent = _bytes_a_step(counters, job.warm_up_steps, job.steps - 1)
    return [Run([step["step_seconds"] for step in _steps(state)[job.warm_up_steps :]], sent, state) for state in states]


def write_job(job: Job, folder: Path) -> dict[str, object]:
    """Returns its keys."""
    model, dataset = folder / "model", folder / "rows.jsonl"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(job.config))
    rows = job.tokens().reshape(-1, job.row_tokens).tolist()
    dataset.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    lora = {"finetuning_type": "lora", "lora_rank": LORA_RANK, "lora_target": "all"}
    return {
        "model_name_or_path": model,
        "train_from_scratch": True,
        "dataset": dataset,
        "cutoff_len": job.row_tokens,
        "disable_shuffling": True,
        **(lora if job.lora else {"finetuning_type": "full"}),
        "bf16": job.dtype == "bfloat16",
        "fp16": job.dtype == "float16",
        "global_batch_size": job.rows_per_step,
        "max_steps": job.steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
    }


def _run(
    nodes: Nodes,
    commands: Sequence[Command],
    job: Job,
    environment: Mapping[str, str],
    connected: bool,
    after_step: Callable[[int], None] = lambda step: None,
) -> dict[int, list[int]]:
    """Returns the interfaces' counters as they were when node 0 logged each step."""
    counters = {}

    def on_line(node: int, line: str) -> None:
        if node == 0 and (match := STEP_LINE.match(line)):
            counters[int(match[1])] = nodes.sent_bytes()
            after_step(int(match[1]))

    environment = {**environment_for(job), **environment}
    pinned = not (job.on_gpu or job.shares_cores)
    nodes.run(
        commands, environment, ranks_per_node=job.ranks_per_node, pinned=pinned, connected=connected, on_line=on_line
    )
    return counters


def _bytes_a_step(counters: Mapping[int, list[int]], first: int, last: int) -> list[float]:
    return [(end - start) / (last - first) for start, end in zip(counters[first], counters[last], strict=True)]


def _steps(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [entry for entry in state["log_history"] if "step_seconds" in entry]
