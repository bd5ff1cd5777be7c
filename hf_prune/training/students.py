"""What healing trains: all of a model's kept weights, or LoRA adapters. Neither changes the model until it is told."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..kernels.matmul import is_plain
from ..runtime.running import input_device
from ..runtime.sparse import SparseLinear
from ..runtime.undo import free_bytes, trial
from ..runtime.zeros import keepers_of
from ..structures import layers
from ..structures.experts import ExpertAtoms
from ..structures.routed import routed_layers
from ..structures.weights import inner_layers
from ..support import internals
from ..support.errors import PruningError
from ..support.shadows import allow_shadows, shadowed
from .expert_adapters import ExpertAdapters

_ADAPTER = "default"
#: The deviation of the weights that a learning rate is given for.
_DEVIATION = 0.02
#: A step moves a layer's output by the sum over all its inputs, so wider models take smaller steps.
_RATE_TIMES_WIDTH, _USUAL_WIDTH = 0.03, 768
#: Weights, gradients and two moments. They may take half of the free memory, and activations the rest.
_COPIES_TO_TRAIN, _MEMORY_SHARE = 4, 0.5
#: The parameters to train, each with the factor on its learning rate.
Trained = dict[nn.Parameter, float]


class Student(Protocol):
    #: What the report calls the trained parts.
    description: str
    default_learning_rate: float

    def learning(self) -> AbstractContextManager[Trained]:
        """Within this context the model can be trained. Afterwards it is as it was, and the update is remembered."""

    def after_step(self) -> None: ...

    def as_if_merged(self, strength: float) -> AbstractContextManager[None]:
        """Within this context the model runs with this share of the update, rounding included."""

    def merge(self, strength: float) -> None: ...


def _relative_size(weight: Tensor) -> float:
    return float(weight.detach().float().square().mean().sqrt()) / _DEVIATION


def _merged(old: Tensor, update: Tensor, strength: float) -> Tensor:
    return torch.add(old.detach(), update, alpha=strength).to(old.dtype)


@contextlib.contextmanager
def _gradients_set_aside(model: nn.Module) -> Iterator[None]:
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    try:
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


class AllWeights:
    """Every parameter but the embeddings, trained in float32. Zeros stay."""

    description = "all kept weights"

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        width = getattr(model.config.get_text_config(), "hidden_size", None) or _USUAL_WIDTH
        self.default_learning_rate = _RATE_TIMES_WIDTH / width
        embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        self.parameters = [p for p in model.parameters() if p not in embeddings and p.is_floating_point() and p.any()]
        self._zeros = {p: zeros for p in self.parameters if (zeros := p.detach() == 0).any()}
        self._updates: dict[nn.Parameter, Tensor] = {}

    @staticmethod
    def suits(model: nn.Module, further_copies: int = 0) -> bool:
        """Whether its weights are plain ones, and its device has room to train them and hold so many copies more."""
        if getattr(model, "is_quantized", False) or not all(map(is_plain, model.parameters())):
            return False
        values = (_COPIES_TO_TRAIN + further_copies) * sum(parameter.numel() for parameter in model.parameters())
        return values * torch.float32.itemsize < _MEMORY_SHARE * free_bytes(input_device(model))

    @contextlib.contextmanager
    def learning(self) -> Iterator[Trained]:
        old = {parameter: parameter.data for parameter in self.parameters}
        with _gradients_set_aside(self.model), trial(self.model):
            for parameter in self.parameters:
                parameter.data = parameter.data.clone()
            nn.Module.to(self.model, torch.promote_types(self.model.dtype, torch.float32))
            try:
                yield {p.requires_grad_(): _relative_size(p) if p.ndim > 1 else 1.0 for p in self.parameters}
            finally:
                for parameter in self.parameters:
                    parameter.requires_grad_(False).grad = None
            self._updates = {parameter: parameter.data.sub_(values) for parameter, values in old.items()}

    def after_step(self) -> None:
        for parameter, zeros in self._zeros.items():
            parameter.data.masked_fill_(zeros, 0)

    @contextlib.contextmanager
    def as_if_merged(self, strength: float) -> Iterator[None]:
        with trial(self.model):
            for parameter, update in self._updates.items():
                parameter.data = _merged(parameter, update, strength)
            yield

    def merge(self, strength: float) -> None:
        for parameter, update in self._updates.items():
            parameter.copy_(_merged(parameter, update, strength))


class Adapters:
    """peft's LoRA on linear layers and convolutions, and our own on fused experts. It needs little memory."""

    default_learning_rate = 5e-4

    def __init__(self, model: PreTrainedModel, rank: int) -> None:
        self.model, self.rank, self.description = model, rank, f"adapters of rank {rank}"
        self.layers = {
            name: layer
            for name, layer in inner_layers(model)
            if type(layer) in (nn.Linear, SparseLinear, Conv1D, nn.Conv2d)
            and getattr(layer, "groups", 1) == 1
            and not name.endswith("mixer.out_proj")  # Mamba's kernels read this weight themselves
            and not layers.unusable(layer, "weight")
        }
        if not self.layers:
            raise PruningError(f"This {type(model).__name__} has no plain linear layer or convolution to adapt.")
        #: An adapter would fill in the zeros of masked experts.
        self.routed = [
            layer
            for layer in routed_layers(model)
            if isinstance(layer, ExpertAtoms)
            and not (layer.refusal or layers.unusable(layer.module, "down_proj") or keepers_of(layer.module))
        ]
        self._of_experts: list[ExpertAdapters] = []
        #: For each layer, a function that gives its update. Together they would be as large as the layers.
        self._updates: dict[nn.Module, Callable[[], Tensor]] = {}

    @contextlib.contextmanager
    def learning(self) -> Iterator[Trained]:
        model, settings = self.model, dict(vars(self.model.config))
        try:
            self._add_adapters()
            for name, layer in self.layers.items():
                adapted = model.get_submodule(name)
                adapted.set_scale(_ADAPTER, _relative_size(layer.get_parameter("weight")))
                self._updates[layer] = functools.partial(adapted.get_delta_weight, _ADAPTER)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            self._of_experts = [ExpertAdapters(layer, self.rank, _relative_size) for layer in self.routed]
            with contextlib.ExitStack() as stack:
                for adapters in self._of_experts:
                    stack.enter_context(adapters.attached())
                    trained += adapters.parameters()
                yield dict.fromkeys(trained, 1.0)
        finally:  # even if peft stopped half way
            for name, layer in self.layers.items():
                model.set_submodule(name, layer)
            vars(model).pop("peft_config", None)
            model.config.__dict__ = settings

    def _add_adapters(self) -> None:
        from peft import LoraConfig, get_peft_model  # it takes a while to import

        config = LoraConfig(r=self.rank, lora_alpha=self.rank, target_modules=list(self.layers))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer
            try:
                get_peft_model(self.model, config).eval()
            except ValueError as error:
                raise PruningError(f"peft cannot adapt this {type(self.model).__name__}: {error}") from error

    def after_step(self) -> None:
        """Nothing to do: on a masked layer, the adapter is masked too."""

    def _weight(self, layer: nn.Module, strength: float) -> Tensor:
        return _merged(layer.get_parameter("weight"), self._updates[layer](), strength)

    @contextlib.contextmanager
    def as_if_merged(self, strength: float) -> Iterator[None]:
        def forward(layer: nn.Module, own: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
            with shadowed(layer, {"weight": self._weight(layer, strength)}):
                return own(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for layer in self._updates:
                allow_shadows(layer)
                replacement = functools.partial(forward, layer, internals.current_forward(layer))
                stack.enter_context(internals.replaced_forward(layer, replacement))
            for adapters in self._of_experts:
                stack.enter_context(adapters.as_if_merged(strength))
            yield

    def merge(self, strength: float) -> None:
        for layer in self._updates:
            layer.get_parameter("weight").copy_(self._weight(layer, strength))
        for adapters in self._of_experts:
            adapters.merge(strength)
