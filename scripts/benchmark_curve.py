"""Fisher's harm against the amount of calibration, on tuning text: other chunks of the calibration sets."""

import functools
import statistics
from pathlib import Path

from reference_setting import GRANITE, calibration_chunks, calibration_mix, fisher_statistics, machine, parser
from torch import Tensor
from transformers import AutoModelForCausalLM

from hf_prune import FisherConfig, Statistics, apply_pruning
from hf_prune.cache import Cache
from hf_prune.evaluation import Reference, text_chunks
from hf_prune.tables import format_table

#: A tuning chunk shares no run of this many tokens with any calibration chunk.
RUN = 16


def runs(chunk: Tensor) -> set[tuple[int, ...]]:
    return set(map(tuple, chunk.unfold(0, RUN, 1).tolist()))


def pooled(first: Statistics, second: Statistics) -> Statistics:
    sums = {
        target: {name: total + second[target][name] for name, total in totals.items() if name in second[target]}
        for target, totals in first.sums.items()
        if target in second.sums
    }
    counts = {name: first.data[name] + second.data[name] for name in ("samples", "tokens")}
    return Statistics(sums, first.model, second.data | counts)


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("folder", type=Path, help="for statistics: seed-N.safetensors, and pooled.safetensors")
    arguments.add_argument(
        "--draws", type=int, nargs="+", default=[64, 64, 64, 32, 32], help="the chunks of each seed, added up in turn"
    )
    arguments.add_argument("--chunks", type=int, default=8, help="tuning chunks of 256 tokens from each text")
    args = arguments.parse_args()
    print(machine())
    load = functools.partial(AutoModelForCausalLM.from_pretrained, args.model)
    model = load()
    draws = [calibration_chunks(model, args.data, samples, seed) for seed, samples in enumerate(args.draws)]
    seen = set().union(*(runs(chunk) for draw in draws for chunk in draw))
    references, rows, total = {}, [], None
    for name, source in zip(("C4", "WikiText", "GSM8K"), calibration_mix(args.data), strict=False):
        drawn = text_chunks(model, source, samples=50 * args.chunks, length=256, seed=100)
        references[name] = Reference(model, [ids for ids in drawn if not runs(ids) & seen][: args.chunks], Cache())
    for seed, samples in enumerate(args.draws):
        measured = fisher_statistics(model, args.data, samples, seed, args.folder / f"seed-{seed}.safetensors")
        total = pooled(total, measured) if total else measured
        pruned = apply_pruning(load(), FisherConfig(sparsity=0.25), total)
        kl = [reference.compare(pruned).kl for reference in references.values()]
        rows.append([f"{total.data['tokens']:,}", *(f"{value:.3f}" for value in (*kl, statistics.mean(kl)))])
        print(rows[-1], flush=True)
        total.save_pretrained(args.folder / "pooled.safetensors")
    print(format_table(["calibration tokens", *references, "mean KL"], rows))


if __name__ == "__main__":
    main()
