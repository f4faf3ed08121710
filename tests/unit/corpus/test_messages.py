"""Conversations as people write them: thinking, marks, ms-swift's forms and padded tools, and what goes unused."""

import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from shardline.cli.arguments import read_job
from shardline.corpus.prepare import prepare_corpus
from shardline.errors import UserError
from shardline.training.job_keys import read_settings

from support import chat_templates as own
from support.chat_templates import QWEN3
from support.corpus import QWEN, corpus_settings, ids_of, load_tokenizer, messages, prepare, texts_of, tokens_of
from support.jobs import write_rows

END, EMPTY = "<|im_end|>", "<think>\n\n</think>\n\n"
THOUGHT = "<think>\n7 times 13 is 91.\n</think>\n\n"


def asks(text):
    return f"<|im_start|>user\n{text}{END}\n<|im_start|>assistant\n"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def answered(answer, **fields):
    return {"messages": [said("user", "Q"), said("assistant", answer, **fields)]}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **properties):
    schema = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}


def warnings_of(corpus):
    return [line.partition(".jsonl: ")[2] for line in corpus.notices if line.startswith("Warning: dataset")]


@pytest.fixture
def load(tmp_path):
    def prepared(*rows, **keys):
        return prepare(write_rows(tmp_path / "rows.jsonl", rows), **{"template": "empty", "model": QWEN3, **keys})

    return prepared


@pytest.mark.parametrize(
    "row",
    [
        *(answered("No.", **{field: "7 times 13 is 91."}) for field in ("reasoning_content", "thinking", "reasoning")),
        answered("\nNo.", reasoning="\n7 times 13 is 91.\n", reasoning_content="\n7 times 13 is 91.\n", thinking=None),
        answered([{"type": "thinking", "thinking": "7 times 13 is 91."}, {"type": "text", "text": "No."}]),
        {"messages": [said("user", "Q"), said("assistant", None, thinking="7 times 13 is 91."), said("gpt", "No.")]},
        {"prompt": "Q", "response": said("assistant", "No.", thinking="7 times 13 is 91.")},
    ],
)
def test_a_reasoning_field_is_trained(load, row):
    corpus = load(row, template="qwen3")
    assert texts_of(corpus.train, QWEN3) == [f"{asks('Q')}«{THOUGHT}No.{END}\n»"]
    assert not warnings_of(corpus)


def test_swifts_calls_follow_thinking_as_they_follow_a_reasoning_field(load):
    swifts = {"messages": [*answered(THOUGHT)["messages"], said("tool_call", '{"name": "f"}')]}
    openais = answered(None, reasoning_content="7 times 13 is 91.", tool_calls=[call("f")])
    first, second = texts_of(load(swifts, openais, template="qwen3").train, QWEN3)
    assert first == second
    assert f"«{THOUGHT}<tool_call>" in first


def test_reasoning_before_calls_and_in_pairs(load):
    calling = answered(None, thinking="7 times 13 is 91.", tool_calls=[call("f")])
    assert f"«{THOUGHT}<tool_call>\n" in texts_of(load(calling, template="qwen3").train, QWEN3)[0]
    pair = {"prompt": "Q", "chosen": said("assistant", "No.", reasoning="7 times 13 is 91."), "rejected": "Yes."}
    assert texts_of(load(pair, template="qwen3", stage="dpo").train, QWEN3) == [
        f"{asks('Q')}«{answer}{END}\n»" for answer in (f"{THOUGHT}No.", f"{EMPTY}Yes.")
    ]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_the_models_own_template_gets_the_reasoning_field(load, tmp_path, field):
    model = own.with_template(tmp_path / "model", own.REASONING)
    corpus = load(answered("No.", **{field: "7 times 13 is 91."}), model=model, template=None)
    theirs = answered("No.", reasoning_content="7 times 13 is 91.")["messages"]
    assert ids_of(corpus.train) == [load_tokenizer(model).apply_chat_template(theirs, return_dict=False)[:-1]]
    assert texts_of(corpus.train, QWEN3) == [f"{asks('Q')}«{THOUGHT}No.{END}»"]
    assert not warnings_of(corpus)


