"""Rows in segments, and rows shared by CP ranks, give the losses and gradients of plain transformers."""

import functools
import gc
import random
from dataclasses import replace

import pytest
import torch

from shardline.models.segments import Cut
from shardline.training.engine.loss import LogProbabilities
from shardline.training.objectives.next_token import NextTokenLoss

from support.adapters import save_adapter, with_adapter
from support.baichuan import PlainBaichuan13B
from support.cuts import cut_at_random, random_lengths, use_random_cuts
from support.engine import Setup, build_engine, random_steps, shardline_trace
from support.jobs import GOLDEN, golden_family
from support.plain import MODELS, VOCABULARY, assert_same_training, load_model, plain_trace, save_model
from support.ranks import run_ranks

LENGTHS = [[150, 7, 1, 33, 2, 9], [70, 3, 21]]  # DeltaNet's chunks have 64 tokens, and the window 5
STEPS = random_steps(LENGTHS, VOCABULARY)
CUT = Setup(micro_batch_tokens=10, token_pipelining=True)
AUX = 0.5


def check(folder, setup, seed=0, steps=STEPS, **plain):
    ours = shardline_trace(folder, steps, setup, functools.partial(cut_at_random, seed=seed))
    theirs = plain_trace(folder, steps, aux=setup.aux, **plain)
    pairs = zip(ours.gradients, theirs.gradients, strict=True)
    print(f"gradients within {max((a[name] - b[name]).abs().max() for a, b in pairs for name in a):.1e}")
    assert_same_training(ours, theirs)
    for reported, found in zip(ours.metrics, theirs.metrics, strict=True):
        if setup.aux:
            loads = found["loads"].double()
            assert reported["expert_imbalance"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean())
            assert reported["aux_loss"] == pytest.approx(found["aux_loss"], abs=1e-5)


def random_setup(chance, kind, cp):
    tp, dp = chance.choice([(1, 1), (2, 1), (1, 2)]) if cp < 3 else (1, 1)
    pp = chance.randint(1, 3 if tp * dp * cp < 3 else 2)
    order = list(range(tp * pp * dp * cp))
    chance.shuffle(order)
    return replace(
        CUT,
        layout=(tp, pp, dp),
        cp=cp,
        rank_order=tuple(order),
        recompute_layers=chance.randint(0, 2),
        cheap_layers=chance.randint(0, 1),
        offloaded_layers=chance.randint(0, 1),
        mlp_chunk_tokens=chance.choice([0, 16]),
        warmup=chance.randint(0, 2),
        defer=tuple(chance.choice([0, 1, 4]) for _ in range(pp)),
        aux=AUX * ("num_experts" in MODELS[kind]),
    )


def test_the_random_cuts_are_hard_ones():
    cuts = [random_lengths(length, seed) for length in (150, 70, 33) for seed in range(len(MODELS))]
    assert any(each[0] == 1 for each in cuts)
    assert any(each[-1] == 1 for each in cuts)
    assert any(each[at : at + 2] == [1, 1] for each in cuts for at in range(1, len(each) - 2))
    assert any(max(each) > 64 for each in cuts)


@pytest.mark.parametrize("kind", MODELS)
def test_any_cuts_in_any_plan(tiny_model, kind):
    seed = list(MODELS).index(kind)
    check(tiny_model(kind), random_setup(random.Random(seed), kind, cp=1), seed)


@pytest.mark.parametrize("kind", MODELS)
def test_context_parallelism_on_rows_of_mixed_lengths(tiny_model, kind):
    setup = random_setup(random.Random(kind), kind, cp=2)
    check(tiny_model(kind), replace(setup, token_pipelining=False, micro_batch_tokens=100))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_both_with_more_ranks_than_kv_heads_or_tokens(tiny_model, kind):
    check(tiny_model(kind), random_setup(random.Random(kind), kind, cp=4), seed=list(MODELS).index(kind))


@pytest.mark.parametrize(
    "setup",
    [replace(CUT, layout=(2, 2, 1), recompute_layers=1), Setup(cp=3), replace(CUT, layout=(1, 2, 1), cp=2)],
    ids=str,
)
def test_alibi_and_the_z_loss(setup):
    """One step: after an update of this model, even whole rows differ by nearly the tolerance."""
    steps = random_steps([[*LENGTHS[0], *LENGTHS[1]]], 240)
    check(GOLDEN / "baichuan2-13b", replace(setup, family="baichuan2"), steps=steps, load=PlainBaichuan13B)


