"""Rounding to 16 bits keeps what was learned: in exports, in merged checkpoints, and under an adapter that trains."""

import functools
import json
import random
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from shardline.checkpoints_tools.adapters.adapter import Adapter
from shardline.checkpoints_tools.adapters.merging import merged
from shardline.checkpoints_tools.stored_model import open_stored_model
from shardline.parallel.shards import Piece
from shardline.parallel.tensor import quantised

from support.adapters import export, save_adapter, with_adapter
from support.baichuan import stored_tensors
from support.engine import loaded_weights
from support.jobs import ROOT, command, files_in, job_arguments, run_job
from support.plain import load_model, save_model
from support.ranks import run_ranks

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 256, "intermediate_size": 600, "num_hidden_layers": 2}
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights have the usual deviation, where bf16 has a spacing of about 1e-4."""

    @functools.cache
    def in_type(dtype=torch.bfloat16):
        folder = save_model(tmp_path_factory.mktemp("model"), "llama", 0.02, **WIDE)
        load_model(folder, dtype).save_pretrained(folder)
        return folder

    return in_type


def adapter_of(folder, model, deviation, change=lambda name, value: value, **config):
    """`deviation` is that of its updates."""
    save_adapter(folder, model, r=8, lora_alpha=8, **config)
    weights, seeded = load_file(folder / "adapter_model.safetensors"), torch.Generator().manual_seed(len(folder.name))
    for name, value in weights.items():
        if "lora_" in name:
            weights[name] = change(name, torch.randn(value.shape, generator=seeded) * (deviation / 8**0.5) ** 0.5)
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


def pefts_sum(model, *adapters):
    exact = load_model(model)
    for adapter in adapters:
        exact = PeftModel.from_pretrained(exact, adapter).merge_and_unload()
    return exact.state_dict()


def kept_and_error(start, exact, rounded, part=...):
    """The projection on the update, and the squared error over that of rounding to nearest."""
    names = [name for name in rounded if not torch.equal(start[name].float(), exact[name].float())]
    dtype = rounded[names[0]].dtype
    start, exact, rounded = (
        torch.cat([tensors[name][part].flatten() for name in names]).double() for tensors in (start, exact, rounded)
    )
    update = exact - start
    error = (rounded - exact).square().sum() / (exact.to(dtype) - exact).square().sum()
    return float((rounded - start) @ update / (update @ update)), float(error)


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "deviation"),
    [
        *((torch.bfloat16, size) for size in (3e-6, 1e-5, 3e-5, 1e-4, 1e-3)),
        (torch.float16, 1e-6),
        (torch.float16, 2e-4),
    ],
)
def test_an_export_keeps_small_updates_and_is_no_worse_for_large_ones(model, tmp_path, dtype, deviation):
    base = model(dtype)
    adapter = adapter_of(tmp_path / "adapter", base, deviation, target_modules=["q_proj", "up_proj", "down_proj"])
    start, ours = stored_tensors(base), stored_tensors(export(tmp_path / "merged", base, adapter))
    kept, error = kept_and_error(start, pefts_sum(base, adapter), ours)
    print(f"kept {kept:.3f}, squared error {error:.2f} of nearest's")
    assert kept == pytest.approx(1, abs=0.02)
    assert error < 1.01 or deviation / torch.finfo(dtype).eps < 0.1
    assert {value.dtype for value in ours.values()} == {dtype}
    changed = {name.split(".")[-2] for name in start if not torch.equal(start[name], ours[name])}
    assert changed == {"q_proj", "up_proj", "down_proj"}
    assert files_in(export(tmp_path / "again", base, adapter)) == files_in(tmp_path / "merged")


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_small_and_large_updates_in_one_matrix(model, tmp_path, axis):
    def every_other_is_small(name, value):
        if ("lora_B", "lora_A")[axis] in name:
            value.movedim(axis, 0)[::2] /= 200
        return value

    adapter = adapter_of(tmp_path / "adapter", model(), 2e-3, every_other_is_small)
    tensors = (
        stored_tensors(model()),
        pefts_sum(model(), adapter),
        stored_tensors(export(tmp_path / "m", model(), adapter)),
    )
    small, large = ((*[slice(None)] * axis, slice(first, None, 2)) for first in (0, 1))
    assert kept_and_error(*tensors, small)[0] == pytest.approx(1, abs=0.02)
    assert kept_and_error(*tensors, large)[1] < 1.01


def test_any_rows_have_the_values_of_the_whole(model, tmp_path):
    architecture, whole = open_stored_model([model()], None).architecture, stored_tensors(model())[UP]
    folders = [
        save_adapter(tmp_path / "whole", model(), 2e-5, target_modules=["q_proj"], modules_to_save=["up_proj"]),
        adapter_of(tmp_path / "a", model(), 3e-5),
        adapter_of(tmp_path / "bb", model(), 1e-5),
    ]
    adapters, chance = [Adapter(folder, architecture) for folder in folders], random.Random(0)
    expected = merged(Piece.of(UP, whole.shape), whole, adapters, torch.bfloat16)
    assert kept_and_error({UP: whole}, pefts_sum(model(), *folders), {UP: expected})[0] == pytest.approx(1, abs=0.03)
    for _ in range(50):
        piece = Piece.of(UP, whole.shape, range(*sorted(chance.sample(range(len(whole) + 1), 2))))
        assert_same_bits(merged(piece, whole[piece.slices], adapters, torch.bfloat16), expected[piece.slices])


@pytest.mark.parametrize("learned", [0, 1e-5, 3e-5, 1e-4, 1e-3, "one step"])
def test_a_float32_model_is_exported_with_what_it_learned(model, tmp_path, learned):
    """The export has only the trained weights to go by. Adam's first step moves all of them equally far."""
    start, seeded = stored_tensors(model()), torch.Generator().manual_seed(0)
    noise = {name: torch.randn(value.shape, generator=seeded) for name, value in start.items()}
    exact = {
        name: start[name] + (4e-5 * z.sign() if learned == "one step" else learned * z) for name, z in noise.items()
    }
    save_file(exact, shutil.copytree(model(), tmp_path / "trained") / "model.safetensors")
    ours = stored_tensors(export(tmp_path / "exported", tmp_path / "trained"))
    if not learned:
        return assert_same_bits(ours, start)
    matrices = {name: value for name, value in ours.items() if value.dim() == 2}
    kept, error = kept_and_error(start, exact, matrices)
    assert kept == pytest.approx(1, abs=0.02)
    assert error < 1.01 or learned != 1e-3


