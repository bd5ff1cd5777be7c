"""REAP beside llm-compressor's, on the same tokens in fp32: the scores, the experts that go, and the time."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from reference_setting import GRANITE, calibration_mix, machine, parser
from transformers import AutoModelForCausalLM

from hf_prune import ReapConfig, apply_pruning, calibrate, pruning_report
from hf_prune.evaluation import text_chunks
from hf_prune.methods import reap
from hf_prune.support.tables import format_table

SPARSITY = 0.25


def ours(name: str, data: Path | None, chunks: int) -> tuple[torch.Tensor, torch.Tensor, int, float]:
    """The token ids, the scores as [layers, experts], how many experts each layer lost, and the seconds."""
    model, config = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ReapConfig(sparsity=SPARSITY)
    ids = torch.stack(text_chunks(model, calibration_mix(data), samples=chunks))
    start = time.perf_counter()
    measured = calibrate(model, config, ids)
    apply_pruning(model, config, measured)
    seconds = time.perf_counter() - start
    layer = pruning_report(model).layers[0]
    scores = [reap.score(target, sums, config) for target, sums in measured.sums.items()]
    return ids, torch.stack(scores), layer.size - layer.kept, seconds


def run_peer(python: str, name: str, ids: torch.Tensor, setting: str, **config_changes: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "job.json"), Path(folder, "answer.json")
        job.write_text(
            json.dumps({"model": name, "sparsity": SPARSITY, "ids": ids.tolist(), "changes": config_changes})
        )
        command: Any = [python, Path(__file__).resolve().with_name("peer_reap.py"), job, setting, answer]
        subprocess.run(command, check=True, cwd=folder)
        return json.loads(answer.read_text())


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("peer_python", help="the python of an environment with llmcompressor")
    arguments.add_argument("--chunks", type=int, default=8, help="chunks of 512 calibration tokens")
    arguments.add_argument("--settings", nargs="+", choices=["one-pass", "defaults"], default=["one-pass", "defaults"])
    args = arguments.parse_args()
    print(machine())
    ids, scores, dropped, seconds = ours(args.model, args.data, args.chunks)
    rows = [["hf_prune", f"{seconds:.1f}", "", "", ""]]
    print(f"{ids.numel():,} tokens; {int((scores == 0).sum())} experts got none", rows[0], flush=True)
    gone = scores.argsort().argsort() < dropped
    for setting in args.settings:
        peer = run_peer(args.peer_python, args.model, ids, setting)
        theirs = torch.tensor(peer["saliency"])
        same = int((gone & (theirs.argsort().argsort() < dropped)).sum())
        difference = ((theirs - scores).abs() / scores)[scores > 0]
        agreement = [f"{same} of {int(gone.sum())}", f"{difference.median():.1e}", f"{difference.max():.1e}"]
        rows.append([f"llm-compressor {peer['version']}, {setting}", f"{peer['seconds']:.1f}", *agreement])
        print(rows[-1], flush=True)
    print(format_table(["", "seconds", "same experts go", "median score difference", "largest"], rows))


if __name__ == "__main__":
    main()
