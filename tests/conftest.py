import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before any import reads it: no test uses the network

import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()
torch.set_num_threads(min(2, torch.get_num_threads()))


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("assets"))
    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")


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
