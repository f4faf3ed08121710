"""An adapter is applied to the weights and the markup that it was trained with, or the user is told."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from support.adapters import export
from support.baichuan import stored_tensors
from support.corpus import messages
from support.jobs import REFERENCE, ROOT, command, files_in, logged, run_job, run_on_nodes
from support.plain import load_model

pytestmark = pytest.mark.slow

MODEL = REFERENCE / "models" / "qwen2"
ALPACA = {"template": "alpaca", "default_system": None}


@pytest.fixture(scope="module")
def job(chat_job):
    return chat_job | {"max_steps": 2, "save_strategy": "no"}


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    """`child` lies on `parent`, `grown` continues `parent`, and `sibling` has another markup."""
    folder = tmp_path_factory.mktemp("adapters")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, keys in {
            "parent": {},
            "child": {"adapter_name_or_path": folder / "parent", "create_new_adapter": True},
            "grown": {"adapter_name_or_path": folder / "parent"},
            "sibling": ALPACA,
        }.items():
            run_job(**job | keys, output_dir=folder / name)
    return folder


def without_record(adapter, copy):
    """As 0.8.0 and PEFT write it."""
    shutil.copytree(adapter, copy)
    save_file(stored_tensors(adapter), copy / "adapter_model.safetensors", {"format": "pt"})
    return copy


def prompt_of(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages("Who?"), tokenize=False, add_generation_prompt=True)


def test_other_weights_are_refused_unless_the_job_insists(trained, job, tmp_path, capsys):
    other, weights = shutil.copytree(MODEL, tmp_path / "other"), stored_tensors(MODEL)
    weights["model.layers.2.mlp.up_proj.weight"] *= 1.01
    save_file(weights, other / "model.safetensors")
    with pytest.raises(SystemExit, match=f"trained on {MODEL}, and .* other weights: {other}.*allow_other_base"):
        export(tmp_path / "merged", other, trained / "parent")
    assert not (tmp_path / "merged").exists()
    export(tmp_path / "merged", other, trained / "parent", allow_other_base=True)
    assert "Warning" in capsys.readouterr().out

    job = job | {
        "model_name_or_path": other,
        "adapter_name_or_path": trained / "parent",
        "output_dir": tmp_path / "out",
    }
    assert "applied to other weights" in run_job((1, 2, 1), **job, check=False).output
    run_job(**job, allow_other_base=True)
    export(tmp_path / "moved", other, tmp_path / "out")


def test_the_references_adapters_are_checked_too(trained, job, tmp_path):
    keys = {"stage": "dpo", "dataset": "pairs_alpaca", "ref_model": MODEL, "ref_model_adapters": trained / "child"}
    output = run_job(**job | keys, output_dir=tmp_path, check=False).output
    assert f"`ref_model_adapters: {trained / 'parent'},{trained / 'child'}`" in output


@pytest.mark.parametrize("form", ["shards", "bfloat16", "float16", "bin", "untied"])
def test_converted_or_saved_again_is_the_same_base(trained, tmp_path, capsys, form):
    copy = tmp_path / "copy"
    if form == "shards":
        command("convert", MODEL, copy, "--tp", 2, "--pp", 2)
    elif form == "bin":
        (shutil.copytree(MODEL, copy) / "model.safetensors").unlink()
        torch.save(stored_tensors(MODEL), copy / "pytorch_model.bin")
    else:
        model = load_model(MODEL, getattr(torch, form, torch.float32))
        if form == "untied":
            model.config.tie_word_embeddings = False
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.save_pretrained(copy, max_shard_size="100KB")
    export(tmp_path / "merged", copy, trained / "parent", trained / "child")
    assert "Warning" not in capsys.readouterr().out


def test_an_adapter_of_shards_on_two_disks_fits_the_model_and_no_other(job, trained, tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for rank, node in enumerate(nodes):
        command("convert", MODEL, node / "shards", "--pp", 2, "--nodes", 2, "--node-rank", rank)
    run_on_nodes(nodes, (1, 2, 1), **job | {"model_name_or_path": "shards"}, output_dir="out")
    merged = export(tmp_path / "merged", MODEL, nodes[0] / "out")
    with pytest.raises(SystemExit, match="other weights"):
        export(tmp_path / "twice", merged, nodes[0] / "out")


def test_a_stacked_adapter_needs_its_parent(trained, job, tmp_path):
    parent, child, sibling = (trained / name for name in ("parent", "child", "sibling"))
    remedy = f"`adapter_name_or_path: {parent},{child}`"
    for adapters in ([child], [child, parent], [sibling, child]):
        with pytest.raises(SystemExit, match=remedy):
            export(tmp_path / "merged", MODEL, *adapters)
    assert remedy in run_job(**job, adapter_name_or_path=child, output_dir=tmp_path / "out", check=False).output
    export(tmp_path / "moved", MODEL, shutil.copytree(parent, tmp_path / "elsewhere"), child)


@pytest.mark.parametrize(("source", "dtype"), [("float32", "auto"), ("bfloat16", "auto"), ("bfloat16", "float32")])
def test_an_export_of_the_parent_stands_for_it(job, tmp_path, capsys, source, dtype):
    base, job = tmp_path / "base", job | {"learning_rate": 1e-4}
    command("merge", MODEL, base, "--dtype", source)
    run_job(**job | {"model_name_or_path": base}, output_dir=tmp_path / "parent")
    merged = export(tmp_path / "merged", base, tmp_path / "parent", infer_dtype=dtype)
    run_job(**job | {"model_name_or_path": merged}, output_dir=tmp_path / "child")
    export(tmp_path / "both", base, tmp_path / "parent", tmp_path / "child")
    assert "Warning" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="other weights"):
        export(tmp_path / "alone", base, tmp_path / "child")


def test_a_float32_run_and_its_merge_are_one_base_and_its_start_is_another(job, tmp_path):
    start, run, merged = (tmp_path / name for name in ("start", "run", "merged"))
    command("merge", MODEL, start, "--dtype", "bfloat16")
    full = {"model_name_or_path": start, "finetuning_type": "full", "learning_rate": 1e-5, "save_strategy": "steps"}
    run_job(**job | full, output_dir=run)
    command("merge", run / "checkpoint-2", merged)
    for number, (trained_on, given) in enumerate([(run / "checkpoint-2", merged), (merged, run)]):
        run_job(**job | {"model_name_or_path": trained_on}, output_dir=tmp_path / f"adapter-{number}")
        export(tmp_path / str(number), given, tmp_path / f"adapter-{number}")
        with pytest.raises(SystemExit, match="other weights"):
            export(tmp_path / "wrong", start, tmp_path / f"adapter-{number}")


def test_a_parent_is_needed_however_little_it_learned(job, tmp_path):
    run_job(**job | {"learning_rate": 1e-9}, output_dir=tmp_path / "parent")
    run_job(**job, adapter_name_or_path=tmp_path / "parent", create_new_adapter=True, output_dir=tmp_path / "child")
    with pytest.raises(SystemExit, match="other weights"):
        export(tmp_path / "merged", MODEL, tmp_path / "child")


@pytest.mark.parametrize("template", ["alpaca", "qwen3", "qwen3_nothink"])
def test_the_chat_template_of_an_adapter_of_0_8_0_tells_its_markup(trained, job, tmp_path, capsys, template):
    adapter = without_record(trained / "parent", tmp_path / "adapter")
    shutil.copy(ROOT / "tests" / "format_v2" / "chat_templates" / f"{template}.jinja", adapter / "chat_template.jinja")
    for keys in ({"template": None}, {"template": template, "enable_thinking": False}):
        keys = job | {"adapter_name_or_path": adapter, "default_system": None} | keys
        command("preview", *(f"{key}={value}" for key, value in keys.items()))
        output = capsys.readouterr().out
        assert f"Template: {template}." in output
        assert "other words" not in output


@pytest.mark.parametrize("names", [("parent", "grown"), ("grown", "parent"), ("sibling", "sibling")], ids=str)
def test_nothing_is_added_twice(trained, tmp_path, names):
    with pytest.raises(SystemExit, match="would be added twice"):
        export(tmp_path / "merged", MODEL, *(trained / name for name in names))


def test_a_sum_of_two_adapters_of_one_model_gets_a_warning(trained, tmp_path, capsys):
    export(tmp_path / "merged", MODEL, trained / "parent", trained / "sibling")
    assert f"Warning: {trained / 'sibling'} was trained on {MODEL}, and is applied" in capsys.readouterr().out


def test_an_adapter_that_records_nothing_is_taken_at_its_word(trained, tmp_path, capsys):
    adapter = without_record(trained / "parent", tmp_path / "adapter")
    merged = export(tmp_path / "merged", MODEL, adapter)
    assert "records no weights" not in capsys.readouterr().out
    assert files_in(merged) == files_in(export(tmp_path / "recorded", MODEL, trained / "parent"))
    export(tmp_path / "twice", merged, adapter)
    assert f"names {MODEL} as its model, and records no weights" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["continued", "stacked", "unrecorded"])
def test_an_adapter_keeps_its_markup(trained, job, tmp_path, capsys, kind):
    adapter = without_record(trained / "sibling", tmp_path / "a") if kind == "unrecorded" else trained / "sibling"
    job = (
        job
        | ALPACA
        | {"adapter_name_or_path": adapter, "create_new_adapter": kind == "stacked", "save_strategy": "steps"}
    )
    run_job(**job, output_dir=tmp_path / "named")
    job |= {"template": None, "output_dir": tmp_path / "silent"}
    assert "Taking `template: alpaca`" in run_job(**job).output
    assert logged(tmp_path / "silent", "loss") == logged(tmp_path / "named", "loss")
    assert "### Instruction:" in prompt_of(tmp_path / "silent")
    assert "at step 2" in run_job(**job | {"max_steps": 3}).output
    command("preview", *(f"{key}={value}" for key, value in job.items()))
    assert "### Instruction:" in capsys.readouterr().out


@pytest.mark.parametrize("recorded", [True, False])
def test_another_markup_is_followed_with_a_warning(trained, job, tmp_path, recorded):
    adapter = trained / "sibling" if recorded else without_record(trained / "sibling", tmp_path / "a")
    output = run_job(**job, adapter_name_or_path=adapter, output_dir=tmp_path / "out").output
    assert ("with another markup: `template: alpaca`" if recorded else "prompts in other words") in output
    assert "<|im_start|>" in prompt_of(tmp_path / "out")


def test_pre_training_an_adapter_further_keeps_its_chat_template(trained, job, tmp_path):
    keys = {"stage": "pt", "dataset": REFERENCE / "data" / "text.jsonl", "template": None, "default_system": None}
    run_job(**job | keys, adapter_name_or_path=trained / "sibling", output_dir=tmp_path / "out")
    assert prompt_of(export(tmp_path / "merged", MODEL, tmp_path / "out")) == prompt_of(trained / "sibling")


def test_the_export_thinks_as_the_adapter_did(job, tmp_path):
    model, out, block = REFERENCE / "models" / "qwen3", tmp_path / "out", "<think>\n\n</think>\n\n"
    run_job(**job | {"model_name_or_path": model, "template": "qwen3"}, enable_thinking=False, output_dir=out)
    bare = tmp_path / "bare"
    bare.mkdir()
    for path in out.glob("adapter_*"):
        shutil.copy(path, bare)
    for number, (adapters, keys, thinks) in enumerate(
        [
            ([out], {}, False),
            ([out], {"template": "qwen3"}, False),
            ([bare], {}, False),
            ([out], {"enable_thinking": True}, True),
            ([], {"template": "qwen3", "enable_thinking": False}, False),
            ([], {"template": "qwen3", "enable_thinking": None}, True),
        ]
    ):
        assert prompt_of(export(tmp_path / str(number), model, *adapters, **keys)).endswith(block) != thinks
