"""A folder that does not hold the config's model is refused before step 1."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.checkpoints_tools.hf_folder import locate_model, read_json_object
from shardline.checkpoints_tools.hf_reader import HFWeights
from shardline.checkpoints_tools.weights import unexpected_tensors
from shardline.errors import UserError
from shardline.models.architecture import read_architecture
from shardline.models.shards import tensor_shapes
from shardline.parallel.shards import Piece

from support.jobs import change_config
from support.plain import load_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


@pytest.fixture
def in_several_files(folder):
    load_model(folder).save_pretrained(folder.with_name("several"), max_shard_size="100KB")
    return folder.with_name("several")


def read_all(folder):
    folder = locate_model(str(folder), weights=True)
    architecture = read_architecture(read_json_object(folder / "config.json"), "config.json")
    weights = HFWeights(folder, architecture)
    return {name: weights.read(Piece.of(name, shape)) for name, shape in tensor_shapes(architecture).items()}


def change_weights(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


def test_weights_in_several_files(folder, in_several_files):
    torch.testing.assert_close(read_all(in_several_files), load_file(folder / "model.safetensors"), rtol=0, atol=0)


def test_a_wrong_path_and_an_empty_folder(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        read_all(tmp_path / "absent" / "model")
    with pytest.raises(UserError, match="is not a folder"):
        read_all(tmp_path / "absent")
    with pytest.raises(UserError, match=r"has no config\.json"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "is cut off"),
        (lambda path: path.write_bytes(b""), "is cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "is a Git LFS pointer"),
    ],
)
def test_a_damaged_weight_file_is_named(in_several_files, damage, message):
    (path,) = in_several_files.glob("model-00002-*")
    damage(path)
    with pytest.raises(UserError, match=f"{path.name} .*{message.removeprefix('is ')}"):
        read_all(in_several_files)


def test_random_weights_must_be_asked_for(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="train_from_scratch"):
        read_all(folder)


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
@pytest.mark.parametrize("target", ["../model/model.safetensors", "{folder}/model.safetensors", "..", ""])
def test_an_index_cannot_point_outside_its_folder(folder, in_several_files, index, target):
    (in_several_files / "model.safetensors.index.json").unlink()
    (in_several_files / index).write_text(json.dumps({"weight_map": {"lm_head.weight": target.format(folder=folder)}}))
    with pytest.raises(UserError, match="in its own folder"):
        read_all(in_several_files)


def test_an_untied_model_needs_its_head(folder):
    change_weights(folder, {"lm_head.weight": None})
    with pytest.raises(UserError, match=r"lack lm_head\.weight"):
        read_all(folder)


def test_a_tied_model_may_store_its_head_only_if_that_is_the_embedding(folder):
    change_config(folder, tie_word_embeddings=True)
    with pytest.raises(UserError, match="Set tie_word_embeddings to false"):
        read_all(folder)
    change_weights(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    assert "lm_head.weight" not in read_all(folder)


def test_a_tied_model_may_store_only_its_head(folder):
    change_config(folder, tie_word_embeddings=True)
    change_weights(folder, {"model.embed_tokens.weight": None})
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    assert torch.equal(read_all(folder)["model.embed_tokens.weight"], head)


def test_extra_tensors_are_reported_but_old_frequency_buffers_and_the_draft_layer_are_not(folder):
    extra = ("model.layers.0.self_attn.rotary_emb.inv_freq", "score", "mtp.norm.weight")
    change_weights(folder, dict.fromkeys(extra, torch.ones(3)))
    architecture = read_architecture(read_json_object(folder / "config.json"), "config.json")
    assert unexpected_tensors(HFWeights(folder, architecture), architecture) == ["score"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}, "`rope_type` is 'longrope'"),
        ({"rope_scaling": {"type": "su"}}, "`rope_type` is 'su'"),
        ({"rope_scaling": {"type": "linear"}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "mixtral"}, "'mixtral'.*llama, .*qwen2, .*qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "`hidden_size` is missing"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"vocab_size": 300}, r"shape \[259, 48\].*implies \[300, 48\]"),
    ],
    ids=str,
)
def test_a_config_that_would_train_another_model_is_refused(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        read_all(folder)


@pytest.fixture
def tensors_for_bin(folder):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def test_bin_weights_may_be_views_with_any_strides(folder, tensors_for_bin):
    transposed = {name: value.t().contiguous().t() for name, value in tensors_for_bin.items()}
    shifted = torch.nn.Parameter(torch.cat([torch.ones(5), tensors_for_bin["model.norm.weight"]])[5:])
    torch.save(transposed | {"model.norm.weight": shifted}, folder / "pytorch_model.bin")
    torch.testing.assert_close(read_all(folder), tensors_for_bin, rtol=0, atol=0)


def test_a_bin_file_is_mapped_and_not_read_in(folder, tensors_for_bin):
    torch.save(tensors_for_bin, folder / "pytorch_model.bin")
    head = read_all(folder)["lm_head.weight"]
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith("pytorch_model.bin")]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in mappings]
    assert any(head.data_ptr() in span for span in spans)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_bin_file_runs_no_code(folder, tensors_for_bin):
    torch.save(tensors_for_bin | {"extra": MakesAFolder(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="objects other than tensors"):
        read_all(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, tensors: path.write_bytes(path.read_bytes()[:-100]), "is cut off"),
        (lambda path, tensors: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path, tensors: torch.save({"module": tensors}, path), "only tensors by name"),
        (lambda path, tensors: torch.save(tensors, path, _use_new_zipfile_serialization=False), "before 1.6"),
    ],
)
def test_an_unusable_bin_file_is_named(folder, tensors_for_bin, damage, message):
    torch.save(tensors_for_bin, folder / "pytorch_model.bin")
    damage(folder / "pytorch_model.bin", tensors_for_bin)
    with pytest.raises(UserError, match=f"pytorch_model.bin .*{message}"):
        read_all(folder)
