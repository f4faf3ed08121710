"""TP's forward collectives in pieces, against whole ones: not a bit may differ."""

from dataclasses import replace

import pytest
import torch

from shardline.parallel.comm.group import Group

from support.adapters import save_adapter
from support.engine import Setup, random_steps, shardline_trace, trace_rank_on_dirty_memory
from support.plain import VOCABULARY, save_model

STEPS = random_steps([[70, 41, 50, 160], [33, 9, 121, 2, 20]], VOCABULARY)  # some micro-batches are too small for it


def _trace_through_the_ring(*arguments):
    pass_on, steps = Group.pass_on, []
    Group.pass_on = lambda group, outgoing: steps.append(None) or pass_on(group, outgoing)
    trace = trace_rank_on_dirty_memory(*arguments)
    assert steps
    return trace


@pytest.mark.parametrize(
    ("kind", "setup", "lora"),
    [
        ("llama-biases", Setup((3, 1, 1), rank_order=(2, 0, 1), recompute_layers=1), False),
        ("qwen3_5", Setup((4, 1, 1), fp8=True), False),
        ("qwen2-tied", Setup((2, 2, 1), dtype=torch.bfloat16, defer=True), False),
        # The CPU sums a thin matmul's rows by their addresses, so here each rank's width divides by 4.
        ("llama-biases", Setup((3, 1, 1)), True),
    ],
    ids=str,
)
def test_no_bit_changes(tiny_model, tmp_path, kind, setup, lora):
    model = save_model(tmp_path / "model", kind, intermediate_size=72) if lora else tiny_model(kind)
    adapter = save_adapter(tmp_path, model, lora_dropout=0.2) if lora else None
    setup = replace(setup, micro_batch_tokens=170, adapter=adapter)
    whole = shardline_trace(model, STEPS, setup)
    ours = shardline_trace(model, STEPS, replace(setup, tp_comm_overlap=True), _trace_through_the_ring)
    assert ours.losses == whole.losses
    torch.testing.assert_close((ours.gradients, ours.weights), (whole.gradients, whole.weights), atol=0, rtol=0)
