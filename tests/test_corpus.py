import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from shardline.corpus import tokenizer
from shardline.corpus.prepare import CorpusSettings, prepare_examples
from shardline.corpus.sources import find_sources
from shardline.errors import UserError

from support.jobs import REFERENCE, write_rows

MODEL = REFERENCE / "models" / "qwen2"
END_OF_TEXT, IM_END = 635, 637
TEXTS = ["The river is wide.", "Un café près de l'été", "河水很宽。", "Stones, sand and salt.", "a"]


def prepare(*names, model=MODEL, dataset_dir="data", vocabulary=640, on_bytes=lambda _: None, **settings):
    sources = find_sources(list(map(str, names)), Path(dataset_dir))
    settings = CorpusSettings(**{"cutoff_len": 64, "packing": False, **settings})
    return prepare_examples(sources, settings, model, vocabulary, on_bytes)


def ids_of(examples):
    return [examples[index].ids.tolist() for index in range(len(examples))]


@pytest.fixture(scope="module")
def encoded():
    return [[*ids, IM_END] for ids in AutoTokenizer.from_pretrained(MODEL)(TEXTS)["input_ids"]]


@pytest.fixture
def corpus(tmp_path):
    return write_rows(tmp_path / "corpus.jsonl", ({"text": text} for text in TEXTS))


