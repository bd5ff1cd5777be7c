"""The code in the README and the manual runs as it is written, with a tiny model under granite's name."""

import json
import re
import shlex
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
import transformers
from huggingface_hub import HfApi

from hf_prune import RandomConfig, apply_pruning
from hf_prune.cli import run
from hf_prune.cli.main import main
from hf_prune.cli.recipe import read_recipe
from hf_prune.evaluation import Baseline, Evaluation
from hf_prune.structures.structure import STRUCTURES
from tests import tiny
from tests.training import trainers

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
ROOT, GRANITE = Path(__file__).parents[1], "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    for page in PAGES:
        if page.stem == "deployment":  # its examples build on each other, and tests/export runs them in order
            continue
        found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))
        for number, code in enumerate(found):
            if language == "python" or re.search("(?m)^hf-prune ", code):
                yield pytest.param(code, id=f"{page.stem}-{number}")


@pytest.fixture
def scope(hub, local_data, tmp_path, monkeypatch):
    """The files and the names that the manual takes for granted."""

    def load_dataset(path, name=None, **_):
        folder = local_data / path.rpartition("/")[2]
        splits = {file.stem: datasets.Dataset.from_parquet(str(file)) for file in folder.iterdir()}
        return datasets.DatasetDict(splits)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    Path("my_data_sets").symlink_to(local_data)
    texts = [f"Text number {number**3}." for number in range(60)]
    Path("my_texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    Path("held_out.txt").write_text("\n".join(reversed(texts)))
    original = tiny.build("granitemoe", intermediate_size=192, num_hidden_layers=1, eos_token_id=list(range(200)))
    for part in (original, tiny.tokenizer()):
        part.save_pretrained("MODEL")
    HfApi().create_repo(GRANITE)
    hub.repos[GRANITE].files = {file.name: file.read_bytes() for file in Path("MODEL").iterdir()}
    model, pruned = (transformers.AutoModelForCausalLM.from_pretrained(GRANITE) for _ in range(2))
    baseline = Baseline(pruned, Evaluation(speed=False))
    results = baseline.compare(apply_pruning(pruned, RandomConfig(sparsity=0.25, structure="unit")))
    args = transformers.TrainingArguments("run", max_steps=4, use_cpu=True)
    return {"model": model, "pruned": pruned, "results": results, "args": args, "train_dataset": trainers.ROWS}


@pytest.mark.parametrize("code", list(blocks("python")))
def test_python_runs_and_makes_what_it_prunes_sparse(code, scope):
    if "cuda" in code and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with mock.patch.dict(STRUCTURES):  # an example's structure must not reach other tests
        exec(code, scope := {"__name__": __name__, **scope})
    assert hasattr(scope["model"].config, "hf_prune") == ("apply_pruning(" in code)


@pytest.mark.parametrize("code", list(blocks("bash")))
def test_commands_succeed(code, scope, monkeypatch):
    # A recipe's long runs are only read here. tests/cli runs each at a small size.
    monkeypatch.setattr(run, "run", lambda args: read_recipe(args.recipe, args.overrides, args.only))
    if "--output granite-pruned" not in code:
        for part in (scope["pruned"], tiny.tokenizer()):
            part.save_pretrained("granite-pruned")
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program != "hf-prune" or main(arguments) == 0, line


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "model_cards" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                page.name,
                anchor,
            )
