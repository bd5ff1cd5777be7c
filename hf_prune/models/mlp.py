"""An MLP for CIFAR-10: 3072-512-256-128-10, with batch norm and ReLU."""

import itertools
from collections.abc import Sequence

from torch import nn

from .classifier import ChainClassifier, ChainConfig


class MLPConfig(ChainConfig):
    model_type = "hf_prune_mlp"

    image_size: int = 32
    num_channels: int = 3
    hidden_sizes: Sequence[int] = (512, 256, 128)

    def __post_init__(self, **kwargs: object) -> None:
        self.hidden_sizes = list(self.hidden_sizes)
        super().__post_init__(**kwargs)


class MLPForImageClassification(ChainClassifier):
    config_class = MLPConfig

    def __init__(self, config: MLPConfig) -> None:
        sizes = [config.num_channels * config.image_size**2, *config.hidden_sizes]
        layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
        for number, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=1):
            layers[f"fc{number}"] = nn.Linear(inputs, outputs)
            layers[f"norm{number}"] = nn.BatchNorm1d(outputs)
            layers[f"relu{number}"] = nn.ReLU()
        super().__init__(config, {**layers, "classifier": nn.Linear(sizes[-1], config.num_labels)})
