"""What a job moves, computes and holds, counted and not timed."""

import resource
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardline.checkpoints_tools import tensor_files, weights
from shardline.checkpoints_tools.stored_model import open_architecture
from shardline.cli.main import main
from shardline.models.layers.costs import Conditions
from shardline.models.layers.moe.experts import RoutedExperts
from shardline.models.shards import fullest_shard
from shardline.models.tuning import FULL
from shardline.parallel.comm import channels
from shardline.parallel.data import buckets
from shardline.parallel.tensor import linear

from support.adapters import save_adapter
from support.engine import Setup, random_steps, trace_rank
from support.jobs import REFERENCE, command, job_arguments, read_state, write_examples, write_rows
from support.plain import VOCABULARY, save_model, skew_routers
from support.published import save_published
from support.ranks import run_ranks

pytestmark = pytest.mark.slow


class Watch(TorchDispatchMode):
    """Notes the bytes of the largest new tensor in this thread."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made, given = (
            {value.untyped_storage().data_ptr(): value.nbytes for value in tree_leaves(tree) if torch.is_tensor(value)}
            for tree in (result, args)
        )
        self.largest = max([self.largest, *(size for address, size in made.items() if address not in given)])
        return result


def _bytes_to_other_stages(arguments):
    sent, send, lock = [0], torch.distributed.send, threading.Lock()

    def counting(tensor, *others):
        with lock:
            sent[0] += tensor.nbytes
        send(tensor, *others)

    torch.distributed.send = counting
    main(["train", *arguments])
    return sent[0]


@pytest.mark.parametrize(
    ("kind", "tp", "keys", "directions"),
    [
        ("llama", 1, {"finetuning_type": "lora"}, (1, 1)),
        ("llama-mha", 2, {"finetuning_type": "full"}, (1, 1)),
        ("llama", 1, {"finetuning_type": "freeze", "freeze_trainable_layers": 1, "layers_per_stage": "2,2"}, (1, 0)),
    ],
)
def test_a_link_carries_activations_and_their_gradients_once(tiny_model, tmp_path, kind, tp, keys, directions):
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([[40, 22, 30, 8]], VOCABULARY)[0])
    job = {"model_name_or_path": tiny_model(kind), "dataset": rows, "output_dir": tmp_path / "out", "bf16": True}
    arguments = job_arguments((tp, 2, 1), global_batch_size=4, max_steps=1, **job, **keys)
    sent = run_ranks(2 * tp, _bytes_to_other_stages, arguments, nodes=[0] * tp + [1] * tp).values
    assert (sum(sent[:tp]), sum(sent[tp:])) == tuple(times * 100 * 48 * 2 for times in directions)


def _tokens_through_layer_0(arguments):
    counts, forward = [], linear.Linear.local_forward

    def counting(layer, inputs, *others):
        counts.append(len(inputs) * ("layers.0.mlp.down" in layer.weight.pieces[0].name))
        return forward(layer, inputs, *others)

    linear.Linear.local_forward = counting
    main(["train", *arguments])
    return list(filter(None, counts))


def test_short_rows_are_not_padded_and_share_micro_batches(tiny_model, tmp_path):
    lengths = np.random.default_rng(0).integers(100, 300, size=16)
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([lengths], VOCABULARY)[0])
    job = {
        "model_name_or_path": tiny_model("llama"),
        "dataset": rows,
        "output_dir": tmp_path,
        "finetuning_type": "lora",
    }
    arguments = job_arguments(
        per_device_train_batch_size=1, gradient_accumulation_steps=16, max_steps=1, cutoff_len=4096, **job
    )
    (counts,) = run_ranks(1, _tokens_through_layer_0, arguments).values
    assert sum(counts) == lengths.sum()
    assert len(counts) <= 4
    (step, _) = read_state(tmp_path)["log_history"]
    assert step["throughput"] * step["step_seconds"] == pytest.approx(lengths.sum())


def test_packs_of_short_rows_share_micro_batches(chat_job, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"instruction": "river", "output": "wide"}] * 100)
    job = chat_job | {"dataset": rows, "packing": True, "cutoff_len": 400, "max_samples": 100, "max_steps": 1}
    (counts,) = run_ranks(1, _tokens_through_layer_0, job_arguments(output_dir=tmp_path, **job)).values
    assert len(counts) == 2 < sum(counts) / 400


def _most_sends_under_way(arguments):
    under_way, send, transmit = [0], channels.Sender.send, channels.Sender._transmit
    sent = []

    def slowly(*others):
        time.sleep(0.02)
        transmit(*others)
        sent.append(True)

    def counting(*others):
        send(*others)
        under_way.append(len(under_way) - len(sent))

    channels.Sender.send, channels.Sender._transmit = counting, slowly
    main(["train", *arguments])
    return len(under_way) - 1, max(under_way)


def test_a_frozen_stage_does_not_queue_a_whole_step(tiny_model, tmp_path):
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([[8] * 40], VOCABULARY)[0])
    job = {"model_name_or_path": tiny_model("llama"), "dataset": rows, "output_dir": tmp_path / "out", "max_steps": 1}
    keys = {"finetuning_type": "freeze", "layers_per_stage": "1,3", "global_batch_size": 40, "micro_batch_tokens": 8}
    sends, most = run_ranks(2, _most_sends_under_way, job_arguments((1, 2, 1), **job, **keys)).values[0]
    assert sends == 40
    assert most <= channels.SENDS_AHEAD + 1


def _peak_resident_bytes(arguments):
    tensor_files.MAPPED_BYTES //= 16  # as small beside these models as it is beside a real one
    main(list(map(str, arguments)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def test_loading_converting_and_merging_never_hold_the_model(tmp_path):
    """A model of 32 layers takes little more memory than one of 4, beyond a rank's own share."""
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([[4]], VOCABULARY)[0])
    peaks, sizes = [], []
    for layers in (4, 32):
        model, shards, merged, out = (tmp_path / f"{name}-{layers}" for name in ("model", "shards", "merged", "out"))
        save_model(model, "llama", hidden_size=512, intermediate_size=1024, num_hidden_layers=layers)
        job = job_arguments((1, 4, 1), model_name_or_path=model, dataset=rows, output_dir=out, finetuning_type="lora")
        commands = [(1, ["convert", model, shards, "--tp", 2]), (1, ["merge", shards, merged]), (4, ["train", *job])]
        peaks.append([max(run_ranks(ranks, _peak_resident_bytes, line).values) for ranks, line in commands])
        sizes.append((model / "model.safetensors").stat().st_size)
    growth = np.diff(peaks, axis=0)[0] / np.diff(sizes)
    print(growth)
    assert (growth < [0.25, 0.25, 0.5]).all()


