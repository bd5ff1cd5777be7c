"""A gated CIFAR-10 epoch beside a plain implementation, the cost of keeping masks, and a compact LeNet's speed."""

import copy
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from reference_setting import machine, parser
from torch import Tensor, nn

from hf_prune import (
    GateConfig,
    LeNetConfig,
    LeNetForImageClassification,
    MagnitudeConfig,
    MLPConfig,
    MLPForImageClassification,
    PruningCallback,
    apply_pruning,
)
from hf_prune.cli.recipe import Data
from hf_prune.cli.recipe_data import Images, load_splits
from hf_prune.evaluation.speed import median_seconds
from hf_prune.runtime.zeros import rezero


class PlainGatedLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.scores = nn.Parameter(torch.zeros(outputs, inputs))

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight * self.scores.sigmoid(), self.bias)


class PlainImages(torch.utils.data.Dataset[Any]):
    """Pads, crops, flips and standardises one image at a time."""

    def __init__(self, images: Images) -> None:
        self.pixels, self.images = torch.from_numpy(images.crops[:, 4, 4].copy()), images

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        down, across = torch.randint(9, (2,)).tolist()
        image = nn.functional.pad(self.pixels[index], (4, 4, 4, 4))[:, down : down + 32, across : across + 32]
        image = image.flip(-1) if torch.rand(()) < 0.5 else image
        return (image.float() - self.images.mean[0]) / self.images.std[0], self.images.labels[index]


def plain_epoch(data: PlainImages) -> None:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise((3072, 512, 256, 128)):
        layers += [PlainGatedLinear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(128, 10))
    scores = [layer.scores for layer in layers if isinstance(layer, PlainGatedLinear)]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for images, labels in torch.utils.data.DataLoader(data, 128, shuffle=True):
        penalty = sum(part.sigmoid().sum() for part in scores) / sum(part.numel() for part in scores)
        (nn.functional.cross_entropy(model(images), labels) + 3 * penalty).backward()
        optimizer.step()
        optimizer.zero_grad()


def gated_epoch(splits: Any) -> None:
    model = apply_pruning(MLPForImageClassification(MLPConfig()), GateConfig(l1=3))
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 128, "max_grad_norm": 0, "use_cpu": True}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, remove_unused_columns=False, **quiet, **settings)
        transformers.Trainer(model, args, splits.collate, splits.train, callbacks=[PruningCallback()]).train()


def mask_upkeep(name: str) -> str:
    """A step as the Trainer and the callback take it, with masks and without."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
    masked = apply_pruning(copy.deepcopy(model), MagnitudeConfig(sparsity=0.8))
    ids, labels = torch.randint(1000, 2000, (16, 32)), torch.zeros(16, dtype=torch.long)

    def stepper(network: Any) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)

        def step() -> None:
            network(ids, labels=labels).loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            rezero(network)
            optimizer.zero_grad()

        step()
        return step

    seconds = median_seconds({"dense": stepper(model), "masked": stepper(masked)}, rounds=15)
    return f"a step of 16 x 32 tokens: dense {seconds['dense']:.3f} s, masked {seconds['masked']:.3f} s"


@torch.no_grad()
def lenet_speed(batch: int) -> str:
    dense = LeNetForImageClassification(LeNetConfig()).eval()
    compact = LeNetForImageClassification(LeNetConfig(conv1_filters=1, conv2_filters=4)).eval()
    images = torch.randn(batch, 1, 28, 28)
    seconds = median_seconds({"dense": partial(dense, images), "compact": partial(compact, images)}, rounds=101)
    return f"LeNet at batch {batch}: " + ", ".join(f"{name} {value * 1e3:.2f} ms" for name, value in seconds.items())


def main() -> None:
    args = parser(__doc__).parse_args()
    print(machine())
    path = args.data and str(Path(args.data, "cifar10"))
    splits = load_splits(Data(name="uoft-cs/cifar10", path=path, input="img", flip=True, shift=4), None, {})
    assert isinstance(splits.train, Images)
    epochs = {"hf_prune": partial(gated_epoch, splits), "plain": partial(plain_epoch, PlainImages(splits.train))}
    seconds = median_seconds(epochs, rounds=3)
    print(f"a gated epoch: hf_prune {seconds['hf_prune']:.1f} s, plain {seconds['plain']:.1f} s", flush=True)
    print(mask_upkeep("distilbert/distilbert-base-uncased-finetuned-sst-2-english"))
    print(lenet_speed(256), lenet_speed(1), sep="\n")


if __name__ == "__main__":
    main()
