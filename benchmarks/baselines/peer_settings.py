"""Times a peer's settings one after another, so that one which fails costs no other its result."""

import gc
import json
import multiprocessing
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from baselines.peer_steps import Step, Timing, cudnn_attention, time_steps
from harness.jobs import job

MOST_FAILURES_IN_A_ROW = 2  # each costs a start, and after so many the peer itself is broken


class Setting(NamedTuple):
    name: str
    rows: int  # of a micro-batch
    prepare: Callable[[], Step]  # a process builds its peer's model once, and then only switches it
    length: int = job.ROW_TOKENS
    survives_out_of_memory: bool = True


def write_timings(groups: Iterable[Sequence[Setting]], vocabulary: int, result: Path) -> int:
    """Gives the exit status. Each group shares a process, and the result is written again after each setting."""
    timings = []
    for settings in groups:
        for timing in _time_settings(settings, vocabulary):
            timings.append(timing)
            result.write_text(json.dumps(timings))
    return 0 if timings else 1


def _time_settings(settings: Sequence[Setting], vocabulary: int) -> Iterator[Timing]:
    """In another process, which is replaced after a failure: an error of CUDA's would fail all later calls."""
    pending, failures = list(settings), 0
    while pending and failures < MOST_FAILURES_IN_A_ROW:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            while pending:
                setting = pending.pop(0)
                try:
                    timings = process.submit(_time_setting, setting, vocabulary).result()
                except Exception:
                    print(f"{setting.name}, {setting.rows} rows failed:\n{traceback.format_exc()}", flush=True)
                    failures += 1
                    break
                failures = 0
                yield from timings
                if not (timings or setting.survives_out_of_memory):
                    break


def _time_setting(setting: Setting, vocabulary: int) -> list[Timing]:
    step = setting.prepare()
    gc.collect()
    torch.cuda.empty_cache()  # Unsloth sizes the chunks of its loss by the free memory
    with cudnn_attention():
        return time_steps(setting.name, step, vocabulary, setting.rows, setting.length)
