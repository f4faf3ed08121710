"""A chat template that runs away ends the job, and one like those that are published does not."""

import multiprocessing

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from shardline.corpus.rows.conversations import MOST_BYTES
from shardline.corpus.text.jinja import RenderError, render
from shardline.errors import UserError

from support.corpus import messages, model_with, prepare
from support.jobs import write_rows

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# It looks back for the last question, takes thoughts apart, and gathers its text in one growing string.
ELABORATE = """\
{%- set ns = namespace(last=none, text='') %}
{%- for m in messages[::-1] if ns.last is none and m.role == 'user' %}{% set ns.last = m %}{% endfor %}
{%- macro body(m) %}{{ m['content'].split('</think>')[-1].lstrip('\\n') | trim }}{% endmacro %}
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) }}{{ tool.items() | map('first') | join(', ') }}{% endfor %}
{%- for m in messages %}
    {%- set ns.text = ns.text + m.role[0] %}
    {{- '<|im_start|>' + m.role + '\\n' ~ body(m) ~ ('!' if m is sameas ns.last and loop.last) ~ '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""
NESTED_LOOPS = "{% for a in range(90000) %}{% for b in range(90000) %}{% endfor %}{% endfor %}"
SLOW, MEMORY = "does not end, or is far too slow", "over 1 GiB of memory"
EITHER = f"({SLOW}|{MEMORY})"  # filling the memory takes time


def repeated(start, step):
    return f"{{% set ns = namespace(a={start}, b={start}) %}}{{% for _ in range(99) %}}{step}{{% endfor %}}"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ 10 ** (10 ** 10) }}", SLOW),
        (repeated("[]", "{% set ns.a, ns.b = [ns.a, ns.a], [ns.b, ns.b] %}") + "{{ ns.a == ns.b }}", SLOW),
        ("{{ 'a' * 10 ** 10 }}", MEMORY),
        (repeated("'a'", "{% set ns.a = ns.a ~ ns.a %}"), EITHER),
        (repeated("[0]", "{% set ns.a = ns.a + ns.a %}"), EITHER),
        ("{{ 'a' | center(10 ** 10) }}", MEMORY),
        ("{{ 'a\nb' | indent(10 ** 10) }}", MEMORY),
        ("{{ '%9999999999s' | format('a') }}", MEMORY),
        ("{{ range(99999) | join('a' * 99999) }}", MEMORY),
        ("{% for _ in range(90000) %}{{ 'a' * 90000 }}{% endfor %}", EITHER),
        ("{% for _ in range(10 ** 9) %}{% endfor %}", "too large a number or range"),
        ("{{ 'a' * 10 ** 6 }}", "writes 1,000,000 characters"),
        ("{% macro again() %}{{ again() }}{{ again() }}{% endmacro %}{{ again() }}", "recurses too deeply"),
        ("{% for _ in [0] recursive %}{{ loop([0]) }}{% endfor %}", "recurses too deeply"),
    ],
)
def test_a_runaway_is_refused_and_the_next_template_works(source, reason):
    with pytest.raises(UserError, match=f"chat template is refused: .*{reason}"):
        render(source)
    assert render("{{ a + 1 }}", a=1) == "2"


def test_two_nested_loops_stop_the_job(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages("Hi", "Hello")}])
    with pytest.raises(UserError, match=SLOW):
        prepare(rows, model=model_with(tmp_path / "model", chat_template=NESTED_LOOPS + CHATML))


@pytest.mark.parametrize(
    ("on_a_row", "reason"),
    [("{% for _ in range(99999) %}{{ '' if _ | string | int }}{% endfor %}", SLOW), ("{{ 'a' * 10 ** 6 }}", "writes")],
)
def test_a_template_that_misbehaves_only_on_rows_stops_the_job_and_drops_none(tmp_path, on_a_row, reason):
    """One slow rendering is well within the limit."""
    source = f"{{% if messages[0].content.startswith('Row') %}}{on_a_row}{{% endif %}}{CHATML}"
    rows = [{"messages": messages(prompt, "Hello")} for prompt in ["Hi"] * 200 + ["Row"] * 200]
    with pytest.raises(UserError, match=reason):
        prepare(write_rows(tmp_path / "rows.jsonl", rows), model=model_with(tmp_path / "model", chat_template=source))


@pytest.mark.parametrize("turns", [1, 10_000])
def test_the_largest_row_renders_as_in_transformers(turns):
    chat = messages(*["河 a" * (MOST_BYTES // 10 // turns)] * 2 * turns)
    tools = [{"name": "count", "items": {"type": "string"}}]
    (expected,), _ = render_jinja_template([chat], tools=tools, chat_template=ELABORATE)
    assert render(ELABORATE, messages=chat, tools=tools) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "^Roles must alternate$"),
        ("{{ raise_exception('a' * 10 ** 7) }}", "^a{1000}$"),
        ("{% for %}", "Expected an expression"),
        ("{{ messages.index(1) }}{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.mro() }}", "unsafe"),
    ],
)
def test_other_failures_are_those_of_one_row(source, message):
    with pytest.raises(RenderError, match=message):
        render(source, messages=[1])


def _render_another(replies):
    replies.put(render("{{ a }} in the child", a=1))


def test_a_forked_process_does_not_share_the_renderer():
    assert render("{{ a }}", a=1) == "1"
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_render_another, args=[replies := context.SimpleQueue()])
    child.start()
    child.join()
    assert (child.exitcode, replies.get()) == (0, "1 in the child")
    assert [render("{{ a }} in the parent", a=a) for a in (2, 3)] == ["2 in the parent", "3 in the parent"]
