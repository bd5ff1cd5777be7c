import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before any import reads it: no test uses the network

import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()
torch.set_num_threads(min(2, torch.get_num_threads()))


@pytest.fixture(autouse=True, scope="session")
def private_datasets_cache(tmp_path_factory):
    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")


@pytest.fixture
def run_python():
    """Run Python in a new process, from the repository's root, and return what it printed."""

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    return run
