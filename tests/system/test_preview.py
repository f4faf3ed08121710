import numpy as np
import pytest
from tokenizers import Tokenizer

from shardline.cli.preview import _marked
from shardline.corpus.rows.example import Example
from shardline.corpus.text.tokenizer_kinds import open_tokenizer

from support.corpus import LLAMA, messages, model_with
from support.jobs import REFERENCE, change_config, command, run_job, write_rows


@pytest.fixture
def preview(tmp_path, monkeypatch, capsys):
    """With a model that has no weights."""
    monkeypatch.chdir(tmp_path)
    model_with(tmp_path / "model")

    def output(rows, *arguments):
        write_rows(tmp_path / "rows.jsonl", rows)
        command("preview", "model_name_or_path=model", "dataset=rows.jsonl", "template=empty", *arguments)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rows.jsonl"]
        return capsys.readouterr().out

    return output


def test_counts_and_marks_and_nothing_is_written(preview):
    rows = [{"messages": messages("河", "水很宽", "\x1b[2J", "OK")}, {"messages": messages("Hi")}]
    output = preview(rows, "output_dir=out", "tokenized_path=saved")
    assert "2 rows, 1 kept, 1 dropped" in output
    assert "rows.jsonl, line 2: it ends without an answer" in output
    assert output.endswith("\n河[[水很宽<|im_end|>]]\\x1b[2J[[OK<|im_end|>]]\n")


def test_pairs_and_packs(preview):
    output = preview([{"prompt": "1", "chosen": "2", "rejected": "34"}], "--stage", "dpo")
    assert "chosen: 3 tokens, 2 trained ---\n1[[2<|im_end|>]]" in output
    assert "rejected: 4 tokens, 3 trained ---\n1[[34<|im_end|>]]" in output
    output = preview([{"prompt": "1", "response": "2"}] * 2, "--packing")
    assert "example 1 of 1, sequence 2 of 2 in its pack" in output


def test_a_wrong_lora_target_is_found_without_weights(preview):
    with pytest.raises(SystemExit, match="`lora_target` has `W_pack`"):
        preview([{"prompt": "1", "response": "2"}], "lora_target=W_pack")


def test_ids_without_a_tokenizer(preview, tmp_path):
    (tmp_path / "model" / "tokenizer.json").unlink()
    assert "5 6 [[7 8 ]]" in preview([{"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8]}])


def test_a_label_that_is_not_its_token():
    example = Example(np.array([0, 1, 2, 3]), np.array([-100, 1, 4, -100]))
    assert _marked(example, lambda ids: "".join("abcd$"[index] for index in ids)) == "a[[b]][[->$]]cd"


def test_a_job_file_with_validation(monkeypatch, capsys):
    monkeypatch.chdir(REFERENCE)
    command("preview", REFERENCE / "cases" / "sft-full" / "job.yaml")
    output = capsys.readouterr().out
    assert "--- Training example 3 of 48: " in output
    assert "--- Validation example 1 of 6: " in output


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("lr_scheduler_type=cosin", "lr_scheduler_type `cosin`"),
        ('lr_scheduler_type=cosine lr_scheduler_kwargs={"cycles":1}', "cannot be used.*cycles"),
        ("max_steps=1000000000000", "at most 100,000,000 steps"),
        ("dataloader_drop_last=true", "drops all 1 examples"),
        ("tensor_model_parallel_size=64", "split over at most"),
        ("pipeline_model_parallel_size=64", "64 pipeline stages are more"),
        ("layers_per_stage=30,30", "layers_per_stage is"),
        ("optim=adamw_apex_fused use_cpu=true", "needs NVIDIA's apex"),
        ("output_dir=model", "the model's own folder"),
        ("output_dir=rows.jsonl/out", "Cannot write to output_dir"),
        ("resume_from_checkpoint=absent", "absent is not a folder"),
        ("resume_from_checkpoint=model", "not a checkpoint"),
        ("resume_from_checkpoint=true", "has no checkpoint"),
    ],
)
def test_it_refuses_the_keys_that_train_would(preview, keys, message):
    with pytest.raises(SystemExit, match=message):
        preview([{"prompt": "1", "response": "2"}], *keys.split())


def test_it_warns_of_a_run_that_would_learn_nothing(preview):
    output = preview([{"prompt": "1", "response": "2"}], "num_train_epochs=1", "warmup_ratio=0.1")
    assert "no step has a rate above 0" in output


@pytest.mark.parametrize(
    ("reference", "message"),
    [("./absent", "ref_model `./absent` is not a folder"), (REFERENCE / "models" / "llama", "the model's shape")],
    ids=["absent", "another shape"],
)
def test_it_checks_the_reference_model(preview, reference, message):
    with pytest.raises(SystemExit, match=message):
        preview([{"prompt": "1", "chosen": "2", "rejected": "3"}], "stage=dpo", f"ref_model={reference}")


def test_a_continued_adapter_is_shown_in_its_own_markup(chat_job, tmp_path, capsys):
    run_job(**chat_job | {"template": "alpaca", "max_steps": 1}, output_dir=tmp_path)
    keys = (f"{key}={value}" for key, value in chat_job.items() if key != "template")
    command("preview", *keys, f"adapter_name_or_path={tmp_path}")
    assert "### Response:\n[[" in capsys.readouterr().out


def test_it_passes_a_layout_for_more_ranks_than_are_here(preview):
    keys = ("tensor_model_parallel_size=2", "pipeline_model_parallel_size=2", "warmup_ratio=0.1", "bf16=true")
    assert "1[[2<|im_end|>]]" in preview([{"prompt": "1", "response": "2"}], *keys)


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer", "LLaMATokenizer", "CodeLlamaTokenizer"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_byte_level_tokenizer_under_the_name_of_another_class(preview, tmp_path, label, model_type):
    """As in DeepSeek-R1's distills."""
    model = model_with(tmp_path / "model", LLAMA, tokenizer_class=label, legacy=True)
    change_config(model, model_type=model_type, num_key_value_heads=1)
    output = preview([{"messages": messages("Name two small primes.", "Two and three.")}], "template=llama3")
    assert ": 36 tokens" in output
    assert "\n\n[[Two and three.<|eot_id|>]]" in output
    text = " In 2020,  e\u0301 河\n\n<|eot_id|> x"
    expected = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    assert open_tokenizer(model).encode([text]) == [expected]


def test_a_tokenizer_file_neither_cuts_nor_pads(tmp_path):
    file, texts = str(model_with(tmp_path) / "tokenizer.json"), ["Name two small primes.", "a"]
    tokenizer = Tokenizer.from_file(file)
    expected = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding()
    tokenizer.save(file)
    assert open_tokenizer(tmp_path).encode(texts) == expected
