"""The templates of Qwen3.5, Qwen3.6 and Qwen3-VL, named or their own, and Qwen3.5's tokenizer."""

import hashlib
import json
from types import SimpleNamespace

import jinja2
import pytest
from transformers import AutoTokenizer, GenerationConfig, Qwen2Tokenizer

from shardline.corpus.text.saved_tokenizer import class_correction, template_files
from shardline.corpus.text.tokenizer_kinds import open_tokenizer
from shardline.errors import UserError
from shardline.training.inputs.markup import trained_markup

from support import chat_templates as own
from support.corpus import ids_of, messages, model_with, prepare, texts_of, tokens_of
from support.jobs import REFERENCE, change_config, files_in, write_rows
from support.vision import END, IMAGE, START, VIDEO

LLAMAFACTORY = json.loads((REFERENCE / "templates.json").read_bytes())
EMPTY, THOUGHT = "<think>\n\n</think>\n\n", "<think>\nHm\n</think>\n\n"
TOOL = {"type": "function", "function": {"name": "tide"}}
TAGS = "<tool_call>\n<function=tide>\n<parameter=days>\n[2]\n</parameter>\n</function>\n</tool_call>"


def calling(arguments, **fields):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call], **fields}
    return {"messages": [*messages("When?", system="Be brief."), answer], "tools": [TOOL]}


def asks(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def model(tmp_path):
    """Only its tokenizer and configs. It sees, and has a template like Qwen3.6's."""
    folder = own.with_template(tmp_path / "model", own.TAGGED)
    (folder / "config.json").write_text('{"model_type": "qwen3_5", "vision_config": {}}')
    return folder


@pytest.fixture
def load(tmp_path, model):
    return lambda *rows, **keys: prepare(write_rows(tmp_path / "rows.jsonl", rows), model=model, **keys)


@pytest.fixture
def serve(tmp_path, model):
    """`apply_chat_template` of the tokenizer that a job saves."""

    def text(corpus, row, **switches):
        tokenizer = AutoTokenizer.from_pretrained(own.saved(tmp_path / "saved", model, corpus.tokenizer_changes))
        return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False, **switches)

    return text


@pytest.mark.parametrize("job", LLAMAFACTORY["jobs"], ids=lambda job: "-".join(map(str, job["keys"].values())))
def test_the_tokens_and_labels_are_llamafactorys(load, job):
    corpus = load(*LLAMAFACTORY["rows"][job["keys"].get("stage", "sft")], **job["keys"])
    assert texts_of(corpus.train, own.QWEN3) == job["texts"]
    assert hashlib.sha256(json.dumps(tokens_of(corpus.train)).encode()).hexdigest() == job["sha256"]


@pytest.mark.parametrize("template", ["qwen3_5_nothink", None])
def test_arguments_as_json_text_become_tags_too(load, template):
    as_object, as_text = texts_of(
        load(calling({"days": [2]}), calling('{"days":[2]}'), template=template).train, own.QWEN3
    )
    assert TAGS in as_object
    assert as_text == as_object


@pytest.mark.parametrize("arguments", [[2], '"Brest"', "2"])
def test_arguments_without_names_have_no_tags(load, arguments):
    with pytest.raises(UserError, match=r"line 1: .*the arguments of a call must be an object"):
        load(calling(arguments), template="qwen3_5")


def test_the_saved_template_takes_media_and_writes_tags(load, serve):
    row = calling({"days": [2]})
    corpus = load(row, template="qwen3_5")
    row["messages"][1]["content"] = [{"type": "image"}, {"type": "text", "text": "When?"}, {"type": "video"}]
    trained = texts_of(corpus.train, own.QWEN3)[0]
    assert trained.endswith(f"«{EMPTY}{TAGS}<|im_end|>\n»")
    trained = trained.replace("«", "").replace("»", "")
    assert serve(corpus, row) == trained.replace("When?", f"{START}{IMAGE}{END}When?{START}{VIDEO}{END}")


def test_the_saved_template_refuses_arguments_that_it_cannot_take_apart(load, serve):
    with pytest.raises(jinja2.TemplateError, match="must be an object"):
        serve(load(calling({}), template="qwen3_5"), calling('{"days": [2]}'))


@pytest.mark.parametrize(
    ("setting", "first", "last"),
    [
        (True, "<think>\n«Hm\n</think>\n\n", "<think>«\n\n</think>\n\n"),
        (None, "<think>\n«Hm\n</think>\n\n", f"{EMPTY}«"),
        (False, f"{EMPTY}«", f"{EMPTY}«"),
    ],
)
def test_the_own_template_labels_what_follows_its_prompts(load, setting, first, last):
    row = calling({"days": [2]}, reasoning_content="Hm")
    row["messages"] += [{"role": "tool", "content": "14:05"}, {"role": "assistant", "content": "At 14:05."}]
    reply = asks("<tool_response>\n14:05\n</tool_response>")
    assert texts_of(load(row, enable_thinking=setting).train, own.QWEN3) == [
        f"<|im_start|>system\n{json.dumps([TOOL])}\n\nBe brief.<|im_end|>\n"
        f"{asks('When?')}{first}{TAGS}<|im_end|>»\n{reply}{last}At 14:05.<|im_end|>»"
    ]


