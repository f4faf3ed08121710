import functools

import pytest

from support.plain import save_model


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the command sets it too late for forked ranks
    for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model in `support.plain.MODELS`. Tests share it, so they copy it before they change it."""
    return functools.cache(lambda kind: save_model(tmp_path_factory.mktemp(kind), kind))
