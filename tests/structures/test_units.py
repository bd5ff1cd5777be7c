import copy
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from hf_prune import FisherConfig, MagnitudeConfig, PruningError, apply_pruning, pruning_report
from hf_prune.structures import layers
from tests import tiny


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm, self.conv2 = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)
        self.fc1, self.fc2 = nn.Linear(8 * 4, 12), nn.Linear(12, 3)
        nn.init.normal_(self.norm.bias), nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        x = functional.max_pool2d(torch.sigmoid(self.norm(self.conv1(x))), 2)
        x = self.conv2(x).relu()
        return self.fc2(functional.relu(self.fc1(x.view(x.size(0), -1))))


def test_filters_go_by_absolute_sum_with_their_bias_and_batch_norm():
    torch.manual_seed(0)
    original, x = Net().eval(), torch.randn(5, 3, 10, 10)
    masked, compact = (
        apply_pruning(copy.deepcopy(original), MagnitudeConfig(sparsity=0.5, structure="unit", layout=layout))
        for layout in ("masked", "compact")
    )
    kept = original.conv1.weight.abs().sum((1, 2, 3)).topk(4).indices.sort().values
    for name in ("conv1.weight", "conv1.bias", "norm.bias", "norm.running_mean"):
        assert torch.equal(compact.state_dict()[name], original.state_dict()[name][kept])
    assert (compact.norm.num_features, compact.conv2.in_channels, compact.fc1.in_features) == (4, 4, 16)
    assert compact.fc2.weight.shape == (3, 6)
    torch.testing.assert_close(compact(x), masked(x))
    assert pruning_report(compact).sparsity == pruning_report(masked).sparsity == 0.5


def test_only_the_inside_of_a_resnet_block_is_pruned():
    model = apply_pruning(tiny.build("resnet"), MagnitudeConfig(sparsity=0.5, structure="unit"))
    assert {row.name.split(".layer.")[1] for row in pruning_report(model).layers} == {"0.convolution", "1.convolution"}
    assert "Left whole, because its outputs meet" in str(pruning_report(model))
    with pytest.raises(PruningError, match=r"layer\.2\.convolution: its outputs meet i?add"):
        apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit", target_modules=["layer.2.convolution"]))


@pytest.mark.parametrize(
    ("between", "message"),
    [(nn.GroupNorm(2, 8), "GroupNorm"), (nn.Softmax(1), "Softmax"), (nn.Conv2d(8, 8, 1, groups=4), "grouped")],
)
def test_a_step_that_couples_channels_is_refused_by_name(between, message):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), between, nn.Conv2d(8, 2, 1))
    with pytest.raises(PruningError, match=message):
        apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "resnet"])
def test_refitting_lowers_the_error_on_new_inputs(family):
    original = tiny.build(family)
    data = [tiny.inputs(original, rows=64)]
    with_refit, without = (
        (
            tiny.logits(apply_pruning(tiny.build(family), FisherConfig(sparsity=0.3, refit=refit), data))
            - tiny.logits(original)
        ).norm()
        for refit in (True, False)
    )
    assert with_refit < without


@given(st.sampled_from([1, 2, 3]), st.integers(1, 2), st.integers(1, 2), st.integers(0, 2), st.sampled_from([1, 2]))
def test_a_convolution_is_its_matrices_times_its_patches(dims, stride, dilation, padding, groups):
    torch.manual_seed(0)
    layer = layers.CONVOLUTIONS[dims - 1](4, 6, (2, 3, 2)[:dims], stride, padding, dilation, groups, bias=False)
    x = torch.randn(2, 4, *(7, 6, 5)[:dims])
    product = layers.input_rows(layer, x) @ layers.to_matrices(layer, layer.weight).mT
    torch.testing.assert_close(product, layers.output_rows(layer, layer(x)))


def test_ctrl_c_while_tensors_change_leaves_a_whole_model(monkeypatch):
    expected = apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5, structure="unit"))
    model, resize = tiny.build("llama"), layers.resize
    monkeypatch.setattr(layers, "resize", lambda *args: (signal.raise_signal(signal.SIGINT), resize(*args)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit"))
    signal.signal(signal.SIGINT, handler)
    assert tiny.same_state(model, expected.state_dict())