@pytest.mark.parametrize("name", ["qwen1", "baichuan1-7b", "baichuan1-13b", "baichuan2-7b"])
def test_the_families_that_transformers_lacks_give_what_their_whole_rows_give(name):
    """Those are held against their publishers' figures."""
    steps, family = random_steps([[40, 7, 23]], 240), golden_family(name)
    whole = shardline_trace(GOLDEN / name, steps, Setup(family=family))
    cut = shardline_trace(GOLDEN / name, steps, replace(CUT, layout=(1, 2, 1), cp=2, family=family), cut_at_random)
    assert_same_training(cut, whole)


def test_dynamic_rope_follows_the_whole_rows_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}
    folder = save_model(tmp_path, "llama", max_position_embeddings=32, rope_parameters=rope)
    check(folder, replace(CUT, cp=2), steps=random_steps([[20, 50, 100]], VOCABULARY))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {}),
        (
            "qwen3",
            {"target_modules": ["k_proj", "v_proj", "down_proj"], "layers_to_transform": [3], "lora_alpha": 64},
        ),  # a stage is frozen
        ("qwen3_5", {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "v_proj"]}),
    ],
    ids=["llama", "frozen", "hybrid"],
)
def test_lora(tiny_model, tmp_path, kind, config):
    adapter = save_adapter(tmp_path, tiny_model(kind), **config)
    setup = replace(CUT, layout=(1, 2, 1), cp=2, adapter=adapter, recompute_layers=1, layers_per_stage=(2, 2))
    check(tiny_model(kind), setup, load=with_adapter(adapter))


def test_dropout_drops_the_same_values(tiny_model, tmp_path):
    adapter = save_adapter(tmp_path, tiny_model("llama"), lora_dropout=0.3)
    whole = shardline_trace(tiny_model("llama"), STEPS, Setup(adapter=adapter))
    setup = replace(CUT, layout=(2, 1, 1), cp=2, adapter=adapter)
    assert_same_training(shardline_trace(tiny_model("llama"), STEPS, setup, cut_at_random), whole)


def _evaluate(folder, setup):
    use_random_cuts()
    return build_engine(folder, setup, 150)[0].evaluate(LogProbabilities(STEPS[0], together=2))


@pytest.mark.parametrize("kind", ["qwen2-window", "qwen3_5"])
def test_evaluation(tiny_model, kind):
    setup, model, expected = replace(CUT, layout=(2, 2, 1), cp=2), load_model(tiny_model(kind)), []
    for ids, labels, _ in STEPS[0]:
        logits = model(torch.tensor(ids)[None].long(), use_cache=False).logits[0, :-1]
        expected.append(
            -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]).long(), reduction="sum").item()
        )
    for values in run_ranks(setup.ranks, _evaluate, tiny_model(kind), setup).values:
        assert values == pytest.approx(expected, rel=1e-5)


def _cuts_alive(folder, setup):
    """As each pass ends, in training and in an evaluation, with no help from the garbage collector."""
    engine, counts = build_engine(folder, setup, 40)[0], []
    gc.collect()
    gc.disable()

    def counting(loss_class):
        class Counting(loss_class):
            def criterion(self, *arguments):
                score = super().criterion(*arguments)
                return lambda final: (
                    counts.append(sum(type(each) is Cut and bool(each.values) for each in gc.get_objects()))
                    or score(final)
                )

        return Counting

    (rows,) = random_steps([[40] * 4], VOCABULARY)
    engine.compute_gradients(counting(NextTokenLoss)(rows))
    training, counts[:] = counts[:], []
    engine.evaluate(counting(LogProbabilities)(rows, together=1))
    return training, counts


def test_what_a_row_carries_is_freed_with_it(tiny_model):
    setup = replace(CUT, micro_batch_tokens=25, recompute_layers=2)
    ((training, evaluation),) = run_ranks(1, _cuts_alive, tiny_model("qwen3_5"), setup).values
    assert len(training) == len(evaluation) == 8
    assert training[2:4] == training[-2:]
    assert 0 < max(evaluation) <= 4 + 1  # a cut for each layer, and the one that the last has just used
