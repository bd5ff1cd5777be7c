"""Decode and prefill speed of a pruned model beside the unpruned one in stock transformers, in turns."""

import torch
from reference_setting import GRANITE, evaluation_chunks, machine, parser
from transformers import AutoModelForCausalLM

from hf_prune import pruning_report
from hf_prune.evaluation import compare_speed
from hf_prune.structures.experts import ExpertAtoms
from hf_prune.structures.find import candidates
from hf_prune.tables import format_bytes, format_table


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("pruned", help="the folder of the pruned model")
    arguments.add_argument("--rounds", type=int, default=3)
    args = arguments.parse_args()
    print(machine())
    stock, unpruned = (AutoModelForCausalLM.from_pretrained(args.model) for _ in range(2))
    for target in candidates(unpruned, "unit"):
        if isinstance(target, ExpertAtoms):
            target.compact(unpruned, torch.ones(target.shape, dtype=torch.bool))
    pruned = AutoModelForCausalLM.from_pretrained(args.pruned)
    models = {"stock transformers": stock, "our runtime, nothing pruned": unpruned, "pruned": pruned}
    prompts = torch.stack(evaluation_chunks(stock, args.data)["WikiText"][:2])
    speeds = compare_speed(models, prompts, new_tokens=64, rounds=args.rounds)
    base = speeds["stock transformers"]
    rows = [
        [
            name,
            format_bytes(pruning_report(models[name]).bytes_after),
            f"{speed.decode:.1f} ({speed.decode / base.decode:.2f}x)",
            f"{speed.prefill:.0f} ({speed.prefill / base.prefill:.2f}x)",
        ]
        for name, speed in speeds.items()
    ]
    print(format_table(["tokens/s", "stored", "decode, batch 1", "prefill, 2 x 512"], rows))


if __name__ == "__main__":
    main()
