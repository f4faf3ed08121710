"""A config means what it means to transformers, and an absurd one is refused."""

import copy
import itertools
import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from shardline.errors import UserError
from shardline.models.architecture import read_architecture
from shardline.models.layers.registry import MIXERS
from shardline.models.shards import tensor_shapes

from support.jobs import change_config, command, logged, run_job, write_rows
from support.plain import load_model, stacked

TEXT = {
    **{"vocab_size": 160_000, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096},
}
TOWER = {"hidden_size": 256, "out_hidden_size": 256}
LINEAR, YARN = {"type": "linear", "factor": 2.0}, {"type": "yarn", "factor": 4.0}
ROPE_KEYS = {
    "rope_scaling": [None, {}, LINEAR, YARN | {"rope_theta": 777.0, "truncate": None}, YARN],
    "rope_parameters": [
        None,
        {"rope_type": "default", "rope_theta": 5e5},
        {"rope_type": "yarn", "factor": 3.0, "mrope_section": [8, 28, 28]},
    ],
    "rope_theta": [333.0],
    "original_max_position_embeddings": [256],
}


def rope_keys():
    """Every combination, with each key also left out."""
    choices = ([{}, *({key: value} for value in values)] for key, values in ROPE_KEYS.items())
    return [{key: value for part in parts for key, value in part.items()} for parts in itertools.product(*choices)]


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize(
    ("model_type", "rotary", "placed"),
    [
        ("llama", LlamaRotaryEmbedding, lambda keys: TEXT | keys),
        ("qwen2", Qwen2RotaryEmbedding, lambda keys: TEXT | keys),
        ("qwen2_5_vl", Qwen2_5_VLRotaryEmbedding, lambda keys: TEXT | keys | {"vision_config": TOWER}),
        ("qwen2_5_vl", Qwen2_5_VLRotaryEmbedding, lambda keys: {"text_config": TEXT | keys, "vision_config": TOWER}),
        (
            "qwen2_5_vl",
            Qwen2_5_VLRotaryEmbedding,
            lambda keys: {"text_config": TEXT, "vision_config": TOWER, "rope_scaling": LINEAR},
        ),
    ],
    ids=["llama", "qwen2", "flat", "in text_config", "beside text_config"],
)
def test_rope_is_what_transformers_makes_of_the_config(model_type, rotary, placed):
    for values in {json.dumps(placed(keys)): placed(keys) for keys in rope_keys()}.values():
        ours = read_architecture(values | {"model_type": model_type}, "config.json")
        config = AutoConfig.for_model(model_type, **copy.deepcopy(values)).get_text_config()
        theirs = rotary(config)
        assert torch.allclose(ours.rope.token_frequencies(128, [1], [1])[0], theirs.inv_freq, rtol=1e-5, atol=0), values
        assert ours.rope.amplitude == pytest.approx(theirs.attention_scaling), values
        if ours.vision:
            assert list(ours.vision.mrope_section) == config.rope_parameters.get("mrope_section", [16, 24, 24])


def test_a_run_with_both_spellings_has_the_loss_that_transformers_finds_in_its_export(tiny_model, tmp_path):
    model, ids = shutil.copytree(tiny_model("llama"), tmp_path / "model"), torch.arange(3, 200, 3)[None]
    change_config(model, rope_parameters={"rope_type": "default", "rope_theta": 50.0}, rope_scaling=YARN)
    row = {"input_ids": ids[0].tolist(), "labels": [-100, *ids[0, 1:].tolist()]}
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    out = tmp_path / "out"
    outcome = run_job(model_name_or_path=model, dataset=rows, output_dir=out, max_steps=1, learning_rate=0)
    assert logged(out, "loss") == [pytest.approx(load_model(out)(ids, labels=ids).loss.item(), abs=1e-5)]
    assert "theta is 10000, as transformers loads this model, and not the 50.0" in outcome.output


HYBRID = TEXT | {"model_type": "qwen3_5_text", "num_hidden_layers": 6}


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"partial_rotary_factor": 0.5, "full_attention_interval": 2},
        {"partial_rotary_factor": 0.5, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}},
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}, "rope_scaling": YARN},
        {"layer_types": ["full_attention", "linear_attention"] * 3, "full_attention_interval": 4, "head_dim": 64},
    ],
    ids=["defaults", "beside", "inside wins", "replaced", "listed"],
)
def test_a_hybrids_layers_and_partial_rope_are_what_transformers_makes_of_them(keys):
    config, ours = AutoConfig.for_model(**copy.deepcopy(HYBRID | keys)), read_architecture(HYBRID | keys, "config.json")
    assert [type(layer.mixer) for layer in ours.layer_kinds] == [MIXERS[name] for name in config.layer_types]
    frequencies = ours.rope.token_frequencies(ours.rope.turned(config.head_dim), [1], [1])[0]
    torch.testing.assert_close(frequencies, Qwen3_5TextRotaryEmbedding(config).inv_freq, rtol=1e-5, atol=0)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_vl"])
