"""llm-compressor's side of benchmark_reap.py and benchmark_calibration.py. It runs in an environment of its own."""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning.reap import REAPPruningModifier
from transformers import AutoModelForCausalLM

#: Its defaults run every expert on every token, and score each layer after pruning those before it.
SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "one-pass": {"pipeline": "basic", "moe_calibrate_all_experts": False, "batch_size": 2},
}


def main() -> None:
    job_file, setting, result_file = sys.argv[1:]
    job = json.loads(Path(job_file).read_text())
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, **job["changes"])
    data = Dataset.from_dict({"input_ids": job["ids"], "attention_mask": [[1] * len(row) for row in job["ids"]]})
    recipe = REAPPruningModifier(sparsity=job["sparsity"], report_path=result_file)
    start = time.perf_counter()
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(data), **SETTINGS[setting])
    result = {"seconds": time.perf_counter() - start, "version": version("llmcompressor")}
    Path(result_file).write_text(json.dumps(json.loads(Path(result_file).read_text()) | result))


if __name__ == "__main__":
    main()
