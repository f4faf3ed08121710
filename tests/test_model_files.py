"""A folder that does not hold the config's model is refused before step 1, and an export replaces a model whole."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.checkpoints_tools import hf_writer
from shardline.checkpoints_tools.hf_folder import locate_model, read_json_object
from shardline.checkpoints_tools.hf_reader import HFWeights
from shardline.errors import UserError
from shardline.models.architecture import read_architecture
from shardline.models.shards import tensor_shapes
from shardline.parallel.shards import Piece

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


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_json_object(folder / "config.json") | changes))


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


def test_an_index_cannot_point_outside_its_folder(in_several_files):
    index = {"weight_map": {"lm_head.weight": "../model/model.safetensors"}}
    (in_several_files / "model.safetensors.index.json").write_text(json.dumps(index))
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


def test_extra_tensors_are_reported_but_old_frequency_buffers_are_not(folder):
    change_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3), "score": torch.ones(3)})
    architecture = read_architecture(read_json_object(folder / "config.json"), "config.json")
    assert HFWeights(folder, architecture).unused == ["score"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}, "`rope_type` is 'longrope'"),
        ({"rope_scaling": {"type": "su"}}, "`rope_type` is 'su'"),
        ({"rope_scaling": {"type": "linear"}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "mixtral"}, "'mixtral'.*llama, qwen2, qwen3"),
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


def write_doubled(folder, tensors):
    doubled = ((name, 2 * value) for name, value in tensors)
    hf_writer.write_hf_folder(folder, doubled, torch.float32, {"config.json": (folder / "config.json").read_bytes()})


@pytest.mark.parametrize("file_bytes", [60_000, 10**9])
@pytest.mark.parametrize("earlier", ["folder", "in_several_files"])
def test_an_export_replaces_the_earlier_model_and_nothing_else(request, monkeypatch, earlier, file_bytes):
    monkeypatch.setattr(hf_writer, "FILE_BYTES", file_bytes)
    folder = request.getfixturevalue(earlier)
    (folder / "model-notes.safetensors").write_text("mine")
    (folder / "chat_template.jinja").write_text("of the earlier model")
    before = {name: value.clone() for name, value in read_all(folder).items()}
    write_doubled(folder, before.items())
    after = dict(load_model(folder).named_parameters())
    torch.testing.assert_close(after, {name: 2 * value for name, value in before.items()}, rtol=0, atol=0)
    assert (folder / "model.safetensors").exists() == (file_bytes == 10**9)
    assert (folder / "model-notes.safetensors").read_text() == "mine"
    assert not (folder / "chat_template.jinja").exists()


def test_an_export_that_fails_leaves_the_earlier_model(folder, monkeypatch):
    monkeypatch.setattr(hf_writer, "FILE_BYTES", 60_000)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def failing():
        yield from read_all(folder).items()
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_doubled(folder, failing())
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
