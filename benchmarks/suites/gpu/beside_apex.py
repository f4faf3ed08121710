"""Times Shardline's AdamW and RMSNorm beside those of NVIDIA's apex, at the sizes of `job.py`.

python benchmarks beside_apex     needs `pip install -e .`, and apex as docs/gpu.md says

It fails if apex's norm is the faster, as Shardline should then use it.

Times are medians, and AdamW's include clipping and the copy to bf16. The figures in docs/performance.md are for apex's
commit 6424da3.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, rand_like

from shardline.models.architecture import read_architecture
from shardline.models.layers.pointwise import add_and_norm, norm_backward
from shardline.models.shards import fullest_shard
from shardline.models.tuning import FULL
from shardline.optim.adamw import AdamW, ApexAdamW
from shardline.optim.optimizer import Operands
from shardline.parallel.data.buckets import cut_into_slabs
from shardline.parallel.device import start_fusing

from harness.jobs import job
from harness.node_runs import report_checks

TOKENS, EPSILON = 16384, 1e-5


def milliseconds(operation: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return float(do_bench(operation, rep=300, return_mode="median"))


def time_updates() -> list[float]:
    """With clipping, and the copy to bf16."""
    parameters = fullest_shard(read_architecture(job.CONFIG, "the job"), 1, FULL).parameters()
    for parameter in parameters:
        parameter.allocate(torch.bfloat16, torch.device("cuda"))
        parameter.grad.normal_()
    slabs = cut_into_slabs(parameters)
    states = [
        Operands.of(rand_like(slab.grad), slab.grad, rand_like(slab.grad), rand_like(slab.grad), slab.data)
        for slab in slabs
    ]
    updates = [optimizer.updater(states, decayed=True, offloaded=False) for optimizer in (AdamW(), ApexAdamW())]
    return [milliseconds(lambda update=update: update(1, job.LEARNING_RATE, 1.01)) for update in updates]  # type: ignore[misc]


def time_norms(adding: bool) -> list[float]:
    """Forward and backward. In a layer, both passes also add to the residual stream."""
    from apex.normalization import FusedRMSNorm

    width = job.CONFIG["hidden_size"]
    stream, update, normed_grad, stream_grad = torch.randn(4, TOKENS, width, device="cuda").bfloat16()
    norm = FusedRMSNorm(width, EPSILON).to("cuda", torch.bfloat16)
    weight = norm.weight.detach()

    def ours() -> Tensor:
        total, _ = add_and_norm(stream, update if adding else None, weight, EPSILON)
        return norm_backward(total, weight, EPSILON, normed_grad, stream_grad if adding else None, True)[0]

    def theirs() -> Tensor:
        total = (stream + update if adding else stream.detach()).requires_grad_()
        gradient, _ = torch.autograd.grad(norm(total), (total, norm.weight), normed_grad)
        return gradient + stream_grad if adding else gradient

    torch.testing.assert_close(ours(), theirs(), atol=0.05, rtol=0.02)
    return [milliseconds(ours), milliseconds(theirs)]


def main() -> int:
    ApexAdamW().check(on_gpu=torch.cuda.is_available())
    start_fusing()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n| ms | Shardline | apex |\n|---|---|---|")
    in_a_layer = time_norms(adding=True)
    rows = {"RMSNorm with the residual sums": in_a_layer, "RMSNorm alone": time_norms(False), "AdamW": time_updates()}
    for name, (ours, theirs) in rows.items():
        print(f"| {name} | {ours:.2f} | {theirs:.2f} |")
    return 0 if report_checks({"Shardline's norm is the faster": in_a_layer[0] < in_a_layer[1]}) else 1


if __name__ == "__main__":
    sys.exit(main())
