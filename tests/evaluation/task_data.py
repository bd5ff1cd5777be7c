"""Made-up rows with the columns of each suite's data set."""

import random

import datasets

from hf_prune.evaluation import suites


def write_local_copies(root):
    rng, manager = random.Random(0), suites._manager("mmlu/default")
    subjects = [name.removeprefix("mmlu_") for name in manager.all_subtasks]

    def words(count):
        return " ".join(rng.choice(["red", "seven", "over", "is", "42", "tree"]) for _ in range(rng.randint(1, count)))

    def mmlu(count):
        rows = ({"subject": s, "question": words(4), "choices": list("wxyz")} for s in subjects for _ in range(count))
        return [{**row, "answer": rng.randrange(4)} for row in rows]

    def arc():
        choices = {"text": [words(3) for _ in "ABC"], "label": list("ABC")}
        return {"question": words(9), "choices": choices, "answerKey": rng.choice("ABC")}

    text = [{"text": words(99)} for _ in range(40)]
    sums = [{"question": words(9), "answer": f"So.\n#### {n}"} for n in range(12)]
    tables = {
        "mmlu/test": mmlu(2),
        "mmlu/dev": mmlu(5),
        "arc_easy/test": [arc() for _ in range(30)],
        "cruxeval/test": [{"code": "def f(x):\n    return x", "input": "1", "output": "1", "id": "a"}],
        **dict.fromkeys(("gsm8k/test", "gsm8k/train"), sums),
        **dict.fromkeys(("c4/train", "c4/validation", "wikitext2/validation", "wikitext2/test"), text),
        "mbpp/train": [{**row, "code": "pass"} for row in text],
    }
    for name, rows in tables.items():
        (root / name).parent.mkdir(exist_ok=True)
        datasets.Dataset.from_list(rows).to_parquet(root / f"{name}.parquet")
    return root