@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True)])
def test_the_newer_families_tie_by_the_outer_key(model_type, outer, inner):
    values = {
        "text_config": TEXT | {"tie_word_embeddings": inner},
        "vision_config": TOWER,
        "tie_word_embeddings": outer,
    }
    values["text_config"]["vocab_size"] = 250_000
    assert read_architecture(values | {"model_type": model_type}, "config.json").tied == outer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_num_value_heads": 24}, "linear_num_key_heads must divide linear_num_value_heads"),
        ({"linear_conv_kernel_dim": 10**8}, "`linear_conv_kernel_dim` is 100000000"),
        ({"linear_key_head_dim": 0}, "`linear_key_head_dim` is 0"),
        ({"partial_rotary_factor": 0.001}, "partial_rotary_factor must give an even number"),
        ({"full_attention_interval": 0}, "`full_attention_interval` is 0"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 6}, "has no `linear_attention` layers"),
        ({"model_type": "llama", "rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor` is 0.5"),
    ],
    ids=lambda value: next(reversed(value)) if isinstance(value, dict) else "",
)
def test_an_impossible_hybrid_is_refused_by_name(change, message):
    with pytest.raises(UserError, match=message):
        read_architecture(HYBRID | change, "config.json")


@pytest.mark.parametrize("model_type", ["qwen4", "llama4"])
@pytest.mark.parametrize("line", ["train model_name_or_path=. dataset=d output_dir=out", "convert . ../out"])
def test_an_unknown_model_type_is_refused_with_the_known_ones(tmp_path, monkeypatch, model_type, line):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": TEXT}))
    with pytest.raises(
        SystemExit, match=f"model_type '{model_type}'. Shardline trains: baichuan, llama, .*qwen3_next, qwen3_vl"
    ):
        command(*line.split())


HUGE = 10**8


@pytest.mark.parametrize(
    "change",
    [
        *({key: HUGE} for key in [*TEXT, "head_dim", "num_labels"] if key != "max_position_embeddings"),
        {"max_position_embeddings": 10**400},
        {"rope_theta": float("inf")},
        {"rms_norm_eps": float("inf")},
        {"rope_parameters": {"full_attention": {"rope_theta": 5e5}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_absurd_size_is_refused_by_name(change):
    vision = {"model_type": "qwen2_vl", "vision_config": TOWER}
    for values in ({"model_type": "llama", **TEXT, **change}, vision | {"text_config": TEXT | change}):
        with pytest.raises(UserError, match=f"`{next(iter(change))}` is"):
            read_architecture(values, "config.json")


@pytest.mark.parametrize(
    ("model_type", "key"),
    [
        *(("qwen2_vl", key) for key in ("depth", "embed_dim", "mlp_ratio", "hidden_size", "num_heads", "num_labels")),
        *(("qwen2_5_vl", key) for key in ("depth", "hidden_size", "intermediate_size", "out_hidden_size")),
        *(("qwen2_5_vl", key) for key in ("patch_size", "temporal_patch_size", "spatial_merge_size", "window_size")),
    ],
)
def test_an_absurd_tower_is_refused_by_name(model_type, key):
    with pytest.raises(UserError, match=f"`{key}` is {HUGE}"):
        read_architecture({"model_type": model_type, **TEXT, "vision_config": TOWER | {key: HUGE}}, "config.json")


@pytest.mark.parametrize(
    "line",
    [
        "train model_name_or_path=model dataset=d output_dir=out",
        "preview model_name_or_path=model dataset=d",
        "plan model_name_or_path=model --gpu A10",
        "export model_name_or_path=model export_dir=out",
        "convert model out",
        "verify model model",
    ],
)
def test_every_command_refuses_a_hundred_million_layers(tiny_model, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPROC_PER_NODE", "2")  # so that `train` checks before it starts a rank
    change_config(shutil.copytree(tiny_model("llama"), tmp_path / "model"), num_hidden_layers=1e8)
    with pytest.raises(SystemExit, match=r"`num_hidden_layers` is 100000000\.0: .* less than or equal to 512"):
        command(*line.split())


@pytest.mark.parametrize(
    "model_type", ["qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "qwen3_5_moe", "qwen3_vl_moe"]
)
@pytest.mark.parametrize(
    "keys",
    [{}, {"num_experts": 20, "decoder_sparse_step": 2, "mlp_only_layers": [3], "shared_expert_intermediate_size": 9}],
    ids=["defaults", "given"],
)
def test_a_mixture_has_the_tensors_of_transformers(model_type, keys):
    text = {"vocab_size": 250_000, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 6}
    text |= {"num_attention_heads": 16, **keys}
    has_tower = model_type in ("qwen3_5_moe", "qwen3_vl_moe")
    values = {"model_type": model_type, **({"text_config": text, "vision_config": TOWER} if has_tower else text)}
    ours = read_architecture(values, "config.json")
    with torch.device("meta"):
        model_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        model = model_class.from_config(AutoConfig.for_model(**copy.deepcopy(values)))
    theirs = {ours.names.published(name): value for name, value in model.named_parameters()}
    assert tensor_shapes(ours) == {name: value.shape for name, value in stacked(theirs, None).items()}
    router = next(module for module in model.modules() if type(module).__name__.endswith("TopKRouter"))
    kind = ours.layer_kinds[1].feed_forward
    assert (kind.experts_per_token, kind.normalised_routing) == (router.top_k, getattr(router, "norm_topk_prob", True))
