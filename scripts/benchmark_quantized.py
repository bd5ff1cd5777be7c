"""Decode and prefill of a pruned checkpoint as it is, in int8 and in int4, in turns. Each is saved and loaded first."""

import argparse
import functools
import tempfile
import time

import torch
from reference_setting import machine
from transformers import AutoModelForCausalLM

from hf_prune import pruning_report, quantize
from hf_prune.evaluation.speed import decode, median_seconds
from hf_prune.support.tables import format_bytes, format_table

NEW_TOKENS, PROMPT_TOKENS = 32, 512


@torch.no_grad()
def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("pruned", help="a folder or a Hub id")
    arguments.add_argument("--rounds", type=int, default=5)
    args = arguments.parse_args()
    print(machine())
    models = {"plain": AutoModelForCausalLM.from_pretrained(args.pruned)}
    ids = torch.randint(models["plain"].config.vocab_size, (1, PROMPT_TOKENS), generator=torch.manual_seed(0))
    with tempfile.TemporaryDirectory() as work:
        for precision in ("int8", "int4"):
            model, start = AutoModelForCausalLM.from_pretrained(args.pruned), time.perf_counter()
            quantize(model, precision)
            seconds = time.perf_counter() - start
            model.save_pretrained(f"{work}/{precision}")
            models[precision] = loaded = AutoModelForCausalLM.from_pretrained(f"{work}/{precision}")
            is_exact = torch.equal(model(ids[:, :16]).logits, loaded(ids[:, :16]).logits)
            print(f"{precision}: {seconds:.0f} s to quantize; the same logits after loading: {is_exact}")
        decodes = {name: functools.partial(decode, model, ids[:, :1], NEW_TOKENS) for name, model in models.items()}
        prefills = {name: functools.partial(model, ids, logits_to_keep=1) for name, model in models.items()}
        for runs in (decodes, prefills):
            median_seconds(runs, 1)  # to compile the kernels, and touch the weights
        decoding, prefilling = median_seconds(decodes, args.rounds), median_seconds(prefills, args.rounds)
        sizes = {name: format_bytes(pruning_report(model).bytes_after) for name, model in models.items()}
    rows = [[n, sizes[n], f"{NEW_TOKENS / decoding[n]:.1f}", f"{PROMPT_TOKENS / prefilling[n]:.0f}"] for n in models]
    print(format_table(["", "stored", "decode, tokens/s", "prefill, tokens/s"], rows))


if __name__ == "__main__":
    main()
