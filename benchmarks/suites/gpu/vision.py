"""Rehearses Qwen2-VL-7B on video at full size, and times the decoding of a video that feeds it.

python benchmarks vision [PART]...     needs `pip install -e '.[vision]'`, and for `rehearsals` a GPU with 80 GB

Every token is taken to be video and labelled. `plans` leaves out decoding, and gives ZeRO-3 one row a GPU at a time.
`rehearsals` runs the first and last stage of plans for 16 GPUs.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image

from shardline.corpus.media.decoders import Decoders
from shardline.planner.spec.plan import Plan

from harness.jobs.example_jobs import plan_example
from harness.node_runs import report_checks
from suites.memory.rehearsals import HEADER, TARGET_MEMORY_ERROR, rehearse

JOB = "qwen2_vl_7b_video"
BY_HAND = "tensor_model_parallel_size=2 pipeline_model_parallel_size=2"
CASES = (
    "cutoff_len=8192",
    "cutoff_len=32768",
    f"cutoff_len=8192 {BY_HAND}",
    f"cutoff_len=32768 {BY_HAND}",
    f"cutoff_len=8192 {BY_HAND} freeze_vision_tower=false freeze_multi_modal_projector=false",
)
SECONDS, RATE, SIZE, SAMPLED_SIZE = 32, 30, (1280, 720), (597, 336)  # about 8,192 tokens in that job


def plans() -> dict[str, bool]:
    print("| Tokens a row | GPUs | Layout | Peak | Step | Link bytes | ZeRO-3's step | Its link bytes |")
    print("|---" * 8 + "|")
    for tokens in (8192, 32768):
        for nodes in (1, 2):
            result = plan_example(JOB, f"cutoff_len={tokens}", "--nodes", nodes)
            best, rival = result["layouts"][0], result["zero3"]
            layout = Plan.from_json(best["plan"]).layout
            ours, theirs = (f"{one['step_seconds']:.1f} s | {one['link_bytes'] / 1e9:.1f} GB" for one in (best, rival))
            memory = f"{best['peak_gpu_bytes'] / 2**30:.1f} GiB"
            print(f"| {tokens:,} | {8 * nodes} | {layout} | {memory} | {ours} | {theirs} |")
    return {}


def rehearsals() -> dict[str, bool]:
    print(HEADER)
    errors = {case: rehearse(JOB, *case.split())[2] for case in CASES}
    target = f"target {TARGET_MEMORY_ERROR:.0%}"
    return {
        f"{case}: memory within {error:.1%}, {target}": error <= TARGET_MEMORY_ERROR for case, error in errors.items()
    }


def decoding() -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Decoders(1)) as decoders:
        file = str(_panning_video(Path(folder, "video.mp4")))
        decoders.probe(file, is_video=True)  # starts the process
        frames = np.linspace(0, SECONDS * RATE - 1, 2 * SECONDS).astype(int).tolist()
        began = time.perf_counter()
        decoders.probe(file, is_video=True)
        probed = time.perf_counter()
        decoders.decode([file], frames, [SAMPLED_SIZE])
        print(
            f"{SECONDS} s of H.264 at {SIZE[1]}p and {RATE} frames a second, {Path(file).stat().st_size / 1e6:.1f} MB, "
            f"on one core: {probed - began:.3f} s to prepare, and {time.perf_counter() - probed:.2f} s to decode"
        )
    return {}


def _panning_video(path: Path) -> Path:
    noise = np.random.default_rng(0).integers(256, size=(SIZE[1] // 8, SIZE[0] // 2, 3), dtype=np.uint8)
    scene = Image.fromarray(noise).resize((4 * SIZE[0], SIZE[1]))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast"}, width=SIZE[0], height=SIZE[1])
        for left in range(0, 3 * SECONDS * RATE, 3):
            frame = av.VideoFrame.from_image(scene.crop((left, 0, left + SIZE[0], SIZE[1])))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def main() -> int:
    parts = {part.__name__: part for part in (plans, decoding, rehearsals)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(parts)}")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"`{unknown.pop()}` is not one of {', '.join(parts)}")
    return 0 if report_checks({text: met for name in names for text, met in parts[name]().items()}) else 1


if __name__ == "__main__":
    sys.exit(main())