@pytest.mark.parametrize(
    ("source", "keys", "cause"),
    [
        (None, {"template": "qwen3_nothink"}, "the template leaves it out"),
        (None, {"template": "qwen3", "mask_history": True}, "the template leaves it out"),
        (None, {"template": "qwen3", "enable_thinking": False}, "`enable_thinking` is false"),
        (own.PLAIN, {"template": None}, "the template leaves it out"),
        (own.REASONING, {"template": None}, "the template leaves it out"),
    ],
    ids=["named", "history", "switched-off", "own", "own-history"],
)
def test_reasoning_that_is_not_trained_is_reported(load, tmp_path, source, keys, cause):
    row = {"messages": answered("Seven.", thinking="Seven.")["messages"] + messages("And?", "No.")}
    corpus = load(*[answered("A")] * 150, row, row, model=own.with_template(tmp_path / "model", source), **keys)
    assert texts_of(corpus.train, QWEN3)[-1].count("Seven.") == 1
    first = f"The first is {tmp_path / 'rows.jsonl'}, line 151."
    assert warnings_of(corpus) == [f"2 rows have `thinking` in a message, which is not used: {cause}. {first}"]


@pytest.mark.parametrize("field", ["thinking", "reasoning_content"])
def test_what_lies_beside_a_part_of_thinking_is_reported(load, field):
    parts = [{"type": "thinking", "thinking": "7 times 13 is 91.", "signature": "x"}, {"type": "text", "text": "No."}]
    corpus = load(answered(parts, **{field: "Other."}), template="qwen3")
    assert texts_of(corpus.train, QWEN3) == [f"{asks('Q')}«{THOUGHT}No.{END}\n»"]
    assert {line.split("`")[1] for line in warnings_of(corpus)} == {"signature", field}


def test_every_field_that_is_not_used_is_counted(load):
    calling = [
        said("user", [{"type": "text", "text": "Q", "cache": "on"}], name="Ann", weight=1, thinking="Hm."),
        said("assistant", None, tool_calls=[call("f") | {"id": "1"}], refusal=None, annotations=[]),
        said("tool", "3", tool_call_id="1", trainable=False),
        said("assistant", "A", name="Bot"),
    ]
    corpus = load(answered("A"), {"messages": calling}, answered("A", name="Bot"), answered("", mood="dropped"))
    assert [line.partition(", which is not used")[0] for line in warnings_of(corpus)] == [
        "2 rows have `name` in a message",
        "1 row has `cache` in a part of a message",
        "1 row has `id` in a call",
        *(f"1 row has `{field}` in a message" for field in ("thinking", "tool_call_id", "weight")),
    ]


def retried(**mark):
    return {"messages": [said("user", "12?"), said("assistant", "Twelf.", **mark), *messages("Again.", "Twelve.")]}


@pytest.mark.parametrize("keys", [{}, {"packing": True, "cutoff_len": 30}], ids=["rows", "packs"])
def test_answers_marked_as_not_to_be_trained_are_context(load, keys):
    marks = [{"trainable": False}, {"loss_scale": 0.0}, {"weight": 0}, {"loss": False}, {"train": "False"}]
    corpus = load(*(retried(**mark) for mark in marks), retried(weight=1, loss=False), **keys)
    assert texts_of(corpus.train, QWEN3) == [f"12?Twelf.{END}Again.«Twelve.{END}»"] * 6
    assert not warnings_of(corpus)


def test_a_scale_other_than_0_or_1_is_reported(load):
    corpus = load(retried(loss_scale=2.0), retried(loss_scale=1.0, loss=None))
    assert texts_of(corpus.train, QWEN3) == [f"12?«Twelf.{END}»Again.«Twelve.{END}»"] * 2
    (warning,) = warnings_of(corpus)
    assert warning.startswith("1 row has a `loss_scale` other than 0 or 1, which is not used")


def test_marks_under_other_keys_and_templates(load, tmp_path):
    row = retried(weight=0)
    assert texts_of(load(row, train_on_prompt=True).train, QWEN3) == [f"«12?»Twelf.{END}«Again.Twelve.{END}»"]
    assert texts_of(load(row, template="qwen3").train, QWEN3) == [
        f"{asks('12?')}{EMPTY}Twelf.{END}\n{asks('Again.')}«{EMPTY}Twelve.{END}\n»"
    ]
    model = own.with_template(tmp_path / "model", own.PLAIN)
    assert texts_of(load(row, model=model, template=None).train, QWEN3) == [
        f"{asks('12?')}Twelf.{END}\n{asks('Again.')}«Twelve.{END}»"
    ]


