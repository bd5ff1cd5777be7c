import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hf_prune import pruning_report
from hf_prune.cli.main import main
from hf_prune.cli.recipe_data import Images
from hf_prune.cli.values import parse_yaml
from hf_prune.evaluation import Results
from tests import tiny

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    columns = {
        "img": [Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)) for _ in range(40)],
        "image": [Image.fromarray(random.integers(256, size=(28, 28), dtype=np.uint8)) for _ in range(40)],
        "sentence": [f"sentence {number**3}" for number in range(40)],
        "label": [number % 2 for number in range(40)],
    }
    for split in ("train", "test", "validation"):
        datasets.Dataset.from_dict(columns).to_parquet(folder / f"{split}.parquet")
    tiny.build("distilbert").save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    return folder


def run(recipe, data, output, *extra):
    small = [f"data.path={data}", "data.validation_size=8", "training.max_steps=8", "training.use_cpu=true"]
    return main(
        [
            "run",
            str(recipe),
            *small,
            "training.disable_tqdm=true",
            "evaluation.speed=false",
            *extra,
            "--output",
            str(output),
        ]
    )


@pytest.mark.filterwarnings("ignore:No gate closed")
@pytest.mark.parametrize(
    ("recipe", "extra", "run_name", "sparsity"),
    [
        ("cifar10_gates", ["model.hidden_sizes=[8]", "--only=l1-3", "--only=published"], "published", 0),
        ("lenet_filters", ["pruning.max_drop=1"], "run", 65 / 70),
        ("lenet_lottery", ["seeds=[0]", "model.hidden_size=20"], "ticket", 0.9),
        ("distilbert_sst2", ["model={data}/model"], "run", 0.8),
    ],
)
def test_each_recipe_runs_and_its_model_loads(recipe, extra, run_name, sparsity, data, tmp_path):
    assert run(recipe, data, tmp_path, *(item.format(data=data) for item in extra)) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results[run_name][0]["report"]["sparsity"] == pytest.approx(sparsity, abs=1e-3)
    model = transformers.AutoModel.from_pretrained(tmp_path / run_name / "seed-0")
    assert pruning_report(model).sparsity == pytest.approx(sparsity, abs=1e-3)
    assert (tmp_path / "curves.png").stat().st_size > 0
    assert (tmp_path / "gates.png").exists() == (recipe == "cifar10_gates")
    assert ("ticket, random control" in (tmp_path / "results.md").read_text()) == (recipe == "lenet_lottery")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("training.learning_rat=1", "Did you mean 'learning_rate'"),
        ("pruning.round=3", "Did you mean 'rounds'"),
        ("data.input=imag", "Did you mean 'image'"),
        ("data.input=sentence", "must hold images"),
        ("data.path=nowhere", "no file or folder"),
        ("training.learning_rate='0.1'", "must be a number"),
        ("data.flip='false'", "must be true or false"),
        ("data.path=2024", "must be text"),
        ("training.bf16='false'", "must be true or false"),
        ("pruning.sparsity=25", "0.25 for 25%"),
        ("pruning.target_modules=[conv_1]", "Did you mean 'conv1'"),
        ("seeds=3", "must be a list"),
    ],
)
def test_a_faulty_recipe_is_named(extra, message, data, tmp_path, capsys):
    assert run(RECIPES / "lenet_filters.yaml", data, tmp_path / "out", extra) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("pruning: {sparsity: 0.5, sparsity: 0.9}", "'sparsity' is given twice"),
        ("My recipe\nmodel: gpt2", "line 2"),
        ("a: &a [1]\nb: [" + "*a, " * 31 + "]", "over 30 aliases"),
        ("#" * 100_001, "over the limit"),
    ],
    ids=["code", "twice", "title", "aliases", "size"],
)
def test_a_recipe_is_small_and_plain_data(text, message, data, tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text(text)
    assert run(tmp_path / "recipe.yaml", data, tmp_path / "out") == 1
    assert message in capsys.readouterr().err


def test_an_override_reaches_one_alias_alone():
    recipe = parse_yaml("{a: &shared {limit: 1}, b: *shared}", "")
    recipe["b"]["limit"] = 2
    assert recipe["a"] == {"limit": 1}


def test_a_recipe_trains_no_model_that_lacks_a_tensor(data, tmp_path, capsys):
    model = tiny.build("distilbert")
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "0.ffn.lin1" not in k})
    tiny.tokenizer().save_pretrained(tmp_path)
    assert run("distilbert_sst2", data, tmp_path / "out", f"model={tmp_path}") == 1
    assert "lacks tensors" in capsys.readouterr().err


def test_a_misspelt_recipe_suggests_the_right_one(data, tmp_path, capsys):
    assert run("lenet-lottery", data, tmp_path / "out") == 1
    assert "Did you mean 'lenet_lottery'" in capsys.readouterr().err


def test_a_recipe_and_its_data_as_a_spreadsheet_saves_them_give_the_clean_result(data, tmp_path):
    windows = {"encoding": "utf-8-sig", "newline": "\r\n"}
    for split in ("train", "validation"):
        rows = [
            f'"{row["sentence"]}",{row["label"]}'
            for row in datasets.Dataset.from_parquet(str(data / f"{split}.parquet"))
        ]
        (tmp_path / f"{split}.csv").write_text("\n".join(["Sentence,LABEL", ",", *rows, "", ",", ""]), **windows)
    recipe = "# Prüfung, 試験\n\n" + (RECIPES / "distilbert_sst2.yaml").read_text().replace("0.8", "80 %")
    (tmp_path / "recipe.yaml").write_text(recipe, **windows)
    assert run("distilbert_sst2", data, tmp_path / "clean", f"model={data}/model") == 0
    assert (
        run(tmp_path / "recipe.yaml", tmp_path, tmp_path / "messy", f"model={data}/model", "training.save_strategy=no")
        == 0
    )
    clean, messy = ((tmp_path / name / "run/seed-0/model.safetensors").read_bytes() for name in ("clean", "messy"))
    assert clean == messy


