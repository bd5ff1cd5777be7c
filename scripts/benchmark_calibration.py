"""Time and memory of `apply_pruning` with Fisher's defaults, beside llm-compressor's REAP on the same tokens."""

import multiprocessing
import time

import torch
from benchmark_reap import SPARSITY, run_peer
from reference_setting import GRANITE, calibration_mix, machine, parser, peak_gigabytes
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_prune import FisherConfig, apply_pruning, pruning_report
from hf_prune.data.texts import sample_texts
from hf_prune.support.tables import format_table


def ours(name: str, ids: torch.Tensor) -> list[str]:
    model, start = AutoModelForCausalLM.from_pretrained(name), time.perf_counter()
    apply_pruning(model, FisherConfig(sparsity=SPARSITY), ids)
    seconds, peak = time.perf_counter() - start, peak_gigabytes()
    ratio = peak * 1e9 / pruning_report(model).bytes_before
    return ["Fisher", f"{ids.numel():,}", f"{seconds:.0f}", f"{peak:.2f} GB, {ratio:.2f} x the model"]


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument(
        "--chunks", type=int, nargs="+", default=[6, 64], help="of 512 tokens; the peer gets the most"
    )
    arguments.add_argument("--peer-python", help="the python of an environment with llmcompressor")
    arguments.add_argument("--peer-layers", type=int, help="run the peer on this many layers only")
    args = arguments.parse_args()
    print(machine())
    tokenizer, rows = AutoTokenizer.from_pretrained(args.model), []
    for chunks in sorted(args.chunks):
        ids = torch.stack(sample_texts(calibration_mix(args.data), tokenizer, chunks, 512, seed=0))
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # for a peak of its own
            rows.append(pool.apply(ours, (args.model, ids)))
        print(rows[-1], flush=True)
    if args.peer_python:  # in fp32, which on a CPU without bf16 instructions is by far its fastest
        layers = AutoConfig.from_pretrained(args.model).num_hidden_layers
        timed = args.peer_layers or layers
        seconds = run_peer(args.peer_python, args.model, ids, "defaults", num_hidden_layers=timed)["seconds"]
        rows.append([f"llm-compressor, {timed} of {layers} layers", rows[-1][1], f"{seconds:.0f}", ""])
    print(format_table(["", "tokens", "seconds", "peak memory"], rows))


if __name__ == "__main__":
    main()
