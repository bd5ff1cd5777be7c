"""KL against bytes for whole GGUF files, by llama.cpp's own tool: the unpruned model's, and those of portable ones.

Each model's importance matrix is from the same text, and each KL is from the unpruned model in 16 bits. llama.cpp must
be on the PATH. Files in the work folder are used again, so a run can be stopped and split.
"""

import dataclasses
from pathlib import Path

from reference_setting import GRANITE, calibration_mix, machine, parser

from hf_prune.data.sources import DEFAULT_MIX, located
from hf_prune.export.gguf.conversion import Conversion, load_convertible
from hf_prune.export.gguf.running import Predictions
from hf_prune.export.gguf.texts import ChunkedText
from hf_prune.export.gguf.tools import LlamaCpp
from hf_prune.support.tables import format_bytes

SAMPLES, HELD_OUT_SAMPLES = 64, 16
_C4, _WIKITEXT, _GSM8K, _ = (dataclasses.replace(source, weight=1) for source in DEFAULT_MIX)
HELD_OUT = {
    "general": [dataclasses.replace(_C4, split="validation"), dataclasses.replace(_WIKITEXT, split="test")],
    "maths": [dataclasses.replace(_GSM8K, split="test")],
}


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("work", type=Path, help="a folder for the GGUF files")
    arguments.add_argument("domain", choices=HELD_OUT, help="calibrate on the default mix, or on GSM8K's train split")
    arguments.add_argument("types", nargs="+", help="such as Q4_K_M")
    arguments.add_argument("--pruned", type=Path, help="a portable checkpoint; default: the unpruned model")
    args = arguments.parse_args()
    print(machine())
    tools, (model, tokenizer) = LlamaCpp(), load_convertible(args.model)
    data = calibration_mix(args.data) if args.domain == "general" else [located(_GSM8K, args.data)]
    calibration = ChunkedText.drawn(model, tokenizer, data, SAMPLES)
    held_out = [located(source, args.data) for source in HELD_OUT[args.domain]]
    text = ChunkedText.drawn(model, tokenizer, held_out, HELD_OUT_SAMPLES)
    del model

    def converted(name: str, label: str) -> Conversion:
        (folder := args.work / args.domain / label).mkdir(parents=True, exist_ok=True)
        return Conversion(tools, name, folder, calibration)

    unpruned = converted(args.model, "unpruned")
    reference = Predictions(tools, unpruned.file, text, "reference")
    conversion = converted(str(args.pruned), args.pruned.name) if args.pruned else unpruned
    for kind in args.types:
        file = conversion.quantized(kind)
        kl, error = reference.divergence(file)
        print(f"{file.parent.name} {kind}: {format_bytes(file.stat().st_size)}, KL {kl:.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
