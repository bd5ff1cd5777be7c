"""The harm of child routing beside the native router's, and of each portable shape, on a real MoE."""

from pathlib import Path
from typing import Any

import torch
from reference_setting import GRANITE, calibration_mix, evaluation_chunks, machine, parser
from transformers import AutoModelForCausalLM

from hf_prune import FisherConfig, apply_pruning, calibrate, pruning_report
from hf_prune.allocation import selection
from hf_prune.evaluation import Reference, text_chunks
from hf_prune.support.tables import format_table

CASES: dict[str, dict[str, Any]] = {
    "native-10": {"sparsity": 0.1},
    "child-10": {"sparsity": 0.1, "routing": "child"},
    "native-20": {"sparsity": 0.2},
    "child-20": {"sparsity": 0.2, "routing": "child"},
    "compact-25": {"sparsity": 0.25},
    "mix-25": {"sparsity": 0.25, "layout": "portable"},
    "width-25": {"sparsity": 0.25, "layout": "portable", "keep_experts": True},
    "count-25": {"sparsity": 0.25, "layout": "portable", "min_units": 1 << 20},
}


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("--statistics", type=Path, help="saved Fisher statistics, in place of calibrating")
    arguments.add_argument("--chunks", type=int, default=2, help="chunks of 512 tokens from each evaluation text")
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument(
        "--rerouted", type=float, default=selection.REROUTED, help="the mix's price of a whole expert"
    )
    arguments.add_argument("--tuning", action="store_true", help="use other chunks of the calibration sets instead")
    args = arguments.parse_args()
    selection.REROUTED = args.rerouted
    print(machine())
    model = AutoModelForCausalLM.from_pretrained(args.model)
    measured = args.statistics or calibrate(
        model, FisherConfig(sparsity=0.25), torch.stack(text_chunks(model, calibration_mix(args.data), samples=64))
    )
    chunks = evaluation_chunks(model, args.data)
    if args.tuning:
        c4, wikitext, gsm8k, _ = calibration_mix(args.data)
        sources = zip(chunks, (wikitext, c4, gsm8k), strict=True)
        chunks = {name: text_chunks(model, source, samples=args.chunks, seed=1) for name, source in sources}
    references = {name: Reference(model, texts[: args.chunks]) for name, texts in chunks.items()}
    rows = []
    for case in args.cases:
        model = AutoModelForCausalLM.from_pretrained(args.model)
        report = pruning_report(apply_pruning(model, FisherConfig(**CASES[case]), measured))
        shapes = {(len(row.widths), width) for row in report.layers if row.widths for width in row.widths}
        kl = [reference.compare(model).kl for reference in references.values()]
        sizes = ["{} x {}".format(*min(shapes)) if len(shapes) == 1 else "uneven", f"{report.sparsity:.1%}"]
        harm = [f"{value:.3f}" for value in (*kl, sum(kl) / len(kl))]
        rows.append([case, *sizes, f"{report.active_parameters_after / 1e6:.0f}M", *harm])
        print(rows[-1], flush=True)
    print(format_table(["case", "experts", "sparsity", "active", *references, "mean KL"], rows))


if __name__ == "__main__":
    main()
