"""DP across nodes reduces inside each node first."""

import pytest

from shardline.parallel.comm.group import replicas_per_block

from support.engine import Setup, random_steps, shardline_trace
from support.jobs import logged, run_on_nodes, write_examples
from support.plain import VOCABULARY, assert_same_training, load_model, plain_trace

LENGTHS = [[17, 40, 5, 23, 31, 2, 12, 29], [33, 9, 21, 14, 27, 38, 6], [11, 25, 36, 8, 19, 30, 16, 3, 22]]


@pytest.mark.parametrize(
    ("nodes", "block"),
    [("0", 1), ("000", 3), ("0011", 2), ("000111", 3), ("000011", 2), ("00011", 1), ("0101", 1), ("110011", 2)],
)
def test_a_block_of_replicas_is_the_largest_that_never_spans_nodes(nodes, block):
    assert replicas_per_block(list(map(int, nodes))) == block


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        pytest.param("llama", Setup((1, 1, 4), nodes=(0, 0, 1, 1)), id="2-nodes-of-2"),
        pytest.param("llama-biases", Setup((1, 1, 6), nodes=(0, 0, 1, 1, 2, 2), buffer_size=600), id="3-nodes-of-2"),
        pytest.param("llama", Setup((1, 1, 6), nodes=(0, 0, 0, 0, 1, 1)), id="unequal-nodes"),
        pytest.param("llama", Setup((1, 1, 6), nodes=(1, 0, 0, 1, 0, 1), rank_order=(5, 0, 3, 4, 1, 2)), id="shuffled"),
        pytest.param("qwen2-tied", Setup((2, 1, 4), nodes=(0,) * 4 + (1,) * 4), id="tensor-parallel"),
        # Only the first stage has its replicas in blocks.
        pytest.param("qwen2-tied", Setup((1, 2, 4), nodes=(0, 0, 1, 1, 1, 2, 2, 2)), id="tied-over-stages"),
    ],
)
def test_two_tiers_train_as_transformers_does(tiny_model, kind, setup):
    steps = random_steps(LENGTHS, VOCABULARY)
    assert_same_training(shardline_trace(tiny_model(kind), steps, setup), plain_trace(tiny_model(kind), steps))


@pytest.mark.parametrize(("nodes", "replicas"), [(2, 1), (2, 2), (3, 2)])
def test_a_node_sends_its_part_of_the_gradient_and_the_weights_once(tiny_model, tmp_path, nodes, replicas):
    rows = write_examples(tmp_path / "rows.jsonl", random_steps(LENGTHS, VOCABULARY)[0])
    job = {"model_name_or_path": tiny_model("llama"), "dataset": rows, "max_steps": 1, "save_strategy": "no"}
    folders = [tmp_path / str(node) for node in range(nodes)]
    run_on_nodes(folders, (1, 1, nodes * replicas), output_dir="out", bf16=True, **job)
    once = load_model(tiny_model("llama")).num_parameters() * (4 + 2) * (nodes - 1) / nodes
    (sent,) = logged(folders[0] / "out", "sent_bytes")
    assert once <= sent < 1.1 * once  # shares are padded to equal numbers of rows, which a tiny model feels
