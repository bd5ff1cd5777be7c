"""Portable MoEs beside the unpruned one in llama.cpp: size, perplexity and speed.

It needs llama.cpp's programs and its convert_hf_to_gguf.py in one folder, as conda-forge's build 7423 has them.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from reference_setting import GRANITE, calibration_mix, evaluation_chunks, machine, parser
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_prune import FisherConfig, apply_pruning, calibrate, pruning_report
from hf_prune.evaluation import text_chunks
from hf_prune.support.tables import format_bytes, format_table

STEPS = ("prune", "convert", "perplexity", "speed")
PORTABLE = {
    "count": FisherConfig(sparsity=0.25, layout="portable", min_units=512),
    "width": FisherConfig(sparsity=0.25, layout="portable", keep_experts=True),
}
_STOCK_LOAD = """
import sys, transformers as tf
model, info = tf.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(info.values()) and "hf_prune" not in sys.modules, info
tokenizer = tf.AutoTokenizer.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=4, do_sample=False)
print(f"without hf_prune: {model.num_parameters():,} parameters, {tokenizer.decode(ids[0])!r}")
"""


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(result.stderr[-2000:])
    return result.stdout + "\n" + result.stderr


def prune(name: str, data: Path | None, statistics: Path | None, work: Path) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    text = "\n".join(tokenizer.decode(chunk) for chunk in evaluation_chunks(model, data)["WikiText"])
    (work / "wikitext.txt").write_text(text, encoding="utf-8")
    measured = statistics or calibrate(
        model, PORTABLE["mix"], torch.stack(text_chunks(model, calibration_mix(data), samples=64))
    )
    for variant, config in PORTABLE.items():
        model = apply_pruning(AutoModelForCausalLM.from_pretrained(name), config, measured)
        widths = pruning_report(model).layers[0].widths or []
        model.save_pretrained(work / variant)
        tokenizer.save_pretrained(work / variant)
        del model
        loaded = run(sys.executable, "-c", _STOCK_LOAD, work / variant).splitlines()[0]
        print(f"{variant}: {len(widths)} experts of {widths[0]} atoms; {loaded}", flush=True)


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("llama", type=Path, help="the folder of llama.cpp's programs")
    arguments.add_argument("work", type=Path, help="a folder for the checkpoint and the GGUF files")
    arguments.add_argument("--statistics", type=Path, help="saved Fisher statistics, in place of calibrating")
    arguments.add_argument("--converter-python", default=sys.executable, help="a python that has the gguf package")
    arguments.add_argument("--chunks", type=int, default=2, help="chunks of 512 tokens for the perplexity")
    arguments.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="to time on an idle machine later")
    args = arguments.parse_args()
    print(machine())
    args.work.mkdir(parents=True, exist_ok=True)
    if "prune" in args.steps:
        prune(args.model, args.data, args.statistics, args.work)
    threads, rows = torch.get_num_threads(), []
    for name in ("unpruned", *PORTABLE):
        file, harm, speeds = args.work / f"{name}.gguf", "", ["", ""]
        if "convert" in args.steps:
            source = args.work / name if name in PORTABLE else Path(args.model)
            source = source if source.is_dir() else Path(snapshot_download(args.model))
            converter = args.llama / "convert_hf_to_gguf.py"
            run(args.converter_python, converter, source, "--outtype", "q8_0", "--outfile", file)
        if "perplexity" in args.steps:
            text = ["-f", args.work / "wikitext.txt", "-c", 512, "--chunks", args.chunks]
            output = run(args.llama / "llama-perplexity", "-m", file, "-t", threads, *text)
            [harm] = re.findall(r"Final estimate: PPL = (.*)", output)
        if "speed" in args.steps:
            lengths = ["-p", 64, "-n", 16, "-r", 3]
            output = run(args.llama / "llama-bench", "-m", file, "-t", threads, *lengths, "-o", "jsonl")
            tests = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
            speeds = [f"{test['avg_ts']:.1f} +/- {test['stddev_ts']:.1f}" for test in tests]
        rows.append([name, format_bytes(file.stat().st_size) if file.exists() else "", harm, *speeds])
        print(rows[-1], flush=True)
    print(format_table(["Q8_0", "size", "perplexity", "prefill tok/s", "decode tok/s"], rows))


if __name__ == "__main__":
    main()
