"""The MLP in chunks, and layers' inputs in host memory."""

import random
import weakref
from dataclasses import replace

import pytest
import torch

from shardline.models.layers import mlp
from shardline.models.layers.block import LinearBlock
from shardline.parallel.offload import activations
from shardline.training.objectives.next_token import NextTokenLoss

from support.adapters import save_adapter, with_adapter
from support.engine import Setup, build_engine, random_steps, shardline_trace
from support.jobs import logged, read_state, run_job
from support.plain import VOCABULARY, assert_same_training, load_model, plain_trace
from support.ranks import run_ranks

STEPS = random_steps([[17, 40, 5, 23], [33, 9, 21], [11, 25, 36, 8]], VOCABULARY)
LONG = Setup(mlp_chunk_tokens=7, recompute_layers=3, offloaded_layers=2, buffer_size=1000)


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        ("llama-biases", LONG),
        ("llama-biases", Setup((3, 1, 1), mlp_chunk_tokens=16, cheap_layers=2)),
        ("qwen2-tied", replace(LONG, layout=(2, 2, 2), recompute_layers=(2, 1), offloaded_layers=(2, 1), warmup=1)),
        ("qwen3", Setup((1, 2, 1), mlp_chunk_tokens=1000, defer=True)),
        ("llama", Setup((2, 1, 1), recompute_layers=4, offloaded_layers=4)),
    ],
    ids=str,
)
def test_training_is_that_of_transformers(tiny_model, kind, setup):
    assert_same_training(shardline_trace(tiny_model(kind), STEPS, setup), plain_trace(tiny_model(kind), STEPS))


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"], ["up_proj"], ["down_proj"]], ids=str)
def test_lora_is_that_of_peft(tiny_model, tmp_path, targets):
    model = tiny_model("llama-biases")
    adapter = save_adapter(tmp_path, model, target_modules=targets)
    ours = shardline_trace(model, STEPS, replace(LONG, layout=(2, 1, 1), adapter=adapter))
    assert_same_training(ours, plain_trace(model, STEPS, load=with_adapter(adapter)))


def test_chunks_drop_the_same_values(tiny_model, tmp_path):
    plain = Setup(adapter=save_adapter(tmp_path, tiny_model("llama"), lora_dropout=0.3))
    chunked = replace(LONG, layout=(2, 1, 1), adapter=plain.adapter)
    assert_same_training(*(shardline_trace(tiny_model("llama"), STEPS, setup) for setup in (chunked, plain)))


def test_frozen_layers_and_frozen_halves_of_a_chunked_mlp(tiny_model):
    parts = ("1.mlp.up_proj.weight", "2.mlp.down_proj.weight", "2.mlp.gate_proj.bias", "3.mlp.down_proj.bias")
    trained = frozenset(f"model.layers.{part}" for part in parts)

    def load(folder, dtype):
        model = load_model(folder, dtype)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trained)
        return model

    ours = shardline_trace(tiny_model("llama-biases"), STEPS, replace(LONG, layout=(2, 1, 1), trained=trained))
    assert_same_training(ours, plain_trace(tiny_model("llama-biases"), STEPS, load=load))


def _what_the_device_holds(folder, setup):
    """The most tokens that SwiGLU sees at once, and the layers whose inputs are alive when the loss is taken."""
    engine, _ = build_engine(folder, setup, 40)
    tokens, inputs, alive = [], [], []
    swiglu, forward = mlp.swiglu, LinearBlock.forward

    def counting(gate_up):
        tokens.append(len(gate_up))
        return swiglu(gate_up)

    def noting(block, stream, *others, **options):
        inputs.append(weakref.ref(stream))
        return forward(block, stream, *others, **options)

    class Looking(NextTokenLoss):
        def criterion(self, *arguments):
            score = super().criterion(*arguments)
            return lambda *given: alive.extend(each() is not None for each in inputs) or score(*given)

    mlp.swiglu, LinearBlock.forward = counting, noting
    engine.compute_gradients(Looking(STEPS[0][1:2]))
    return max(tokens), alive


def test_the_device_holds_neither_the_whole_mlp_nor_offloaded_inputs(tiny_model):
    (found,) = run_ranks(1, _what_the_device_holds, tiny_model("llama"), replace(LONG, recompute_layers=4)).values
    assert found == (7, [False, False, True, True])


@pytest.mark.parametrize("seed", range(5))
def test_a_stash_gives_back_what_it_took_and_uses_its_pages_again(monkeypatch, seed):
    monkeypatch.setattr(activations, "PAGE_BYTES", 64)
    chance, store = random.Random(seed), activations.ActivationOffload(torch.device("cpu"))
    in_flight, pages, most_pages = [], 0, 0
    for turn in range(60):
        if turn < 40 and (not in_flight or chance.random() < 0.5):
            dtype, rows, parked, layers = (
                chance.choice([torch.float32, torch.bfloat16]),
                chance.randint(1, 9),
                None,
                [],
            )
            for _ in range(chance.randint(1, 4)):
                value = torch.randn(rows, 8).to(dtype)[:, :7]
                parked = activations.OffloadedActivation(store, value, earlier=parked)
                parked.let_go()
                layers.append((parked, value))
                pages += -(-value.nbytes // 64)
            in_flight.append(layers)
            most_pages = max(most_pages, pages)
        elif in_flight:
            for parked, value in reversed(in_flight.pop(0)):
                assert torch.equal(parked.take(), value)
                pages -= -(-value.nbytes // 64)
    assert len(store.free_pages) + pages == most_pages


def test_a_job_with_both_keys_trains_and_evaluates_as_one_without(chat_job, tmp_path):
    job = chat_job | {"stage": "dpo", "dataset": "pairs_alpaca", "val_size": 2, "eval_strategy": "steps"}
    run_job(output_dir=tmp_path / "plain", **job)
    outcome = run_job((1, 2, 1), output_dir=tmp_path / "long", mlp_chunk_tokens=24, offload_layers=1, **job)
    assert "recompute_layers 1, mlp_chunk_tokens 24, offload_layers 1" in outcome.output
    assert logged(tmp_path / "long", "loss") == pytest.approx(logged(tmp_path / "plain", "loss"), abs=1e-5)
    last = [read_state(tmp_path / name)["log_history"][-2]["eval_loss"] for name in ("long", "plain")]
    assert last[0] == pytest.approx(last[1], abs=1e-5)
