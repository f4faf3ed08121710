"""`optim: adamw_apex_fused` where NVIDIA's apex cannot run. `test_gpu.py` trains with the real one."""

import importlib.util
import os
import subprocess
import sys

import pytest

from support.jobs import job_arguments

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(importlib.util.find_spec("amp_C")), reason="needs a Python without apex"),
]

INSTALL = "APEX_CUDA_EXT=1 pip install --no-build-isolation"
LOADABLE = {"amp_C.py": "", "apex/__init__.py": "", "apex/optimizers.py": ""}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, ["are not installed", INSTALL, "Do not `pip install apex`"]),
        ({"apex/__init__.py": "raise SystemExit('the web toolkit ran')"}, ["are not installed", INSTALL]),
        (LOADABLE | {"amp_C.py": "raise ImportError('undefined symbol')"}, ["undefined symbol", INSTALL]),
        (LOADABLE, ["runs only on a GPU"]),
    ],
    ids=["missing", "namesake", "built-for-another-torch", "no-gpu"],
)
def test_the_job_is_refused_with_the_cause_and_the_fix(long_job, tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    arguments = job_arguments(output_dir=tmp_path / "out", optim="adamw_apex_fused", **long_job)
    run = subprocess.run(
        [sys.executable, "-m", "shardline", "train", *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert run.returncode
    assert all(part in run.stderr for part in [*expected, "`optim: adamw_torch`"]), run.stderr
    assert "Traceback" not in run.stderr
    assert not (tmp_path / "out").exists()
