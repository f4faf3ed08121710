"""Fine-tuning a real model."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from shardline.checkpoints_tools.stored_model import open_stored_model
from shardline.models.tuning import FULL, Tuning
from shardline.training.engine.loading import Base
from shardline.training.inputs.stop_token import warn_of_stop_token

from support.adapters import with_adapter
from support.engine import trainers_logits
from support.jobs import PUBLISHED, command
from support.plain import load_model

pytestmark = pytest.mark.slow

IDENTITY = PUBLISHED / "real" / "data" / "identity.json"


@pytest.mark.skipif(not IDENTITY.is_file(), reason="needs LLaMA-Factory's identity.json")
@torch.no_grad()
def test_lora_teaches_an_answer_that_peft_and_the_export_give(smollm2_instruct, tmp_path):
    row = json.loads(IDENTITY.read_text())[0]
    question = [{"role": "user", "content": row["instruction"]}]
    prompt = AutoTokenizer.from_pretrained(smollm2_instruct).apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    job = {"stage": "sft", "finetuning_type": "lora", "dataset": IDENTITY, "output_dir": tmp_path / "adapter"}
    job |= {
        "model_name_or_path": smollm2_instruct,
        "global_batch_size": 4,
        "max_samples": 8,
        "num_train_epochs": 8,
        "learning_rate": 2e-3,
    }
    ours = trainers_logits((2, 2, 1), prompt["input_ids"][0], **job)
    sources = [f"model_name_or_path={smollm2_instruct}", f"adapter_name_or_path={tmp_path / 'adapter'}"]
    command("export", *sources, f"export_dir={tmp_path / 'merged'}", "infer_dtype=float32")

    merged, tokenizer = load_model(tmp_path / "merged"), AutoTokenizer.from_pretrained(tmp_path / "merged")
    for name, model in {"PEFT": with_adapter(tmp_path / "adapter")(smollm2_instruct), "export": merged}.items():
        theirs = model.eval()(**prompt).logits[0]
        print(f"{name}: logits within {(ours - theirs).abs().max():.1e}")
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    answer = merged.generate(**prompt, max_new_tokens=80, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == row["output"] + "<|im_end|>"


def test_only_a_frozen_head_that_never_learned_to_stop_gets_a_warning(smollm2, smollm2_instruct):
    def warnings(folder, token, tuning):
        model = open_stored_model([folder], None)
        return warn_of_stop_token(token, Base("model", model.weights, []), model.architecture, tuning)

    frozen, end_of_turn = Tuning(frozenset()), ("<|im_end|>", 2)
    (warning,) = warnings(smollm2, end_of_turn, frozen)
    assert "will not learn to stop" in warning
    assert not warnings(smollm2, end_of_turn, FULL)
    assert not warnings(smollm2, ("<|endoftext|>", 0), frozen)
    assert not warnings(smollm2_instruct, end_of_turn, frozen)