@pytest.mark.parametrize("trained", ["adapter", "whole"])
def test_ties_of_float16_weights_do_not_multiply_an_update(model, tmp_path, trained):
    base = model(torch.float16)
    sources = [base, adapter_of(tmp_path / "adapter", base, 2e-6)]
    exact = pefts_sum(*sources)
    if trained == "whole":
        sources = [export(tmp_path / "whole", *sources, infer_dtype="float32")]
    ours = stored_tensors(export(tmp_path / "merged", *sources, infer_dtype="bfloat16"))
    assert kept_and_error(stored_tensors(base), exact, ours)[0] == pytest.approx(1, abs=0.1)  # nearest gives over 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_that_never_lay_on_the_grid_are_rounded_to_nearest(model, tmp_path, dtype):
    ours = stored_tensors(export(tmp_path / "exported", model(dtype), infer_dtype="bfloat16"))
    assert_same_bits(ours, {name: value.bfloat16() for name, value in stored_tensors(model(dtype)).items()})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_merges_to_the_model_that_it_trained(model, long_job, tmp_path, precision):
    out, keys = (
        tmp_path / "out",
        {"max_steps": 3, "warmup_steps": 0, "learning_rate": 5e-6, "bf16": precision == "bf16"},
    )
    run_job(**long_job | keys | {"model_name_or_path": model()}, output_dir=out)
    command("convert", out / "checkpoint-3", tmp_path / "shards", "--tp", 3)
    for source in ("out/checkpoint-3", "shards"):
        command("merge", tmp_path / source, tmp_path / f"merged-{source[0]}")
    ours = stored_tensors(tmp_path / "merged-o")
    assert_same_bits(stored_tensors(tmp_path / "merged-s"), ours)
    assert_same_bits(stored_tensors(export(tmp_path / "exported", out)), ours)
    command("verify", out / "checkpoint-3", tmp_path / "merged-o")
    if precision == "bf16":
        assert_same_bits(ours, stored_tensors(out))
    else:
        assert kept_and_error(stored_tensors(model()), stored_tensors(out), ours)[0] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_adapters_whole_tensors_are_rounded_as_they_trained(model, long_job, tmp_path, precision):
    keys = {"max_steps": 3, "warmup_steps": 0, "learning_rate": 1e-5, "bf16": precision == "bf16"}
    keys |= {"model_name_or_path": model(), "finetuning_type": "lora", "additional_target": "lm_head"}
    run_job(**long_job | keys, output_dir=tmp_path / "out")
    head, master = "lm_head.weight", stored_tensors(tmp_path / "out")["base_model.model.lm_head.weight"]
    ours = stored_tensors(export(tmp_path / "merged", model(), tmp_path / "out"))[head]
    if precision == "bf16":
        assert_same_bits(ours, master.bfloat16())
    else:
        assert kept_and_error(stored_tensors(model()), {head: master}, {head: ours})[0] == pytest.approx(1, abs=0.04)