def test_values_are_read_as_people_type_them():
    assert parse_yaml("[1e-4, 25%, '2:4', 2:4, 3]".encode("utf-8-sig"), "") == [1e-4, 0.25, "2:4", "2:4", 3]
    assert parse_yaml("[.5E-3, 0.7 %, 010, '25%']", "") == [5e-4, 0.007, 10, "25%"]


def test_augmentation_gives_shifted_and_flipped_copies():
    torch.manual_seed(0)
    image = torch.arange(1, 33, dtype=torch.uint8).view(2, 4, 4)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    crops = [padded[:, down : down + 4, across : across + 4] for down in range(3) for across in range(3)]
    expected = {tuple(variant.flatten().tolist()) for crop in crops for variant in (crop, crop.flip(-1))}
    images = Images(image[None], torch.tensor([0]), torch.tensor(0.0), torch.tensor(1.0), flip=True, shift=1)
    assert {tuple(row) for row in images.__getitems__([0] * 300)["pixel_values"].flatten(1).tolist()} == expected


def test_a_failure_keeps_the_finished_runs(data, tmp_path, capsys):
    recipe = (RECIPES / "lenet_lottery.yaml").read_text().replace("ticket: {}", "ticket: {pruning.rounds: 99}")
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert run(tmp_path / "recipe.yaml", data, tmp_path / "out", "seeds=[0]") == 1
    [kept] = tmp_path.glob("out-unfinished-*/results/results.json")
    assert list(json.loads(kept.read_text())) == ["dense"]
    assert str(kept.parent) in capsys.readouterr().err


def test_a_pruned_run_gets_a_card_beside_the_dense_run_and_eval_agrees(data, tmp_path, capsys):
    assert run(RECIPES / "lenet_filters.yaml", data, tmp_path, "pruning.max_drop=1") == 0
    results, measured = json.loads((tmp_path / "results.json").read_text()), tmp_path / "run" / "seed-0"
    accuracy = Results.from_pretrained(measured).metrics[0]
    assert (accuracy.before, accuracy.after) == (results["dense"][0]["accuracy"], results["run"][0]["accuracy"])
    assert "pruning-confusion.png" in (measured / "README.md").read_text()
    capsys.readouterr()
    options = ["--labelled", str(data), "--unpruned", str(tmp_path / "dense" / "seed-0"), "--no-speed", "--json"]
    assert main(["eval", str(measured), *options]) == 0
    assert json.loads(capsys.readouterr().out)["confusion"] == Results.from_pretrained(measured).confusion


def test_the_lenet_sweep_runs(data, tmp_path):
    assert run(RECIPES / "lenet_sweep.yaml", data, tmp_path, "sweep.sparsities=[0, 0.9]", "evaluation.speed=true") == 0
    points = json.loads((tmp_path / "run/seed-0/sweep/results.json").read_text())["points"]
    assert [(point["method"], point["sparsity"]) for point in points[1:3]] == [("magnitude", 0.9), ("random", 0)]
    assert (tmp_path / "run/seed-0/sweep/confusion.png").exists()


@pytest.mark.parametrize(("recipe", "family"), [("granite_moe", "granitemoe"), ("laguna_xs2", "laguna")])
def test_each_moe_recipe_runs_on_a_tiny_model(recipe, family, local_data, tmp_path):
    width = {"intermediate_size" if family == "granitemoe" else "moe_intermediate_size": 192}
    model = tiny.build(family, max_position_embeddings=400, eos_token_id=list(range(100)), **width)
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    small = ["pruning.calibration_samples=4", "evaluation.samples=2", "evaluation.speed=false"]
    tasks = [f"evaluation.tasks.{name}={{sample: 2}}" for name in ("mmlu", "mmlu_stem", "gsm8k_cot")]
    settings = [f"model={tmp_path / 'model'}", f"local_data={local_data}", *small]
    command = ["run", str(RECIPES / f"{recipe}.yaml"), *settings]
    first, second = ("sweep", "fisher-25") if family == "granitemoe" else ("loss", "tasks")
    assert main([*command, "--only", first, "--output", str(tmp_path / "one")]) == 0
    assert len(json.loads((tmp_path / "one" / first / "results.json").read_text())["points"]) == 16
    fewer = ["sweep.sparsities=[25%]"] * (family == "laguna")
    fewer += ["heal={samples: 16, length: 32}"] * (family == "granitemoe")
    assert main([*command, *tasks, *fewer, "--only", second, "--output", str(tmp_path / "two")]) == 0
    page = (tmp_path / "two" / second / ("README.md" if family == "granitemoe" else "results.md")).read_text()
    assert ("heal" in page.lower()) == (family == "granitemoe")
    assert "GSM8K-CoT" in page and str(tmp_path) not in page and str(local_data) not in page
    if family == "granitemoe":
        assert main([*command, *tasks, "--only", "maths-25", "--output", str(tmp_path / "three")]) == 0
        assert "openai/gsm8k train (94%)" in (tmp_path / "three" / "maths-25" / "README.md").read_text()


@pytest.mark.parametrize("extra", ["evaluation.run_code=true", "evaluation.tasks={mine.yaml: {}}"])
def test_a_recipe_cannot_allow_itself_to_run_code(extra, tmp_path, capsys):
    assert main(["run", str(RECIPES / "granite_moe.yaml"), extra, "--output", str(tmp_path / "out")]) == 1
    assert "code" in capsys.readouterr().err
