"""The data and the machine description that the benchmarks share."""

import argparse
import dataclasses
import os
import platform
import resource
from pathlib import Path
from typing import Any

import torch
import transformers

from hf_prune import FisherConfig, Statistics, TextSource, calibrate
from hf_prune.data.sources import DEFAULT_MIX, located
from hf_prune.evaluation import text_chunks

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_C4, _WIKITEXT, _GSM8K, _ = DEFAULT_MIX
_EVALUATION = {"WikiText": (_WIKITEXT, "test", 16), "C4": (_C4, "validation", 8), "GSM8K": (_GSM8K, "test", 8)}


def parser(description: str | None, model: str | None = None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", type=Path, help="a folder of NAME/SPLIT.parquet files, in place of the Hub")
    if model:
        result.add_argument("--model", default=model)
    return result


def calibration_mix(data: Path | None) -> list[TextSource]:
    return [located(source, data) for source in DEFAULT_MIX]


def calibration_chunks(model: Any, data: Path | None, samples: int = 64, seed: int = 0) -> torch.Tensor:
    return torch.stack(text_chunks(model, calibration_mix(data), samples=samples, seed=seed))


def fisher_statistics(model: Any, data: Path | None, samples: int, seed: int, file: Path | None) -> Statistics:
    """They serve HEAPr and REAP too. The file is read if it exists, and else written."""
    if file and file.exists():
        return Statistics.from_pretrained(file)
    config = FisherConfig(sparsity=0, calibration_samples=samples, seed=seed)
    statistics = calibrate(model, config, calibration_mix(data))
    if file:
        statistics.save_pretrained(file)
    return statistics


def evaluation_chunks(model: Any, data: Path | None) -> dict[str, list[torch.Tensor]]:
    return {
        name: text_chunks(model, located(dataclasses.replace(source, split=split), data), samples=count)
        for name, (source, split, count) in _EVALUATION.items()
    }


def peak_gigabytes() -> float:
    """The most memory that this process has held, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024) / 1e9


def machine() -> str:
    cpu = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return (
        f"{cpu}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