def test_training_merges_to_the_exports_weights_in_every_layout(model, long_job, tmp_path):
    parent = adapter_of(tmp_path / "parent", model(), 2e-5)
    exported = {name: value.float() for name, value in stored_tensors(export(tmp_path / "m", model(), parent)).items()}
    job = long_job | {"model_name_or_path": model(), "adapter_name_or_path": parent, "create_new_adapter": True}
    job |= {"finetuning_type": "lora", "additional_target": "o_proj", "bf16": True, "max_steps": 1, "warmup_steps": 0}
    for layout in ((1, 1, 1), (3, 1, 2)):
        (ours,) = loaded_weights(layout, **job, output_dir=tmp_path / str(layout[0]))
        assert_same_bits(ours, exported)


def _matrices_to_quantise(arguments):
    seen, load = {}, quantised.FourBitParameter.load

    def noting(self, source, whole):
        seen[source.name] = whole.clone()
        load(self, source, whole)

    quantised.FourBitParameter.load = noting
    command("train", *arguments)
    return seen


def test_quantising_starts_from_the_exports_weights(model, long_job, tmp_path):
    pytest.importorskip("bitsandbytes.functional")
    parent = adapter_of(tmp_path / "parent", model(), 2e-5)
    job = long_job | {"model_name_or_path": model(), "adapter_name_or_path": parent, "create_new_adapter": True}
    job |= {"finetuning_type": "lora", "quantization_bit": 4, "bf16": True, "max_steps": 1, "warmup_steps": 0}
    (seen,) = run_ranks(1, _matrices_to_quantise, job_arguments(**job, output_dir=tmp_path / "out")).values
    exported = stored_tensors(export(tmp_path / "merged", model(), parent))
    assert_same_bits(seen, {name: value for name, value in exported.items() if "_proj" in name})


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize("begun_by", ["0.8.0", "this release"])
def test_a_run_keeps_the_frozen_weights_that_it_began_with(tmp_path, stage, begun_by):
    """Through two resumptions, in each of which DPO needs more of its reference."""
    for version in ("format_v1", "format_v2"):
        shutil.copytree(ROOT / "tests" / version, tmp_path / version)
    folder, base = tmp_path / "format_v2" / "stacked", tmp_path / "format_v1" / "model"
    job = {"job_file": "job.yaml", "cwd": folder, "stage": stage, "finetuning_type": "lora", "output_dir": stage}
    job["dataset"] = "../pairs.jsonl" if stage == "dpo" else "../../format_v1/rows.jsonl"
    nearest = {name: value.bfloat16().float() for name, value in pefts_sum(base, folder / "parent").items()}
    del nearest["lm_head.weight"]
    begun_with = nearest
    if begun_by == "this release":
        shutil.rmtree(folder / stage)
        (begun_with,) = loaded_weights((1, 1, 1), **job)
        assert any(not torch.equal(begun_with[name], nearest[name]) for name in nearest)
    for steps, layout in ((2, (1, 2, 1)), (3, (2, 1, 1))):
        (ours,) = loaded_weights(layout, **job, max_steps=steps)
        assert_same_bits(ours, begun_with)
        state = json.loads((folder / stage / f"checkpoint-{steps}" / "manifest.json").read_text())["training"]
        assert state["origin"]["attempt"] == steps


@pytest.mark.parametrize("whole", [None, ["embed_tokens"], ["lm_head"]], ids=str)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_that_keeps_the_head_tied(tiny_model, long_job, tmp_path, whole):
    base, ids = tiny_model("qwen2-tied"), torch.arange(16)[None]
    adapter = save_adapter(tmp_path / "a", base, 0.05, modules_to_save=whole, ensure_weight_tying=True)
    run_job((1, 2, 1), **long_job, finetuning_type="lora", adapter_name_or_path=adapter, output_dir=tmp_path / "b")
    for name in "ab":
        ours = load_model(export(tmp_path / f"merged-{name}", base, tmp_path / name, infer_dtype="float32"))
        torch.testing.assert_close(ours(ids).logits, with_adapter(tmp_path / name)(base)(ids).logits, atol=1e-5, rtol=0)
        assert ours.config.tie_word_embeddings
    before, after = (stored_tensors(tmp_path / f"merged-{name}")["model.embed_tokens.weight"] for name in "ab")
    assert torch.equal(before, after) == (whole is None)
