"""A job file, unchanged, gives what LLaMA-Factory made of it. tests/reference/README.md explains the limits."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shardline.corpus.prepare import CorpusSettings, prepare_examples
from shardline.corpus.sources import find_sources

from support.jobs import REFERENCE, logged, read_state, run_job

CASE, MODEL = REFERENCE / "cases" / "pt-full", REFERENCE / "models" / "qwen2"


def test_tokens():
    sources = find_sources(["text"], REFERENCE / "data")
    examples = prepare_examples(sources, CorpusSettings(cutoff_len=128), MODEL, 640, lambda _: None)
    expected = json.loads((CASE / "tokens.json").read_text())["train"]
    ours = [[values.tolist() for values in examples[index]] for index in range(len(examples))]
    assert ours == [[row["input_ids"], row["labels"]] for row in expected]


@pytest.mark.parametrize(
    ("layout", "keys"),
    [((1, 1, 1), {}), ((2, 2, 2), {"global_batch_size": 8}), ((1, 2, 1), {"gradient_accumulation_steps": 4})],
    ids=str,
)
def test_losses_and_final_weights(tmp_path, layout, keys):
    run_job(layout, CASE / "job.yaml", cwd=REFERENCE, output_dir=tmp_path, **keys)
    expected = json.loads((CASE / "expected.json").read_text())
    limits = {"loss": (1e-4, 0), "grad_norm": (0, 2e-4), "learning_rate": (1e-12, 0), "epoch": (0, 0)}
    for key, (absolute, relative) in limits.items():
        theirs = [step[key] for step in expected["steps"]]
        assert logged(tmp_path, key) == pytest.approx(theirs, abs=absolute, rel=relative)
    assert read_state(tmp_path)["log_history"][-1]["train_loss"] == pytest.approx(expected["train_loss"], abs=1e-4)

    ours, final, initial = map(
        load_file, (tmp_path / "model.safetensors", CASE / "final.safetensors", MODEL / "model.safetensors")
    )
    torch.testing.assert_close(ours, final, atol=2e-4, rtol=0)
    error, travel = (torch.cat([(other[name] - final[name]).flatten() for name in final]) for other in (ours, initial))
    assert error.norm() / travel.norm() < 1e-3
