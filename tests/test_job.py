"""Job files, command lines and the launcher's variables."""

import re

import pytest

from shardline.cli.arguments import read_job
from shardline.cli.launcher import Placement, read_placement
from shardline.errors import UserError
from shardline.training.keys import IGNORED, UNSUPPORTED, read_settings
from shardline.training.learning_rate import learning_rates
from shardline.training.loss_scale import LossScale
from shardline.training.save_points import save_steps
from shardline.training.settings import Settings

from support.jobs import ROOT

LEAST = ["model_name_or_path=m", "dataset=d", "output_dir=o", "finetuning_type=full"]


def settings_of(*arguments):
    return read_settings(read_job([*LEAST, *arguments]))[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_and_every_form_of_argument(tmp_path, encoding):
    text = "learning_rate: 2e-5\r\nseed: 1\r\nmax_samples: 9\r\neval_strategy: no\r\ndeepspeed: null  # café\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    line = (
        "--bf16 seed=2 --cutoff_len 64 --max_steps=-1 --packing false max_samples=null --layers-per-stage 3,1 --use_cpu"
    )
    settings = settings_of(str(tmp_path / "job.yaml"), *line.split(), "--dataset", "a, b", "--output_dir", "x/lr=1")
    assert settings.model_dump(exclude_defaults=True) == {
        "model_name_or_path": "m",
        "finetuning_type": "full",
        "dataset": ("a", "b"),
        "output_dir": "x/lr=1",
        "learning_rate": 2e-5,
        "bf16": True,
        "seed": 2,
        "cutoff_len": 64,
        "packing": False,
        "layers_per_stage": (3, 1),
        "use_cpu": True,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learning_rat=1", "Did you mean `learning_rate`"),
        ("learning_rate=fast", "`learning_rate` is 'fast'"),
        ("learning_rate=nan", "`learning_rate` is 'nan'"),
        ("finetuning_type=null", r"lora \(the default\)"),
        ("stage=dpo", "`stage` is 'dpo'"),
        ("dataset=null", "`dataset` is missing"),
        ("--bf16 --fp16", "choose one"),
        ("val_size=0.1", "`val_size: 0.1` is not supported"),
        ("do_train=false", "`do_train: false` is not supported"),
        ("tensor_model_parallel_size=0", "greater than 0"),
        ("template=chatglm", "one of default"),
        ("logging_steps=2.5", "whole number"),
        ("save_strategy=often", "'no', 'steps', 'epoch'"),
        ("absent.yaml", "Cannot read the job file absent.yaml"),
    ],
)
def test_bad_settings_are_refused_by_name(arguments, message):
    with pytest.raises(UserError, match=message):
        settings_of(*arguments.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2", "sets `seed` 2 times"), ("seed:1", "space after each colon"), ("a: [", "not valid YAML")],
)
def test_bad_job_files(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_job([str(tmp_path / "job.yaml")])


def test_ignored_keys_get_one_notice():
    _, (notice,) = read_settings(read_job([*LEAST, "lora_rank=5", "pref_beta=1", "report_to=none"]))
    assert re.match("Ignoring lora_rank, pref_beta: .*another stage", notice)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [25]),
        ("save_steps: 10", [10, 20, 25]),
        ("save_steps: 5", [5, 10, 15, 20, 25]),
        ("save_steps: 0.3", [8, 16, 24, 25]),
        ("save_steps: 0", [25]),
        ("save_strategy: epoch\nsave_steps: 2", [9, 18, 25]),
        ("save_strategy: best", [25]),
        ("save_strategy: no", []),
        ("save_strategy: 'no'", []),
    ],
)
def test_when_a_run_saves(tmp_path, text, expected):
    (tmp_path / "job.yaml").write_text(f"seed: 1\n{text}")
    assert save_steps(settings_of(str(tmp_path / "job.yaml")), steps=25, steps_per_epoch=9) == expected


@pytest.mark.parametrize(("text", "expected"), [("True", True), ("false", False), ("null", False), ("1", "1")])
def test_resume_from_checkpoint_is_a_path_or_a_switch(text, expected):
    assert settings_of(f"resume_from_checkpoint={text}").resume_from_checkpoint == expected


def test_every_key_has_one_fate_and_is_documented():
    keys = [*Settings.model_fields, *" ".join(IGNORED.values()).split(), *UNSUPPORTED]
    assert len(keys) == len(set(keys))
    assert set(keys) - set(re.findall(r"`(\w+)`", (ROOT / "docs" / "job-keys.md").read_text())) == set()


@pytest.mark.parametrize(
    ("arguments", "factors"),
    [
        ("", [1, 0.75, 0.5, 0.25]),
        ("warmup_ratio=0.3", [0, 0.5, 1, 0.5]),
        ("warmup_steps=0.3", [0, 0.5, 1, 0.5]),
        ("warmup_steps=1 warmup_ratio=0.9 lr_scheduler_type=cosine", [0, 1, 0.75, 0.25]),
        (
            'warmup_steps=1 lr_scheduler_type=cosine_with_min_lr lr_scheduler_kwargs={"min_lr":1e0}',
            [0, 1, 0.875, 0.625],
        ),
    ],
)
def test_learning_rates(arguments, factors):
    rates = learning_rates(settings_of("learning_rate=2", *arguments.split()), 4)
    assert rates == pytest.approx([2 * factor for factor in factors])


@pytest.mark.parametrize("name", ["cosin", "reduce_lr_on_plateau", "cosine_with_min_lr"])
def test_unusable_schedules(name):
    with pytest.raises(UserError, match=name):
        learning_rates(settings_of(f"lr_scheduler_type={name}"), 4)


def test_the_loss_scale_forgives_one_overflow_and_grows_after_a_clean_window():
    scale = LossScale(dynamic=True)

    def after(overflow, times=1):
        for _ in range(times):
            scale.update(overflow)
        return scale.value

    assert [after(True), after(True), after(False, 999), after(False)] == [2**16, 2**15, 2**15, 2**16]
    assert [after(True), after(True), after(True, 15), after(True, 9)] == [2**16, 2**15, 1, 1]
    with pytest.raises(UserError, match="not finite for 10 steps"):
        after(True)


def placement_with(monkeypatch, variables):
    for name, value in (pair.split("=") for pair in variables.split()):
        monkeypatch.setenv(name, value)
    return read_placement(settings_of("use_cpu=true", "tensor_model_parallel_size=2", "layers_per_stage=2,2"))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", Placement(1, 0, 4, "127.0.0.1", None)),
        ("NPROC_PER_NODE=8 MASTER_PORT=1234", Placement(1, 0, 8, "127.0.0.1", 1234)),
        ("NNODES=2 NODE_RANK=1 MASTER_ADDR=node0", Placement(2, 1, 2, "node0", 29500)),
    ],
)
def test_placement(monkeypatch, variables, expected):
    assert placement_with(monkeypatch, variables) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [("NNODES=two", "NNODES is `two`"), ("NNODES=2 NODE_RANK=0", "set MASTER_ADDR"), ("NODE_RANK=1", "count from 0")],
)
def test_bad_placement(monkeypatch, variables, message):
    with pytest.raises(UserError, match=message):
        placement_with(monkeypatch, variables)
