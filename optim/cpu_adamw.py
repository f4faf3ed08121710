"""AdamW for the CPU in one pass over memory, with the rounding to bf16. torch's own takes several, and is slower.

It is built at each start with the C compiler that Triton needs too. Every operation is rounded as IEEE 754 says, so
copies of a weight stay the same on nodes with different CPUs.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from .optimizer import Operands, round_masters

CHUNK = 2**16  # elements that a thread takes at a time
FLAGS = ["-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
SOURCE = r"""
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LINE = 16, RUN = 64, AHEAD = 512 };  /* in floats */

typedef struct { float *master, *grad, *mean, *mean_square; uint16_t *bf16; int64_t size; } Chunk;
typedef struct { float unscale, mean_rate, square_rate, decay, step_size, root_correction, epsilon; } Coefficients;

/* Past the cache where it can: a plain store would first read the line that it replaces. */
static inline void write_out(uint16_t *target, const uint16_t *values, int count) {
#ifdef __SSE2__
    if (count == RUN && (uintptr_t)target % 16 == 0) {
        for (int i = 0; i < RUN; i += 8)
            _mm_stream_si128((__m128i *)(target + i), _mm_loadu_si128((const __m128i *)(values + i)));
        return;
    }
#endif
    memcpy(target, values, count * sizeof *values);
}

static inline void update_run(Chunk chunk, int64_t first, int count, Coefficients c) {
    uint16_t rounded[RUN];
#pragma omp simd
    for (int i = 0; i < count; i++) {
        int64_t at = first + i;
        float grad = chunk.grad[at] * c.unscale, mean = chunk.mean[at], mean_square = chunk.mean_square[at];
        chunk.mean[at] = mean += (grad - mean) * c.mean_rate;
        chunk.mean_square[at] = mean_square += (grad * grad - mean_square) * c.square_rate;
        float step = c.step_size * mean / (sqrtf(mean_square) * c.root_correction + c.epsilon);
        union { float value; uint32_t bits; } master = {chunk.master[at] * c.decay - step};
        chunk.master[at] = master.value;
        rounded[i] = (master.bits + 0x7FFF + (master.bits >> 16 & 1)) >> 16;  /* to the nearest, and ties to even */
    }
    if (chunk.bf16) write_out(chunk.bf16 + first, rounded, count);
}

void update(const Chunk *chunks, int count, const Coefficients *coefficients, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int number = 0; number < count; number++) {
        Chunk chunk = chunks[number];
        int64_t first = 0;
        for (; first + RUN <= chunk.size; first += RUN) {
            for (int64_t at = first + AHEAD; at < first + AHEAD + RUN; at += LINE) {
                __builtin_prefetch(chunk.master + at);
                __builtin_prefetch(chunk.grad + at);
                __builtin_prefetch(chunk.mean + at);
                __builtin_prefetch(chunk.mean_square + at);
            }
            update_run(chunk, first, RUN, *coefficients);
        }
        update_run(chunk, first, chunk.size - first, *coefficients);
#ifdef __SSE2__
        _mm_sfence();
#endif
    }
}
"""


def why_building_fails() -> str | None:
    try:
        _kernel()
    except subprocess.CalledProcessError as error:
        return next(iter(error.stderr.strip().splitlines()), "the C compiler failed")[:200]
    except OSError as error:  # no compiler, or a temporary folder that may hold no programs
        return str(error)
    return None


def in_one_pass(states: Sequence[Operands]) -> Callable[..., None]:
    """The update takes the kernel's `Coefficients`. The tensors must stay where they are."""
    rounds, rows = states[0].weights.dtype == torch.bfloat16, []
    for state in states:
        starts = np.arange(0, size := state.master.numel(), CHUNK, dtype=np.int64)
        *addresses, weights = (tensor.data_ptr() + starts * tensor.itemsize for tensor in state.tensors)
        rows.append(np.column_stack([*addresses, weights * rounds, np.minimum(CHUNK, size - starts)]))
    table, kernel, threads = np.concatenate(rows), _kernel(), torch.get_num_threads()

    def update(*coefficients: float) -> None:
        values = np.array(coefficients, np.float32)
        kernel(table.ctypes, len(table), values.ctypes, threads)
        if not rounds:
            round_masters(states)

    return update


@functools.cache
def _kernel() -> Callable[..., object]:
    compiler = os.environ.get("CC") or shutil.which("gcc") or "clang"
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "adamw.so"))
        command = [compiler, *FLAGS, "-x", "c", "-", "-o", library]
        subprocess.run(command, input=SOURCE, text=True, capture_output=True, check=True)
        return ctypes.CDLL(library).update
