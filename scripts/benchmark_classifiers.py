"""One-shot pruning of a text classifier (SST-2 accuracy) and a vision model (agreement with the unpruned one)."""

import copy
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from reference_setting import machine, parser
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

from hf_prune import FisherConfig, MagnitudeConfig, PruningConfig, WandaConfig, apply_pruning, pruning_report
from hf_prune.calibration.batches import make_batches
from hf_prune.support.tables import format_bytes, format_table

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"


def load(hub_id: str, split: str, data: Path | None) -> Any:
    if data is None:
        return datasets.load_dataset(hub_id, split=split)
    return datasets.Dataset.from_parquet(str(data / hub_id.rpartition("/")[2] / f"{split}.parquet"))


@torch.no_grad()
def predict(model: Any, inputs: list[Any]) -> torch.Tensor:
    batches = make_batches(model, inputs)
    order = torch.tensor([index for batch in batches for index in batch.indices]).argsort()
    return torch.cat([batch.run(model).logits.argmax(-1) for batch in batches])[order]


def compare(model: Any, configs: dict[str, PruningConfig], calibration: Any, inputs: list[Any], truth: Any) -> str:
    rows = []
    for name, config in {"unpruned": None, **configs}.items():
        pruned = apply_pruning(copy.deepcopy(model), config, calibration) if config else model
        predictions = predict(pruned, inputs)
        truth = predictions if truth is None else truth
        share = float((predictions == truth).float().mean())
        rows.append([name, f"{share:.1%}", format_bytes(pruning_report(pruned).bytes_after)])
    return format_table([model.name_or_path, "matches", "stored"], rows)


def pixels(images: Any) -> torch.Tensor:
    """Enlarged to 128 pixels and normalised with ImageNet's mean and deviation."""
    batch = torch.tensor(np.stack([image.resize((128, 128), resample=3) for image in images])) / 255
    return ((batch - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def main() -> None:
    args = parser(__doc__).parse_args()
    print(machine())
    units: dict[str, PruningConfig] = {
        "fisher, 25% of units": FisherConfig(sparsity=0.25, calibration_samples=16),
        "fisher, 25% of units, no refit": FisherConfig(sparsity=0.25, calibration_samples=16, refit=False),
        "magnitude, 25% of units": MagnitudeConfig(sparsity=0.25, structure="unit"),
    }
    weights = WandaConfig(sparsity=0.5, layout="compact", calibration_samples=16)
    train, test = (load("stanfordnlp/sst2", split, args.data) for split in ("train", "validation"))
    ids = AutoTokenizer.from_pretrained(DISTILBERT)(list(test["sentence"]))["input_ids"]
    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    print(compare(model, {**units, "wanda, 50% of weights": weights}, train, ids, torch.tensor(test["label"])))

    train, test = (pixels(load("uoft-cs/cifar10", split, args.data)[:256]["img"]) for split in ("train", "test"))
    print(compare(AutoModelForImageClassification.from_pretrained(RESNET), units, train[:128], [test], None))


if __name__ == "__main__":
    main()
