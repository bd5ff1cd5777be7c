"""Finding the residual stream that a sublayer's output joins."""

import pytest
import torch
from torch.nn import functional

from hf_prune.calibration.residuals import ResidualFinder
from tests import tiny


def residuals_found(model, projection, holder):
    """What the finder gives for this projection's output, and what went into the module that holds the stream."""
    finder, found, streams = ResidualFinder(), [], []
    model.get_submodule(projection).register_forward_hook(lambda _, args, output: finder.follow(output, found.append))
    model.get_submodule(holder).register_forward_pre_hook(lambda _, args: streams.append(args[0].clone()))
    with torch.no_grad(), finder:
        logits = tiny.logits(model)
    stream = streams[0]
    assert torch.equal(logits, tiny.logits(model))
    return found, stream


@pytest.mark.parametrize(
    ("family", "projection", "holder"),
    [
        ("llama", "model.layers.1.self_attn.o_proj", "model.layers.1.input_layernorm"),
        ("llama", "model.layers.1.mlp.down_proj", "model.layers.1.post_attention_layernorm"),
        ("gpt2", "transformer.h.1.attn.c_proj", "transformer.h.1.ln_1"),
        ("bert", "bert.encoder.layer.1.attention.output.dense", "bert.encoder.layer.1.attention"),
        ("bert", "bert.encoder.layer.1.output.dense", "bert.encoder.layer.1.intermediate"),
        ("bart", "model.encoder.layers.1.fc2", "model.encoder.layers.1.fc1"),
    ],
)
def test_the_stream_is_found_in_pre_norm_and_post_norm_blocks(family, projection, holder):
    found, stream = residuals_found(tiny.build(family), projection, holder)
    torch.testing.assert_close(found, [stream])


def test_a_scale_on_the_way_is_divided_out():
    model = tiny.build("dinov2")
    block = "dinov2.encoder.layer.1"
    found, stream = residuals_found(model, f"{block}.mlp.fc2", f"{block}.norm2")
    torch.testing.assert_close(found, [stream / model.get_submodule(block).layer_scale2.lambda1])


@pytest.mark.parametrize(
    ("block", "scale"),
    [
        (lambda stream, output: output.add_(stream), 1),
        (lambda stream, output: stream.add_(output), 1),
        (lambda stream, output: stream + 0.25 * functional.dropout(output, training=False), 0.25),
        (lambda stream, output: stream + functional.layer_norm(output, [4]), None),
        (lambda stream, output: stream + output * stream, None),
        (lambda stream, output: output + stream[0], None),
    ],
)
def test_only_a_plain_or_scaled_sum_counts(block, scale):
    finder, found = ResidualFinder(), []
    stream, output = torch.arange(12.0).view(3, 4), torch.ones(3, 4)
    finder.follow(output, found.append)
    with finder:
        block(stream.clone(), output)
    torch.testing.assert_close(found, [stream / scale] if scale else [])
