"""A text-only Qwen3.5 is previewed, trained and exported, and each output reads a chat as it was trained."""

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support import chat_templates as own
from support.adapters import export
from support.corpus import ids_of, messages, prepare
from support.jobs import command, run_job, write_rows
from support.plain import HYBRID

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 640, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "full_attention_interval": 2}


def test_tags_and_combining_marks_survive_training_and_export(tmp_path, capsys):
    model = own.with_template(tmp_path / "model", own.TAGGED)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **HYBRID | SIZES)).save_pretrained(model)
    letter, whole = own.with_a_marked_letter(model)
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "spell", "arguments": {"word": letter}}]}
    chat = [*messages("Spell it."), call]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat}])
    job = {"model_name_or_path": model, "dataset": rows, "stage": "sft", "template": "qwen3_5"}

    command("preview", *(f"{key}={value}" for key, value in job.items()))
    tags = f"<tool_call>\n<function=spell>\n<parameter=word>\n{letter}\n</parameter>\n</function>\n</tool_call>"
    assert f"[[<think>\n\n</think>\n\n{tags}<|im_end|>\n]]" in capsys.readouterr().out
    (trained,) = ids_of(prepare(rows, model=model, template="qwen3_5").train)
    assert whole in trained

    adapter = tmp_path / "adapter"
    run_job(**job, finetuning_type="lora", max_steps=1, global_batch_size=1, output_dir=adapter)
    merged, bare = export(tmp_path / "merged", model, adapter), export(tmp_path / "bare", model, template="qwen3_5")
    for folder in (adapter, merged, bare):
        assert AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=False) == trained
