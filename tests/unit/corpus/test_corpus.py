import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from shardline.corpus.text import tokenizer
from shardline.errors import UserError

from support import corpus as corpora
from support.corpus import QWEN as MODEL
from support.corpus import ids_of, model_with, peak_memory
from support.jobs import REFERENCE, write_rows

END_OF_TEXT, IM_END = 635, 637
TEXTS = ["The river is wide.", "Un café près de l'été", "河水很宽。", "Stones, sand and salt.", "a"]


def prepare(*names, **settings):
    return corpora.prepare(*names, **{"stage": "pt", "cutoff_len": 64, "packing": False, **settings}).train


@pytest.fixture(scope="module")
def encoded():
    return [[*ids, IM_END] for ids in AutoTokenizer.from_pretrained(MODEL)(TEXTS)["input_ids"]]


@pytest.fixture
def corpus(tmp_path):
    return write_rows(tmp_path / "corpus.jsonl", ({"text": text} for text in TEXTS))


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
    assert prepare(corpus, model=model_with(tmp_path / "model", pad_token="<|im_end|>"))[0][0].labels[-1] == IM_END


def test_text_is_tokenised_once_and_no_edit_meets_a_stale_cache(corpus, encoded, tmp_path):
    model = model_with(tmp_path / "model")

    def first_example(**settings):
        read = []
        return ids_of(prepare(corpus, model=model, on_progress=lambda done, _: read.append(done), **settings))[0], bool(
            read
        )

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
        most, examples = peak_memory(lambda: prepare(tmp_path / "large.txt", packing=None))
        return most, 4 * examples.tokens

    peak(1)  # the first use imports
    (small, _), (large, token_bytes) = peak(300), peak(6000)
    assert large - small < token_bytes / 10


def test_a_long_text_is_tokenised_in_sections_with_the_same_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "SECTION_CHARACTERS", 300)
    monkeypatch.setattr(tokenizer, "LONGEST_SECTION", 1000)
    text = "\n".join(json.loads(line)["text"] for line in (REFERENCE / "data" / "text.jsonl").read_bytes().splitlines())
    examples = prepare(write_rows(tmp_path / "long.jsonl", [{"text": text}]), cutoff_len=10**6)
    assert ids_of(examples) == [[*AutoTokenizer.from_pretrained(MODEL).encode(text), IM_END]]
    with pytest.raises(UserError, match="without a break between words"):
        prepare(write_rows(tmp_path / "word.jsonl", [{"text": "a" * 2000}]))


def test_validation_rows_are_packed_apart_or_stand_alone(corpus, encoded):
    held_out, *kept = np.random.default_rng(42).permutation(5)
    stream = [token for row in kept for token in encoded[row]]
    length = len(encoded[held_out]) + 1
    prepared = corpora.prepare(corpus, stage="pt", cutoff_len=length, val_size=1)
    assert ids_of(prepared.train) == [stream[end - length : end] for end in range(length, len(stream) + 1, length)]
    assert ids_of(prepared.validation) == [encoded[held_out]]


def write_megatron(prefix, documents):
    lengths = np.array(list(map(len, documents)), "<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = (lengths, 2 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(len(lengths) + 1, dtype="<i8"))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    prefix.with_suffix(".bin").write_bytes(np.array([token for ids in documents for token in ids], "<u2").tobytes())
    return prefix


def test_megatron_corpora_are_packed_and_mixed_where_they_lie(tmp_path):
    first = write_megatron(tmp_path / "first", [[1, 2, 3], [], [4, 5, 6, 7]])
    second = write_megatron(tmp_path / "second", [[11, 12], [13], [14, 15]])
    keys = {"model": tmp_path, "cutoff_len": 3, "packing": None}
    assert ids_of(prepare(first, **keys)) == [[1, 2, 3], [4, 5, 6]]
    assert ids_of(prepare(f"{first}.bin", model=tmp_path)) == [[1, 2, 3], [4, 5, 6, 7]]
    assert ids_of(prepare(first, max_samples=1, **keys)) == [[1, 2, 3]]
    mixed = prepare(first, second, mix_strategy="interleave_under", **keys)
    assert ids_of(mixed) == [[1, 2, 3], [11, 12, 13], [4, 5, 6], [7, 14, 15]]
    assert mixed[0][0].ids.dtype == np.int32
    assert not list(Path(os.environ["SHARDLINE_CACHE"]).rglob("ids"))
    with pytest.raises(UserError, match="holds id 15, but the model's ids are 0 to 14"):
        prepare(second, vocabulary=15, **keys)
    with pytest.raises(UserError, match="Set `stage: pt`"):
        corpora.prepare(first)


def test_an_empty_dataset_is_refused_beside_a_full_one(corpus, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(UserError, match=r"empty\.txt` has no rows"):
        prepare(corpus, tmp_path / "empty.txt")


@pytest.mark.parametrize("stage", ["pt", "sft"])
def test_rows_of_ids_need_no_tokenizer_and_are_not_cut(tmp_path, stage):
    rows = [
        {"input_ids": [1, 2, 3, 4]},
        {"input_ids": [5, 6, 0], "labels": [-100, 6, -100], "attention_mask": [1, 1, 0]},
        {"input_ids": [7, 8], "labels": [7, -100]},
    ]
    path = write_rows(tmp_path / "ids.jsonl", rows)
    corpus = corpora.prepare(path, model=tmp_path, cutoff_len=2, stage=stage, template="llama3")
    examples = corpus.train
    assert ids_of(examples) == [[1, 2, 3, 4], [5, 6], [7, 8]]
    assert [examples[index][0].labels.tolist() for index in range(3)] == [[1, 2, 3, 4], [-100, 6], [7, -100]]
    assert "3 kept (1 with no label to predict)" in corpus.notices[0]
    assert (corpus.stop_token, corpus.tokenizer_changes) == (None, {})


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
