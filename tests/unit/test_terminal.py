"""Users' text stays text, by whichever way it reaches the terminal."""

import io
import json
import subprocess
import sys

import pytest

from shardline.cli.launch import ssh
from shardline.runtime.display import Display
from shardline.watch.fault import Fault, show, tell_torchrun
from shardline.watch.terminal import printable

from support.corpus import QWEN, messages, model_with
from support.jobs import change_config, command, write_rows

RAW, SHOWN = "\x1b[2J\x9b\r\u202e\u2066", r"\x1b[2J\x9b\r\u202e\u2066"


def test_controls_are_spelled_out_and_writing_is_kept():
    assert printable(f"{RAW}\x00\x07\x7f\u200b\u2028\udc9b") == rf"{SHOWN}\x00\x07\x7f\u200b\u2028\udc9b"
    writing = "a\tb\n河水\u3000é\u00a0\u05e9\u05dc \u0645\u06cc\u200c\u062e 👩\u200d💻"
    assert printable(writing) == writing


@pytest.fixture
def output_of(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"messages": messages("Hi", "Hello")}])

    def output(*arguments):
        ending = ""
        try:
            command(*arguments)
        except SystemExit as stop:
            ending = str(stop.code)
        text = "".join(capsys.readouterr()) + ending
        assert not set(text) & set(RAW) - set("[2J")
        return text

    return output


JOB = (f"model_name_or_path={QWEN}", "dataset=rows.jsonl", "template=qwen")


@pytest.mark.parametrize(
    "arguments",
    [
        [RAW],
        ["train", RAW],
        ["preview", *JOB, f"--{RAW}"],
        ["preview", *JOB, f"use_dora={RAW}"],
        ["preview", *JOB, f"dataset={RAW}"],
        ["plan", *JOB, f"dataset={RAW}", "--gpu", "A10"],
        ["plan", *JOB, f"dataset={RAW}", "--gpu", "A10", "--json"],
        ["plan", "--gpu", "A10", "--nodes", RAW],
        ["merge", "a", "b", f"--{RAW}"],
        ["verify", RAW, "b"],
        ["export", f"model_name_or_path={RAW}", "export_dir=out"],
        ["netcheck", RAW],
    ],
    ids=ascii,
)
def test_arguments(output_of, arguments):
    assert SHOWN in output_of(*arguments)


def test_a_key_in_a_job_file(output_of, tmp_path):
    (tmp_path / "job.yaml").write_text('"\\e[2Jkey": 1')
    assert r"`\x1b[2Jkey` is not a known key" in output_of("train", "job.yaml", *JOB)


def test_rows_columns_configs_and_templates(output_of, tmp_path):
    write_rows(tmp_path / "odd.jsonl", [{"messages": messages("Hi", RAW)}])
    assert f"[[{SHOWN}<|im_end|>" in output_of("preview", *JOB, "dataset=odd.jsonl")
    write_rows(tmp_path / "columns.jsonl", [{RAW: "a", "b": 1}])
    assert SHOWN in output_of("preview", *JOB, "dataset=columns.jsonl")
    model = model_with(tmp_path / "model", chat_template="{{ raise_exception(" + json.dumps(RAW) + ") }}")
    assert SHOWN in output_of("preview", "model_name_or_path=model", "dataset=rows.jsonl")
    change_config(model, model_type=RAW)
    assert SHOWN in output_of("preview", "model_name_or_path=model", "dataset=rows.jsonl")


def test_notices_and_the_faults_of_other_ranks(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "error.json"))
    fault = Fault(1, RAW, traceback=f"{RAW}\n", place=f"on host {RAW}")
    Display(visible=True).say(RAW)
    show(fault)
    tell_torchrun(fault)
    line = f"shardline: error on host {SHOWN}: {SHOWN}"
    assert capsys.readouterr() == (f"{SHOWN}\n", f"{SHOWN}\n{line}\n")
    told = json.loads((tmp_path / "error.json").read_text())["message"]
    assert (told["message"], told["extraInfo"]["py_callstack"]) == (line, f"{SHOWN}\n{line}")


def test_what_another_node_writes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO()))
    written = RAW.encode() + b"\x9b\r\n"
    node = ssh._Node("b", [sys.executable, "-c", f"import os; os.write(1, {written!r})"], {})
    with node.process:
        for relay in node.relays:
            relay.join()
    assert screen.buffer.getvalue().decode() == f"[b] {SHOWN}\\x9b\n"


def test_the_logs_warnings_and_tracebacks_of_libraries():
    program = (
        "import logging, warnings; from shardline.cli.main import main; main(['--version']);"
        f"text = {RAW!r}; logging.warning('%s', text); warnings.warn(text); raise OSError(text)"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.decode()
    assert all(f"{kind}{SHOWN}\n" in errors for kind in ("WARNING:root:", "UserWarning: ", "OSError: "))


def test_the_folders_that_commands_write(output_of):
    assert SHOWN in output_of("convert", QWEN, RAW)
    assert f"{SHOWN}2" in output_of("merge", RAW, f"{RAW}2")
