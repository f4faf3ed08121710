"""QLoRA, against transformers with PEFT and bitsandbytes."""

import json
import random
import shutil
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from shardline.cli.main import main
from shardline.errors import UserError
from shardline.parallel.shards import Piece
from shardline.parallel.tensor.quantised import FourBitParameter, Quantisation, check_bitsandbytes
from shardline.training.job_keys import read_settings

from support.adapters import load_quantised, quantised_with_adapter, save_adapter
from support.engine import Setup, random_steps, shardline_trace, trainers_logits
from support.jobs import GOLDEN, command, job_arguments, logged, run_job, run_on_nodes, write_examples
from support.plain import VOCABULARY, assert_same_training, plain_trace, save_model
from support.ranks import run_ranks

pytestmark = pytest.mark.slow

functional = pytest.importorskip("bitsandbytes.functional")

STEPS = random_steps([[17, 40, 5, 23], [33, 9, 21], [11, 25, 36, 8]], VOCABULARY)
NF4 = Quantisation()


@pytest.fixture
def qlora_job(long_job):
    return long_job | {"finetuning_type": "lora", "quantization_bit": 4, "learning_rate": 1e-2}


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_holds_the_values_of_the_whole_tensor(seed):
    chance = random.Random(seed)
    height, width, unit = chance.randint(2, 300), chance.choice([7, 70, 96, 256]), chance.choice([1, 2, 16, 64])
    quantisation = Quantisation(chance.choice(["nf4", "fp4"]), chance.random() < 0.5)
    dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16])
    whole = torch.randn(height, width, generator=torch.Generator().manual_seed(seed)).to(dtype)
    options = {"quant_type": quantisation.kind, "compress_statistics": quantisation.double}
    expected = functional.dequantize_4bit(*functional.quantize_4bit(whole, **options))

    columns = range(*sorted(chance.sample([*range(0, width, unit), width], 2)))
    cut = chance.randrange(1, height)
    pieces = [Piece.of("w", (height, width), rows, columns) for rows in (range(cut, height), range(cut // 2 + 1))]
    parameter = FourBitParameter(tuple(pieces), frozen=frozenset(pieces), quantisation=quantisation)
    parameter.allocate(dtype, torch.device("cpu"))
    parameter.load(*parameter.sources(), whole)
    assert parameter.stored_bytes == parameter.data.nbytes + parameter.scales.nbytes
    exact = {"rtol": 0, "atol": 0} if quantisation.kind == "nf4" else {}  # bitsandbytes has two tables for fp4
    torch.testing.assert_close(parameter.values(), torch.cat([expected[piece.slices] for piece in pieces]), **exact)


def test_a_cut_at_block_boundaries_takes_four_and_a_half_bits_a_weight():
    parameter = FourBitParameter(
        (Piece.of("w", (5120, 13696), columns=range(6848, 13696)),), quantisation=Quantisation()
    )
    assert 8 * parameter.stored_bytes == 4.5 * parameter.size


@pytest.mark.parametrize(
    ("kind", "shape", "quantisation", "plan"),
    [
        ("llama", {"hidden_size": 128, "intermediate_size": 256, "deviation": 0.05}, NF4, {"layout": (2, 2, 1)}),
        ("llama-biases", {}, NF4, {}),
        ("qwen2-tied", {}, NF4, {"layout": (2, 2, 2), "recompute_layers": 1, "mlp_chunk_tokens": 9}),
        # At the usual deviation one gradient is as small as Adam's epsilon, which magnifies its rounding.
        ("qwen3", {"deviation": 0.12}, Quantisation("fp4", double=False), {"layout": (3, 1, 1)}),
        ("qwen3_5", {}, NF4, {"layout": (3, 2, 1)}),
    ],
    ids=["whole-blocks", "one-rank", "cut-blocks", "fp4", "hybrid"],
)
def test_training_is_that_of_peft_with_bitsandbytes(tmp_path, kind, shape, quantisation, plan):
    model = save_model(tmp_path / "model", kind, **shape)
    adapter = save_adapter(tmp_path / "adapter", model)
    ours = shardline_trace(model, STEPS, Setup(adapter=adapter, quantisation=quantisation, **plan))
    theirs = plain_trace(model, STEPS, load=quantised_with_adapter(adapter, quantisation))
    print(f"losses within {max(abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True)):.1e}")
    assert_same_training(ours, theirs)


def test_the_result_is_a_plain_adapter_for_the_quantised_model(qlora_job, tmp_path):
    ids, model = torch.arange(5, 35), qlora_job["model_name_or_path"]
    logits = trainers_logits((2, 2, 1), ids, output_dir=tmp_path / "four", **qlora_job)
    adapted = PeftModel.from_pretrained(load_quantised(model, NF4), tmp_path / "four").train()  # no inference kernel
    torch.testing.assert_close(logits, adapted(ids[None]).logits[0], atol=1e-4, rtol=0)

    run_job(output_dir=tmp_path / "one", **qlora_job)
    run_job(output_dir=tmp_path / "lora", **qlora_job | {"quantization_bit": "none"})
    four, one, lora = (logged(tmp_path / name, "loss") for name in ("four", "one", "lora"))
    assert four == pytest.approx(one, abs=1e-5)
    assert lora != pytest.approx(one, abs=1e-3)
    configs = [json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in ("one", "lora")]
    assert configs[0] == configs[1]


@pytest.mark.parametrize(("name", "family"), [("qwen1", "qwen"), ("baichuan2-13b", "baichuan2")])
def test_a_stored_fused_matrix_is_quantised_as_one_tensor(tmp_path, name, family):
    """So QLoRA is LoRA on a model whose stored matrices went through bitsandbytes."""
    command("convert", GOLDEN / name, tmp_path / "shards", "--model-family", family)
    command("merge", tmp_path / "shards", tmp_path / "rounded")
    (file,) = (tmp_path / "rounded").glob("*.safetensors")
    tensors = {key: value.float() for key, value in load_file(file).items()}
    for key, value in tensors.items():
        if value.ndim == 2 and (".layers." in key or ".h." in key):
            tensors[key] = functional.dequantize_4bit(
                *functional.quantize_4bit(value, quant_type="nf4", compress_statistics=True)
            )
    file.unlink()
    torch.save(tensors, tmp_path / "rounded" / "pytorch_model.bin")
    job = {"dataset": write_examples(tmp_path / "rows.jsonl", random_steps([[17, 40, 5]], 50)[0]), "max_steps": 2}
    job |= {"finetuning_type": "lora", "model_family": family, "global_batch_size": 3}
    run_job((2, 1, 1), model_name_or_path=GOLDEN / name, output_dir=tmp_path / "q", quantization_bit=4, **job)
    run_job(model_name_or_path=tmp_path / "rounded", output_dir=tmp_path / "plain", **job)
    assert logged(tmp_path / "q", "loss") == pytest.approx(logged(tmp_path / "plain", "loss"), abs=1e-5)


def test_shards_on_separate_disks_give_the_same_weights(qlora_job, tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    command("convert", qlora_job["model_name_or_path"], nodes[0] / "shards", "--tp", 3, "--pp", 2)
    shutil.copytree(nodes[0] / "shards", nodes[1] / "shards")
    for index, file in enumerate(sorted((nodes[0] / "shards").glob("*.safetensors"))):
        (nodes[index % 2] / "shards" / file.name).unlink()
    job = qlora_job | {"model_name_or_path": "shards", "layers_per_stage": "3,1"}
    run_on_nodes(nodes, (2, 2, 1), output_dir="out", **job)
    run_job(output_dir=tmp_path / "one", **qlora_job)
    assert logged(nodes[0] / "out", "loss") == pytest.approx(logged(tmp_path / "one", "loss"), abs=1e-5)


def test_it_resumes_in_another_layout_but_not_on_other_weights(qlora_job, tmp_path):
    run_job((2, 1, 1), output_dir=tmp_path / "whole", save_steps=3, **qlora_job)
    job = qlora_job | {"resume_from_checkpoint": tmp_path / "whole" / "checkpoint-3", "output_dir": tmp_path / "rest"}
    for key, value in (("quantization_bit", "none"), ("quantization_type", "fp4"), ("double_quantization", False)):
        outcome = run_job(check=False, **job | {key: value})
        assert f"`{key}` is" in outcome.output
        assert "so on other weights. Set it back" in outcome.output
    run_job((1, 2, 1), quantization_method="bitsandbytes", **job)
    assert logged(tmp_path / "rest", "loss") == pytest.approx(logged(tmp_path / "whole", "loss"), abs=1e-5)


def test_dpo_has_the_quantised_model_as_its_reference(chat_job, tmp_path):
    job = chat_job | {"stage": "dpo", "dataset": "pairs_alpaca", "quantization_bit": 4, "max_steps": 2}
    run_job((1, 2, 1), output_dir=tmp_path / "own", **job)
    named = {"ref_model": chat_job["model_name_or_path"], "ref_model_quantization_bit": 4}
    run_job(output_dir=tmp_path / "named", **job, **named)
    assert logged(tmp_path / "own", "loss")[0] == pytest.approx(0.693147, abs=1e-5)
    assert logged(tmp_path / "named", "loss") == pytest.approx(logged(tmp_path / "own", "loss"), abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization_bit": 8}, "`quantization_bit` is 8: only 4 bits"),
        ({"quantization_method": "hqq"}, "`quantization_method` is 'hqq'"),
        ({"finetuning_type": "full"}, "needs `finetuning_type: lora`"),
        ({"stage": "dpo", "ref_model": "other"}, "give `ref_model_quantization_bit` the value"),
    ],
    ids=str,
)
def test_what_cannot_be_quantised_so_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        read_settings({"model_name_or_path": "m", "dataset": "d", "output_dir": "o", "quantization_bit": 4} | keys)


@pytest.mark.parametrize("off", [None, 0, "none", False])
def test_without_bits_its_other_keys_are_ignored(off):
    job = {"model_name_or_path": "m", "dataset": "d", "output_dir": "o", "quantization_method": "hqq"}
    settings, notices = read_settings(job | {"quantization_bit": off})
    assert settings.quantisation is None
    assert "Ignoring quantization_method" in notices[0]


def test_a_quantised_matrix_cannot_train_whole(qlora_job, tmp_path):
    arguments = job_arguments(output_dir=tmp_path, additional_target="down_proj", **qlora_job)
    assert "would train whole, but `quantization_bit`" in run_ranks(1, main, ["train", *arguments], check=False).output


def test_without_bitsandbytes_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(UserError, match="pip install -U bitsandbytes"):
        check_bitsandbytes()