def test_a_row_with_nothing_left_to_train_is_dropped(load):
    last_marked = {"messages": messages("Q", "A") + answered("B", weight=0)["messages"]}
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    for rows, keys in [
        ([answered("A"), answered("A", weight=0)], {}),
        ([answered("A"), last_marked], {"mask_history": True}),
        ([pair, pair | {"rejected": said("assistant", "B", loss=False)}], {"stage": "dpo"}),
    ]:
        assert "line 2: each answer that would be learned is marked" in load(*rows, **keys).notices[1]
    assert texts_of(load(last_marked).train, QWEN3) == [f"Q«A{END}»QB{END}"]


def test_a_mark_on_part_of_an_answer_holds_for_all_of_it(load):
    parts = [said("assistant", "Twel"), said("assistant", "f.", loss=False)]
    corpus = load({"messages": [said("user", "12?"), *parts, *messages("Again.", "Twelve.")]})
    assert texts_of(corpus.train, QWEN3) == [f"12?Twelf.{END}Again.«Twelve.{END}»"]
    assert "only a part is marked" in warnings_of(corpus)[0]


@pytest.mark.parametrize(
    ("line", "arguments", "value"),
    [
        ("", [], True),
        ("enable_thinking: null", [], None),
        ("enable_thinking: None", [], None),
        ("enable_thinking: true", ["enable_thinking=null"], None),
        ("", ["--enable_thinking", "None"], None),
        ("enable_thinking: null", ["enable_thinking=false"], False),
    ],
)
def test_null_is_a_value_only_of_enable_thinking(tmp_path, line, arguments, value):
    (tmp_path / "job.yaml").write_text(f"model_name_or_path: a\ndataset: b\noutput_dir: c\ncutoff_len: null\n{line}")
    settings, _ = read_settings(read_job([str(tmp_path / "job.yaml"), *arguments]))
    assert (settings.enable_thinking, settings.cutoff_len) == (value, 2048)


@pytest.mark.parametrize(
    ("source", "empty", "end"),
    [(None, EMPTY, END + "\n"), (own.REASONING, EMPTY, END), (own.SWITCH, EMPTY[:-1], END)],
    ids=["qwen3", "reasoning", "switch"],
)
def test_with_null_each_answer_thinks_if_it_has_thinking(load, tmp_path, source, empty, end):
    keys = {"model": own.with_template(tmp_path / "model", source), "template": None if source else "qwen3"}
    corpus = load(answered(f"{THOUGHT}No."), answered("Seven."), enable_thinking=None, **keys)
    assert texts_of(corpus.train, QWEN3) == [f"{asks('Q')}«{THOUGHT}No.{end}»", f"{asks('Q')}{empty}«Seven.{end}»"]


@pytest.mark.parametrize(("template", "ending"), [(None, f"\n«No.{END}»"), ("qwen3", f"\n\n«No.{END}\n»")])
def test_thinking_is_removed_whatever_its_line_breaks(load, tmp_path, template, ending):
    blocks = [
        THOUGHT,
        "<think>Hm.</think>",
        "<think>\r\nHm.\r\n</think>\r\n\r\n",
        "Hm.\n</think>\n",
        "<think></think>\n",
    ]
    model = own.with_template(tmp_path / "model", own.SWITCH)
    corpus = load(*(answered(f"{block}No.") for block in blocks), model=model, template=template, enable_thinking=False)
    assert texts_of(corpus.train, QWEN3) == [f"{asks('Q')}<think>\n\n</think>{ending}"] * len(blocks)


@pytest.mark.parametrize("template", ["qwen3", None])
@pytest.mark.parametrize("answer", [THOUGHT, "<think>7 times 13</think>", "<think>\n7 times"])
def test_an_answer_that_is_all_thinking_is_not_trained_without_thinking(load, tmp_path, template, answer):
    keys = {"model": own.with_template(tmp_path / "model", own.SWITCH), "template": template}
    rows = [answered(answer), answered(THOUGHT, tool_calls=[call("f")])]
    corpus = load(*rows, enable_thinking=False, **keys)
    assert len(corpus.train) == 1
    assert "line 1: an answer is all thinking" in corpus.notices[1]
    assert len(load(*rows, **keys).train) == 2


