"""`shardline convert`, `merge` and `verify`, and training from shards."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

from shardline.checkpoints_tools import tensor_files, weights
from shardline.checkpoints_tools.owned_folder import OwnedFolder

from support.baichuan import stored_tensors
from support.engine import random_steps
from support.jobs import (
    GOLDEN,
    change_config,
    command,
    files_in,
    golden_family,
    logged,
    run_job,
    run_on_nodes,
    write_examples,
)
from support.plain import load_model
from support.shard_files import assemble, assert_same_bits, flip_byte

pytestmark = pytest.mark.slow

FAMILIES = [
    "llama-biases",
    "qwen2-tied",
    "qwen3",
    "qwen1",
    "baichuan1-7b",
    "baichuan1-13b",
    "baichuan2-7b",
    "baichuan2-13b",
]


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    return str(stop.value)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen2-tied"), tmp_path / "model")


@pytest.fixture
def shards(model, tmp_path):
    command("convert", model, tmp_path / "shards", "--tp", 2, "--pp", 2)
    return tmp_path / "shards"


@pytest.fixture
def job(tmp_path):
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([[17, 12, 5, 9]], 200)[0])
    return {"dataset": rows, "global_batch_size": 2, "max_steps": 2, "learning_rate": 1e-3, "save_strategy": "no"}


def check_round_trip_and_training(source, family, job, tmp_path):
    first, second, merged = tmp_path / "first", tmp_path / "second", tmp_path / "merged"
    command("convert", source, first, "--tp", 2, "--pp", 2, *(["--model-family", family] if family else []))
    command("convert", first, second, "--tp", 3, "--pp", 3)
    command("merge", second, merged)
    original = stored_tensors(source)
    assert_same_bits(assemble(first), original)
    assert_same_bits(stored_tensors(merged), original)
    assert (merged / "config.json").read_bytes() == (source / "config.json").read_bytes()
    command("verify", second, source)

    run_job((2, 1, 1), **job, model_name_or_path=source, model_family=family, output_dir=tmp_path / "from-hf")
    run_job((2, 1, 1), **job, model_name_or_path=second, output_dir=tmp_path / "from-shards")
    assert logged(tmp_path / "from-shards", "loss") == logged(tmp_path / "from-hf", "loss")
    assert_same_bits(stored_tensors(tmp_path / "from-shards"), stored_tensors(tmp_path / "from-hf"))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_keeps_every_bit_and_trains_alike_from_shards(tiny_model, job, tmp_path, name):
    source, family = (GOLDEN / name, golden_family(name)) if (GOLDEN / name).is_dir() else (tiny_model(name), None)
    check_round_trip_and_training(source, family, job, tmp_path)


def test_smollm2_keeps_every_bit_and_trains_alike_from_shards(smollm2, job, tmp_path):
    check_round_trip_and_training(smollm2, None, job, tmp_path)
    shutil.rmtree(tmp_path)  # 2 GB


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_layouts_with_pieces_and_files_of_any_size(tiny_model, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    source = folder = tiny_model(chance.choice(["llama", "llama-biases", "qwen2-tied", "qwen3"]))
    monkeypatch.setattr(tensor_files, "MAPPED_BYTES", 50_000)
    monkeypatch.setattr(tensor_files, "FILE_BYTES", chance.choice([1, 60_000, 10**9]))
    for link in range(3):
        monkeypatch.setattr(weights, "BAND_ELEMENTS", chance.choice([300, 1000, 10**6]))
        command("convert", folder, tmp_path / str(link), "--tp", chance.randint(1, 4), "--pp", chance.randint(1, 4))
        folder = tmp_path / str(link)
    command("merge", folder, tmp_path / "merged")
    assert_same_bits(load_model(tmp_path / "merged").state_dict(), load_model(source).state_dict())


@pytest.mark.parametrize("tied_names", [["lm_head"], ["model.embed_tokens", "lm_head"]], ids=str)
def test_merging_restores_names_types_and_files_after_the_source_is_gone(model, tmp_path, tied_names):
    tensors = {name: value if "norm" in name else value.half() for name, value in stored_tensors(model).items()}
    tied = tensors.pop("model.embed_tokens.weight")
    tensors |= {f"{name}.weight": tied.clone() for name in tied_names}
    tensors["model.layers.0.mlp.up_proj.weight"][0, :3] = torch.tensor([torch.nan, -0.0, torch.inf])
    tensors |= {"count": torch.tensor(7), "mask": torch.ones(1, 3, 3).bool(), "none": torch.ones(0, 2)}
    save_file(tensors, model / "model.safetensors")
    change_config(model, unheard_of=[1, "\u00e9"])
    for name in ("qwen.tiktoken", "modeling_qwen.py", "kernel.cu", "README.md", "LICENSE"):
        (model / name).write_text(name)
    before = files_in(model)
    command("convert", model, tmp_path / "shards", "--tp", 2, "--pp", 2)
    assert files_in(model) == before
    shutil.rmtree(model)
    command("merge", tmp_path / "shards", model)
    assert_same_bits(stored_tensors(model), tensors)
    assert files_in(model) | {"model.safetensors": None} == before | {"model.safetensors": None}


def test_merging_into_another_type(model, shards, tmp_path):
    command("merge", shards, tmp_path / "half", "--dtype", "bfloat16")
    assert_same_bits(
        stored_tensors(tmp_path / "half"), {name: x.bfloat16() for name, x in stored_tensors(model).items()}
    )
    assert load_model(tmp_path / "half", "auto").dtype == torch.bfloat16


def test_each_node_converts_its_own_share(model, shards, job, tmp_path):
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    for rank, node in enumerate(nodes):
        command("convert", model, node / "share", "--tp", 2, "--pp", 2, "--nodes", 2, "--node-rank", rank)
        assert {path.name for path in (node / "share").glob("*.safetensors")} == {
            f"weights-pp{rank}-tp{index}.safetensors" for index in (0, 1)
        }
    assert files_in(nodes[0] / "share") | files_in(nodes[1] / "share") == files_in(shards)
    command("merge", nodes[1] / "share", nodes[0] / "share", tmp_path / "merged")
    assert_same_bits(stored_tensors(tmp_path / "merged"), stored_tensors(model))
    assert "weights-pp1-tp0.safetensors, which holds model.layers" in refusal(
        "merge", nodes[0] / "share", tmp_path / "x"
    )

    run_job((1, 2, 1), **job, model_name_or_path=model, output_dir=tmp_path / "from-hf")
    run_on_nodes(nodes[::-1], (1, 2, 1), **job, model_name_or_path="share", output_dir="out")
    assert_same_bits(stored_tensors(nodes[1] / "out"), stored_tensors(tmp_path / "from-hf"))
    outcome = run_on_nodes([nodes[0]] * 2, (1, 2, 1), **job, model_name_or_path="share", output_dir="out", check=False)
    assert all("weights-pp1-tp0.safetensors, which holds" in output for output in outcome.outputs)


def test_shares_of_different_models_do_not_mix(model, shards, tmp_path):
    tensors = stored_tensors(model)
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, model / "model.safetensors")
    command("convert", model, tmp_path / "other", "--tp", 2, "--pp", 2, "--nodes", 2, "--node-rank", 0)
    assert "not parts of one whole" in refusal("merge", tmp_path / "other", shards, tmp_path / "merged")


@pytest.mark.parametrize("seed", range(20))
def test_a_flipped_bit_anywhere_is_found(shards, tmp_path, seed):
    chance = random.Random(seed)
    path = shards / "manifest.json" if seed % 4 == 0 else chance.choice(sorted(shards.glob("*.safetensors")))
    in_header = seed % 4 == 1
    flip_byte(path, chance.randrange(2000 if in_header else path.stat().st_size - 1), 1 << chance.randrange(8))
    for words in (
        ["merge", shards, tmp_path / "out"],
        ["convert", shards, tmp_path / "out"],
        ["verify", shards, shards],
    ):
        assert str(path) in refusal(*words)
        assert not (tmp_path / "out").exists()


def test_a_flipped_bit_stops_training_before_step_1(shards, job, tmp_path):
    flip_byte(shards / "weights-pp1-tp1.safetensors", -5)
    outcome = run_job((1, 2, 1), **job, model_name_or_path=shards, output_dir=tmp_path / "out", check=False)
    assert outcome.exit_codes == [1, 1]
    assert "weights-pp1-tp1.safetensors is damaged" in outcome.output
    assert "Step" not in outcome.output.replace("Steps:", "")


def test_a_missing_model_file_is_refused_and_an_edited_one_is_reported(shards, tmp_path, capsys):
    change_config(shards, rms_norm_eps=0.1)
    command("merge", shards, tmp_path / "edited")
    assert "config.json is changed since" in capsys.readouterr().out
    (shards / "generation_config.json").unlink()
    assert "lacks generation_config.json" in refusal("merge", shards, tmp_path / "out")


def test_no_file_is_larger_than_a_small_machine_can_map(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 60_000)
    command("convert", model, tmp_path / "shards")
    assert max(path.stat().st_size for path in (tmp_path / "shards").iterdir()) < 63_000
    assert_same_bits(assemble(tmp_path / "shards"), stored_tensors(model))


def renamed(manifest, target):
    manifest["files"][target] = manifest["files"].pop("weights-pp0-tp0.safetensors")


def first_pieces(manifest):
    return manifest["files"]["weights-pp0-tp0.safetensors"]["pieces"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: renamed(manifest, "../model/model.safetensors"), "points outside"),
        (lambda manifest: renamed(manifest, "/weights.safetensors"), "points outside"),
        (lambda manifest: manifest.update(removable_files=[".."]), "points outside"),
        (lambda manifest: manifest.update(model_files={"../model/config.json": 0}), "points outside"),
        (lambda manifest: first_pieces(manifest).pop(0), "every element of model.embed_tokens.weight"),
        (lambda manifest: first_pieces(manifest)[0].update(start=[1, 0]), "every element of model.embed_tokens.weight"),
        (lambda manifest: first_pieces(manifest)[0].update(tensor="x"), "fits none of its tensors"),
        (lambda manifest: manifest.update(version=4), "version 4.*Upgrade"),
    ],
)
def test_an_unsound_manifest_is_refused(shards, tmp_path, change, message):
    manifest = json.loads((shards / "manifest.json").read_text())
    change(manifest)
    (shards / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(SystemExit, match=message):
        command("merge", shards, tmp_path / "out")


def test_no_command_writes_into_a_folder_that_has_files(model, shards, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("mine")
    (tmp_path / "file").write_text("mine")
    before = files_in(tmp_path)
    for name, source in (("convert", model), ("merge", shards)):
        for out in (tmp_path / "mine", model, shards):
            assert "is not empty" in refusal(name, source, out)
        assert "Cannot write" in refusal(name, source, tmp_path / "file")
    assert files_in(tmp_path) == before


def test_what_a_killed_command_left_is_no_obstacle_but_a_running_one_is(model, tmp_path):
    running = OwnedFolder(tmp_path / "out")
    (running.work / "staging").mkdir()
    (running.work / "staging" / "half.safetensors").touch()
    assert "Another Shardline command" in refusal("convert", model, tmp_path / "out")
    running.close()
    command("convert", model, tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 10", "up to --tp 9 and --pp 4"),
        ("--pp 5", "up to --tp 9 and --pp 4"),
        ("--nodes 2", "give both"),
        ("--nodes 2 --node-rank 2", "from 0 to N - 1"),
        ("--model-family baichuan2", "has model_type 'qwen2'"),
    ],
)
def test_bad_flags(model, tmp_path, flags, message):
    assert message in refusal("convert", model, tmp_path / "out", *flags.split())


def test_verify_names_the_tensor_that_differs(model, shards, capsys):
    tensors = stored_tensors(model)
    tensors["model.layers.2.mlp.up_proj.weight"][3, 4] += 1e-4
    save_file(tensors, model / "model.safetensors")
    assert refusal("verify", model, shards) == "The models differ."
    assert "model.layers.2.mlp.up_proj.weight: largest difference 0.0001\n" in capsys.readouterr().out
    command("verify", model, shards, "--tolerance", 1e-3)
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, model / "model.safetensors")
    assert "differ" in refusal("verify", model, shards, "--tolerance", 1e9)


def test_verify_finds_another_config_by_its_logits(model, shards, tiny_model, capsys):
    change_config(model, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    assert "differ" in refusal("verify", shards, model)
    output = capsys.readouterr().out
    assert "Mismatch in rope" in output
    assert "50 of 50 are identical" in output
    assert float(output.split("Logits: largest difference ")[1]) > 1e-3
    assert "differ" in refusal("verify", shards, GOLDEN / "qwen1")
