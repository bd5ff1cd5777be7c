"""Run under torchrun by test_scale.py: each process saves what it made, and how many batches it ran."""

import json
import os
import sys
from pathlib import Path

from safetensors.torch import save_file

from hf_prune import FisherConfig, PruningError, SparseGPTConfig, apply_pruning
from hf_prune.cli.main import main
from tests import tiny

CASES = {
    "granitemoe": FisherConfig(sparsity=0.4, group_size=1, calibration_batch_size=2),
    "llama": FisherConfig(sparsity=0.4, calibration_batch_size=2),
    "qwen2": SparseGPTConfig(structure="2:4", calibration_batch_size=20),
}

if __name__ == "__main__":
    folder, rank, calls = Path(sys.argv[1]), int(os.environ["RANK"]), []
    for family, config in CASES.items():
        model = tiny.build(family)
        if family == "granitemoe":
            model.lm_head.register_full_backward_hook(lambda *_: calls.append(1))
        apply_pruning(model, config, tiny.token_ids(10), distributed=True)
        save_file(tiny.snapshot(model), folder / f"{family}-{rank}.safetensors")
    try:
        apply_pruning(tiny.build("llama"), CASES["llama"], tiny.token_ids(seed=rank), distributed=True)
    except PruningError as error:
        (folder / f"{rank}.json").write_text(json.dumps({"batches": len(calls), "error": str(error)}))
    sys.exit(main(sys.argv[2:]))