def test_history_and_calls_lose_thinking_without_line_breaks_too(load):
    calling = said("function_call", '<think>Hm.</think>{"name": "f"}')
    row = {"messages": [*messages("Q", "<think>Hm.</think>A", "R"), calling]}
    (text,) = texts_of(load(row, template="qwen3", mask_history=True).train, QWEN3)
    assert text.startswith(f"{asks('Q')}A{END}\n{asks('R')}«<think>Hm.</think>\n\n<tool_call>")


@pytest.mark.parametrize(
    ("keys", "first", "second"),
    [
        ({"template": "deepseekr1"}, f"«{THOUGHT}No.", f"«{EMPTY}Seven."),
        ({"template": "deepseekr1", "enable_thinking": False}, f"{EMPTY}«No.", f"{EMPTY}«Seven."),
        ({"template": "deepseek3"}, f"«{THOUGHT}No.", "«Seven."),
    ],
)
def test_deepseek(load, tmp_path, keys, first, second):
    model = own.r1_distill(tmp_path / "model")
    corpus = load({"messages": messages("Q", f"{THOUGHT}No.", "R", "Seven.", system="S")}, model=model, **keys)
    turns = (
        f"{own.R1_USER}{turn[0]}{own.R1_ASSISTANT}{turn[1]}{own.R1_EOS}»" for turn in (("Q", first), ("R", second))
    )
    assert texts_of(corpus.train, model) == [f"{own.R1_BOS}S{''.join(turns)}"]


def test_deepseek_is_advised_where_it_fits_and_refused_elsewhere(load, tmp_path):
    notices = load(answered(f"{THOUGHT}No."), model=own.r1_distill(tmp_path / "model"), template=None).notices
    assert notices[-1].endswith("To learn it, set `template: deepseekr1`.")
    with pytest.raises(UserError, match=f"needs the token {own.R1_USER}"):
        load(answered("A"), template="deepseek3")


@pytest.mark.parametrize("text", ["", "Let me look."])
def test_swifts_tool_roles_give_the_tokens_of_openais(load, text):
    calls, tools = [call("tide", port=port) for port in ("Cork", "Vigo")], [tool("tide", port={"type": "string"})]
    swift = [said("assistant", text)] * bool(text) + [said("tool_call", json.dumps(c["function"])) for c in calls]
    swift += [
        said("tool_response", '{"time": 15}'),
        said("tool_response", "13"),
        *map(said, ["gpt"] * 2, ["At ", "15."]),
    ]
    openai = [said("assistant", text, tool_calls=calls), said("tool", '{"time": 15}'), said("tool", "13")]
    corpus = load(
        {"messages": messages("Q") + swift, "tools": json.dumps(tools)},
        {"messages": [*messages("Q"), *openai, said("assistant", "At 15.")], "tools": tools},
        template="qwen3_nothink",
    )
    ours, theirs = texts_of(corpus.train, QWEN3)
    blocks = "\n".join(f"<tool_call>\n{json.dumps(each['function'])}\n</tool_call>" for each in calls)
    assert ours == theirs
    assert f"«{text and text + chr(10)}{blocks}{END}\n»" in ours


FORTY = messages("4?", "Four.", "40?", "Forty.")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": FORTY, "rejected_response": "Fourty."},
        {"messages": FORTY, "rejected_response": [said("assistant", "Fourty.")]},
        {"messages": FORTY, "rejected_messages": [*FORTY[:3], said("assistant", "Fourty.")]},
        {"history": [["4?", "Four."]], "query": "40?", "response": "Forty.", "rejected_response": "Fourty."},
    ],
)
def test_swifts_rejected_response(load, tmp_path, row):
    expected = [f"4?Four.{END}40?«{answer}{END}»" for answer in ("Forty.", "Fourty.")]
    assert texts_of(load(row, stage="dpo").train, QWEN3) == expected
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]]
        )
    assert texts_of(prepare(tmp_path / "rows.csv", stage="dpo", template="empty").train) == expected
    assert texts_of(load(row).train, QWEN3) == [f"4?«Four.{END}»40?«Forty.{END}»"]