def _peak_with_small_bands(arguments):
    weights.BAND_ELEMENTS = buckets.BUCKET_ELEMENTS = 2**19
    return _peak_resident_bytes(arguments)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_vl_moe"], ids=["separate", "transposed"])
def test_loading_converting_and_merging_hold_a_few_experts(tmp_path, name):
    """One layer with 1,024 experts takes little more memory than with 64, beyond a rank's own share."""
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([[4]], VOCABULARY)[0])
    peaks, sizes = [], []
    for experts in (64, 1024):
        model, shards, merged, out = (tmp_path / f"{each}-{experts}" for each in ("model", "shards", "merged", "out"))
        save_published(model, name, num_hidden_layers=1, num_experts=experts, moe_intermediate_size=1024)
        job = {"model_name_or_path": model, "dataset": rows, "output_dir": out, "finetuning_type": "lora"}
        training = ["train", *job_arguments((4, 1, 1), **job, bf16=True, max_steps=1)]
        commands = [(1, ["convert", model, shards, "--tp", 2]), (1, ["merge", shards, merged]), (4, training)]
        peaks.append([max(run_ranks(ranks, _peak_with_small_bands, line).values) for ranks, line in commands])
        sizes.append(sum(path.stat().st_size for path in model.glob("*.safetensors")))
    growth = np.diff(peaks, axis=0)[0] / np.diff(sizes)
    print(growth)
    assert (growth < [0.25, 0.25, 0.5]).all()


def _kept_by_the_experts(folder, setup):
    """The bytes that each forward pass keeps for gate and up, and those that they took."""
    sizes, forward = [], RoutedExperts.forward

    def noting(*arguments):
        output, kept = forward(*arguments)
        sizes.append((kept.gate_up.untyped_storage().nbytes(), len(kept.dispatch.tokens) * 40 * 4))
        return output, kept

    RoutedExperts.forward = noting
    trace_rank(folder, random_steps([[88]], VOCABULARY), setup)
    return sizes


def test_a_rank_that_gets_every_token_keeps_no_more_than_the_plan_says(tmp_path):
    folder = skew_routers(save_model(tmp_path, "qwen3_moe"))
    busiest, *_ = run_ranks(3, _kept_by_the_experts, folder, Setup((3, 1, 1), 88)).values
    block = fullest_shard(open_architecture(folder, None), 3, FULL).layers[0].feed_forward
    planned = 88 * 4 * block.costs(Conditions(value_bytes=4)).size.saved
    assert len(busiest) == 4
    assert all(kept <= planned < whole == 88 * 3 * 40 * 4 for kept, whole in busiest)


def _largest_tensor(arguments):
    with Watch() as watch:
        main(["train", *arguments])
    return watch.largest


@pytest.mark.parametrize(("stage", "dataset"), [("sft", "alpaca"), ("dpo", "pairs_alpaca")])
def test_the_logits_of_a_large_vocabulary_never_exist_whole(chat_job, tmp_path, stage, dataset):
    model = save_model(tmp_path / "model", "qwen3", vocab_size=152064, hidden_size=8, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).symlink_to(REFERENCE / "models" / "qwen2" / name)
    job = chat_job | {
        "model_name_or_path": model,
        "stage": stage,
        "dataset": dataset,
        "cutoff_len": 200,
        "max_steps": 1,
    }
    job |= {
        "micro_batch_tokens": 10_000,
        "global_batch_size": 10,
        "output_dir": tmp_path / "out",
        "save_strategy": "no",
    }
    (largest,) = run_ranks(1, _largest_tensor, job_arguments(**job)).values
    logits = read_state(tmp_path / "out")["num_input_tokens_seen"] * 152064 * 4
    assert 2**26 < largest <= 2**27 < logits / 4


def test_exporting_an_adapter_holds_bands_and_not_tensors(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "llama", hidden_size=256, intermediate_size=1024)
    adapter = save_adapter(tmp_path / "adapter", model)
    monkeypatch.setattr(weights, "BAND_ELEMENTS", band := 32 * 1024)  # an eighth of the largest matrices
    watch, in_threads = Watch(), weights.in_threads

    def watching(work, sizes, on_progress):
        def watched(item):
            with watch:
                work(item)

        return in_threads(watched, sizes, on_progress)

    monkeypatch.setattr(weights, "THREADS", 1)
    monkeypatch.setattr("shardline.checkpoints_tools.convert.in_threads", watching)
    command(
        "export", f"model_name_or_path={model}", f"adapter_name_or_path={adapter}", f"export_dir={tmp_path / 'out'}"
    )
    assert watch.largest == band * torch.float64.itemsize
