"""The kernels for attention in segments, and where rows are cut."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from shardline.models.flops import TrainingFlops
from shardline.models.layers.attention import earlier_keys

from support.kernels import random as drawn

LLAMA_3_8B = TrainingFlops(6 * 218_103_808, 6 * 4096, 0, None)  # a layer


@pytest.mark.parametrize("shape", [(1, 3, 24), (37, 5, 96)], ids=str)
def test_the_kernels(shape):
    kernels = pytest.importorskip("shardline.gpu_kernels.earlier_keys")
    own, earlier = drawn(torch.float16, 2, *shape)
    shares, total = drawn(torch.float32, shape[1], shape[0], 1).sigmoid().transpose(0, 1), drawn(torch.float32, *shape)
    merged = earlier_keys.merge_outputs.__wrapped__(own, earlier, shares)
    torch.testing.assert_close(kernels.merge_outputs(own.clone(), earlier, shares), merged)
    longer = torch.cat([total, total])
    assert torch.equal(kernels.accumulate(longer[: len(total)], own), total + own)
    assert torch.equal(longer[len(total) :], total)


def test_segments_take_equal_times_and_all_rows_are_cut_at_the_same_places():
    chance = random.Random(0)
    for _ in range(200):
        longest, count = chance.randint(4096, 200_000), chance.randint(2, 16)
        first = LLAMA_3_8B.first_segment(longest, count)
        ends = list(accumulate(LLAMA_3_8B.segment_lengths(longest, first), initial=0))
        times = [LLAMA_3_8B.time_of(stop - start, stop**2 - start**2) for start, stop in pairwise(ends)]
        assert (len(times), ends[-1]) == (count, longest)
        assert times == pytest.approx([sum(times) / count] * count, rel=0.15)
        shorter = chance.randint(1, longest)
        *cuts, end = accumulate(LLAMA_3_8B.segment_lengths(shorter, first), initial=0)
        assert (cuts, end) == (ends[: len(cuts)], shorter)
        assert ends[1] <= first


def test_no_segment_is_empty():
    assert LLAMA_3_8B.segment_lengths(5, 1) == [1] * 5
    assert min(TrainingFlops(1, 1000, 0, None).segment_lengths(500, 3)) == 1