@pytest.mark.parametrize("columns", [None, {"messages": "messages", "rejected": "rejected_response"}])
def test_rejected_response_in_dataset_info(tmp_path, columns):
    write_rows(tmp_path / "rows.jsonl", [{"messages": messages("Q", "A"), "rejected_response": "B"}])
    entry = {"file_name": "rows.jsonl", "formatting": "sharegpt", "ranking": True, "columns": columns}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    corpus = prepare("mine", dataset_dir=tmp_path, stage="dpo", template="empty")
    assert texts_of(corpus.train) == [f"Q«A{END}»", f"Q«B{END}»"]


def test_rejected_response_replaces_calls_and_replies_too(load):
    agent = [*FORTY[:3], said("tool_call", '{"name": "spell"}'), said("tool_response", "forty"), FORTY[3]]
    row = {"messages": agent, "rejected_response": "Fourty."}
    corpus = load(row, row | {"rejected_tools": [tool("other")]}, stage="dpo")
    assert texts_of(corpus.train, QWEN3) == [
        f"4?Four.{END}40?«Action: spell\nAction Input: {{}}{END}»forty«Forty.{END}»",
        f"4?Four.{END}40?«Fourty.{END}»",
    ]
    assert "line 2: `rejected_tools` differs" in corpus.notices[1]


def test_an_answer_is_not_glued_to_a_conversation_that_has_one(load):
    with pytest.raises(UserError, match="roles are out of order"):
        load({"messages": messages("Q", "A"), "chosen": "A", "rejected": "B"}, stage="dpo")


def using(described, *calls):
    return {"messages": [said("user", "Q"), said("assistant", "", tool_calls=list(calls))], "tools": [described]}


STRING, NUMBER = {"type": "string"}, {"type": "integer"}
TIDE = using(tool("tide", port=STRING), call("tide", port="Brest"))
FERRY = tool("ferry", port=STRING | {"enum": ["Cork"], "default": "Cork"}, cars=NUMBER, default=STRING)
STOPS = tool("tour", stops={"type": "array", "items": {"type": "object", "properties": {"at": STRING, "for": NUMBER}}})
PADDABLE = [TIDE, using(FERRY, call("ferry", port="Cork", cars=1), call("ferry", port="Cork"))]
PADDABLE += [using(STOPS, call("tour", stops=[{"at": "Vigo", "for": 2}, {"at": "Cork"}])), answered("A")]
TIMER = using(tool("timer", minutes=NUMBER, label={"default": None}), call("timer", minutes=5, label=None))


@pytest.mark.parametrize("template", ["qwen3_nothink", "default"])
def test_a_tables_padding_is_not_trained(load, tmp_path, template):
    table = pyarrow.Table.from_pylist(PADDABLE)
    pyarrow.parquet.write_table(table, tmp_path / "padded.parquet")
    as_text = [row | {"tools": row["tools"] and json.dumps(row["tools"])} for row in table.to_pylist()]
    assert '"enum": null' in as_text[0]["tools"]
    plain = tokens_of(load(*PADDABLE, template=template).train)
    assert tokens_of(prepare(tmp_path / "padded.parquet", model=QWEN3, template=template).train) == plain
    for rows in (table.to_pylist(), as_text):
        assert tokens_of(load(*rows, template=template).train) == plain


def test_nulls_that_mean_something_stay(load, tmp_path):
    typed = tool("f", x=STRING | {"default": None, "enum": ["a", None], "examples": [{"y": None}]})
    rows = [TIDE, TIMER, using(typed, call("f", x=None))]
    texts = texts_of(load(*rows, template="qwen3_nothink").train, QWEN3)
    for row, text in zip(rows, texts, strict=True):
        assert json.dumps(row["tools"][0]) in text
        assert json.dumps(row["messages"][1]["tool_calls"][0]["function"]) in text
    padded = pyarrow.Table.from_pylist(rows[:2]).to_pylist()
    assert texts_of(load(*padded, template="qwen3_nothink").train, QWEN3) == texts[:2]

    exact = pyarrow.table({name: [[json.dumps(item) for item in row[name]] for row in rows] for name in TIDE})
    exact = exact.cast(pyarrow.schema(dict.fromkeys(TIDE, pyarrow.list_(pyarrow.json_()))))
    pyarrow.parquet.write_table(exact, tmp_path / "exact.parquet")
    assert texts_of(prepare(tmp_path / "exact.parquet", template="qwen3_nothink").train) == texts


