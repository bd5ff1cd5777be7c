"""Widths that quantisers accept."""

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_prune import FisherConfig, PruningConfig, PruningError, RandomConfig, apply_pruning, pruning_report
from hf_prune.structures.alignment import QUANTIZER_BLOCKS, may_grow_in_gguf
from tests import tiny

#: What llama.cpp stores in place of a type, where rows are not whole blocks.
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"} | dict.fromkeys(
    ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ4_XS", "Q2_K", "Q3_K", "Q4_0"), "Q4_0"
)


def gguf_bytes(kind, width, hidden):
    def matrix(rows, columns):
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        if columns % block:
            block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[FALLBACKS[kind]]]
        return rows * columns / block * size

    return 2 * matrix(width, hidden) + matrix(hidden, width)


def widths(family, config, **changes):
    report = pruning_report(apply_pruning(tiny.build(family, **changes), config))
    return {width for row in report.layers for width in row.widths or ()}, report


@given(st.integers(1, 80), st.integers(1, 80), st.sampled_from([576, 1024]))
def test_a_width_that_may_not_grow_does_not_in_any_type(blocks, removed, hidden):
    width, original = 64 * blocks, 64 * (blocks + removed)
    if not may_grow_in_gguf(width, original, hidden, 3):
        assert all(gguf_bytes(kind, width, hidden) <= gguf_bytes(kind, original, hidden) for kind in FALLBACKS)


@pytest.mark.parametrize("hidden", [32, 256])
@pytest.mark.parametrize("amount", [{"sparsity": s} for s in (0.1, 0.25, 0.51)] + [{"size": 0.95}])
def test_a_portable_mlp_is_smaller_in_every_type(amount, hidden):
    config = RandomConfig(structure="unit", layout="portable", **amount)
    [width], _ = widths("llama", config, intermediate_size=1536, hidden_size=hidden)
    assert width % 128 == 0 and all(gguf_bytes(k, width, hidden) < gguf_bytes(k, 1536, hidden) for k in FALLBACKS)


def test_a_compact_mlp_keeps_whole_blocks_unless_told_otherwise():
    found, report = widths("llama", RandomConfig(sparsity=0.37, structure="unit"), intermediate_size=1536)
    assert all(width % 128 == 0 for width in found) and abs(report.sparsity - 0.37) < 0.03
    config = RandomConfig(sparsity=0.51, structure="unit", layout="portable", group_size=1)
    assert widths("llama", config, intermediate_size=1536)[0] == {753}


def test_portable_experts_go_whole_rather_than_leave_broken_blocks():
    shape = {"intermediate_size": 512, "hidden_size": 256, "num_local_experts": 8, "num_hidden_layers": 1}
    found, report = widths("granitemoe", RandomConfig(sparsity=0.25, structure="unit", layout="portable"), **shape)
    assert found == {512} and report.sparsity == 0.25 and "llama.cpp" not in str(report)
    config = RandomConfig(sparsity=0.25, structure="unit", layout="portable", keep_experts=True)
    found, report = widths("granitemoe", config, **shape)
    assert found == {384} and 'quantizer="gguf"' in str(report)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize("quantizer", QUANTIZER_BLOCKS)
def test_a_named_quantizer_gets_whole_blocks(quantizer, family):
    config = RandomConfig(sparsity=0.6, structure="unit", quantizer=quantizer, group_size=8)
    found, report = widths(family, config, intermediate_size=1024)
    assert all(width % QUANTIZER_BLOCKS[quantizer] == 0 for width in found) and abs(report.sparsity - 0.6) < 0.13
    assert report.layout == ("portable" if quantizer == "gguf" else "compact")


def test_heads_follow_a_named_quantizer():
    config = RandomConfig(sparsity=0.4, structure="head", quantizer="bitsandbytes")
    model = apply_pruning(tiny.build("bert", hidden_size=256, num_attention_heads=16), config)
    inputs = [layer.attention.output.dense.in_features for layer in model.bert.encoder.layer]
    assert sum(inputs) < 512 and all(count % 64 == 0 for count in inputs)


def test_the_setting_is_checked_and_saved_only_if_it_is_given():
    with pytest.raises(PruningError, match="quantizer must be one of"):
        FisherConfig(sparsity=0.5, quantizer="ggml")
    with pytest.raises(PruningError, match='needs layout="portable"'):
        FisherConfig(sparsity=0.5, quantizer="gguf", layout="compact")
    config = FisherConfig(sparsity=0.5, quantizer="gguf")
    assert PruningConfig.from_dict(config.to_dict()) == config
    assert "quantizer" not in FisherConfig(sparsity=0.5).to_dict()


@pytest.mark.parametrize(
    ("family", "width", "settings"),
    [
        ("granitemoe", 512, {"sparsity": 0.1, "layout": "portable"}),
        ("granitemoe", 1024, {"sparsity": 0.1, "layout": "portable", "keep_experts": True}),
        ("llama", 512, {"sparsity": 0.1, "layout": "portable"}),
        ("llama", 1536, {"sparsity": 0.05, "layout": "portable"}),
        ("llama", 1536, {"sparsity": 0.04, "scope": "layer"}),
        ("llama", 1536, {"sparsity": 0.02, "layout": "masked"}),
        ("llama", 1536, {"sparsity": 0.01}),
        ("llama", 512, {"sparsity": 0.9}),
    ],
)
def test_finer_groups_take_over_where_whole_blocks_would_remove_nothing_or_refuse(family, width, settings):
    _, report = widths(family, RandomConfig(structure="unit", **settings), intermediate_size=width, hidden_size=256)
    assert report.sparsity > 0 and abs(report.sparsity - settings["sparsity"]) < 0.03


def test_the_report_says_if_whole_blocks_miss_the_request():
    config = RandomConfig(sparsity=0.1, structure="unit", layout="portable")
    found, report = widths("llama", config, intermediate_size=1536)
    assert found == {1280} and "group_size can come nearer" in str(report)
