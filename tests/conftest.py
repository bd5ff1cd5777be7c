import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before any import reads it: no test uses the network

import gc
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import settings

from tests.hub.loopback import TOKEN, Hub

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()
torch.set_num_threads(min(2, torch.get_num_threads()))


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("assets"))
    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Hide all that exists so far from the collector. Going through transformers' objects takes about a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def run_python():
    """Run Python in a new process, from the repository's root, and return what it printed."""

    def run(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        options = {"cwd": Path(__file__).parent.parent, "env": {**os.environ, **environment}}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    return run


@pytest.fixture(scope="session")
def local_data(tmp_path_factory):
    """A folder that stands in for the Hub's data sets."""
    from tests.evaluation.task_data import write_local_copies

    return write_local_copies(tmp_path_factory.mktemp("local_data"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on this machine, which the client in this process uses. `hub.environment` does so for another."""
    server = Hub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first endpoint
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server.environment = {
        "HF_ENDPOINT": server.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_CACHE": str(tmp_path / "other-cache"),
    }
    yield server
    server.shutdown()
    server.server_close()
