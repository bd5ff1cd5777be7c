"""Fisher's harm against the amount of calibration, on tuning text: other chunks of the calibration sets.

One draw is dealt into interleaved parts, and each row calibrates on one more of them. The last is the whole draw.
"""

import functools
import statistics
from pathlib import Path

from reference_setting import GRANITE, calibration_mix, machine, parser
from torch import Tensor
from transformers import AutoModelForCausalLM

from hf_prune import FisherConfig, apply_pruning, calibrate
from hf_prune.calibration.batches import Batch, describe_batches, load_batches
from hf_prune.calibration.objective import interleaved_parts
from hf_prune.engine.job import PruningJob
from hf_prune.evaluation import Reference, text_chunks
from hf_prune.support.cache import Cache
from hf_prune.support.tables import format_table

#: A tuning chunk shares no run of this many tokens with any calibration chunk.
RUN = 16


def runs(chunk: Tensor) -> set[tuple[int, ...]]:
    return set(map(tuple, chunk.unfold(0, RUN, 1).tolist()))


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("folder", type=Path, help="for the statistics of the whole draw")
    arguments.add_argument("--samples", type=int, help="chunks of 512 calibration tokens, if not Fisher's default")
    arguments.add_argument("--batch-size", type=int, help="chunks in each pass, which changes only time and memory")
    arguments.add_argument("--chunks", type=int, default=8, help="tuning chunks of 256 tokens from each text")
    args = arguments.parse_args()
    print(machine())
    load = functools.partial(AutoModelForCausalLM.from_pretrained, args.model)
    model, mix = load(), calibration_mix(args.data)
    config = FisherConfig(sparsity=0.25, calibration_samples=args.samples, calibration_batch_size=args.batch_size)
    shot = PruningJob(model, config, mix, None)
    drawn_batches = load_batches(model, shot.request.sampling, mix, None)
    seen = set().union(*(runs(chunk) for batch in drawn_batches for chunk in batch.inputs["input_ids"]))
    references = {}
    for name, source in zip(("C4", "WikiText", "GSM8K"), mix, strict=False):
        drawn = text_chunks(model, source, samples=50 * args.chunks, length=256, seed=100)
        references[name] = Reference(model, [ids for ids in drawn if not runs(ids) & seen][: args.chunks], Cache())
    done: list[Batch] = []
    rows = []
    for batches in interleaved_parts(drawn_batches):
        done += batches
        chunks = {i: ids for batch in done for i, ids in zip(batch.indices, batch.inputs["input_ids"], strict=True)}
        measured = calibrate(model, config, [chunks[index] for index in sorted(chunks)])
        measured.data = describe_batches(done, mix)
        measured.save_pretrained(args.folder)
        pruned = apply_pruning(load(), config, measured)
        kl = [reference.compare(pruned).kl for reference in references.values()]
        rows.append([f"{measured.data['tokens']:,}", *(f"{value:.3f}" for value in (*kl, statistics.mean(kl)))])
        print(rows[-1], flush=True)
    print(format_table(["calibration tokens", *references, "mean KL"], rows))


if __name__ == "__main__":
    main()
