"""The harm of each one-shot method at each sparsity, on a real MoE, from one calibration."""

import statistics
import time
from pathlib import Path
from typing import Any

from reference_setting import GRANITE, calibration_mix, evaluation_chunks, fisher_statistics, machine, parser
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_prune import HealConfig, PruningConfig, Teacher, TextSource, apply_pruning, heal, pruning_report, quantize
from hf_prune.data.sources import located
from hf_prune.evaluation import Reference, text_chunks
from hf_prune.support.cache import Cache
from hf_prune.support.tables import format_bytes, format_table

METHODS: dict[str, dict[str, Any]] = {
    "fisher": {"method": "fisher"},
    "fisher-no-refit": {"method": "fisher", "refit": False},
    "fisher-portable": {"method": "fisher", "layout": "portable"},
    "heapr": {"method": "heapr"},
    "reap": {"method": "reap"},
    "random": {"method": "random", "structure": "unit"},
}
RUNS = ["fisher=0.25,0.1,0.4", "heapr=0.25,0.1,0.4", "fisher-portable=0.25"]
#: Domains that no calibration or tuning has seen.
UNSEEN = {
    "MMLU": TextSource("cais/mmlu", name="all", split="test", column="question"),
    "CRUXEval": TextSource("cruxeval-org/cruxeval", split="test", column="code"),
}


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("--runs", nargs="+", default=RUNS, help=f"METHOD=SPARSITY,... for any of {list(METHODS)}")
    arguments.add_argument("--samples", type=int, default=64, help="chunks of 512 calibration tokens")
    arguments.add_argument("--seed", type=int, default=0, help="of the calibration")
    arguments.add_argument("--statistics", type=Path, help="a file to read them from if it exists, else to write")
    arguments.add_argument("--unseen", type=int, default=2, help="chunks of each unseen domain")
    arguments.add_argument("--heal", type=int, metavar="SAMPLES", help="heal each model, on so many chunks")
    arguments.add_argument("--quantize", choices=["int8", "int4"], help="measure each model again, quantized")
    arguments.add_argument("--save", type=Path, metavar="DIR", help="save each model in a folder in this one")
    args = arguments.parse_args()
    print(machine())
    model = AutoModelForCausalLM.from_pretrained(args.model)
    measured = fisher_statistics(model, args.data, args.samples, args.seed, args.statistics)
    chunks = evaluation_chunks(model, args.data)
    chunks |= {name: text_chunks(model, located(text, args.data), samples=args.unseen) for name, text in UNSEEN.items()}
    references, rows = {name: Reference(model, ids, Cache(True)) for name, ids in chunks.items()}, []
    teacher = args.heal and Teacher(
        model, calibration_mix(args.data), HealConfig(samples=args.heal, rank=16), cache=True
    )

    def measure(name: str, start: float) -> None:
        seconds, report = time.perf_counter() - start, pruning_report(model)
        if args.save:
            for part in (model, AutoTokenizer.from_pretrained(args.model)):
                part.save_pretrained(args.save / name)
        kl = [reference.compare(model).kl for reference in references.values()]
        harms = [f"{value:.3f}" for value in (*kl[:3], statistics.mean(kl[:3]), *kl[3:])]
        sizes = [format_bytes(report.bytes_after), f"{report.active_parameters_after / 1e6:.0f}M"]
        rows.append([name, *harms, *sizes, f"{seconds:.0f}"])
        print(rows[-1], flush=True)

    for method, sparsities in (run.split("=") for run in args.runs):
        for sparsity in map(float, sparsities.split(",")):
            model, start = AutoModelForCausalLM.from_pretrained(args.model), time.perf_counter()
            apply_pruning(model, PruningConfig.from_dict({**METHODS[method], "sparsity": sparsity}), measured)
            if teacher:
                heal(model, teacher)
            measure(name := f"{method}-{100 * sparsity:g}", start)
            if args.quantize:
                start = time.perf_counter()
                quantize(model, args.quantize)
                measure(f"{name}-{args.quantize}", start)
    names = list(references)
    print(format_table(["KL", *names[:3], "mean", *names[3:], "stored", "active", "seconds from statistics"], rows))


if __name__ == "__main__":
    main()
