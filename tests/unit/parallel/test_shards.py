import math
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shardline.checkpoints_tools.hf_folder import read_json_object
from shardline.models.architecture import read_architecture
from shardline.models.random_weights import random_piece
from shardline.models.shards import piece_holders, shard_model, tensor_shapes
from shardline.parallel.comm.group import Group
from shardline.parallel.data import buckets
from shardline.parallel.partition import partition_aligned, partition_heads
from shardline.parallel.shards import Piece
from shardline.planner.search.layouts import split_layers

from support.jobs import PUBLISHED


def random_config(chance):
    groups = chance.randint(1, 5)
    return {
        "model_type": chance.choice(["llama", "qwen2", "qwen3"]),
        "num_hidden_layers": chance.randint(1, 5),
        "hidden_size": chance.randint(2, 9),
        "intermediate_size": chance.randint(35, 60),
        "num_key_value_heads": groups,
        "num_attention_heads": groups * chance.randint(1, 7),
        "head_dim": 2,
        "vocab_size": chance.randint(35, 90),
        "tie_word_embeddings": chance.random() < 0.5,
        "attention_bias": chance.random() < 0.5,
    }


def random_hybrid(chance):
    key_heads = chance.randint(1, 7)
    return random_config(chance) | {
        "model_type": "qwen3_5_text",
        "head_dim": 8,
        "full_attention_interval": chance.randint(1, 3),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * chance.randint(1, 3),
        "linear_key_head_dim": chance.randint(1, 3),
        "linear_value_head_dim": chance.randint(1, 3),
    }


@pytest.mark.parametrize("draw", [random_config, random_hybrid])
def test_each_element_is_owned_by_one_replica_of_its_first_holder(monkeypatch, draw):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 60)
    chance = random.Random(0)
    for _ in range(40):
        architecture = read_architecture(draw(chance), "config.json")
        tp, pp = chance.randint(1, min(9, architecture.max_tensor_ranks)), chance.randint(1, architecture.layers)
        replicas = tuple(range(chance.randint(1, 5)))
        shards = shard_model(architecture, split_layers(architecture, pp, 16), tp)
        holders = piece_holders(shards)
        owners = {name: torch.zeros(shape) for name, shape in tensor_shapes(architecture).items()}
        for coordinate, shard in shards.items():
            for slab in buckets.cut_into_slabs(shard.parameters()):
                for replica in replicas if holders[slab.source][0] == coordinate else ():
                    owners[slab.piece.name][slab.owned(Group(replicas, replica, None)).piece.slices] += 1
        assert all((count == 1).all() for count in owners.values())


def test_each_query_head_is_on_one_rank_beside_its_own_keys():
    for groups in range(1, 9):
        for group_size in range(1, 8):
            for ranks in range(1, groups * group_size + 1):
                dealt = [partition_heads(groups * group_size, groups, ranks, rank) for rank in range(ranks)]
                assert [head for heads in dealt for head in heads.query] == list(range(groups * group_size))
                for heads in dealt:
                    local_size = len(heads.query) // len(heads.key_value)
                    local = [heads.key_value[index // local_size] for index in range(len(heads.query))]
                    assert local == [head // group_size for head in heads.query]


@pytest.mark.parametrize(("width", "ranks"), [(29568, 8), (13696, 4), (11008, 3), (32001, 8)])
def test_large_widths_are_cut_at_multiples_of_64(width, ranks):
    shares = [partition_aligned(width, ranks, rank) for rank in range(ranks)]
    assert [index for share in shares for index in share] == list(range(width))
    assert all(share.start % 64 == 0 for share in shares)
    assert max(map(len, shares)) - min(map(len, shares)) < 128


def test_random_weights_do_not_depend_on_how_a_tensor_is_cut():
    chance = random.Random(0)
    architecture = read_architecture({**random_config(chance), "pad_token_id": 30}, "config.json")
    name, shape = "model.embed_tokens.weight", (1300, 1100)
    whole = random_piece(architecture, 1, Piece.of(name, shape))
    for _ in range(20):
        piece = Piece.of(name, shape, *(range(*sorted(chance.sample(range(size + 1), 2))) for size in shape))
        assert torch.equal(random_piece(architecture, 1, piece), whole[piece.slices])
    assert whole.std() == pytest.approx(0.02, rel=0.01)
    assert not whole[30].any()
    for other in (
        random_piece(architecture, 2, Piece.of(name, shape)),
        random_piece(architecture, 1, Piece.of("w", shape)),
    ):
        assert (whole * other).mean().abs() < 0.01 * whole.var()
    assert (whole[:512, :512] * whole[512:1024, 512:1024]).mean().abs() < 0.01 * whole.var()


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published models' configs")
def test_published_configs_have_the_tensors_that_transformers_gives_them():
    checked = 0
    for path in sorted(PUBLISHED.glob("configs/*/config.json")):
        values = read_json_object(path)
        if values["model_type"] in ("llama", "qwen2", "qwen3"):
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path.parent))
            architecture = read_architecture(values, str(path))
            assert tensor_shapes(architecture) == {name: value.shape for name, value in model.named_parameters()}
            pieces = piece_holders(shard_model(architecture, split_layers(architecture, 4, 4096), 8))
            assert sum(math.prod(piece.shape) for piece in pieces) == model.num_parameters()
            frequencies = architecture.rope.token_frequencies(architecture.layer_kinds[0].mixer.head_size, [1], [1])[0]
            expected = type(model.model.rotary_emb)(model.config).inv_freq
            torch.testing.assert_close(frequencies, expected, rtol=1e-6, atol=0)
            checked += 1
    assert checked >= 15