def test_json_text_keeps_its_nulls_in_a_padded_row(load):
    described = tool("timer", minutes=NUMBER, label=STRING | {"default": None})
    exact = using(described, call("timer", minutes=5, label=None))
    in_text = using(described, {"function": {"name": "timer", "arguments": '{"minutes": 5, "label": null}'}})
    [padded] = pyarrow.Table.from_pylist([in_text | {"tools": json.dumps([described])}]).to_pylist()
    assert padded["messages"][0]["tool_calls"] is None
    first, second = texts_of(load(exact, padded, template="qwen3_nothink").train, QWEN3)
    assert first == second
    assert '"default": null' in second
    assert '"label": null' in second


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="needs a `datasets` that writes Arrow's JSON type")
def test_nulls_stay_in_a_table_that_datasets_wrote(load, tmp_path):
    plain = load(TIDE, TIMER, template="qwen3_nothink")
    table = datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=tmp_path / "cache")
    table.to_parquet(tmp_path / "exact.parquet")
    exact = prepare(tmp_path / "exact.parquet", model=QWEN3, template="qwen3_nothink")
    assert tokens_of(exact.train) == tokens_of(plain.train)


def resumed(path, **keys):
    return prepare_corpus(corpus_settings(dataset=str(path), **keys), QWEN, 640, lambda *_: None, resuming=True)


def test_a_new_run_that_drops_most_of_a_dataset_stops(tmp_path):
    rows = [{"instruction": f"Double {n}.", "reply" if n else "output": str(2 * n)} for n in range(100)]
    rows[1:4] = [rows[0] | {"history": [n]} for n in range(3)]
    bad = write_rows(tmp_path / "bad.jsonl", rows)
    good = write_rows(tmp_path / "good.jsonl", [rows[0]] * 500)
    message = r"(?s)not reading reply.*100 rows, 1 kept, 99 dropped.*in 96 of them.*line 5: an answer is empty.*max_dr"
    saved = {"tokenized_path": str(tmp_path / "saved")}
    for names, keys in [([bad], saved), ([good, bad], {}), ([good], {"eval_dataset": str(bad)})]:
        with pytest.raises(UserError, match=message):
            prepare(*names, **keys)
    assert not (tmp_path / "saved").exists()
    assert len(prepare(bad, max_dropped_ratio=0.99).train) == len(resumed(bad).train) == 1
    assert len(prepare(good, bad, max_samples=2).train) == 3  # half is not over half, and the unread do not count
    with pytest.raises(UserError, match="3 rows, 1 kept, 2 dropped"):
        prepare(bad, max_samples=3)


@pytest.mark.parametrize("plain_rows", [0, 150])
def test_two_columns_of_answers_need_a_choice(tmp_path, plain_rows):
    rows = [{"question": "Q", "answer": "91"}] * plain_rows + [{"question": "Q", "Solution": "So 91.", "answer": "91"}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match="`response_column: answer` or `response_column: Solution`"):
        prepare(path, tokenized_path=str(tmp_path / "saved"))
    assert not (tmp_path / "saved").exists()
    assert texts_of(resumed(path).train)[-1] == texts_of(prepare(path, response_column="answer").train)[-1]


def test_a_column_of_missing_values_is_no_rival(load):
    corpus = load({"question": "Q", "answer": "91", "solution": float("nan")})
    assert texts_of(corpus.train, QWEN3) == [f"Q«91{END}»"]


def test_response_column_chooses_in_each_dataset_that_has_it(tmp_path):
    rows = {
        "limo": {"question": "Q", "solution": "So 91.", "answer": "91"},
        "odd": {"problem": "Q", "reply": "Mine.", "messages": messages("Other", "Other")},
        "usual": {"instruction": "Q", "output": "A", "answer": None},
    }
    paths = [write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in rows.items()]
    corpus = prepare(*paths, response_column="solution,reply")
    assert texts_of(corpus.train) == [f"Q«{answer}{END}»" for answer in ("So 91.", "Mine.", "A")]
    with pytest.raises(UserError, match="`response_column` is soluton, but no dataset"):
        prepare(paths[0], response_column="soluton")
