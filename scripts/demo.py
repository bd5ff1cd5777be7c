"""Prune a quarter of a real MoE's expert atoms, save it, load it again, and compare it with the original."""

import argparse
import time
from pathlib import Path

import torch
from reference_setting import GRANITE, machine
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_prune import FisherConfig, apply_pruning, pruning_report
from hf_prune.evaluation import Reference, compare_speed, text_chunks
from hf_prune.support.tables import format_bytes, format_table
from hf_prune.workflow.output import output_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--output", type=Path, help="default: outputs/demo, which each run replaces")
    args = parser.parse_args()
    output = args.output or Path("outputs/demo")
    original = AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    start = time.perf_counter()

    with output_folder(output, overwrite=args.output is None) as folder:
        model = AutoModelForCausalLM.from_pretrained(args.model)
        config = FisherConfig(sparsity=0.25, calibration_samples=20, calibration_length=256)
        apply_pruning(model, config, calibration="python")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(output)

    held_out = text_chunks(model, "python:held-out", tokenizer, samples=8, length=256)
    harm = Reference(original, held_out).compare(model)
    before, after = compare_speed({"before": original, "after": model}, torch.stack(held_out[:1]), rounds=2).values()
    report = pruning_report(model)
    rows = [
        ["size", format_bytes(report.bytes_before), format_bytes(report.bytes_after)],
        ["active parameters", f"{report.active_parameters_before:,}", f"{report.active_parameters_after:,}"],
        ["perplexity, held-out text", f"{harm.perplexity_before:.2f}", f"{harm.perplexity_after:.2f}"],
        ["KL, nats per token", "", f"{harm.kl:.3f}"],
        ["decode, tokens/s", f"{before.decode:.1f}", f"{after.decode:.1f}"],
        ["prefill, tokens/s", f"{before.prefill:.0f}", f"{after.prefill:.0f}"],
    ]
    print(f"\n{format_table(['', 'before', 'after'], rows)}\n")
    print(f"Saved to {output}. {time.perf_counter() - start:.0f} s on {machine()}.")


if __name__ == "__main__":
    main()
