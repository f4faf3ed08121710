"""What a run does not hold, or holds only rounded, reaches its checkpoints and its export as the source had it."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import save_file

from shardline.checkpoints_tools import tensor_files, weights
from shardline.cli.main import main
from shardline.training.checkpoint import inventory
from shardline.training.checkpoint.saver import Saver
from shardline.training.engine.engine import Engine

from support.adapters import export
from support.baichuan import stored_tensors
from support.corpus import messages
from support.jobs import change_config, command, job_arguments, logged, run_job, run_on_nodes, write_rows
from support.published import save_published
from support.ranks import run_ranks
from support.shard_files import assemble, assert_same_bits
from support.vision import ROWS, load_vision_model

TRAINS, FROZEN = (f"model.layers.{index}.input_layernorm.weight" for index in (3, 0))
EXTRA = ("mtp.fc.weight", "mtp.norm.weight", "score.weight", "count", "mask")


@pytest.fixture
def model(tiny_model, tmp_path):
    """In bf16, but for two norms. No 16 bits hold those, and fp32 does not hold the count."""
    folder = shutil.copytree(tiny_model("qwen2-tied"), tmp_path / "model")
    tensors = {name: x if name in (TRAINS, FROZEN) else x.bfloat16() for name, x in stored_tensors(folder).items()}
    torch.manual_seed(0)
    extra = [torch.randn(40, 30).bfloat16() * 1e-9, torch.randn(9), torch.randn(2, 5).half()]
    extra += [torch.tensor(2**40 + 1), torch.eye(3).bool()]
    save_file(tensors | dict(zip(EXTRA, extra, strict=True)), folder / "model.safetensors")
    return folder


@pytest.fixture
def job(long_job, model, tmp_path):
    return long_job | {"model_name_or_path": model, "max_steps": 2, "warmup_steps": 0, "output_dir": tmp_path / "out"}


def only(tensors, names):
    return {name: tensors[name] for name in names}


def types(tensors):
    return {name: value.dtype for name, value in tensors.items()}


def in_small_bands(arguments):
    weights.BAND_ELEMENTS, inventory.ELEMENTS_IN_MEMORY = 300, 700
    main(arguments)


def test_nodes_with_their_own_disks_carry_them_through_another_layout(job, model, tmp_path):
    """Each node has only its share of the source, and then of a checkpoint that the next one replaces."""
    source, nodes = stored_tensors(model), [tmp_path / "node0", tmp_path / "node1"]
    for rank, node in enumerate(reversed(nodes)):  # so that rank 0 must fetch what it carries
        command("convert", model, node / "shards", "--pp", 2, "--nodes", 2, "--node-rank", rank)
    job |= {"model_name_or_path": "shards", "output_dir": "out", "finetuning_type": "freeze", "bf16": True}
    job |= {"save_steps": 1, "save_total_limit": 1}
    output = run_on_nodes(nodes, (1, 2, 1), in_small_bands, **job).output
    assert "3 stored tensors" in output
    assert "mtp" not in output
    for folder in (model, *(node / "shards" for node in nodes)):
        shutil.rmtree(folder)
    run_on_nodes(nodes[::-1], (2, 1, 1), in_small_bands, **job | {"max_steps": 4})

    parts, exported = [node / "out" / "checkpoint-4" for node in nodes], stored_tensors(nodes[1] / "out")
    assert not (nodes[0] / "out" / "checkpoint-2").exists()
    assert types(exported) == types(source)
    assert_same_bits(only(exported, [*EXTRA, FROZEN]), only(source, [*EXTRA, FROZEN]))
    assert exported[TRAINS].equal(assemble(*parts)[TRAINS])
    assert not exported[TRAINS].equal(source[TRAINS])
    assert not exported[TRAINS].equal(exported[TRAINS].bfloat16().float())
    command("merge", *parts, tmp_path / "merged")
    assert_same_bits(stored_tensors(tmp_path / "merged"), exported)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_a_checkpoint_of_only_the_model_is_the_export(job, model, tmp_path, precision):
    out, source = job["output_dir"], stored_tensors(model)
    run_job((1, 1, 2), **job | {"max_steps": 6, precision: True}, finetuning_type="freeze", save_only_model=True)
    exported, dtype = stored_tensors(out), {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert types(exported) == dict.fromkeys(source, dtype) | types(only(source, [*EXTRA, TRAINS, FROZEN]))
    assert_same_bits(only(exported, [*EXTRA, FROZEN]), only(source, [*EXTRA, FROZEN]))
    stored = assemble(out / "checkpoint-6")
    assert_same_bits(stored, {name: value.to(stored[name].dtype) for name, value in exported.items()})
    assert (types(stored) == types(source)) == (precision == "bf16")  # fp16 does not fit into the source's types
    command("merge", out / "checkpoint-6", tmp_path / "same", "--dtype", str(dtype).removeprefix("torch."))
    assert_same_bits(stored_tensors(tmp_path / "same"), exported)
    command("merge", out / "checkpoint-6", tmp_path / "merged")
    assert types(stored_tensors(tmp_path / "merged")) == types(source)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_another_type_is_only_for_the_models_usual_tensors(model, tmp_path, dtype):
    source, kept = stored_tensors(model), (*EXTRA, TRAINS, FROZEN)
    expected = {name: value if name in kept else value.to(getattr(torch, dtype)) for name, value in source.items()}
    command("merge", model, tmp_path / "merged", "--dtype", dtype)
    assert_same_bits(stored_tensors(tmp_path / "merged"), expected)
    assert_same_bits(stored_tensors(export(tmp_path / "exported", model, infer_dtype=dtype)), expected)


def test_layers_that_the_config_cuts_off_are_not_carried(job, model):
    change_config(model, num_hidden_layers=3, layer_types=None)
    assert "15 stored tensors" in run_job(**job).output
    assert stored_tensors(job["output_dir"]).keys() == {name for name in stored_tensors(model) if ".3." not in name}


def test_verify_notices_a_lost_or_changed_draft_layer(model, tmp_path, capsys):
    other, tensors = shutil.copytree(model, tmp_path / "other"), stored_tensors(model)
    del tensors["mtp.fc.weight"], tensors["score.weight"]
    save_file(tensors | {"mtp.norm.weight": tensors["mtp.norm.weight"] + 1}, other / "model.safetensors")
    with pytest.raises(SystemExit, match="differ"):
        command("verify", model, other)
    output = capsys.readouterr().out
    assert "mtp.fc.weight: (40, 30) against absent" in output
    assert "mtp.norm.weight: largest difference 1" in output
    assert "score" not in output


def watching_memory(arguments):
    """What this process has gained by each save. Its buffers are scaled down, as the tensors are."""
    weights.BAND_ELEMENTS, inventory.ELEMENTS_IN_MEMORY, tensor_files.MAPPED_BYTES = 2**20, 2**22, 2**24
    start, gains, save = psutil.Process().memory_info().rss, [], Saver.save
    Saver.save = lambda *given: gains.append(psutil.Process().memory_info().rss - start) or save(*given)
    main(arguments)
    return max(gains)


@pytest.mark.slow
def test_they_do_not_wait_in_memory(job, model, tmp_path):
    def gain():
        return run_ranks(1, watching_memory, ["train", *job_arguments(**job, overwrite_output_dir=True)]).values[0]

    without, size = gain(), 2**28
    large = {f"mtp.{index}": torch.ones(2**13, size // 2**17) for index in range(4)}
    save_file(stored_tensors(model) | large, model / "model.safetensors")
    assert gain() - without < size / 2
    assert stored_tensors(job["output_dir"])["mtp.3"].eq(1).all()
    shutil.rmtree(tmp_path)


@pytest.fixture
def text_job(vision_model, tmp_path):
    rows = write_rows(tmp_path / "text.jsonl", ({"messages": messages(f"Say {n}.", "No." * n)} for n in range(1, 5)))
    return {
        **{"model_name_or_path": vision_model("qwen2_vl"), "dataset": rows, "template": "qwen2_vl", "stage": "sft"},
        **{"global_batch_size": 4, "max_steps": 2, "learning_rate": 3e-3, "output_dir": tmp_path / "out"},
    }


def holds_the_tower(arguments):
    built, build = [], Engine.__init__
    Engine.__init__ = lambda engine, *given: built.append(engine) or build(engine, *given)
    main(arguments)
    return any(piece.name.startswith("visual.") for each in built[0].parameters for piece in each.pieces)


def run_and_look(layout=(1, 1, 1), **keys):
    arguments = ["train", *job_arguments(layout, **keys)]
    outcome = run_ranks(layout[0] * layout[1] * layout[2], holds_the_tower, arguments)
    assert any(outcome.values) != ("tower is not loaded" in outcome.output)
    return any(outcome.values)


def tower_in(folder):
    tower = {name: value for name, value in stored_tensors(folder).items() if name.startswith("visual.")}
    assert tower
    return tower


def test_a_job_on_text_has_the_tower_only_in_its_results(text_job, vision_data, tmp_path):
    """Validation data with media brings the tower in, and may come or go on resuming."""
    out, seeing = text_job["output_dir"], {"eval_dataset": vision_data, "do_eval": True, "save_steps": 1}
    assert run_and_look(**text_job | seeing | {"output_dir": tmp_path / "held"})
    assert not run_and_look(**text_job, resume_from_checkpoint=tmp_path / "held" / "checkpoint-1")
    assert_same_bits(stored_tensors(out), stored_tensors(tmp_path / "held"))
    assert_same_bits(tower_in(out), tower_in(text_job["model_name_or_path"]))
    assert_same_bits(assemble(out / "checkpoint-2"), stored_tensors(out))
    load_vision_model(out)


@pytest.mark.slow
def test_a_carried_tower_can_see_again_after_resuming(text_job, vision_data, tmp_path):
    seeing = {"eval_dataset": vision_data, "do_eval": True, "max_steps": 3, "lr_scheduler_type": "constant"}
    assert not run_and_look((1, 2, 1), **text_job, lr_scheduler_type="constant")
    assert run_and_look(**text_job | seeing)
    run_job(**text_job | seeing | {"output_dir": tmp_path / "held"})
    ours, held = (json.loads((tmp_path / out / "eval_results.json").read_text()) for out in ("out", "held"))
    assert ours["eval_loss"] == pytest.approx(held["eval_loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_tower_that_is_to_train_is_loaded_even_for_text(text_job, method):
    assert run_and_look(**text_job, finetuning_type=method, freeze_vision_tower=False)


@pytest.mark.slow
def test_a_random_tower_is_the_same_whether_held_or_carried(text_job, vision_data, tmp_path):
    text_job |= {"train_from_scratch": True, "bf16": True}
    assert not run_and_look(**text_job)
    run_job(**text_job | {"dataset": vision_data, "output_dir": tmp_path / "held"})
    assert_same_bits(tower_in(text_job["output_dir"]), tower_in(tmp_path / "held"))
    command("verify", text_job["output_dir"], text_job["output_dir"] / "checkpoint-2")


# As if they were not installed.
WITHOUT_VISION_PACKAGES = """
import importlib.metadata, runpy, sys
sys.modules |= dict.fromkeys(["PIL", "av", "torchvision"])
find = importlib.metadata.Distribution.from_name
importlib.metadata.Distribution.from_name = lambda name: find("absent" if name.lower() in ("pillow", "av") else name)
runpy.run_module("shardline", run_name="__main__")
"""


@pytest.mark.slow
def test_text_needs_neither_the_vision_packages_nor_the_processors_files(text_job, vision_data, tmp_path):
    model = shutil.copytree(text_job["model_name_or_path"], tmp_path / "model")
    (model / "preprocessor_config.json").unlink()

    def train(**keys):
        arguments = job_arguments(**text_job | {"model_name_or_path": model} | keys)
        line = [sys.executable, "-c", WITHOUT_VISION_PACKAGES, "train", *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=False)

    done = train()
    assert done.returncode == 0, done.stderr
    assert len(logged(text_job["output_dir"], "loss")) == 2
    images = {"dataset": write_rows(tmp_path / "images.jsonl", [ROWS[3]]), "media_dir": vision_data.parent}
    assert "pip install pillow" in train(**images, output_dir=tmp_path / "other").stderr


def test_a_plan_without_data_takes_qwen3_5_to_read_text(tmp_path, capsys):
    model = f"model_name_or_path={save_published(tmp_path, 'qwen3_5')}"
    peaks = []
    for keys in ([], ["video_max_pixels=65536"]):
        command("plan", model, *keys, "--nodes", 1, "--gpus-per-node", 1, "--gpu", "A100-80G", "--json")
        result = capsys.readouterr()
        assert ("taken to be text" in result.err, "taken to be a video's" in result.err) == (not keys, bool(keys))
        peaks.append(json.loads(result.out)["layouts"][0]["peak_gpu_bytes"])
    assert peaks[0] < peaks[1]


def test_a_plan_counts_the_tower_only_if_there_may_be_media(text_job, tmp_path, capsys):
    model = shutil.copytree(text_job["model_name_or_path"], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["vision_config"] |= {"embed_dim": 1024, "depth": 32, "mlp_ratio": 4}
    (model / "config.json").write_text(json.dumps(config))
    entry = {"file_name": "text.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages", "images": "i"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mapped": entry}))

    def peak(**keys):
        arguments = job_arguments(**text_job | {"model_name_or_path": model, "bf16": True} | keys)
        command("plan", *arguments, "--nodes", 1, "--gpus-per-node", 1, "--gpu", "A100-80G", "--json")
        return json.loads(capsys.readouterr().out)["layouts"][0]["peak_gpu_bytes"]

    blocks = 32 * 12 * 1024**2 * 2
    assert peak(dataset="mapped", dataset_dir=tmp_path) - peak() == pytest.approx(blocks, rel=0.2)
