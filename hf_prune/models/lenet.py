"""LeNet for MNIST: 20 filters, pool, 50 filters, pool, 500 units."""

from torch import nn

from .classifier import ChainClassifier, ChainConfig


class LeNetConfig(ChainConfig):
    model_type = "hf_prune_lenet"

    image_size: int = 28
    num_channels: int = 1
    conv1_filters: int = 20
    conv2_filters: int = 50
    hidden_size: int = 500


class LeNetForImageClassification(ChainClassifier):
    config_class = LeNetConfig

    def __init__(self, config: LeNetConfig) -> None:
        side = ((config.image_size - 4) // 2 - 4) // 2
        layers = {
            "conv1": nn.Conv2d(config.num_channels, config.conv1_filters, 5),
            "pool1": nn.MaxPool2d(2),
            "conv2": nn.Conv2d(config.conv1_filters, config.conv2_filters, 5),
            "pool2": nn.MaxPool2d(2),
            "flatten": nn.Flatten(),
            "fc1": nn.Linear(config.conv2_filters * side * side, config.hidden_size),
            "relu": nn.ReLU(),
            "classifier": nn.Linear(config.hidden_size, config.num_labels),
        }
        super().__init__(config, layers)
