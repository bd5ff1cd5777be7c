import pytest

from hf_prune.kernels.dispatch import GPU_SWITCH


@pytest.fixture(autouse=True)
def gpu_kernels_on(monkeypatch):
    monkeypatch.setenv(GPU_SWITCH, "1")