def model_with(folder, **changes):
    shutil.copytree(MODEL, folder, dirs_exist_ok=True)
    config = json.loads((MODEL / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    return folder


JSON_LINES = [json.dumps({"text": text, "id": 1}, ensure_ascii=False) for text in TEXTS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(TEXTS)),
        ("a.TXT", "\r\n\r\n".join(TEXTS) + "\r\n"),
        ("a.jsonl", "\n" + "\r\n  \r\n".join(JSON_LINES)),
        ("a.json", "\n".join(JSON_LINES)),
        ("a.json", "[\n" + ",\n".join(JSON_LINES) + "\n]"),
    ],
    ids=["text", "windows-text", "blank-lines", "lines-in-json", "array"],
)
def test_files_as_people_save_them(tmp_path, encoded, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert ids_of(prepare(tmp_path / name)) == encoded


def test_dataset_info_folders_and_max_samples(tmp_path, encoded):
    (tmp_path / "parts").mkdir()
    write_rows(tmp_path / "parts" / "2.jsonl", [{"body": TEXTS[1]}, {"body": TEXTS[2]}])
    write_rows(tmp_path / "parts" / "1.jsonl", [{"body": TEXTS[0]}])
    write_rows(tmp_path / "alpaca.jsonl", [{"instruction": "a", "input": "b"}, {"instruction": "a", "input": ""}])
    (tmp_path / "joined.jsonl").write_text('{"text": "a\\nb"}')
    info = {"folder": {"file_name": "parts", "columns": {"prompt": "body"}}, "alpaca": {"file_name": "alpaca.jsonl"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    (joined,) = ids_of(prepare("joined.jsonl", dataset_dir=tmp_path))
    examples = prepare("folder", "alpaca", dataset_dir=tmp_path, max_samples=2)
    assert ids_of(examples) == [encoded[0], encoded[1], joined, encoded[4]]
    with pytest.raises(UserError, match="Did you mean `folder`"):
        prepare("foldr", dataset_dir=tmp_path)


@pytest.mark.parametrize(
    ("settings", "batches", "length"),
    [
        ({"packing": None}, [[0, 1, 2, 3, 4]], 5),
        ({"packing": True}, [[0, 1, 2, 3, 4]], 4),
        ({"packing": None, "preprocessing_batch_size": 2}, [[0, 1], [2, 3], [4]], 5),
        ({"packing": None, "preprocessing_batch_size": 2, "preprocessing_num_workers": 2}, [[0, 1], [2], [3, 4]], 5),
        ({"packing": None, "preprocessing_num_workers": 16}, [[0], [1], [2], [3], [4]], 5),
    ],
)
def test_packing_drops_the_rest_of_each_batch(corpus, encoded, settings, batches, length):
    streams = [[token for row in batch for token in encoded[row]] for batch in batches]
    blocks = [ids[end - length : end] for ids in streams for end in range(length, len(ids) + 1, length)]
    examples = prepare(corpus, cutoff_len=5, **settings)
    assert ids_of(examples) == blocks
    assert f"; {sum(map(len, encoded)) - length * len(blocks)} tokens left over" in examples.account()


def test_bos_overwrites_a_block_and_precedes_a_text(corpus, encoded, tmp_path):
    model = model_with(tmp_path / "model", add_bos_token=True, bos_token="<|endoftext|>")
    assert ids_of(prepare(corpus, model=model, cutoff_len=4)) == [[END_OF_TEXT, *ids[:3]] for ids in encoded]
    assert ids_of(prepare(corpus, model=model, cutoff_len=4, packing=None))[0] == [END_OF_TEXT, *encoded[0][1:4]]


def test_eos_is_learned_when_it_is_also_the_pad_token(corpus, tmp_path):
    assert prepare(corpus, model=model_with(tmp_path / "model", pad_token="<|im_end|>"))[0].labels[-1] == IM_END


def test_text_is_tokenised_once_and_no_edit_meets_a_stale_cache(corpus, encoded, tmp_path):
    model = model_with(tmp_path / "model")

    def first_example(**settings):
        read = []
        return ids_of(prepare(corpus, model=model, on_bytes=read.append, **settings))[0], bool(read)

    assert first_example() == (encoded[0], True)
    assert first_example(cutoff_len=3) == (encoded[0][:3], False)
    model_with(model, eos_token="<|endoftext|>")
    assert first_example() == ([*encoded[0][:-1], END_OF_TEXT], True)
    assert first_example(template="qwen") == (encoded[0], True)
    stat = corpus.stat()
    corpus.write_text(corpus.read_text().replace("wide", "long"))
    os.utime(corpus, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert first_example(template="qwen")[0] != encoded[0]


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "CHARACTERS_PER_CALL", 20_000)

    def peak(rows):
        (tmp_path / "large.txt").write_text(f"{TEXTS[0] * 20}\n" * rows)
        tracemalloc.start()
        examples = prepare(tmp_path / "large.txt", packing=None)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most, examples.store.ids.nbytes

    peak(1)  # the first use imports
    (small, _), (large, token_bytes) = peak(300), peak(6000)
    assert large - small < token_bytes / 10


def test_an_empty_dataset_is_refused_beside_a_full_one(corpus, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(UserError, match=r"empty\.txt` has no rows"):
        prepare(corpus, tmp_path / "empty.txt")


def test_rows_of_ids_need_no_tokenizer_and_are_not_cut(tmp_path):
    rows = [
        {"input_ids": [1, 2, 3, 4]},
        {"input_ids": [5, 6, 0], "labels": [-100, 6, -100], "attention_mask": [1, 1, 0]},
        {"input_ids": [7, 8], "labels": [7, -100]},
    ]
    examples = prepare(write_rows(tmp_path / "ids.jsonl", rows), model=tmp_path, cutoff_len=2)
    assert ids_of(examples) == [[1, 2, 3, 4], [5, 6], [7, 8]]
    assert [examples[index].labels.tolist() for index in range(3)] == [[1, 2, 3, 4], [-100, 6], [7, -100]]
    assert "1 of them have no label" in examples.account()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"text": "a"}\n\n{"text": "b"', "line 3 is not valid JSON"),
        (b'{"text": "a"}\n"b"', "line 2 is not a JSON object"),
        (b'{"content": "a"}', r"line 1 has no column `text`, only \['content'\]"),
        (b'{"text": "a"}\n{"text": null}', "line 2: `text` is None"),
        (b'{"text": "\\ud83d"}', "line 1 has half of"),
        (b'{"text": ' + b"[" * 100_000, "line 1 is not valid JSON"),
        ('{"text": "a"}\n{"text": "河水很宽"}'.encode("gbk"), "line 2 is not UTF-8.*iconv"),
        ('{"text": "a"}'.encode("utf-16-le"), "line 1 has a NUL byte"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b'{"input_ids": [1, 2]}\n{"text": "a"}', "line 2 has no `input_ids`"),
        (b'{"input_ids": [1, 640]}', "holds 640, but the model's ids are 0 to 639"),
        (b'{"input_ids": [1, 2], "labels": [-1, 2]}', "`labels` holds -1"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "differ in length"),
        (b'{"input_ids": [1, 2.5]}', "list of integers"),
        (b'{"input_ids": []}', "non-empty"),
        (b'{"input_ids": [1, 2], "attention_mask": [1, 2]}', "only 0 and 1"),
        (b'{"input_ids": [1, 2], "labels": [1, -100]}', "No row has a label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_are_refused_with_their_place(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    for _ in range(2):  # a failure leaves nothing in the cache
        with pytest.raises(UserError, match=message):
            prepare(tmp_path / "bad.jsonl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff_len": 2048, "packing": None}, "lower `cutoff_len`"),
        ({"vocabulary": 600}, "gives id 637, but the model has only 600"),
        ({"model": REFERENCE}, "has no tokenizer"),
        ({"template": "llama3"}, "end_of_text"),
    ],
)
def test_text_that_cannot_be_trained_on(corpus, options, message):
    with pytest.raises(UserError, match=message):
        prepare(corpus, **options)
