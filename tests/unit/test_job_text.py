"""YAML that grows when it is read, and characters that are not what they seem."""

import pytest
import yaml

from shardline.cli.arguments import read_job
from shardline.errors import UserError
from shardline.training.job_keys import read_settings

LEAST = ["model_name_or_path=m", "dataset=d", "output_dir=o"]


@pytest.fixture
def read(tmp_path):
    def job(text):
        (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
        return read_job([str(tmp_path / "job.yaml")])

    return job


def levels(first, form, count, copies):
    """Each has so many aliases of the one before."""
    later = (f"&a{level + 1} " + form.format(", ".join([f"*a{level}"] * copies)) for level in range(count))
    return f"[&a0 {first}, {', '.join(later)}]"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param(levels("[q_proj]", "[{}]", 11, 8), "over 10,000 values", id="lists"),
        pytest.param(levels("{a: 1}", "{{<<: [{}]}}", 11, 8), "over 10,000 values", id="merge keys"),
        pytest.param(levels("a" * 50_000, "[{}]", 1, 50), "over 10,000 values or 1 MiB", id="a long text"),
        pytest.param(levels("[a]", "[{}]", 60, 1), "nested over 50 levels", id="depth"),
        pytest.param("&a [*a]", "over 10,000 values", id="a list in itself"),
        pytest.param("&a {<<: *a}", "over 10,000 values", id="merged into itself"),
        pytest.param("[" * 5000, "nested over 50 levels", id="brackets"),
        pytest.param("1" + ":1" * 50_000, "number of over 100 digits", id="base 60"),
        pytest.param("!!bool maybe", "not of its YAML type", id="a tag"),
        pytest.param("{a: 1, a: 2}", "sets `a` 2 times", id="twice"),
    ],
)
def test_yaml_is_limited_in_a_file_and_in_a_value(read, value, message):
    with pytest.raises(UserError, match=rf"job\.yaml.*{message}"):
        read(f"seed: 1\nlora_target: {value}")
    with pytest.raises(UserError, match=f"`lr_scheduler_kwargs` is .*{message}"):
        read_settings(read_job([*LEAST, f"lr_scheduler_kwargs={value}"]))


@pytest.mark.parametrize(
    "text",
    [
        "seed: &seed 3\ndata_seed: *seed\n<<: {seed: 4, bf16: true}\nlora_target: &x [a, b]\nadditional_target: *x",
        "seed: 1  # a\u00a0note\uff1a \u201cfirst\u201d\u200b\n#\u3000\u8bf4\u660e",
        "default_system: Soyez bref\u00a0! \u2014 l\u2019essentiel",
        "default_system: \u4f60\u597d\uff0c\u6ce8\u610f\uff1a\u3000\u201c\u7b80\u77ed\u201d",
        "default_system: \u201cYes\u201d or \u201cNo\u201d",
        "default_system: |\n  \u00a0a\uff1ab\u200b\n",
        "output_dir: 'a\u2013b\u00a0'\ndataset: \u6570\u636e\uff08\u4e00\uff09.json,caf\u00e9.json",
    ],
    ids=ascii,
)
def test_aliases_prose_and_quoted_text_are_read_as_they_are(read, text):
    assert read(text) == yaml.safe_load(text)


def test_a_no_break_space_is_blamed_on_its_own_line(read):
    text = "### model\nmodel_name_or_path:\u00a0../models/qwen3\n\n### data\ndataset: rows.jsonl\ntemplate: qwen3\n"
    with pytest.raises(UserError, match=r"line 2 has the no-break space \(U\+00A0\)"):
        read(text)
    assert read(text.replace("\u00a0", " "))["model_name_or_path"] == "../models/qwen3"


@pytest.mark.parametrize(
    "line",
    [
        *("seed:\u00a01", "seed:\u30001", "seed\uff1a1", "seed\uff1a 1", "seed\u202f: 1", "\u00a0\u00a0seed: 1"),
        *("\u00a0", "\u200b# a note", "\uff03 a note", "\ufeffseed: 1", "se\u00aded: 1", "s\u0435ed: 1"),
        *("output_dir: \u00a0out", "output_dir: out\u200b", "output_dir: o\u2060ut", "output_dir: out\u00a0# mine"),
        *("output_dir: 'out'\u00a0", "output_dir: \u201cout\u201d", "default_system: \u201cNote: be brief\u201d"),
        *("learning_rate: 1e\u22124", "dataset: a\uff0cb", "dataset: a,\u00a0b", "model_name_or_path: Qwen3\u20118B"),
        *("lora_target: [a,\u00a0b]", "default_system:\u00a0Be brief", "output_dir: \x1b[0m"),
    ],
    ids=ascii,
)
@pytest.mark.parametrize(
    ("before", "after"), [("# a comment\n", ""), ("#\n", "\nbf16: true"), ("bf16: true\r\n\r\n", "\r\n")]
)
def test_a_pasted_character_is_named_with_its_line(read, line, before, after):
    odd = next(character for character in line if not (character.isascii() and character.isprintable()))
    with pytest.raises(UserError, match=rf"line {before.count(chr(10)) + 1} has .*U\+{ord(odd):04X}"):
        read(before + line + after)


def test_a_refused_value_names_its_look_alike():
    with pytest.raises(UserError, match=r"`stage` is .*cyrillic small letter er \(U\+0440\)"):
        read_settings(read_job([*LEAST, "stage=\u0440t"]))
