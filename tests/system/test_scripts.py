"""The ways in that users are given: the scripts, and an installation outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.jobs import REFERENCE, ROOT, logged, read_state
from support.plain import load_model

pytestmark = pytest.mark.slow


def run(command, cwd, check=True, **variables):
    environment = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", **variables}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == check, result.stdout + result.stderr
    return result.stdout + result.stderr


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return folder / name


@pytest.fixture
def checkout(tmp_path):
    """A copy without what git ignores, in a folder with another name and a space."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "out", "tests")
    return shutil.copytree(ROOT, tmp_path / "a copy", ignore=ignored)


def test_the_72b_script_in_miniature(tmp_path):
    run(["bash", ROOT / "scripts" / "pretrain_72b.sh"], tmp_path, SMOKE="1")
    out = tmp_path / "out" / "smoke"
    layout, losses = read_state(out)["plan"]["layout"], logged(out, "loss")
    assert (layout["tp"], layout["pp"], layout["dp"]) == (2, 2, 2)
    assert losses[-1] < losses[0] - 1
    assert load_model(out).config.model_type == "qwen2"


def test_the_72b_script_says_what_it_needs(tmp_path):
    output = run(["bash", ROOT / "scripts" / "pretrain_72b.sh"], tmp_path, check=False)
    assert "needs 32 GPUs" in output
    assert "SMOKE=1" in output


def test_the_72b_script_takes_its_place_from_slurm(tmp_path):
    stand_in(tmp_path, "nvidia-smi", "seq -f 'GPU %g: A100' 0 7")
    stand_in(tmp_path, "scontrol", "seq -f gpu%g 3 10")
    output = run(
        ["bash", ROOT / "scripts" / "pretrain_72b.sh", "seed=7"],
        tmp_path,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        PYTHON=stand_in(tmp_path, "python", 'echo $NNODES $NODE_RANK $NPROC_PER_NODE $MASTER_ADDR; printf "[%s]" "$@"'),
        CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7",
        SLURM_NNODES="8",
        SLURM_NODEID="5",
        SLURM_JOB_NODELIST="gpu[3-10]",
        DATA="my corpus",
    )
    assert output.startswith("8 5 8 gpu3\n")
    assert "[model_name_or_path=Qwen/Qwen2.5-72B][dataset=my corpus]" in output
    assert "[tensor_model_parallel_size=8][pipeline_model_parallel_size=4]" in output
    assert output.endswith("[seed=7]")


def test_the_quickstart_without_a_hub(checkout, tmp_path):
    command = ["bash", checkout / "scripts" / "quickstart.sh", "max_steps=3"]
    output = run(command, tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=tmp_path / "empty", PYTHONPATH="")
    assert "trains a tiny model from scratch" in output
    assert "TP 2 x PP 2" in output
    assert "transformers loaded out/quickstart as Qwen2ForCausalLM" in output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_trains_and_exports_outside_the_checkout(checkout, tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run([*pip, "wheel", *offline, checkout], tmp_path)
        (package,) = tmp_path.glob("*.whl")
        top_level = {name.split("/")[0] for name in zipfile.ZipFile(package).namelist()}
        assert {name for name in top_level if not name.endswith(".dist-info")} == {"shardline"}
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            run(["git", *words.split()], checkout)
        package = f"git+{checkout.as_uri()}"
    site = tmp_path / "site"
    run([*pip, "install", *offline, "--target", site, package], tmp_path)
    shutil.rmtree(checkout)

    where = run([sys.executable, "-c", "import shardline.cli.main as m; print(m.__file__)"], tmp_path, PYTHONPATH=site)
    assert where.startswith(str(site))
    keys = [f"output_dir={tmp_path / 'out'}", "max_steps=1", "global_batch_size=8", "pipeline_model_parallel_size=2"]
    run([site / "bin" / "shardline", "train", "cases/pt-full/job.yaml", *keys], REFERENCE, PYTHONPATH=site)
    assert logged(tmp_path / "out", "loss") == pytest.approx([6.8332], abs=1e-4)
    keys = [f"model_name_or_path={tmp_path / 'out' / 'checkpoint-1'}", "export_dir=exported", "infer_dtype=float32"]
    run([site / "bin" / "shardline", "export", *keys], tmp_path, PYTHONPATH=site)
    trained, exported = (load_model(tmp_path / name).state_dict() for name in ("out", "exported"))
    assert all(value.equal(exported[name]) for name, value in trained.items())
