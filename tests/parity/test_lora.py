"""LoRA and frozen weights in the engine, against PEFT and against the publishers' gradients."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.corpus.rows.example import Example
from shardline.models.architecture import read_architecture
from shardline.models.shards import parameter_count
from shardline.parallel.shards import Piece
from shardline.parallel.tensor import low_rank
from shardline.training.inputs.method import choose_method
from shardline.training.job_keys import read_settings
from shardline.training.objectives.next_token import NextTokenLoss

from support.adapters import save_adapter, with_adapter
from support.baichuan import stored_tensors
from support.engine import Setup, build_engine, random_steps, shardline_trace
from support.jobs import GOLDEN, command, golden_family
from support.plain import VOCABULARY, assert_same_training, load_model, plain_trace
from support.ranks import run_ranks

LENGTHS = [[17, 40, 5, 23, 31, 2], [33, 9, 21, 14, 27], [11, 25, 36, 8, 19, 30]]


def answers_in_the_second_half():
    """Under sequence parallelism, one TP rank's tokens then have no label."""
    return [
        [Example(ids, np.where(np.arange(len(ids)) < len(ids) // 2, -100, ids)) for ids, *_ in step]
        for step in random_steps(LENGTHS, VOCABULARY)
    ]


@pytest.mark.parametrize(
    ("kind", "setup", "config"),
    [
        ("llama", Setup((2, 2, 1), micro_batch_tokens=1), {}),
        ("llama-biases", Setup((3, 1, 2), recompute_layers=4, buffer_size=100), {"use_rslora": True}),
        ("llama", Setup((4, 1, 1)), {"target_modules": ["q_proj", "v_proj", "up_proj"]}),  # KV heads are copied
        ("qwen3", Setup((1, 3, 1)), {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [2]}),
        ("qwen3", Setup((2, 1, 1)), {"modules_to_save": ["norm", "q_norm", "k_proj", "lm_head"]}),
        ("qwen2-tied", Setup((2, 2, 2)), {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2-tied", Setup(), {"modules_to_save": ["embed_tokens"]}),
    ],
    ids=lambda value: str(value).replace(" ", ""),
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_gradients_and_weights_are_pefts(tiny_model, tmp_path, kind, setup, config):
    adapter, steps = save_adapter(tmp_path, tiny_model(kind), **config), answers_in_the_second_half()
    ours = shardline_trace(tiny_model(kind), steps, replace(setup, adapter=adapter))
    assert_same_training(ours, plain_trace(tiny_model(kind), steps, load=with_adapter(adapter)))


def _reduced_before_the_first_layer(folder, setup):
    """The share of the adapter's gradient that is on its way when the backward pass reaches that layer."""
    engine, _ = build_engine(folder, setup, 40)
    sync, first, shares = engine.gradients, engine._shard.layers[0].parameters(), []
    total = sum(slab.piece.size for bucket in sync.buckets for slab in bucket)

    def noting(parameter):
        shares.append(1 - sum(slab.piece.size for bucket in sync._waiting for slab in bucket) / total)
        sync._on_gradient(parameter)

    for parameter in first:
        parameter.on_gradient = noting
    engine.compute_gradients(NextTokenLoss(random_steps([[20, 20]], VOCABULARY)[0]))
    return shares[0]


def test_an_adapters_gradients_are_reduced_while_the_backward_pass_runs(tiny_model, tmp_path):
    setup = Setup((1, 1, 2), adapter=save_adapter(tmp_path, tiny_model("llama")))
    assert min(run_ranks(2, _reduced_before_the_first_layer, tiny_model("llama"), setup).values) > 2 / 3  # of 3 / 4


@pytest.mark.parametrize("name", ["qwen1", "baichuan1-7b", "baichuan2-13b"])
def test_fused_projections_have_one_a_and_one_b(tmp_path, name):
    """The base is the publisher's weights less the update, so their gradients give A's and B's by the chain rule."""
    weights, expected = stored_tensors(GOLDEN / name), load_file(GOLDEN / name / "expected.safetensors")
    base, adapter, gradients, random = dict(weights), {}, {}, torch.Generator().manual_seed(0)
    for key, weight in weights.items():
        if weight.ndim == 2 and key.split(".")[2:3] != ["weight"] and key != "lm_head.weight":
            a, b = (0.1 * torch.randn(shape, generator=random) for shape in ((3, weight.shape[1]), (len(weight), 3)))
            module, gradient = key.removesuffix(".weight"), expected[f"grad.{key}"]
            base[key] = weight - 2 * b @ a
            adapter |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            gradients |= {f"{module}.lora_A.weight": 2 * b.T @ gradient, f"{module}.lora_B.weight": 2 * gradient @ a.T}
    assert any("c_attn" in key or "W_pack" in key for key in adapter)
    for folder in ("base", "adapter"):
        (tmp_path / folder).mkdir()
    shutil.copy(GOLDEN / name / "config.json", tmp_path / "base")
    save_file(base, tmp_path / "base" / "model.safetensors")
    save_file(
        {f"base_model.model.{key}": value for key, value in adapter.items()},
        tmp_path / "adapter" / "adapter_model.safetensors",
    )
    (tmp_path / "adapter" / "adapter_config.json").write_text('{"r": 3, "lora_alpha": 6}')

    examples = [Example(ids, np.append(-100, ids[1:])) for ids in expected["input_ids"].int().numpy()]
    setup = Setup((2, 2, 1), family=golden_family(name), adapter=tmp_path / "adapter")
    ours = shardline_trace(tmp_path / "base", [examples], setup)
    assert ours.losses == pytest.approx([expected["loss"].item()], abs=1e-4, rel=0)
    torch.testing.assert_close(ours.gradients[0], gradients, atol=1e-5, rtol=0)

    keys = {"model_name_or_path": "base", "adapter_name_or_path": "adapter", "export_dir": "merged"}
    paths = (f"{key}={tmp_path / folder}" for key, folder in keys.items())
    command("export", *paths, "infer_dtype=float32", f"model_family={golden_family(name)}")
    torch.testing.assert_close(stored_tensors(tmp_path / "merged"), weights, atol=1e-6, rtol=0)


def kept(share, tokens, module, width, *seed):
    keys = torch.from_numpy(low_rank.random_keys(tokens, *seed))
    columns = low_rank._column_keys(Piece.of(f"{module}.lora_A.weight", (1, width)), torch.device("cpu"))
    return low_rank.drop(torch.ones(tokens, width), keys, columns, share) > 0


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_dropout_masks_are_fair_and_independent(share):
    mask = kept(share, 1000, "q", 1000, 0, 0, 0).double()
    deviation = (share * (1 - share) / 1000) ** 0.5
    assert mask.mean() == pytest.approx(1 - share, abs=0.002)
    assert [mask.mean(0).std(), mask.mean(1).std()] == pytest.approx([deviation] * 2, rel=0.1)
    others = [
        kept(share, 1000, "k", 1000, 0, 0, 0),
        kept(share, 1000, "q", 1000, 0, 1, 0),
        mask.roll(1, 0),
        mask.roll(1, 1),
    ]
    for other in others:
        assert abs(torch.stack([mask.flatten(), other.flatten()]).corrcoef()[0, 1]) < 0.005


class _GivenDropout(torch.nn.Module):
    def __init__(self, module, seeds):
        super().__init__()
        self.module, self.seeds = module, iter(seeds)

    def forward(self, x):
        return x * kept(0.3, x.shape[1], self.module, x.shape[2], *next(self.seeds)) / 0.7


@pytest.mark.parametrize("setup", [Setup(), Setup((2, 2, 2), recompute_layers=2, micro_batch_tokens=30)], ids=str)
def test_dropout_depends_on_no_layout_grouping_or_recomputation(tiny_model, tmp_path, setup):
    """PEFT is given our masks."""
    adapter, steps = save_adapter(tmp_path, tiny_model("llama"), lora_dropout=0.3), answers_in_the_second_half()
    seeds = [(0, step, index) for step, examples in enumerate(steps) for index in range(len(examples))]

    def load(folder, dtype):
        model = with_adapter(adapter)(folder, dtype)
        for name, module in list(model.named_modules()):
            if hasattr(module, "lora_dropout"):
                module.lora_dropout["default"] = _GivenDropout(name.removeprefix("base_model.model."), seeds)
        return model

    ours = shardline_trace(tiny_model("llama"), steps, replace(setup, adapter=adapter))
    assert_same_training(ours, plain_trace(tiny_model("llama"), steps, load=load))


@pytest.mark.parametrize(
    ("kind", "setup", "parts"),
    [
        ("llama-biases", Setup((2, 3, 1), recompute_layers=1), ["layers.3."]),  # two stages get no gradient
        ("llama", Setup((1, 3, 2), defer=True), ["layers.0.mlp"]),  # two stages have nothing to train
        ("qwen2-tied", Setup((1, 2, 1)), ["layers.2.self_attn", "embed_tokens"]),
        ("llama", Setup((1, 2, 1)), ["lm_head"]),
    ],
    ids=str,
)
def test_frozen_weights(tiny_model, kind, setup, parts):
    def load(folder, dtype=torch.float32):
        model = load_model(folder, dtype)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(any(part in name for part in parts))
        return model

    trained = frozenset(name for name, value in load(tiny_model(kind)).named_parameters() if value.requires_grad)
    steps = answers_in_the_second_half()
    ours = shardline_trace(tiny_model(kind), steps, replace(setup, trained=trained))
    assert_same_training(ours, plain_trace(tiny_model(kind), steps, load=load))


def _sizes(folder, setup):
    engine, _ = build_engine(folder, setup, 8)
    gradients = sum(parameter.grad.numel() for parameter in engine.parameters if hasattr(parameter, "grad"))
    return gradients, sum(each.master.numel() for each in engine.optimizer.operands.values())


def test_frozen_weights_have_no_gradient_and_no_master(tiny_model, tmp_path):
    adapter = save_adapter(tmp_path, tiny_model("llama"))
    trainable, _ = with_adapter(adapter)(tiny_model("llama")).get_nb_trainable_parameters()
    setup = Setup(dtype=torch.bfloat16, adapter=adapter)
    assert run_ranks(1, _sizes, tiny_model("llama"), setup).values == [(trainable, trainable)]


def test_qwen_14b_has_llama_factorys_count():
    shape = {"num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 27392, "num_attention_heads": 40}
    config = (
        json.loads((GOLDEN / "qwen1" / "config.json").read_text()) | shape | {"kv_channels": 128, "vocab_size": 152064}
    )
    architecture = read_architecture(config, "config.json")
    settings, _ = read_settings({"model_name_or_path": "m", "dataset": "d", "output_dir": "o", "lora_target": "all"})
    assert parameter_count(architecture) == 14_167_290_880
    assert parameter_count(architecture, choose_method(settings, architecture).tuning) == 27_893_760
