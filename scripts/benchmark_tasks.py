"""Tasks with shared prefixes beside lm-eval's own batching: the same model, examples and kernels."""

import functools
from typing import Any

import torch
import transformers
from reference_setting import machine, parser

from hf_prune.evaluation import Task
from hf_prune.evaluation.speed import median_seconds
from hf_prune.evaluation.suites import load_task
from hf_prune.evaluation.tasks import TaskRun
from hf_prune.support.cache import Cache


def main() -> None:
    args = parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct").parse_args()
    print(machine())
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer, scores = transformers.AutoTokenizer.from_pretrained(args.model), {}

    def measure(run: TaskRun, batch_size: int | None) -> None:
        scores[batch_size] = run.scores(model, "model", tokenizer, Cache(False), batch_size)

    for task in (
        Task("gsm8k_cot", limit=8),
        Task("mmlu_high_school_biology", limit=16, shots=5),
        Task("arc_easy", limit=32),
    ):
        run = TaskRun(task, load_task(task, False, args.data), 0)
        contenders: dict[str, Any] = {"ours": None, "lm-eval": 8}
        seconds = median_seconds({name: functools.partial(measure, run, size) for name, size in contenders.items()}, 1)
        times = ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())
        print(f"{run.title}, {run.examples}: {times}; same scores: {scores[None] == scores[8]}", flush=True)


if __name__ == "__main__":
    main()
