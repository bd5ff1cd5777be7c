"""What the reference networks share: a chain of layers from pixels to logits."""

from collections import OrderedDict

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput


class ChainConfig(PreTrainedConfig):
    """Ten labels by default, not transformers' two."""

    def __post_init__(self, **kwargs: object) -> None:
        super().__post_init__(**{"num_labels": len(self.id2label or range(10)), **kwargs})

    def to_diff_dict(self) -> dict[str, object]:
        """Always save the labels: transformers leaves out two of them as its default."""
        return {**super().to_diff_dict(), "id2label": self.id2label, "label2id": self.label2id}


class ChainClassifier(PreTrainedModel):
    main_input_name = "pixel_values"

    def __init__(self, config: ChainConfig, layers: dict[str, nn.Module]) -> None:
        super().__init__(config)
        self.network = nn.Sequential(OrderedDict(layers))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """torch's own initialisation. transformers shields loaded tensors from `torch.nn.init`."""
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> ImageClassifierOutput:
        logits = self.network(pixel_values)
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return ImageClassifierOutput(loss=loss, logits=logits)
