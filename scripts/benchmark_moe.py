"""The cost of calibration, and the harm of Fisher, HEAPr and random groups, on a real MoE."""

import statistics
import time
from pathlib import Path

import torch
from reference_setting import GRANITE, calibration_mix, evaluation_chunks, machine, parser, peak_gigabytes
from transformers import AutoModelForCausalLM

from hf_prune import FisherConfig, HeaprConfig, RandomConfig, apply_pruning, calibrate, pruning_report
from hf_prune.evaluation import Reference, text_chunks
from hf_prune.runtime.running import measuring
from hf_prune.tables import format_bytes, format_table


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("--sparsity", type=float, default=0.25)
    arguments.add_argument("--save", type=Path, help="a folder for the statistics and the Fisher model")
    args = arguments.parse_args()
    print(machine())
    model = AutoModelForCausalLM.from_pretrained(args.model)
    ids = torch.stack(text_chunks(model, calibration_mix(args.data), samples=64))

    start = time.perf_counter()
    measured = calibrate(model, FisherConfig(sparsity=args.sparsity), ids)
    seconds = time.perf_counter() - start
    print(f"calibration: {ids.numel():,} tokens, {seconds:.0f} s, peak {peak_gigabytes():.1f} GB", flush=True)
    if args.save:
        measured.save_pretrained(args.save)
    # A whole stock pass takes half an hour on a CPU without bf16 instructions, so one batch of two chunks stands in.
    for label, context in (("stock", torch.no_grad()), ("hf_prune's own", measuring(model))):
        with context:
            start = time.perf_counter()
            model(ids[:2], use_cache=False)
        forward = (time.perf_counter() - start) * len(ids) / 2
        print(f"{label} forward, scaled from 2 chunks: {forward:.0f} s; ratio {seconds / forward:.2f}", flush=True)

    references = {name: Reference(model, chunks) for name, chunks in evaluation_chunks(model, args.data).items()}
    rows = []
    for config_class in (FisherConfig, HeaprConfig, RandomConfig):
        model = AutoModelForCausalLM.from_pretrained(args.model)
        apply_pruning(model, config_class(sparsity=args.sparsity, structure="unit"), measured)
        if args.save and config_class is FisherConfig:
            model.save_pretrained(args.save / "fisher")
        report = pruning_report(model)
        kl = [reference.compare(model).kl for reference in references.values()]
        sizes = [format_bytes(report.bytes_after), f"{report.active_parameters_after / 1e6:.0f}M"]
        rows.append([str(report.method), *(f"{value:.3f}" for value in (*kl, statistics.mean(kl))), *sizes])
        print(rows[-1], flush=True)
    print(format_table(["KL", *references, "mean", "stored", "active"], rows))


if __name__ == "__main__":
    main()
