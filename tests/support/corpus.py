"""Prepares data as a job would, and shows the result in a form that a test can write down."""

import functools
import itertools
import json
import shutil
import tracemalloc

from transformers import AutoTokenizer

from shardline.corpus.prepare import check_datasets, prepare_corpus
from shardline.training.objectives.registry import OBJECTIVES

from .jobs import REFERENCE

QWEN, LLAMA = (REFERENCE / "models" / name for name in ("qwen2", "llama"))

load_tokenizer = functools.cache(AutoTokenizer.from_pretrained)


def corpus_settings(stage="sft", **keys):
    return OBJECTIVES[stage].settings_class(model_name_or_path="unused", output_dir="unused", stage=stage, **keys)


def prepare(*names, model=QWEN, vocabulary=640, on_progress=lambda done, total: None, **keys):
    if "dataset_dir" in keys:
        keys["dataset_dir"] = str(keys["dataset_dir"])
    settings = corpus_settings(dataset=list(map(str, names)), **keys)
    check_datasets(settings)
    return prepare_corpus(settings, model, vocabulary, on_progress)


def peak_memory(action):
    """The most bytes that Python held during it, and its result."""
    tracemalloc.start()
    try:
        result = action()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def model_with(folder, source=QWEN, **changes):
    """The tokenizer and the configs of `source`, with other values in tokenizer_config.json."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    return folder


def ids_of(examples):
    return [example.ids.tolist() for item in examples for example in item]


def tokens_of(examples):
    return [[(example.ids.tolist(), example.labels.tolist()) for example in item] for item in examples]


def texts_of(examples, model=QWEN):
    """Each sequence, with its labelled tokens between « and »."""
    decode = load_tokenizer(model).decode

    def marked(ids, labels):
        assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
        runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
        return "".join(("«{}»" if kept else "{}").format(decode([token for token, _ in run])) for kept, run in runs)

    return [marked(*sequence) for item in tokens_of(examples) for sequence in item]


def messages(*texts, system=None):
    """OpenAI's messages, by turns the user's and the assistant's."""
    roles = itertools.cycle(["user", "assistant"])
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
