import numpy as np
import pytest

from shardline.cli.preview import _marked
from shardline.corpus.rows import Example

from support.corpus import messages, model_with
from support.jobs import REFERENCE, command, write_rows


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