def test_the_own_template_is_kept_with_its_loop_over_parts_in_a_macro(load):
    assert load(calling({"days": [2]})).tokenizer_changes == {}


@pytest.mark.parametrize(
    ("prompt", "keys", "first"),
    [
        ("And?", {}, "«"),
        ("And?", {"preserve_thinking": True}, "<think>\n«Hm\n</think>\n\n"),
        ("<tool_response>\n14:05\n</tool_response>\n", {}, "<think>\n«Hm\n</think>\n\n"),
    ],
    ids=["query", "preserved", "reply-as-user"],
)
def test_which_earlier_thoughts_the_own_template_keeps(load, serve, prompt, keys, first):
    row = {"messages": messages("Q", f"{THOUGHT}A", prompt, f"{THOUGHT}B")}
    corpus = load(row, **keys)
    expected = f"{asks('Q')}{first}A<|im_end|>»\n{asks(prompt.strip())}<think>\n«Hm\n</think>\n\nB<|im_end|>»"
    assert texts_of(corpus.train, own.QWEN3) == [expected]
    assert serve(corpus, row) == expected.replace("«", "").replace("»", "") + "\n"


@pytest.mark.parametrize(
    ("source", "setting", "thinks"),
    [(own.TAGGED, True, True), (own.QUIET, True, False), (own.QUIET, None, True)],
    ids=["thinks", "quiet", "quiet-null"],
)
def test_a_job_says_if_the_saved_template_must_be_asked_to_think(load, serve, model, source, setting, thinks):
    (model / "chat_template.jinja").write_text(source)
    corpus = load({"messages": messages("Q", f"{THOUGHT}A")}, enable_thinking=setting)
    assert "Hm\n</think>\n\nA<|im_end|>»" in texts_of(corpus.train, own.QWEN3)[0].partition("«")[2]
    prompt = serve(corpus, {"messages": messages("Q")}, add_generation_prompt=True)
    assert prompt == asks("Q") + ("<think>\n" if thinks else EMPTY)
    assert any("thinks only if passed" in line for line in corpus.notices) != thinks


@pytest.mark.parametrize(
    ("model_type", "template"), [("qwen3", "qwen3"), ("qwen3_vl", "qwen3_vl"), ("qwen3_5_text", "qwen3_5")]
)
def test_the_models_type_decides_among_templates_that_prompt_alike(load, model, tmp_path, model_type, template):
    change_config(model, model_type=model_type)
    (model / "chat_template.jinja").write_text(own.PLAIN.replace("content", "content.split('</think>')[-1]"))
    assert any(f"set `template: {template}`" in line for line in load({"messages": messages("Q", "A")}).notices)
    adapter = own.with_template(tmp_path / "adapter", own.REASONING)
    assert trained_markup(SimpleNamespace(folder=adapter, provenance=None), model) == {"template": template}


def test_the_text_configs_eos_still_stops_a_model_without_a_generation_config(model, tmp_path):
    (model / "generation_config.json").unlink()
    change_config(model, eos_token_id=None, text_config={"eos_token_id": 611})
    saved = own.saved(tmp_path / "saved", model, template_files(model, "qwen3_5"))
    assert GenerationConfig.from_pretrained(saved).eos_token_id == [613, 611]


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_text"])
def test_a_letter_keeps_its_combining_mark(model, tmp_path, model_type):
    text, whole = own.with_a_marked_letter(model)
    change_config(model, model_type=model_type)
    assert whole not in Qwen2Tokenizer.from_pretrained(model).encode(text)  # the class that its files name
    assert open_tokenizer(model).encode([text]) == [[whole]]
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text}])
    assert ids_of(prepare(rows, model=model, vocabulary=700, stage="pt", packing=False).train)[0][:-1] == [whole]
    adapter = own.saved(tmp_path / "adapter", model, class_correction(files_in(model)))
    (adapter / "config.json").unlink()
    assert AutoTokenizer.from_pretrained(adapter).encode(text) == [whole]


@pytest.mark.parametrize("files", [{}, {"tokenizer_config.json": b"{"}, {"tokenizer_config.json": b"[]"}])
def test_a_missing_or_broken_tokenizer_config_is_left_alone(files):
    assert class_correction({"config.json": b'{"model_type": "qwen3_5"}', **files}) == {}


def test_qwen3_vl_keeps_qwen2s_pattern(tmp_path):
    model = model_with(tmp_path, own.QWEN3)
    text, whole = own.with_a_marked_letter(model)
    (model / "config.json").write_text('{"model_type": "qwen3_vl"}')
    assert whole not in open_tokenizer(model).encode([text])[0]
    assert class_correction(files_in(model)) == {}
