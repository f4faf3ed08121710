import itertools
from dataclasses import replace

import pytest

from shardline.errors import UserError
from shardline.models.architecture import read_architecture
from shardline.models.costs import head_flops, layer_flops
from shardline.parallel.shards import Holder
from shardline.planner.defaults import make_plan
from shardline.planner.layout import tensor_groups_cross_nodes
from shardline.planner.plan import Cluster, Wishes, Workload
from shardline.planner.stages import split_layers

GIB = 2**30


def qwen(layers, hidden, mlp, heads, groups):
    values = {
        "model_type": "qwen2",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": 152064,
    }
    return read_architecture(values, "config.json")


QWEN_7B, QWEN_72B = qwen(28, 3584, 18944, 28, 4), qwen(80, 8192, 29568, 64, 8)


def cluster_of(*sizes, gpu_bytes=None):
    return Cluster(tuple(node for node, size in enumerate(sizes) for _ in range(size)), gpu_bytes)


def plan_for(cluster, architecture=QWEN_7B, length=4096, **wishes):
    return make_plan(architecture, cluster, Workload(256, length, 2), Wishes(**wishes))


@pytest.mark.parametrize(
    ("sizes", "wishes", "expected"),
    [
        ((1,), {}, (1, 1, 1)),
        ((8,), {}, (8, 1, 1)),
        ((8, 8), {}, (8, 2, 1)),
        ((1, 1), {}, (1, 2, 1)),
        ((4, 2), {}, (2, 1, 3)),
        ((8, 8), {"tp": 2}, (2, 2, 4)),
        ((8, 8), {"pp": 1}, (8, 1, 2)),
        ((8, 8), {"pp": 4}, (4, 4, 1)),
        ((32,), {}, (16, 1, 2)),
    ],
)
def test_default_layouts(sizes, wishes, expected):
    layout = plan_for(cluster_of(*sizes), **wishes).layout
    assert (layout.tp, layout.pp, layout.dp) == expected
    assert not tensor_groups_cross_nodes(layout, cluster_of(*sizes))


@pytest.mark.parametrize("nodes", [(0, 0, 0, 0, 1, 1, 1, 1), (0, 1, 0, 1, 0, 1, 0, 1), (1, 0, 0, 1, 1, 1, 0, 0)])
def test_only_stages_cross_nodes_however_ranks_are_numbered(nodes):
    layout = plan_for(Cluster(nodes), tp=2).layout
    for stage, index, replica in itertools.product(range(2), repeat=3):
        assert nodes[layout.rank_at(Holder(stage, index), replica)] == stage


def test_tp_across_nodes_is_noticed():
    assert tensor_groups_cross_nodes(plan_for(cluster_of(2, 2), tp=4).layout, cluster_of(2, 2))


def test_no_split_has_a_cheaper_dearest_stage():
    def dearest(split):
        costs = [count * layer_flops(architecture, 512) for count in split]
        return max([*costs[:-1], costs[-1] + head_flops(architecture, 512)])

    for layers, stages, vocabulary in itertools.product((4, 7, 11), (1, 2, 3, 4), (100, 152064, 900000)):
        architecture = replace(QWEN_7B, layers=layers, vocabulary_size=vocabulary)
        splits = itertools.product(range(layers + 1), repeat=stages)
        chosen = split_layers(architecture, stages, 512)
        assert sum(chosen) == layers
        assert dearest(chosen) == min(dearest(split) for split in splits if sum(split) == layers)


def test_the_last_stage_gets_fewer_layers():
    assert split_layers(QWEN_7B, 2, 4096) == (15, 13)


def test_layers_are_recomputed_only_where_activations_would_not_fit():
    cluster = cluster_of(8, 8, 8, 8, gpu_bytes=80 * GIB)
    assert plan_for(cluster, QWEN_7B, tp=4).recompute_layers == 0
    assert plan_for(cluster, QWEN_72B, length=32768).recompute_layers == 21
    assert plan_for(cluster, QWEN_72B, length=32768, recompute_layers=3).recompute_layers == 3


@pytest.mark.parametrize(
    ("cluster", "wishes", "message"),
    [
        (cluster_of(8), {"tp": 3}, "must divide the number of ranks, which is 8"),
        (cluster_of(32), {"tp": 32}, "28 attention heads"),
        (cluster_of(32), {"pp": 32}, "28 layers"),
        (cluster_of(2), {"pp": 2, "layers_per_stage": (14, 13)}, "add up to the model's 28"),
        (cluster_of(2), {"pp": 2, "layers_per_stage": (0, 28)}, "Only the last may be 0"),
        (cluster_of(2, gpu_bytes=24 * GIB), {}, "need 63.8 GiB a GPU .* has 24.0 GiB"),
    ],
)
def test_impossible_plans_are_refused(cluster, wishes, message):
    with pytest.raises(UserError, match=message):
        plan_for(cluster, **wishes)
